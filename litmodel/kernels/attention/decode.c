// Attention for single queries, against a dense or paged cache.
//
//     y = Σ_j softmax_j(score_mod(q · k_j * scale)) v_j
//
// over  p - window < j <= p  and  j < input_pos_maxp1,  where mask_mod keeps j.
//
// The keys are walked a tile at a time with an online softmax (see flash.py). All the heads of a query group use a tile
// while it is in the processor's cache, so it is read from memory once. If there are too few groups to keep the threads
// busy, each one's keys are split among them, and the parts are merged at the end (Flash-Decoding).
//
// A narrow cache is widened as it is loaded. In int8, a key's scale goes into its score, and a value's into its weight.
#include "../cache.h"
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

// Fold `count` keys and values into a head's softmax. slots[j] says at which byte the j-th starts in k and in v.
// The scores are also left in `saved`, unless that is NULL.
INLINE void attend(i64 format, Softmax *state, const float *q, const char *k, const char *v, const i64 *slots,
                   i64 count, i64 head_size, float scale, const Mods *mods, At first, float *saved) {
  int32_t kept[TILE];
  if (HAS_MASK_MOD && !find_kept(kept, mods, first, count)) return;
  float scores[TILE] = {0};
  for (i64 j = 0; j < count; j++) {
    // The value is not needed yet. Asking for it now lets it come from memory while the scores are worked out.
    for (i64 byte = 0; byte < slot_bytes(format, head_size); byte += 64) __builtin_prefetch(v + slots[j] + byte);
    floats products = {0};
    for (i64 c = 0; c < head_size; c += LANES)
      products += load(q + c, head_size - c) * load_slot(format, k + slots[j], c, head_size);
    scores[j] = sum_lanes(products) * scale * scale_of(format, k + slots[j], head_size);
  }
  EACH_LANE for (int j = 0; j < count; j++) {
    float score = score_mod(mods, (At){first.b, first.h, first.q_idx, first.kv_idx + j}, scores[j]);
    scores[j] = !HAS_MASK_MOD || kept[j] ? score : -INFINITY;
  }
  for (i64 j = 0; j < count && saved; j += LANES) store(saved + j, load(scores + j, LANES), count - j);

  float max = state->max, weights[TILE];
  for (i64 j = 0; j < count; j++) max = MAX(scores[j], max);
  for (i64 j = count; j < TILE; j++) scores[j] = -INFINITY;
  floats sums = {0};
  for (i64 j = 0; j < TILE; j += LANES) {
    floats weight = exp_lanes(load(scores + j, LANES) - max);
    store(weights + j, weight, LANES);
    sums += weight;
  }
  for (i64 j = 0; j < count; j++) weights[j] *= scale_of(format, v + slots[j], head_size);

  float rescale = expf(state->max - max);  // what came before was weighed against the old maximum
  state->max = max;
  state->sum = state->sum * rescale + sum_lanes(sums);
  for (i64 c = 0; c < head_size; c += LANES) {
    floats even = load(state->acc + c, head_size - c) * rescale, odd = {0};  // two sums, to hide an addition's delay
    for (i64 j = 0; j + 1 < count; j += 2) {
      even += weights[j] * load_slot(format, v + slots[j], c, head_size);
      odd += weights[j + 1] * load_slot(format, v + slots[j + 1], c, head_size);
    }
    if (count % 2) even += weights[count - 1] * load_slot(format, v + slots[count - 1], c, head_size);
    store(state->acc + c, even + odd, head_size - c);
  }
}

// Weigh each split's part by its share of the softmax's denominator. A query that saw no key gets zeros.
// A sink is one more score in the denominator; -infinity is none. Returns the log of the denominator.
static float merge(float *partial, i64 n_splits, i64 head_size, float sink, float *y) {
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
  return max + logf(sum);
}

// Where the sequences' slots are. Without a page table, a sequence is the row of that number.
typedef struct {
  const i64 *page_table;
  i64 n_pages, n_rows, row_length;
} Pages;

// The byte at which each of `count` slots starts, from position `start` on, in a buffer that is laid out as keys are.
INLINE void find_slots(i64 *slots, Pages pages, i64 sequence, i64 group, i64 start, i64 count, i64 row_bytes,
                       i64 slot_size) {
  i64 page = start / pages.row_length, offset = start % pages.row_length;
  for (i64 j = 0; j < count; j++) {
    i64 row = pages.page_table ? pages.page_table[sequence * pages.n_pages + page] : sequence;
    row = MIN(MAX(row, 0), pages.n_rows - 1);  // never go outside the cache
    slots[j] = row * row_bytes + (group * pages.row_length + offset) * slot_size;
    if (++offset == pages.row_length) page++, offset = 0;
  }
}

// What `spans.Received` asks for. The first pass has saved the scores, so a weight costs only exp(score - lse).
typedef struct {
  char *totals;  // laid out as keys are, with one float a slot
  i64 row_bytes, first_query;
  float *scores;  // (N, n_head, capacity)
  float *lse;     // (N, n_head): the log of each softmax's denominator
  i64 capacity;
} Received;

