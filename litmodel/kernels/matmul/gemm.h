// The matmul for many rows of x, where arithmetic sets the pace. matmul.c includes this file.
//
// x is transposed, so that a vector holds one input of LANES rows. One weight times that vector then adds to LANES
// outputs, and no vector ever has to be summed across:
//
//     sums[n] += W[n, k] * xᵀ[k, m : m + LANES]        for each k, with all the sums of a tile in registers

#define GEMM_N (LANES == 16 ? 12 : 6)  // rows of W in a tile. With two vectors of x, the sums nearly fill the registers
#define GEMM_M (2 * LANES)             // rows of x in a tile
#define PAD 16  // after each row of a panel. Rows a power of two apart would compete for the same place in the cache

// Block b holds the rows from b * GEMM_M on, as (K, GEMM_M). Rows past the last are zero.
static void transpose_block(const float *x, i64 M, i64 K, i64 b, float *transposed) {
  float *block = transposed + b * GEMM_M * K;
  i64 height = MIN(GEMM_M, M - b * GEMM_M);
  if (height < GEMM_M) memset(block, 0, 4 * GEMM_M * K);
  for (i64 first = 0; first < K; first += 16)  // a cache line of each row at a time
    for (i64 m = 0; m < height; m++)
      for (i64 k = first; k < MIN(first + 16, K); k++) block[k * GEMM_M + m] = x[(b * GEMM_M + m) * K + k];
}

// One tile: `n_vectors` of x's rows against a panel of W's. Meanwhile, memory is asked for the weights at `next`.
INLINE void gemm_tile(int n_vectors, const float *block, const float *panel, i64 K, const char *next, i64 bytes_a_step,
                      float out[GEMM_N][GEMM_M]) {
  floats sums[GEMM_N][2] = {0};
  for (i64 k = 0; k < K; k++) {
    __builtin_prefetch(next + k * bytes_a_step, 0, 2);
    floats inputs[2];
    for (int v = 0; v < n_vectors; v++) inputs[v] = load(block + k * GEMM_M + v * LANES, LANES);
    for (int n = 0; n < GEMM_N; n++)
      for (int v = 0; v < n_vectors; v++) sums[n][v] += panel[n * (K + PAD) + k] * inputs[v];
  }
  for (int n = 0; n < GEMM_N; n++)
    for (int v = 0; v < n_vectors; v++) store(out[n] + v * LANES, sums[n][v], LANES);
}

// Outputs start to end. A panel that hangs over the edge repeats the last row of W.
static void gemm_rows(Weights w, i64 start, i64 end, const float *transposed, i64 M, float *panel, float *y) {
  i64 K = w.K;
  for (i64 n = start; n < end; n += GEMM_N) {
    i64 width = MIN(GEMM_N, end - n);
    for (i64 j = 0; j < GEMM_N; j++) widen_row(w, n + MIN(j, width - 1), panel + j * (K + PAD));
    for (i64 m = 0; m < M; m += GEMM_M) {
      float out[GEMM_N][GEMM_M];
      const char *next = row_of(w, n + GEMM_N);
      i64 bytes_a_step = m == 0 ? n_bytes(w.format, GEMM_N) : 0;
      if (M - m > LANES)
        gemm_tile(2, transposed + m * K, panel, K, next, bytes_a_step, out);
      else
        gemm_tile(1, transposed + m * K, panel, K, next, bytes_a_step, out);
      for (i64 i = 0; i < MIN(GEMM_M, M - m); i++)
        for (i64 j = 0; j < width; j++) y[(m + i) * w.N + n + j] = out[j][i];
    }
  }
}
