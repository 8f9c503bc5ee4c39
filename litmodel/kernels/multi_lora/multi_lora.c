// y[n] += (x[n] Aᵀ) B, with only those rows of A and B that belong to token n's adapter. See layers/multi_lora.py.
#include "../simd.h"

#define RANKS 4  // taken at once, so that x and y are read less often

// x is (N, K), y (N, size), A (n_ranks, K) and B (n_ranks, size). `table` has each id's first row and its rank.
void add_lora(float *y, const float *x, const float *A, const float *B, const i64 *table, const i64 *adapter_ids, i64 N,
              i64 K, i64 size, i64 n_ids, i64 n_ranks, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 n = 0; n < N; n++) {
    i64 id = adapter_ids[n];
    if (id < 0 || id >= n_ids) continue;
    i64 first = MAX(table[2 * id], 0), end = MIN(first + table[2 * id + 1], n_ranks);
    for (i64 r = first; r < end; r += RANKS) {
      i64 rows[RANKS];  // past the end, the last row is repeated, and counts for nothing
      for (int i = 0; i < RANKS; i++) rows[i] = MIN(r + i, end - 1);

      floats sums[RANKS] = {0};
      for (i64 k = 0; k < K; k += LANES)
        for (int i = 0; i < RANKS; i++) sums[i] += load(x + n * K + k, K - k) * load(A + rows[i] * K + k, K - k);
      float low[RANKS];
      for (int i = 0; i < RANKS; i++) low[i] = r + i < end ? sum_lanes(sums[i]) : 0;

      for (i64 c = 0; c < size; c += LANES) {
        floats out = load(y + n * size + c, size - c);
        for (int i = 0; i < RANKS; i++) out += low[i] * load(B + rows[i] * size + c, size - c);
        store(y + n * size + c, out, size - c);
      }
    }
  }
}
