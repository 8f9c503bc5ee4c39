// Attention for the many queries of one sequence.
//
//     y = Σ_j softmax_j(score_mod(q · k_j * scale)) v_j        over  p - window < j <= p,  where mask_mod keeps j
//
// This is flash attention (see flash.py), on the tiles of tiles.h, with the softmax of softmax.h.
#include "../cache.h"
#include "tiles.h"

// A query group's keys or values, as a cache or a batch stores them.
typedef struct {
  const char *data;
  i64 format, token_bytes;
  i64 first;  // the position of the first one
} Stored;

// `count` of them, from position `start` on. fp32 is read where it lies, and any other format is widened to `scratch`.
INLINE Matrix read_tile(Stored x, i64 start, i64 count, i64 head_size, float *scratch) {
  const char *slots = x.data + (start - x.first) * x.token_bytes;
  if (x.format == FP32) return (Matrix){(const float *)slots, x.token_bytes / 4, 1};
  for (i64 j = 0; j < count; j++) read_slot(x.format, slots + j * x.token_bytes, scratch + j * head_size, head_size);
  return (Matrix){scratch, head_size, 1};
}

// Puts the scores of `n_keys` keys, from position `start` on, in `scores`.
INLINE void score_tile(PerQuery *scores, const Tile *tile, const PerQuery *queries, Stored k, i64 start, i64 n_keys,
                       i64 head_size, float *scratch) {
  memset(scores, 0, KEYS * sizeof(PerQuery));
  add_product(scores, 1, read_tile(k, start, n_keys, head_size, scratch), queries, 1, n_keys, head_size);
  if (HAS_SCORE_MOD) modify_scores(scores, scores, tile, start, n_keys);
}

// One head's `count` queries, which lie `stride` apart in q and in y.
static void attend(const Tile *tile, const float *q, Stored k, Stored v, float *y, float *lse, i64 count, i64 stride,
                   i64 head_size, float scale, const float *sink) {
  PerQuery ALIGNED queries[head_size], acc[head_size], scores[KEYS], max, sum, share;
  int32_t ALIGNED hidden[KEYS][QUERIES];
  float ALIGNED scratch[KEYS * head_size];
  to_lanes(queries, q, count, stride, head_size, scale);
  memset(acc, 0, sizeof acc);
  for (int w = 0; w < WIDTH; w++) max[w] = full(first_max(sink)), sum[w] = full(first_sum(sink));

  for (i64 start = tile->start; start < tile->end; start = next_tile(start)) {
    i64 n_keys = MIN(next_tile(start), tile->end) - start;
    if (!find_hidden(hidden, tile, start, n_keys)) continue;
    score_tile(scores, tile, queries, k, start, n_keys, head_size, scratch);

    for (int w = 0; w < WIDTH; w++) {
      floats own_max = full(LOWEST), own_sum = {0};
      for (i64 j = 0; j < n_keys; j++) {
        scores[j][w] = where(((ints *)hidden[j])[w], full(-INFINITY), scores[j][w]);
        own_max = larger(scores[j][w], own_max);
      }
      for (i64 j = 0; j < n_keys; j++) own_sum += scores[j][w] = exp_lanes(scores[j][w] - own_max);
      Shares shares = fold(&max[w], &sum[w], own_max, own_sum);
      for (i64 c = 0; c < head_size; c++) acc[c][w] *= shares.before;
      share[w] = shares.tile;
    }
    Matrix values = transposed(read_tile(v, start, n_keys, head_size, scratch));
    add_scaled_product(acc, 1, share, values, scores, 1, head_size, n_keys);
  }

  for (int w = 0; w < WIDTH; w++) share[w] = reciprocal(sum[w]);
  from_lanes(y, acc, count, stride, head_size, share);
  for (i64 i = 0; i < count && lse; i++) {
    float total = ((float *)sum)[i];
    lse[i] = total == 0 ? INFINITY : ((float *)max)[i] + logf(total);
  }
}

