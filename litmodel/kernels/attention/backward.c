// The backward pass of prefill.c, for a whole sequence with no cache. prefill_backward.py has the formulas.
//
// A thread takes a whole head, and every head has its own dk and dv. So no two threads add to one number, and the
// result is the same on every run.
#include "tiles.h"

#ifndef N_LOADS  // how many reads of trained tensors `score_mod` makes
#define N_LOADS 0
#else
// Add a tile's gradients for one such read to its tensor's. Those that go to one place are summed first.
INLINE void add_gradient(const Tile *tile, int load, PerQuery *d, const PerQuery *scores, i64 count, i64 start,
                         i64 n_keys) {
  for (i64 j = 1; j < n_keys && !BY_KEY[load]; j++)
    for (int w = 0; w < WIDTH; w++) d[0][w] += d[j][w];
  for (i64 j = 0; j < (BY_KEY[load] ? n_keys : 1); j++) {
    if (BY_QUERY[load]) {
      for (int i = 0; i < count; i++)
        *gradient_of(tile->mods, at(tile, i, start + j), ((float *)scores[j])[i], load) += ((float *)d[j])[i];
    } else {
      for (int w = 1; w < WIDTH; w++) d[j][0] += d[j][w];
      *gradient_of(tile->mods, at(tile, 0, start + j), 0, load) += sum_lanes(d[j][0]);
    }
  }
}
#endif

// One head's `count` queries, which lie `stride` apart in q, dy and dq. A row of dk or dv is n_blocks PerQuerys long.
static void attend_backward(const Tile *tile, const float *q, Matrix k, Matrix v, const float *dy, const float *lse,
                            const float *delta, float *dq, PerQuery *dk, PerQuery *dv, i64 n_blocks, i64 count,
                            i64 stride, i64 head_size, float scale) {
  // For dq a query has a lane. For dk and dv, which sum over the queries, a channel has one.
  PerQuery ALIGNED queries[head_size], d_outputs[head_size], d_queries[head_size], lses, deltas;
  PerQuery ALIGNED q_rows[QUERIES][n_blocks], dy_rows[QUERIES][n_blocks];
  PerQuery ALIGNED scores[KEYS], p[KEYS], ds[KEYS], d_loads[N_LOADS + 1][KEYS];
  int32_t ALIGNED hidden[KEYS][QUERIES], is_spare[QUERIES];
  to_lanes(queries, q, count, stride, head_size, scale);
  to_lanes(d_outputs, dy, count, stride, head_size, 1);
  to_lanes(&lses, lse, count, 1, 1, 1);
  to_lanes(&deltas, delta, count, 1, 1, 1);
  memset(d_queries, 0, sizeof d_queries);
  for (i64 i = 0; i < QUERIES; i++) is_spare[i] = -(i >= count);
  for (i64 i = 0; i < count; i++)
    for (i64 c = 0; c < n_blocks * QUERIES; c += LANES) {
      i64 left = MAX(head_size - c, 0);
      store((float *)q_rows[i] + c, load(q + i * stride + c, left) * scale, LANES);
      store((float *)dy_rows[i] + c, load(dy + i * stride + c, left), LANES);
    }

  for (i64 start = tile->start; start < tile->end; start += KEYS) {
    i64 n_keys = MIN(KEYS, tile->end - start);
    if (!find_hidden(hidden, tile, start, n_keys)) continue;
    memset(scores, 0, sizeof scores);
    memset(ds, 0, sizeof ds);
    add_product(scores, 1, from_row(k, start), queries, 1, n_keys, head_size);
    add_product(ds, 1, from_row(v, start), d_outputs, 1, n_keys, head_size);  // so far, it is dp
    modify_scores(p, scores, tile, start, n_keys);

    for (i64 j = 0; j < n_keys; j++) {
      for (int w = 0; w < WIDTH; w++) {
        p[j][w] = exp_lanes(p[j][w] - lses[w]);
        ds[j][w] = p[j][w] * (ds[j][w] - deltas[w]);
      }
      float *d = (float *)ds[j];
      EACH_LANE for (int i = 0; i < QUERIES; i++)
        d[i] = score_gradient(tile->mods, at(tile, i, start + j), ((float *)scores[j])[i], d[i],
                              (float *)d_loads[0][j] + i, KEYS * QUERIES);
      for (int w = 0; w < WIDTH; w++) {  // where a key is hidden, the mod may have made anything, even NaN
        ints is_hidden = ((ints *)hidden[j])[w] | ((ints *)is_spare)[w];
        p[j][w] = where(is_hidden, full(0), p[j][w]);
        ds[j][w] = where(is_hidden, full(0), ds[j][w]);
        for (int load = 0; load < N_LOADS; load++) d_loads[load][j][w] = where(is_hidden, full(0), d_loads[load][j][w]);
      }
    }
#if N_LOADS
#pragma GCC unroll 16
    for (int load = 0; load < N_LOADS; load++) add_gradient(tile, load, d_loads[load], scores, count, start, n_keys);
#endif

    add_product(d_queries, 1, transposed(from_row(k, start)), ds, 1, head_size, n_keys);
    for (i64 block = 0; block < n_blocks; block++) {
      i64 first = start * n_blocks + block;
      add_product(dk + first, n_blocks, (Matrix){(float *)ds, QUERIES, 1}, q_rows[0] + block, n_blocks, n_keys, count);
      add_product(dv + first, n_blocks, (Matrix){(float *)p, QUERIES, 1}, dy_rows[0] + block, n_blocks, n_keys, count);
    }
  }

  PerQuery scales;
  for (int w = 0; w < WIDTH; w++) scales[w] = full(scale);
  from_lanes(dq, d_queries, count, stride, head_size, scales);
}

// The arguments are as for `prefill_attention`, with L = T. dy and dq are like q, and `delta` is like `lse`.
// dk and dv are (n_head, T, padded) and start as zeros, where `padded` is head_size rounded up to a multiple of 64.
void attention_backward(const float *q, const float *k, i64 k_group_stride, i64 k_token_stride, const float *v,
                        i64 v_group_stride, i64 v_token_stride, const float *dy, const float *lse, const float *delta,
                        float *dq, float *dk, float *dv, i64 padded, const i64 *input_pos, i64 T, i64 n_head,
                        i64 n_groups, i64 head_size, double scale, i64 window, const Mods *mods, i64 b, i64 threads) {
#pragma omp parallel for num_threads(threads) schedule(UNEVEN)
  for (i64 head = 0; head < n_head; head++)
    for (i64 token = 0; token < T; token += QUERIES) {
      i64 group = head / (n_head / n_groups), first = (token * n_head + head) * head_size;
      i64 count = MIN(QUERIES, T - token), row = head * T + token;
      Matrix keys = {k + group * k_group_stride, k_token_stride, 1};
      Matrix values = {v + group * v_group_stride, v_token_stride, 1};
      Tile tile = tile_of(mods, b, head, input_pos + token, count, T, window);
      attend_backward(&tile, q + first, keys, values, dy + first, lse + row, delta + row, dq + first,
                      (PerQuery *)(dk + head * T * padded), (PerQuery *)(dv + head * T * padded), padded / QUERIES,
                      count, n_head * head_size, head_size, scale);
    }
}
