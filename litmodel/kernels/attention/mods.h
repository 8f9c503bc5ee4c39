// What the kernels know of `score_mod` and `mask_mod`.
//
// For a model that has them, expressions/printing.py writes these functions, and a kernel is compiled again with
// them in place. They are plain C for one score. The kernels call them in loops that the compiler turns into vectors.
#pragma once
#include "../simd.h"

#ifndef HAS_SCORE_MOD
#define HAS_SCORE_MOD 0
#define HAS_MASK_MOD 0
#endif

// Put before such a loop. Its turns are independent, and to unroll it would only hide that from the compiler.
#ifdef __clang__
#define EACH_LANE _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define EACH_LANE _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

typedef struct Mods Mods;  // the tensors and the numbers that they read

typedef struct {
  int32_t b, h, q_idx, kv_idx;
} At;

#if !HAS_SCORE_MOD
INLINE float score_mod(const Mods *mods, At at, float score) { return score; }
INLINE float score_gradient(const Mods *mods, At at, float score, float d_result, float *d_loads, i64 stride) {
  return d_result;
}
#endif

#if !HAS_MASK_MOD
INLINE int32_t mask_mod(const Mods *mods, At at) { return 1; }
#endif

// e^x as in `exp_lanes`, for any x. A call of expf would keep a loop from becoming vectors.
INLINE float exp_one(float x) {
  union { float value; uint32_t bits; } shifted = {x * 1.44269504f + 0x1.8p23f}, two_to_the_n;
  float n = shifted.value - 0x1.8p23f;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float series = 1.0f / 720 + r * (1.0f / 5040);
  series = 1 + r * (1 + r * (1.0f / 2 + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * series)))));
  two_to_the_n.bits = (shifted.bits + 127) << 23;
  float result = series * two_to_the_n.value;
  result = x < -87 ? 0 : result;
  return x > 88.3f ? INFINITY : result;
}
