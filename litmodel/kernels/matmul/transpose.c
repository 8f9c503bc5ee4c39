// Wᵀ, from any format, as fp32 or bf16. The backward pass is dx = dy W, which is matmul.c's product with Wᵀ for W.
#include "formats.h"

// The weights of row n from k on. Past the last row, they are zero.
INLINE floats weights_at(int format, Weights w, i64 n, i64 k, i64 n_groups, i64 group) {
  if (n >= w.N) return full(0);
  floats values = widen(format, w.codes + n * n_bytes(format, w.K) + n_bytes(format, k), w.K - k);
  return scaled(format, values, group_scaling(format, w.scales + n * n_groups * scale_bytes(format), group));
}

INLINE words round_to_bf16(floats x) { return ((words)x + 0x7fff + ((words)x >> 16 & 1)) >> 16; }

// The rows of W from n on, as many as fill one vector of the result.
INLINE void transpose_rows(int format, Weights w, i64 n, int is_narrow, char *result) {
  i64 n_groups = count_groups(w), size = is_narrow ? 2 : 4, n_left = (w.N - n) * size;
  for (i64 k = 0; k < w.K; k += LANES) {
    floats square[LANES];
    i64 group = k / w.group_size;
    for (int i = 0; i < LANES; i++) {
      square[i] = weights_at(format, w, n + (is_narrow ? 2 * i : i), k, n_groups, group);
      if (!is_narrow) continue;
      floats next = weights_at(format, w, n + 2 * i + 1, k, n_groups, group);  // two rows share a lane
      square[i] = (floats)(round_to_bf16(square[i]) | round_to_bf16(next) << 16);
    }
    transpose(square);
    for (i64 i = 0; i < MIN(LANES, w.K - k); i++) {
      char *target = result + ((k + i) * w.N + n) * size;
      if (n_left >= 4 * LANES) *(floats *)target = square[i];
      else memcpy(target, square + i, n_left);
    }
  }
}

// W is (N, K), and `result` is (K, N): bf16 if `is_narrow`, and otherwise fp32.
void transpose_weights(const char *codes, const char *scales, char *result, i64 is_narrow, i64 format, i64 group_size,
                       i64 N, i64 K, i64 threads) {
  Weights w = {codes, scales, format, N, K, group_size};
#pragma omp parallel for num_threads(threads)
  for (i64 n = 0; n < N; n += is_narrow ? 2 * LANES : LANES) {
    // The usual formats get loops of their own.
    if (format == BF16 && is_narrow) transpose_rows(BF16, w, n, 1, result);
    else if (format == INT4 && is_narrow) transpose_rows(INT4, w, n, 1, result);
    else transpose_rows(format, w, n, is_narrow, result);
  }
}
