// Rotate q and k, and put k and v in the cache.
//
//     (x1, x2) -> (x1 cos - x2 sin, x2 cos + x1 sin)        for each pair of channels; any others are copied
//
// A pair goes in as channels (i, i + pairs) or, if interleaved, as (2i, 2i + 1). It always comes out as (i, i + pairs).
// The compiler turns these plain loops into vector instructions.
#include "../cache.h"

INLINE void rotate(const float *restrict x, float *restrict y, const float *cos, const float *sin, i64 pairs,
                   i64 interleaved, i64 head_size) {
  for (i64 i = 0; i < pairs; i++) {
    float x1 = interleaved ? x[2 * i] : x[i];
    float x2 = interleaved ? x[2 * i + 1] : x[i + pairs];
    y[i] = x1 * cos[i] - x2 * sin[i];
    y[i + pairs] = x2 * cos[i] + x1 * sin[i];
  }
  for (i64 c = 2 * pairs; c < head_size; c++) y[c] = x[c];
}

// q is (N, n_head, head_size), and k and v are (N, n_groups, head_size), each with its own stride between tokens.
// k_out and v_out are a cache of (n_rows, n_groups, row_length, head_size), in which a token goes to its row and offset.
// It has one of the formats of cache.h, and its rows start `row_bytes` apart.
// With no `rows` there is no cache: k_out has a row of length 1 for each token, and v is left where it is.
void rotate_and_cache(const float *q, i64 q_stride, const float *k, i64 k_stride, const float *v, i64 v_stride,
                      const float *cos, const float *sin, i64 pairs, i64 interleaved, float *q_out, char *k_out,
                      char *v_out, const i64 *rows, const i64 *offsets, i64 format, i64 row_bytes, i64 n_rows,
                      i64 row_length, i64 N, i64 n_head, i64 n_groups, i64 head_size, i64 threads) {
#pragma omp parallel for num_threads(threads) if (N > 8)
  for (i64 token = 0; token < N; token++) {
    const float *own_cos = cos + token * pairs, *own_sin = sin + token * pairs;
    for (i64 head = 0; head < n_head; head++) {
      float *target = q_out + (token * n_head + head) * head_size;
      rotate(q + token * q_stride + head * head_size, target, own_cos, own_sin, pairs, interleaved, head_size);
    }

    i64 row = rows ? rows[token] : token, offset = rows ? offsets[token] : 0;
    if (row < 0 || row >= n_rows || offset < 0 || offset >= row_length) continue;  // never write outside the cache
    for (i64 head = 0; head < n_groups; head++) {
      i64 slot = row * row_bytes + (head * row_length + offset) * slot_bytes(format, head_size);
      float key[head_size];
      rotate(k + token * k_stride + head * head_size, key, own_cos, own_sin, pairs, interleaved, head_size);
      write_slot(format, k_out + slot, key, head_size);
      if (rows) write_slot(format, v_out + slot, v + token * v_stride + head * head_size, head_size);
    }
  }
}
