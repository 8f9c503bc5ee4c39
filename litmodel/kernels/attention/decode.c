// Attention for single queries, against a dense or paged cache.
//
//     y = Σ_j softmax_j(score_mod(q · k_j * scale)) v_j
//
// over  p - window < j <= p  and  j < input_pos_maxp1,  where mask_mod keeps j.
//
// The keys are walked a tile at a time with an online softmax (see flash.py). All the heads of a query group use a tile
// while it is in the processor's cache, so it is read from memory once. If there are too few groups to keep the threads
// busy, each one's keys are split among them, and the parts are merged at the end (Flash-Decoding).
#include "mods.h"

#define TILE 32  // keys

// The online softmax of one head, over one split's keys.
typedef struct {
  float max;  // of the scores so far
  float sum;  // Σ exp(score - max)
  float acc[];  // Σ exp(score - max) v
} Softmax;

INLINE Softmax *softmax_at(float *partial, i64 index, i64 head_size) {
  return (Softmax *)(partial + index * (2 + head_size));
}

// Which of `count` keys the mask keeps, from key `first.kv_idx` on. Returns whether it keeps any.
INLINE int32_t find_kept(int32_t *kept, const Mods *mods, At first, i64 count) {
  int32_t any = 0;
  EACH_LANE for (int j = 0; j < count; j++)
    any |= kept[j] = mask_mod(mods, (At){first.b, first.h, first.q_idx, first.kv_idx + j});
  return any;
}

// Fold `count` keys and values into a head's softmax. slots[j] says where the j-th starts in k and in v.
INLINE void attend(Softmax *state, const float *q, const float *k, const float *v, const i64 *slots, i64 count,
                   i64 head_size, float scale, const Mods *mods, At first) {
  int32_t kept[TILE];
  if (HAS_MASK_MOD && !find_kept(kept, mods, first, count)) return;
  float scores[TILE] = {0};
  for (i64 j = 0; j < count; j++) {
    floats products = {0};
    for (i64 c = 0; c < head_size; c += LANES)
      products += load(q + c, head_size - c) * load(k + slots[j] + c, head_size - c);
    scores[j] = sum_lanes(products) * scale;
  }
  EACH_LANE for (int j = 0; j < count; j++) {
    float score = score_mod(mods, (At){first.b, first.h, first.q_idx, first.kv_idx + j}, scores[j]);
    scores[j] = !HAS_MASK_MOD || kept[j] ? score : -INFINITY;
  }

  float max = state->max, weights[TILE];
  for (i64 j = 0; j < count; j++) max = MAX(scores[j], max);
  for (i64 j = count; j < TILE; j++) scores[j] = -INFINITY;
  floats sums = {0};
  for (i64 j = 0; j < TILE; j += LANES) {
    floats weight = exp_lanes(load(scores + j, LANES) - max);
    store(weights + j, weight, LANES);
    sums += weight;
  }

  float rescale = expf(state->max - max);  // what came before was weighed against the old maximum
  state->max = max;
  state->sum = state->sum * rescale + sum_lanes(sums);
  for (i64 c = 0; c < head_size; c += LANES) {
    floats even = load(state->acc + c, head_size - c) * rescale, odd = {0};  // two sums, to hide an addition's delay
    for (i64 j = 0; j + 1 < count; j += 2) {
      even += weights[j] * load(v + slots[j] + c, head_size - c);
      odd += weights[j + 1] * load(v + slots[j + 1] + c, head_size - c);
    }
    if (count % 2) even += weights[count - 1] * load(v + slots[count - 1] + c, head_size - c);
    store(state->acc + c, even + odd, head_size - c);
  }
}

