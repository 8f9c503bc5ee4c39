// The gated activation (with silu, SwiGLU), straight from the output of the fused gate and up layer.
//
//     y = f(gate) up        where f(x) is x times a switch that rises from 0 to 1
#include "../simd.h"

enum { SILU, GELU, GELU_TANH, RELU };

// The normal distribution, by formula 7.1.26 of Abramowitz and Stegun for erfc. Its error is under 1e-7.
INLINE floats normal_cdf(floats x) {
  floats z = abs_lanes(x) * 0.70710678f;
  floats t = 1 / (1 + 0.3275911f * z);
  floats series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  floats tail = 0.5f * series * exp_lanes(-z * z);
  return where(x < 0, tail, 1 - tail);
}

INLINE floats activate(i64 kind, floats x) {
  if (kind == SILU) return x * sigmoid(x);
  if (kind == GELU) return x * normal_cdf(x);
  // (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 √(2 / π).
  if (kind == GELU_TANH) return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
  return where(x < 0, full(0), x);
}

// gate_up is (n_rows, 2 * size), and y is (n_rows, size).
void gated_activation(const float *gate_up, float *y, i64 kind, i64 n_rows, i64 size, i64 threads) {
#pragma omp parallel for num_threads(threads) if (n_rows > 1 && n_rows * size > 8192)
  for (i64 row = 0; row < n_rows; row++) {
    const float *gate = gate_up + row * 2 * size, *up = gate + size;
    for (i64 c = 0; c < size; c += LANES)
      store(y + row * size + c, activate(kind, load(gate + c, size - c)) * load(up + c, size - c), size - c);
  }
}

// The derivative of f: the switch, plus x times the switch's own derivative.
INLINE floats slope(i64 kind, floats x) {
  if (kind == RELU) return where(x > 0, full(1), full(0));
  if (kind == GELU) return normal_cdf(x) + x * 0.39894228f * exp_lanes(-0.5f * x * x);
  floats u = x, du = full(1);
  if (kind == GELU_TANH) u = 1.59576912f * (x + 0.044715f * x * x * x), du = 1.59576912f * (1 + 0.134145f * x * x);
  floats on = sigmoid(u);
  return on + x * du * on * (1 - on);
}

// dy is like y, and `gradient` is like gate_up.
void gated_activation_backward(const float *gate_up, const float *dy, float *gradient, i64 kind, i64 n_rows, i64 size,
                               i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < n_rows; row++)
    for (i64 c = 0, first = row * 2 * size; c < size; c += LANES) {
      floats gate = load(gate_up + first + c, size - c), up = load(gate_up + first + size + c, size - c);
      floats d = load(dy + row * size + c, size - c);
      store(gradient + first + c, d * up * slope(kind, gate), size - c);
      store(gradient + first + size + c, d * activate(kind, gate), size - c);
    }
}
