// RMSNorm, with the residual add that comes before it.
//
//     s = x + change        y = s / sqrt(mean(s²) + eps) * w        w is the weight, or 1 + the weight
#include "../simd.h"

// All are (n_rows, size). Without a `change`, s is x, and `residual` is not written.
void rms_norm(const float *x, const float *change, const float *weight, float *residual, float *y, i64 n_rows, i64 size,
              double eps, i64 plus_one, i64 threads) {
#pragma omp parallel for num_threads(threads) if (n_rows * size > 16384)
  for (i64 row = 0; row < n_rows; row++) {
    i64 first = row * size;
    floats squares = {0};
    for (i64 c = 0; c < size; c += LANES) {
      floats s = load(x + first + c, size - c);
      if (change) {
        s += load(change + first + c, size - c);
        store(residual + first + c, s, size - c);
      }
      squares += s * s;
    }

    const float *s = (change ? residual : x) + first;
    float scale = 1 / sqrtf(sum_lanes(squares) / size + (float)eps);
    for (i64 c = 0; c < size; c += LANES) {
      floats w = load(weight + c, size - c) + (float)plus_one;
      store(y + first + c, load(s + c, size - c) * scale * w, size - c);
    }
  }
}

// With r = 1 / sqrt(mean(s²) + eps) and g = dy w,  ds = r (g - s r² mean(g s)).
// `d_residual` is the gradient that reaches s by way of the stream, or NULL. It is added in.
void rms_norm_backward(const float *s, const float *weight, const float *dy, const float *d_residual, float *ds,
                       i64 n_rows, i64 size, double eps, i64 plus_one, i64 threads) {
#pragma omp parallel for num_threads(threads) if (n_rows * size > 16384)
  for (i64 row = 0; row < n_rows; row++) {
    i64 first = row * size;
    floats squares = {0}, products = {0};
    for (i64 c = 0; c < size; c += LANES) {
      floats own = load(s + first + c, size - c), w = load(weight + c, size - c) + (float)plus_one;
      squares += own * own;
      products += own * load(dy + first + c, size - c) * w;
    }

    float r = 1 / sqrtf(sum_lanes(squares) / size + (float)eps), pull = r * r * sum_lanes(products) / size;
    for (i64 c = 0; c < size; c += LANES) {
      floats g = load(dy + first + c, size - c) * (load(weight + c, size - c) + (float)plus_one);
      floats gradient = r * (g - load(s + first + c, size - c) * pull);
      if (d_residual) gradient += load(d_residual + first + c, size - c);
      store(ds + first + c, gradient, size - c);
    }
  }
}
