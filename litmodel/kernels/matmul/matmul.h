// A matrix in any format, and the part of matmul.c that another kernel can call from its own threads.
#pragma once
#include "../simd.h"

enum { FP32, BF16, FP16, INT8, INT4, UINT8, UINT4, FP8, MXFP4 };  // all but the first three are as in quantize.py

typedef struct {
  const char *codes;   // N rows of K weights
  const void *scales;  // N rows of a scale for each group. NULL for the first three formats
  i64 format, N, K;
  i64 group_size;  // a multiple of 32, or at least K. `describe_matrix` in native.py gives it, and the format
} Weights;

// y[m * w.N + n] = Σ_k x[m * w.K + k] W[n, k], for m < M and start <= n < end, on the calling thread alone.
// Any M is right, but it is made for up to 12. `scratch` has room for 12 K + 512 floats.
void dot_rows(Weights w, i64 start, i64 end, const float *x, i64 M, float *scratch, float *y);

// Row n of W, as K floats.
void widen_row(Weights w, i64 n, float *target);