// Weigh each split's part by its share of the softmax's denominator. A query that saw no key gets zeros.
// A sink is one more score in the denominator; -infinity is none.
static void merge(float *partial, i64 n_splits, i64 head_size, float sink, float *y) {
  float max = sink;
  for (i64 split = 0; split < n_splits; split++) max = MAX(softmax_at(partial, split, head_size)->max, max);
  float sum = expf(sink - max);
  memset(y, 0, 4 * head_size);
  for (i64 split = 0; split < n_splits; split++) {
    const Softmax *part = softmax_at(partial, split, head_size);
    float rescale = expf(part->max - max);
    sum += part->sum * rescale;
    for (i64 c = 0; c < head_size; c++) y[c] += part->acc[c] * rescale;
  }
  for (i64 c = 0; c < head_size && sum != 0; c++) y[c] /= sum;
}

// q and y are (N, n_head, head_size), and k and v are (n_rows, n_groups, row_length, head_size).
// Query n belongs to sequence sequences[n]. Without a page table, a sequence is the row of that number.
// `partial` has room for (N, n_head, n_splits) softmaxes. A window of 0 is none.
// `sinks` is (n_head,), or NULL.
void decode_attention(const float *q, const float *k, const float *v, float *y, float *partial, const i64 *sequences,
                      const i64 *input_pos, const i64 *input_pos_maxp1, const i64 *page_table, i64 n_pages, i64 N,
                      i64 n_head, i64 n_groups, i64 head_size, i64 n_rows, i64 row_length, i64 n_splits, double scale,
                      i64 window, const float *sinks, const Mods *mods, i64 threads) {
  i64 group_size = n_head / n_groups;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(3) schedule(UNEVEN)
    for (i64 n = 0; n < N; n++)
      for (i64 group = 0; group < n_groups; group++)
        for (i64 split = 0; split < n_splits; split++) {
          i64 sequence = sequences[n], first_head = n * n_head + group * group_size;
          for (i64 head = first_head; head < first_head + group_size; head++) {
            Softmax *state = softmax_at(partial, head * n_splits + split, head_size);
            memset(state, 0, 4 * (2 + head_size));
            state->max = -1e30f;  // with -infinity, a split with no keys would make NaN
          }

          // Only the keys so far are shared out, so the size of the cache costs nothing.
          i64 first = window ? MAX(input_pos[n] - window + 1, 0) : 0;
          i64 last = MIN(MIN(input_pos[n] + 1, input_pos_maxp1[sequence]), n_pages * row_length);
          i64 n_keys = MAX(last - first, 0);
          i64 start = first + n_keys * split / n_splits, end = first + n_keys * (split + 1) / n_splits;

          for (; start < end; start += TILE) {
            i64 slots[TILE], count = MIN(TILE, end - start);
            int32_t kept[TILE], is_wanted = !HAS_MASK_MOD;
            for (i64 h = group * group_size; h < (group + 1) * group_size && !is_wanted; h++)
              is_wanted = find_kept(kept, mods, (At){sequence, h, input_pos[n], start}, count);
            if (!is_wanted) continue;  // so these keys are never fetched

            i64 page = start / row_length, offset = start % row_length;
            for (i64 j = 0; j < count; j++) {
              i64 row = page_table ? page_table[sequence * n_pages + page] : sequence;
              row = MIN(MAX(row, 0), n_rows - 1);  // never read outside the cache
              slots[j] = ((row * n_groups + group) * row_length + offset) * head_size;
              for (i64 c = 0; c < head_size; c += 16) {
                __builtin_prefetch(k + slots[j] + c);
                __builtin_prefetch(v + slots[j] + c);
              }
              if (++offset == row_length) page++, offset = 0;
            }
            for (i64 head = first_head; head < first_head + group_size; head++) {
              Softmax *state = softmax_at(partial, head * n_splits + split, head_size);
              At at = {sequence, head - n * n_head, input_pos[n], start};
              attend(state, q + head * head_size, k, v, slots, count, head_size, scale, mods, at);
            }
          }
        }

#pragma omp for
    for (i64 head = 0; head < N * n_head; head++) {
      float sink = sinks ? sinks[head % n_head] : -INFINITY;
      merge(partial + head * n_splits * (2 + head_size), n_splits, head_size, sink, y + head * head_size);
    }
  }
}