// Add the weights that a group's keys got from one sequence's `n_queries` queries, which begin with query n.
static void add_received(Received received, Pages pages, i64 sequence, i64 length, const i64 *input_pos, i64 n,
                         i64 n_queries, i64 n_head, i64 group, i64 group_size) {
  i64 earliest = input_pos[n], latest = input_pos[n];
  for (i64 query = n; query < n + n_queries; query++) {
    earliest = MIN(earliest, input_pos[query]);
    latest = MAX(latest, input_pos[query]);
  }
  if (latest < received.first_query) return;
  i64 n_old = earliest > received.first_query ? earliest : 0;  // the first query that counts starts the sums anew
  length = MIN(length, latest + 1);

  for (i64 start = 0; start < length; start += LANES) {
    floats sums = {0};
    for (i64 query = n; query < n + n_queries; query++) {
      i64 n_seen = MIN(input_pos[query] + 1, length) - start;
      if (input_pos[query] < received.first_query || n_seen <= 0) continue;
      floats weights = {0};
      i64 first_head = query * n_head + group * group_size;
      for (i64 head = first_head; head < first_head + group_size; head++)
        weights += exp_lanes(load(received.scores + head * received.capacity + start, n_seen) - received.lse[head]);
      sums += load((const float *)&weights, n_seen);  // this drops the lanes past the query's last key
    }

    i64 slots[LANES], count = MIN(LANES, length - start);
    find_slots(slots, pages, sequence, group, start, count, received.row_bytes, sizeof(float));
    for (i64 j = 0; j < count; j++) {
      float *total = (float *)(received.totals + slots[j]);
      *total = start + j < n_old ? *total + sums[j] : sums[j];
    }
  }
}

// q and y are (N, n_head, head_size). k and v are (n_rows, n_groups, row_length) slots in a format of cache.h,
// and their rows start `row_bytes` apart. No sequence has more than `capacity` keys.
// Query n belongs to sequence sequences[n], and a sequence's queries lie side by side.
// `partial` has room for (N, n_head, n_splits) softmaxes. A window of 0 is none. `sinks` is (n_head,), or NULL.
// `totals` and the four that follow it are as in `Received`. If it is NULL, nothing is added up.
void decode_attention(const float *q, const char *k, const char *v, i64 format, i64 row_bytes, float *y, float *partial,
                      const i64 *sequences, const i64 *input_pos, const i64 *input_pos_maxp1, const i64 *page_table,
                      i64 n_pages, i64 N, i64 n_head, i64 n_groups, i64 head_size, i64 n_rows, i64 row_length,
                      i64 capacity, i64 n_splits, double scale, i64 window, const float *sinks, const Mods *mods,
                      char *totals, i64 totals_row_bytes, i64 first_query, float *scores, float *lse, i64 threads) {
  i64 group_size = n_head / n_groups, slot_size = slot_bytes(format, head_size);
  Pages pages = {page_table, n_pages, n_rows, row_length};
#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(3) schedule(UNEVEN)
    for (i64 n = 0; n < N; n++)
      for (i64 group = 0; group < n_groups; group++)
        for (i64 split = 0; split < n_splits; split++) {
          i64 sequence = sequences[n], first_head = n * n_head + group * group_size;
          int is_counted = totals && input_pos[n] >= first_query;
          for (i64 head = first_head; head < first_head + group_size; head++) {
            Softmax *state = softmax_at(partial, head * n_splits + split, head_size);
            memset(state, 0, 4 * (2 + head_size));
            state->max = -1e30f;  // with -infinity, a split with no keys would make NaN
          }

          // Only the keys so far are shared out, so the size of the cache costs nothing.
          i64 first = window ? MAX(input_pos[n] - window + 1, 0) : 0;
          i64 last = MIN(MIN(input_pos[n] + 1, input_pos_maxp1[sequence]), capacity);
          i64 n_keys = MAX(last - first, 0);
          i64 start = first + n_keys * split / n_splits, end = first + n_keys * (split + 1) / n_splits;

          for (; start < end; start += TILE) {
            i64 slots[TILE], count = MIN(TILE, end - start);
            int32_t kept[TILE], is_wanted = !HAS_MASK_MOD;
            for (i64 h = group * group_size; h < (group + 1) * group_size && !is_wanted; h++)
              is_wanted = find_kept(kept, mods, (At){sequence, h, input_pos[n], start}, count);
            if (!is_wanted) continue;  // so these keys are never fetched

            find_slots(slots, pages, sequence, group, start, count, row_bytes, slot_size);
            for (i64 head = first_head; head < first_head + group_size; head++) {
              Softmax *state = softmax_at(partial, head * n_splits + split, head_size);
              At at = {sequence, head - n * n_head, input_pos[n], start};
              const float *query = q + head * head_size;
              float *saved = is_counted ? scores + head * capacity + start : NULL;
              // With its format a constant, each of these is compiled to loops that test for none.
              if (format == FP32) attend(FP32, state, query, k, v, slots, count, head_size, scale, mods, at, saved);
              if (format == BF16) attend(BF16, state, query, k, v, slots, count, head_size, scale, mods, at, saved);
              if (format == FP16) attend(FP16, state, query, k, v, slots, count, head_size, scale, mods, at, saved);
              if (format == INT8) attend(INT8, state, query, k, v, slots, count, head_size, scale, mods, at, saved);
            }
          }
        }

#pragma omp for
    for (i64 head = 0; head < N * n_head; head++) {
      float sink = sinks ? sinks[head % n_head] : -INFINITY;
      float *parts = partial + head * n_splits * (2 + head_size);
      float log_sum = merge(parts, n_splits, head_size, sink, y + head * head_size);
      if (totals) lse[head] = log_sum;
    }

    if (totals) {
      Received received = {totals, totals_row_bytes, first_query, scores, lse, capacity};
#pragma omp for collapse(2) schedule(UNEVEN)
      for (i64 n = 0; n < N; n++)
        for (i64 group = 0; group < n_groups; group++) {
          // A sequence's first query does the work for all of them, so that each total has one writer.
          i64 sequence = sequences[n], n_queries = 1;
          if (n > 0 && sequences[n - 1] == sequence) continue;
          while (n + n_queries < N && sequences[n + n_queries] == sequence) n_queries++;
          i64 length = MIN(input_pos_maxp1[sequence], capacity);
          add_received(received, pages, sequence, length, input_pos, n, n_queries, n_head, group, group_size);
        }
    }
  }
}
