// The cross-entropy of each row of logits, and its gradient g in their place. head_loss.py does the matmuls.
//
//     loss = log Σ exp(z) - z[target]        g = softmax(z) - onehot(target)
#include "../simd.h"

// `logits` is (n_rows, size). If `lift` is not 0, they become lift * g.
void cross_entropy(float *logits, const i64 *targets, float *losses, double lift, i64 n_rows, i64 size, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < n_rows; row++) {
    float *z = logits + row * size;
    float chosen = z[targets[row]];

    floats max = full(-INFINITY), sums = {0};
    for (i64 c = 0; c < size; c += LANES) max = larger(where(lanes_below(size - c), load(z + c, size - c), max), max);
    max = largest_lane(max);
    for (i64 c = 0; c < size; c += LANES) {
      floats weights = where(lanes_below(size - c), exp_lanes(load(z + c, size - c) - max), full(0));
      if (lift) store(z + c, weights, size - c);
      sums += weights;
    }
    float sum = sum_lanes(sums);
    losses[row] = max[0] - chosen + logf(sum);

    for (i64 c = 0; c < size && lift; c += LANES) store(z + c, load(z + c, size - c) * ((float)lift / sum), size - c);
    if (lift) z[targets[row]] -= lift;
  }
}
