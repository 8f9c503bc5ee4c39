// A matrix in any format, and the part of matmul.c that other kernels call.
#pragma once
#include "../simd.h"

enum { FP32, BF16, FP16, INT8, INT4, UINT8, UINT4, FP8, MXFP4 };  // all but the first three are as in quantize.py

typedef struct {
  const char *codes;   // N rows of K weights
  const char *scales;  // N rows of a scale for each group. NULL for the first three formats
  i64 format, N, K;
  i64 group_size;  // a multiple of 32, or at least K. `describe_matrix` in native.py gives it, and the format
} Weights;

// y = x Wᵀ + bias, where x is (M, K), y is (M, N), and `bias` may be NULL.
// matmul.c says what `may_round` allows.
void multiply(Weights w, const float *x, const float *bias, float *y, i64 M, i64 may_round, i64 threads);
