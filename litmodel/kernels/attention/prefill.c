// Attention for the many queries of one sequence.
//
//     y = Σ_j softmax_j(score_mod(q · k_j * scale)) v_j        over  p - window < j <= p,  where mask_mod keeps j
//
// This is flash attention (see flash.py), on the tiles of tiles.h.
#include "tiles.h"

// One head's `count` queries, which lie `stride` apart in q and in y. k and v are (L, head_size).
static void attend(const Tile *tile, const float *q, Matrix k, Matrix v, float *y, float *lse, i64 count, i64 stride,
                   i64 head_size, float scale, const float *sink) {
  PerQuery ALIGNED queries[head_size], acc[head_size], scores[KEYS], max, sum;
  int32_t ALIGNED hidden[KEYS][QUERIES];
  to_lanes(queries, q, count, stride, head_size, scale);
  memset(acc, 0, sizeof acc);
  for (int w = 0; w < WIDTH; w++) {  // a sink is a first key, with a score of its own and a value of zero
    max[w] = full(sink ? MAX(*sink, -1e30f) : -1e30f);
    sum[w] = full(sink ? 1 : 0);
  }

  for (i64 start = tile->start; start < tile->end; start += KEYS) {
    i64 n_keys = MIN(KEYS, tile->end - start);
    if (!find_hidden(hidden, tile, start, n_keys)) continue;
    memset(scores, 0, sizeof scores);
    add_product(scores, 1, from_row(k, start), queries, 1, n_keys, head_size);
    if (HAS_SCORE_MOD) modify_scores(scores, scores, tile, start, n_keys);

    for (int w = 0; w < WIDTH; w++) {
      floats new_max = max[w];
      for (i64 j = 0; j < n_keys; j++) {
        floats score = scores[j][w] = where(((ints *)hidden[j])[w], full(-INFINITY), scores[j][w]);
        new_max = where(score > new_max, score, new_max);
      }
      floats rescale = exp_lanes(max[w] - new_max);  // what came before was weighed against the old maximum
      floats new_sum = sum[w] * rescale;
      for (i64 j = 0; j < n_keys; j++) {
        scores[j][w] = exp_lanes(scores[j][w] - new_max);
        new_sum += scores[j][w];
      }
      for (i64 c = 0; c < head_size; c++) acc[c][w] *= rescale;
      max[w] = new_max, sum[w] = new_sum;
    }
    add_product(acc, 1, transposed(from_row(v, start)), scores, 1, head_size, n_keys);
  }

  for (i64 i = 0; i < count; i++) {
    float total = ((float *)sum)[i], share = total == 0 ? 0 : 1 / total;  // with no key, a query gets zeros
    for (i64 c = 0; c < head_size; c++) y[i * stride + c] = ((float *)acc[c])[i] * share;
    if (lse) lse[i] = total == 0 ? INFINITY : ((float *)max)[i] + logf(total);
  }
}

// q and y are (T, n_head, head_size). k and v are (n_groups, L, head_size), each with strides of its own.
// `lse` is (n_head, T), for the log of each softmax's denominator, or NULL. `sinks` is (n_head,), or NULL.
// A window of 0 is none. The sequence is number b of its batch.
void prefill_attention(const float *q, const float *k, i64 k_group_stride, i64 k_token_stride, const float *v,
                       i64 v_group_stride, i64 v_token_stride, float *y, float *lse, const i64 *input_pos, i64 T, i64 L,
                       i64 n_head, i64 n_groups, i64 head_size, double scale, i64 window, const float *sinks,
                       const Mods *mods, i64 b, i64 threads) {
#pragma omp parallel for num_threads(threads) collapse(2) schedule(UNEVEN)
  for (i64 head = 0; head < n_head; head++)
    for (i64 token = 0; token < T; token += QUERIES) {
      i64 group = head / (n_head / n_groups), first = (token * n_head + head) * head_size;
      i64 count = MIN(QUERIES, T - token);
      Matrix keys = {k + group * k_group_stride, k_token_stride, 1};
      Matrix values = {v + group * v_group_stride, v_token_stride, 1};
      Tile tile = tile_of(mods, b, head, input_pos + token, count, L, window);
      attend(&tile, q + first, keys, values, y + first, lse ? lse + head * T + token : NULL, count, n_head * head_size,
             head_size, scale, sinks ? sinks + head : NULL);
    }
}
