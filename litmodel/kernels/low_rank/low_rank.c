// sum = y + scale (x Aᵀ) B, for LoRA that is not merged. x is (M, K), A is (R, K), B is (R, N), and y and `sum` are (M, N).
//
// Each output is summed in one order, however many rows there are. So a row's result does not depend on its batch.
#include "../simd.h"

#define RANKS 4    // rows of A at a time
#define TALLEST 4  // rows of x
#define COLUMNS (REGISTERS == 32 ? 4 : 2)  // vectors of y

// low[m, r] = scale x[m] · A[r], for `height` rows of x, and the rows of A from r on.
INLINE void shrink(int height, const float *x, const float *A, float *low, float scale, i64 r, i64 K, i64 R) {
  floats sums[TALLEST][RANKS] = {0};
  for (i64 k = 0; k < K; k += LANES)
    for (int i = 0; i < RANKS; i++) {
      floats a = load(A + MIN(r + i, R - 1) * K + k, K - k);  // past the end, the last row is repeated
      for (int m = 0; m < height; m++) sums[m][i] = multiply_add(a, load(x + m * K + k, K - k), sums[m][i]);
    }
  for (int m = 0; m < height; m++) {
    quad dots = sum_each(sums[m][0], sums[m][1], sums[m][2], sums[m][3]) * scale;
    for (int i = 0; i < RANKS && r + i < R; i++) low[m * R + r + i] = dots[i];
  }
}

// sum[m] = y[m] + low[m] B, for `height` rows, and `width` vectors of columns. `left` of the columns remain.
INLINE void expand(int height, int width, const float *low, const float *B, const float *y, float *sum, i64 left,
                   i64 N, i64 R) {
  floats sums[TALLEST][COLUMNS] = {0};
  for (i64 r = 0; r < R; r++)
    for (int v = 0; v < width; v++) {
      floats b = load(B + r * N + v * LANES, left);
      if (height == 1) __builtin_prefetch(B + r * N + v * LANES + 2 * COLUMNS * LANES);
      for (int m = 0; m < height; m++) sums[m][v] = multiply_add(full(low[m * R + r]), b, sums[m][v]);
    }
  for (int m = 0; m < height; m++)
    for (int v = 0; v < width; v++) store(sum + m * N + v * LANES, load(y + m * N + v * LANES, left) + sums[m][v], left);
}

INLINE void expand_columns(int height, const float *low, const float *B, const float *y, float *sum, i64 start, i64 end,
                           i64 N, i64 R) {
  i64 c = start;
  for (; c + COLUMNS * LANES <= end; c += COLUMNS * LANES) expand(height, COLUMNS, low, B + c, y + c, sum + c, LANES, N, R);
  for (; c < end; c += LANES) expand(height, 1, low, B + c, y + c, sum + c, end - c, N, R);
}

// `low` has room for (M, R).
void add_low_rank(const float *y, const float *x, const float *A, const float *B, float *low, float *sum, double scale,
                  i64 M, i64 K, i64 N, i64 R, i64 threads) {
#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(2)
    for (i64 m = 0; m < M; m += TALLEST)
      for (i64 r = 0; r < R; r += RANKS) {
        if (M - m >= TALLEST) shrink(TALLEST, x + m * K, A, low + m * R, scale, r, K, R);
        else for (i64 i = m; i < M; i++) shrink(1, x + i * K, A, low + i * R, scale, r, K, R);
      }
#pragma omp for collapse(2) nowait
    for (i64 c = 0; c < N; c += 256)
      for (i64 m = 0; m < M; m += TALLEST) {
        i64 end = MIN(c + 256, N);
        if (M - m >= TALLEST) expand_columns(TALLEST, low + m * R, B, y + m * N, sum + m * N, c, end, N, R);
        else for (i64 i = m; i < M; i++) expand_columns(1, low + i * R, B, y + i * N, sum + i * N, c, end, N, R);
      }
  }
}
