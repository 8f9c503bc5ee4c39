// weight = exp((logit - max) / temperature), or 0 if a filter drops it.
// With the weights laid end to end, take the token at a fraction u of the way.
//
// Top-k and top-p each keep the logits above some threshold. A binary search finds it, so nothing is sorted.
#include "../simd.h"

// Floats as integers in the same order, and back again: the function is its own inverse.
INLINE int32_t in_order(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

INLINE float float_at(i64 rank) { return ((floats)(ints){in_order(rank)})[0]; }

INLINE i64 rank_of(float x) { return in_order(((ints)full(x))[0]); }

// The sum of the weights whose logits reach the threshold. Without weights, how many do.
static float mass_from(float threshold, const float *logits, const float *weights, i64 V) {
  floats sums = {0};
  i64 i = 0;
  for (; i + LANES <= V; i += LANES)
    sums += where(load(logits + i, LANES) >= threshold, weights ? load(weights + i, LANES) : full(1), full(0));
  float sum = sum_lanes(sums);
  for (; i < V; i++) sum += logits[i] < threshold ? 0 : weights ? weights[i] : 1;
  return sum;
}

// The highest threshold, from low to high, that still keeps this much mass.
static float threshold_for(float goal, float low, float high, const float *logits, const float *weights, i64 V) {
  i64 keeps = rank_of(low), fails = rank_of(high) + 1;
  while (fails - keeps > 1) {
    i64 middle = keeps + (fails - keeps) / 2;
    if (mass_from(float_at(middle), logits, weights, V) >= goal) keeps = middle;
    else fails = middle;
  }
  return float_at(keeps);
}

static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

static i64 sample_row(const float *logits, float *weights, i64 V, float temperature, i64 top_k, float top_p,
                      float min_p, double u) {
  floats maxes = full(-INFINITY);
  ints has_nan = {0};
  i64 i = 0;
  for (; i + LANES <= V; i += LANES) {
    floats x = load(logits + i, LANES);
    maxes = where(x > maxes, x, maxes), has_nan |= x != x;
  }
  float max = -INFINITY;
  for (int lane = 0; lane < LANES; lane++) max = MAX(max, maxes[lane]), has_nan[0] |= has_nan[lane];
  for (; i < V; i++) max = MAX(max, logits[i]), has_nan[0] |= logits[i] != logits[i];
  if (has_nan[0] || isinf(max)) return -1;
  if (temperature == 0)
    for (i = 0;; i++)
      if (logits[i] == max) return i;

  for (i = 0; i < V; i += LANES) store(weights + i, exp_lanes((load(logits + i, V - i) - max) / temperature), V - i);
  float threshold = -INFINITY;
  if (0 < top_k && top_k < V) threshold = threshold_for(top_k, threshold, max, logits, 0, V);
  if (top_p < 1) {
    float goal = top_p * mass_from(threshold, logits, weights, V);
    threshold = threshold_for(goal, threshold, max, logits, weights, V);
  }

  double total = 0;
  for (i = 0; i < V; i += LANES) {
    floats weight = load(weights + i, V - i);
    weight = where((load(logits + i, V - i) >= threshold) & (weight >= min_p), weight, full(0));
    store(weights + i, weight, V - i);
    total += sum_lanes(weight);
  }

  // The last kept token whose interval starts at or before the point. Whole vectors are skipped on the way to it.
  double start = 0, point = u * total;
  i64 token = -1;
  for (i = 0; i < V && start <= point; i += LANES) {
    double next = start + sum_lanes(load(weights + i, V - i));
    if (next > point)
      for (i64 j = i; j < MIN(i + LANES, V) && start <= point; start += weights[j++])
        if (weights[j] > 0) token = j;
    start = next;
  }
  return token;
}

// logits and the scratch space `weights` are (B, V). The settings, and the tokens, are (B,).
void sample(const float *logits, float *weights, const float *temperature, const i64 *top_k, const float *top_p,
            const float *min_p, const i64 *seed, const i64 *positions, i64 *tokens, i64 B, i64 V, i64 threads) {
#pragma omp parallel for num_threads(threads) schedule(UNEVEN) if (B > 1)
  for (i64 b = 0; b < B; b++) {
    double u = (mix(mix(seed[b]) + (positions[b] + 1) * 0x9E3779B97F4A7C15) >> 40) * 0x1p-24;
    tokens[b] = sample_row(logits + b * V, weights + b * V, V, temperature[b], top_k[b], top_p[b], min_p[b], u);
  }
}
