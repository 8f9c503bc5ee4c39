// Attention for the many queries of one sequence.
//
//     y = Σ_j softmax_j(cap(q · k_j * scale)) v_j        over  p - window < j <= p
//
// This is flash attention (see flash.py) with a query in each lane of a vector. So the online softmax works lane by
// lane, and the keys and values are read where they lie, a number at a time.
#include "../simd.h"

#define WIDTH (LANES == 8 ? 2 : 4)  // vectors of queries. AVX2 has only 16 registers
#define QUERIES (WIDTH * LANES)
#define KEYS 48
#define ROWS 6  // of a matmul, whose sums are kept in registers
#define ALIGNED __attribute__((aligned(64)))

typedef floats PerQuery[WIDTH];  // one number for each query of a tile

typedef struct {
  const float *data;
  i64 row_stride, column_stride;
} Matrix;

// out[r] += Σ_c a[r, c] b[c]. A block of rows that hangs over the end repeats the last one.
INLINE void add_product(PerQuery *out, Matrix a, const PerQuery *b, i64 n_rows, i64 n_columns) {
  for (i64 first = 0; first < n_rows; first += ROWS) {
    const float *rows[ROWS];
    for (int r = 0; r < ROWS; r++) rows[r] = a.data + MIN(first + r, n_rows - 1) * a.row_stride;
    floats sums[ROWS][WIDTH] = {0};
    for (i64 c = 0; c < n_columns; c++)
      for (int r = 0; r < ROWS; r++)
        for (int w = 0; w < WIDTH; w++) sums[r][w] += rows[r][c * a.column_stride] * b[c][w];
    for (int r = 0; r < ROWS; r++)
      for (int w = 0; w < WIDTH; w++)
        if (first + r < n_rows) out[first + r][w] += sums[r][w];
  }
}

// One head's `count` queries, which lie `stride` apart in q and in y. k and v are (L, head_size).
static void attend(const float *q, Matrix k, Matrix v, float *y, const i64 *input_pos, i64 count, i64 stride, i64 L,
                   i64 head_size, float scale, int32_t window, float softcap, const float *sink) {
  PerQuery ALIGNED queries[head_size], acc[head_size], scores[KEYS], max, sum;
  ints position[WIDTH];
  i64 start = L, end = 0;  // the keys that any of these queries can see
  for (i64 i = 0; i < QUERIES; i++) {
    i64 token = MIN(i, count - 1), p = input_pos[token];  // spare lanes repeat the last query
    for (i64 c = 0; c < head_size; c++) ((float *)queries[c])[i] = q[token * stride + c] * scale;
    ((int32_t *)position)[i] = p;
    start = MIN(start, MAX(p - window + 1, 0));
    end = MAX(end, MIN(p + 1, L));
  }
  memset(acc, 0, sizeof acc);
  for (int w = 0; w < WIDTH; w++) {  // a sink is a first key, with a score of its own and a value of zero
    max[w] = full(sink ? MAX(*sink, -1e30f) : -1e30f);
    sum[w] = full(sink ? 1 : 0);
  }

  for (; start < end; start += KEYS) {
    i64 n_keys = MIN(KEYS, end - start);
    memset(scores, 0, sizeof scores);
    add_product(scores, (Matrix){k.data + start * k.row_stride, k.row_stride, 1}, queries, n_keys, head_size);

    for (int w = 0; w < WIDTH; w++) {
      floats new_max = max[w];
      for (i64 j = 0; j < n_keys; j++) {
        floats score = softcap ? soft_cap(scores[j][w], softcap) : scores[j][w];
        ints distance = position[w] - (int32_t)(start + j);
        scores[j][w] = score = where((distance < 0) | (distance >= window), full(-INFINITY), score);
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
    add_product(acc, (Matrix){v.data + start * v.row_stride, 1, v.row_stride}, scores, head_size, n_keys);  // vᵀ
  }

  for (i64 i = 0; i < count; i++) {
    float total = ((float *)sum)[i], share = total == 0 ? 0 : 1 / total;  // with no key, a query gets zeros
    for (i64 c = 0; c < head_size; c++) y[i * stride + c] = ((float *)acc[c])[i] * share;
  }
}

// q and y are (T, n_head, head_size). k and v are (n_groups, L, head_size), each with strides of its own.
// A window or a softcap of 0 is none. `sinks` is (n_head,), or NULL.
void prefill_attention(const float *q, const float *k, i64 k_group_stride, i64 k_token_stride, const float *v,
                       i64 v_group_stride, i64 v_token_stride, float *y, const i64 *input_pos, i64 T, i64 L, i64 n_head,
                       i64 n_groups, i64 head_size, double scale, i64 window, double softcap, const float *sinks,
                       i64 threads) {
  window = window ? MIN(window, INT32_MAX) : INT32_MAX;
#pragma omp parallel for num_threads(threads) collapse(2) schedule(UNEVEN)
  for (i64 head = 0; head < n_head; head++)
    for (i64 token = 0; token < T; token += QUERIES) {
      i64 group = head / (n_head / n_groups), first = (token * n_head + head) * head_size;
      Matrix keys = {k + group * k_group_stride, k_token_stride, 1};
      Matrix values = {v + group * v_group_stride, v_token_stride, 1};
      attend(q + first, keys, values, y + first, input_pos + token, MIN(QUERIES, T - token), n_head * head_size, L,
             head_size, scale, window, softcap, sinks ? sinks + head : NULL);
    }
}
