// One slot of a KV cache, which is a key or a value, in any of the formats that buffers.py stores.
//
//     FP32, BF16, FP16     [ head_size numbers ]
//     INT8                 [ head_size codes | scale ]        x = code * scale
#pragma once
#include "matmul/matmul.h"  // for the formats' names

INLINE i64 number_bytes(i64 format) { return format == FP32 ? 4 : format == INT8 ? 1 : 2; }

INLINE i64 slot_bytes(i64 format, i64 head_size) { return head_size * number_bytes(format) + (format == INT8 ? 4 : 0); }

// A slot's numbers from channel c on, still without their scale. As in `load`, lanes past its end are zero.
INLINE floats load_slot(i64 format, const char *slot, i64 c, i64 head_size) {
  const void *source = slot + c * number_bytes(format);
  if (format == FP32) return load(source, head_size - c);
  words last;
  if (head_size - c < LANES) {
    last = load_bytes(source, (head_size - c) * number_bytes(format));
    source = &last;
  }
  return format == BF16 ? widen_bf16(source) : format == FP16 ? widen_fp16(source) : to_floats(widen_int8(source));
}

INLINE float scale_of(i64 format, const char *slot, i64 head_size) {
  float scale = 1;
  if (format == INT8) memcpy(&scale, slot + head_size, 4);  // it need not lie at a multiple of four
  return scale;
}

// `buffers.decode`, to fp32.
INLINE void read_slot(i64 format, const char *slot, float *x, i64 head_size) {
  float scale = scale_of(format, slot, head_size);
  for (i64 c = 0; c < head_size; c += LANES) store(x + c, load_slot(format, slot, c, head_size) * scale, head_size - c);
}

INLINE uint16_t to_fp16(float x) {
  uint16_t sign = bits_of(x) >> 16 & 0x8000;
  float size = fabsf(x);
  if (isnan(x)) return sign | 0x7e00;
  if (size >= 0x1p16f) return sign | 0x7c00;  // infinity
  if (size < 0x1p-14f) return sign | (int32_t)rintf(size * 0x1p24f);  // below this, an fp16 counts in steps of 2^-24
  return sign | drop_bits(bits_of(size) - ((127 - 15) << 23), 13);  // 127 and 15 are the exponents' biases
}

// `buffers.encode`. It must round as that does, or the tokens would depend on who wrote the cache.
INLINE void write_slot(i64 format, char *slot, const float *x, i64 head_size) {
  if (format == FP32) {
    memcpy(slot, x, 4 * head_size);
  } else if (format == INT8) {
    uint32_t largest = 0;  // without their signs, floats are in the order of their bits, and NaN comes last
    for (i64 c = 0; c < head_size; c++) largest = MAX(largest, bits_of(fabsf(x[c])));
    float scale;
    memcpy(&scale, &largest, 4);
    scale *= 1.0f / 127;
    for (i64 c = 0; c < head_size; c++) {
      float code = floorf(x[c] / scale + 0.5f);
      slot[c] = isfinite(code) ? (int32_t)code : 0;  // zeros alone give 0 / 0
    }
    memcpy(slot + head_size, &scale, 4);
  } else {
    for (i64 c = 0; c < head_size; c++) ((uint16_t *)slot)[c] = format == BF16 ? to_bf16(x[c]) : to_fp16(x[c]);
  }
}