// q and y are (T, n_head, head_size). k and v are (n_groups, L - first_key) slots, for the positions from `first_key`
// on. They have one of the formats of cache.h, and strides of their own, in bytes.
// `lse` is (n_head, T), for the log of each softmax's denominator, or NULL. `sinks` is (n_head,), or NULL.
// A window of 0 is none. The sequence is number b of its batch.
void prefill_attention(const float *q, const char *k, i64 k_group_bytes, i64 k_token_bytes, const char *v,
                       i64 v_group_bytes, i64 v_token_bytes, i64 format, float *y, float *lse, const i64 *input_pos,
                       i64 first_key, i64 T, i64 L, i64 n_head, i64 n_groups, i64 head_size, double scale, i64 window,
                       const float *sinks, const Mods *mods, i64 b, i64 threads) {
#pragma omp parallel for num_threads(threads) collapse(2) schedule(UNEVEN)
  for (i64 head = 0; head < n_head; head++)
    for (i64 token = 0; token < T; token += QUERIES) {
      i64 group = head / (n_head / n_groups), first = (token * n_head + head) * head_size;
      i64 count = MIN(QUERIES, T - token);
      Stored keys = {k + group * k_group_bytes, format, k_token_bytes, first_key};
      Stored values = {v + group * v_group_bytes, format, v_token_bytes, first_key};
      Tile tile = tile_of(mods, b, head, input_pos + token, count, L, window);
      tile.start = MAX(tile.start, first_key);  // never read outside k and v
      attend(&tile, q + first, keys, values, y + first, lse ? lse + head * T + token : NULL, count, n_head * head_size,
             head_size, scale, sinks ? sinks + head : NULL);
    }
}

// Adds to sums[j] the weight that key j gets from one head's `count` queries. A weight is known only once its softmax
// has seen every key, so this is a second pass, which makes the scores again:  weight = exp(score - lse).
static void add_weights(const Tile *tile, const float *q, Stored k, const float *lse, float *sums, i64 count,
                        i64 stride, i64 head_size, float scale) {
  PerQuery ALIGNED queries[head_size], scores[KEYS], lses;
  int32_t ALIGNED hidden[KEYS][QUERIES];
  float ALIGNED scratch[KEYS * head_size];
  to_lanes(queries, q, count, stride, head_size, scale);
  for (i64 i = 0; i < QUERIES; i++) ((float *)lses)[i] = i < count ? lse[i] : INFINITY;  // so spare lanes weigh 0

  for (i64 start = tile->start; start < tile->end; start += KEYS) {
    i64 n_keys = MIN(KEYS, tile->end - start);
    find_hidden(hidden, tile, start, n_keys);
    score_tile(scores, tile, queries, k, start, n_keys, head_size, scratch);
    for (i64 j = 0; j < n_keys; j++) {
      floats weights = {0};
      for (int w = 0; w < WIDTH; w++)
        weights += where(((ints *)hidden[j])[w], full(0), exp_lanes(scores[j][w] - lses[w]));
      sums[start + j] += sum_lanes(weights);
    }
  }
}

// The attention that each key receives from T queries. `lse` is what `prefill_attention` gave for them.
// `sums` is (n_head, L), and starts as zeros. A thread takes a whole head, so the result is the same on every run.
void prefill_received(const float *q, const char *k, i64 k_group_bytes, i64 k_token_bytes, i64 format, const float *lse,
                      float *sums, const i64 *input_pos, i64 T, i64 L, i64 n_head, i64 n_groups, i64 head_size,
                      double scale, const Mods *mods, i64 b, i64 threads) {
#pragma omp parallel for num_threads(threads) schedule(UNEVEN)
  for (i64 head = 0; head < n_head; head++)
    for (i64 token = 0; token < T; token += QUERIES) {
      i64 group = head / (n_head / n_groups), count = MIN(QUERIES, T - token);
      Stored keys = {k + group * k_group_bytes, format, k_token_bytes, 0};
      Tile tile = tile_of(mods, b, head, input_pos + token, count, L, 0);
      add_weights(&tile, q + (token * n_head + head) * head_size, keys, lse + head * T + token, sums + head * L, count,
                  n_head * head_size, head_size, scale);
    }
}
