// sum = y + scale (x Aᵀ) B, for LoRA that is not merged.
// x is (M, K), A is (R, K), B is (R, N), and y and `sum` are (M, N).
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

// sum[m] = low[m] B, with y[m] added unless y is NULL.
typedef struct {
  const float *low, *B, *y;
  float *sum;
  i64 N, R;
} Expansion;

// For `height` rows from m on, and `width` vectors of columns from c on. `left` of the columns remain.
INLINE void expand(int height, int width, Expansion e, i64 m, i64 c, i64 left) {
  floats sums[TALLEST][COLUMNS] = {0};
  for (i64 r = 0; r < e.R; r++)
    for (int v = 0; v < width; v++) {
      const float *source = e.B + r * e.N + c + v * LANES;
      __builtin_prefetch(source + 2 * COLUMNS * LANES);
      floats b = load(source, left);
      for (int i = 0; i < height; i++) sums[i][v] = multiply_add(full(e.low[(m + i) * e.R + r]), b, sums[i][v]);
    }
  for (int i = 0; i < height; i++)
    for (int v = 0; v < width; v++) {
      i64 place = (m + i) * e.N + c + v * LANES;
      if (e.y) sums[i][v] += load(e.y + place, left);
      store(e.sum + place, sums[i][v], left);
    }
}

INLINE void expand_columns(int height, Expansion e, i64 m, i64 start, i64 end) {
  i64 c = start;
  for (; c + COLUMNS * LANES <= end; c += COLUMNS * LANES) expand(height, COLUMNS, e, m, c, LANES);
  for (; c < end; c += LANES) expand(height, 1, e, m, c, end - c);
}

// All M rows, `stretch` columns at a time. Every thread of a parallel region calls it.
static void expand_all(Expansion e, i64 M, i64 stretch) {
#pragma omp for collapse(2) nowait
  for (i64 c = 0; c < e.N; c += stretch)
    for (i64 m = 0; m < M; m += TALLEST) {
      if (M - m >= TALLEST) expand_columns(TALLEST, e, m, c, MIN(c + stretch, e.N));
      else for (i64 i = m; i < M; i++) expand_columns(1, e, i, c, MIN(c + stretch, e.N));
    }
}

// `low` gets scale x Aᵀ, of (M, R).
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
    expand_all((Expansion){low, B, y, sum, N, R}, M, M <= TALLEST ? COLUMNS * LANES : 1024);
  }
}

// The gradient of a factor is (R, M) times (M, N). That is an expansion too, with the rows and the ranks swapped.
void low_rank_gradient(const float *low, const float *rows, float *gradient, i64 R, i64 N, i64 M, i64 threads) {
#pragma omp parallel num_threads(threads)
  expand_all((Expansion){low, rows, NULL, gradient, N, M}, R, COLUMNS * LANES);
}
