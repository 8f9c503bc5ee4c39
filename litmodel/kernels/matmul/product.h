// What dots.h and nibbles.h share.
#pragma once
#include "formats.h"

#define MOST_ROWS 256  // of x at a time
#define FEW_ROWS 2     // up to this many, the time is that of reading W. With more, it is that of the arithmetic

// y = x Wᵀ + bias, for up to MOST_ROWS rows.
typedef struct {
  Weights w;
  i64 M;
  void *inputs;  // x, as the kernel has prepared it
  const float *bias;
  float *y;
  int rounds;  // whether x is rounded
} Product;

// Copy up to `most` of the `count` inputs at x, with zeros after them up to a multiple of 64. Returns that length.
INLINE i64 copy_padded(const float *x, i64 count, i64 most, float *copy) {
  i64 length = MIN(most, (count + 63) / 64 * 64);
  for (i64 k = 0; k < length; k += LANES) store(copy + k, k < count ? load(x + k, count - k) : full(0), LANES);
  return length;
}

// Round x to integers, of which the largest is `top`. Returns the step: what the integer 1 stands for.
INLINE float to_integers(const float *x, i64 length, float top, int32_t *integers) {
  // Without their signs, floats are in the order of their bits, and NaN comes last. So a NaN reaches the result.
  uint32_t largest_bits = bits_of(1e-30f);  // it is divided by, and so must not be 0
  for (i64 k = 0; k < length; k++) largest_bits = MAX(largest_bits, bits_of(fabsf(x[k])));
  float largest;
  memcpy(&largest, &largest_bits, 4);
  for (i64 k = 0; k < length; k += LANES) *(ints *)(integers + k) = to_ints(load(x + k, LANES) * (top / largest));
  return largest / top;
}
