// What a matrix's stored bits mean. quantize.py says the same in PyTorch.
//
//     weight = scale * value + offset        where the value is what its code stands for
#pragma once
#include "matmul.h"

// Twice the value of each of MXFP4's codes, plus 12 so that none is negative.
static const int8_t RAISED_FP4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

typedef struct {
  floats scale, offset;
} Scaling;

INLINE int code_bits(int format) {
  return format == FP32 ? 32 : format <= FP16 ? 16 : format == INT8 || format == UINT8 || format == FP8 ? 8 : 4;
}

INLINE i64 n_bytes(int format, size_t n_codes) {
  return code_bits(format) == 4 ? (n_codes + 1) / 2 : n_codes * (code_bits(format) / 8);
}

INLINE i64 scale_bytes(int format) { return format <= FP16 ? 0 : format == MXFP4 ? 1 : format == INT8 ? 2 : 4; }

INLINE i64 count_groups(Weights w) { return (w.K + w.group_size - 1) / w.group_size; }

// A 4-bit code, alone in its byte, as a number that is never negative. The value is that number less `middle_of`.
INLINE bytes to_unsigned(int format, bytes codes) { return format == MXFP4 ? look_up(RAISED_FP4, codes) : codes; }

INLINE int middle_of(int format) { return format == MXFP4 ? 12 : 8; }

// Groups are a multiple of 32 inputs, but need not be a power of two. This is the largest power of two, up to `most`,
// such that no run of that many inputs lies in two groups.
INLINE i64 span_of(Weights w, i64 most) { return w.group_size >= w.K ? most : MIN(most, w.group_size & -w.group_size); }

// A vector of values, of which `count` are left in the row.
INLINE floats widen(int format, const void *source, i64 count) {
  words last;
  if (count < LANES) {
    last = load_bytes(source, n_bytes(format, count));
    source = &last;
  }
  switch (format) {
    case FP32: return *(const floats *)source;
    case BF16: return widen_bf16(source);
    case FP16: return widen_fp16(source);
    case INT8: return to_floats(widen_int8(source));
    case UINT8: return to_floats(widen_int8(source) & 255);
    case FP8: return widen_fp8(source);
  }
  uint32_t eights[2] = {0};
  memcpy(eights, source, LANES / 2);
  ints lane = lane_numbers();
  words codes = (words)where(lane < 8, (floats)repeated(eights[0]), (floats)repeated(eights[1]));
  codes = (words)to_unsigned(format, (bytes)(codes >> (words)lane % 8 * 4 & 15));
  return to_floats((ints)(codes & 31) - middle_of(format));
}

// From the bits of a scale, as they are stored.
INLINE Scaling scaling_of(int format, words bits) {
  floats scale = (floats)(bits & ~255u), zero_point = to_floats((ints)(bits & 255));
  switch (format) {
    case INT8: return (Scaling){(floats)(bits << 16)};
    case INT4: return (Scaling){(floats)(bits << 16), (floats)(bits & 0xffff0000)};
    case UINT8: return (Scaling){scale, scale * -zero_point};
    case UINT4: return (Scaling){scale, scale * (8 - zero_point)};
    case FP8: return (Scaling){(floats)bits * 256};
    case MXFP4: return (Scaling){where(bits == 0, full(0x1p-127f), (floats)(bits << 23)) / 2};
    default: return (Scaling){full(1)};
  }
}

// That of one group, in every lane. `scales` are those of its row.
INLINE Scaling group_scaling(int format, const char *scales, i64 group) {
  uint32_t bits = 0;
  if (format == MXFP4) bits = ((const uint8_t *)scales)[group];
  else if (format == INT8) bits = ((const uint16_t *)scales)[group];
  else if (format > INT8) bits = ((const uint32_t *)scales)[group];
  return scaling_of(format, repeated(bits));
}

INLINE floats scaled(int format, floats values, Scaling by) {
  if (format == INT4 || format == UINT4 || format == UINT8) return multiply_add(values, by.scale, by.offset);
  return values * by.scale;
}
