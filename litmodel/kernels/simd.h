// Vectors of floats, and the few operations on them that C lacks. Only this file knows about processors.
//
// A vector type takes +, * and the rest lane by lane, and a scalar beside one stands for a vector full of it.
// Each `#else` below is plain vector C, which the compiler turns into NEON on Arm.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__)
#include <immintrin.h>
#define LANES 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define VECTOR __attribute__((vector_size(4 * LANES), aligned(1), may_alias))  // it may lie at any address
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// Threads come only from `#pragma omp`, never from omp.h, which Apple's clang lacks. A compiler that ignores those
// lines gives the same results on one thread. UNEVEN is the schedule for a loop whose turns differ in length.
#ifdef __APPLE__
#define UNEVEN static, 1  // for a dynamic one, a new clang calls a function that an older OpenMP runtime lacks
#else
#define UNEVEN dynamic
#endif

typedef int64_t i64;
typedef float floats VECTOR;
typedef int32_t ints VECTOR;
typedef uint32_t words VECTOR;
typedef uint16_t shorts VECTOR;  // twice as many lanes

// The next `n_bytes`, or a vector's worth if there are more. The rest of the vector is zero.
INLINE words load_bytes(const void *source, i64 n_bytes) {
  if (n_bytes >= 4 * LANES) return *(const words *)source;
#if LANES == 16 && !defined(__SANITIZE_ADDRESS__)  // AddressSanitizer does not see a masked load
  return (words)_mm512_maskz_loadu_epi8((1ull << n_bytes) - 1, source);
#else
  words part = {0};
  memcpy(&part, source, n_bytes);
  return part;
#endif
}

// `count` is how many floats are left in the row, so a loop needs no special last step.
INLINE floats load(const float *source, i64 count) { return (floats)load_bytes(source, 4 * count); }

INLINE void store(float *target, floats x, i64 count) {
  if (count >= LANES) {
    *(floats *)target = x;
  } else {
    floats part = x;  // taking the address of x itself would keep it out of a register
    memcpy(target, &part, 4 * count);
  }
}

// torch.where. A comparison of vectors gives such a mask.
INLINE floats where(ints mask, floats a, floats b) { return (floats)((mask & (ints)a) | (~mask & (ints)b)); }

INLINE floats full(float value) { return value - (floats){0}; }

INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }

INLINE float sum_lanes(floats x) {
#if LANES == 16
  return _mm512_reduce_add_ps((__m512)x);
#elif LANES == 8
  __m128 half = _mm256_castps256_ps128((__m256)x) + _mm256_extractf128_ps((__m256)x, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
#else
  return (x[0] + x[2]) + (x[1] + x[3]);
#endif
}

// A bf16 is the high half of an fp32.
INLINE floats widen_bf16(const void *source) {
#if LANES == 16
  return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source)) << 16);
#elif LANES == 8
  return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128(source)) << 16);
#else
  uint16_t bits[4];
  memcpy(bits, source, sizeof bits);  // the source may be a vector, which C forbids reading through a uint16_t pointer
  return (floats)((words){bits[0], bits[1], bits[2], bits[3]} << 16);
#endif
}

INLINE floats widen_fp16(const void *source) {
#if LANES == 16
  return (floats)_mm512_cvtph_ps(_mm256_loadu_si256(source));
#elif LANES == 8
  return (floats)_mm256_cvtph_ps(_mm_loadu_si128(source));
#else
  // Move the exponent and the fraction into place, and make up for the difference between the exponents' biases.
  words bits = (words)widen_bf16(source);
  words magnitude = (words)((floats)((bits & 0x7fff0000) >> 3) * 0x1p112f);
  words not_finite = (words)((bits & 0x7c000000) == 0x7c000000) & 0x7f800000;
  return (floats)(magnitude | not_finite | (bits & 0x80000000));
#endif
}

INLINE floats widen_int8(const void *source) {
#if LANES == 16
  return to_floats((ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(source)));
#elif LANES == 8
  return to_floats((ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(source)));
#else
  const int8_t *codes = source;
  return to_floats((ints){codes[0], codes[1], codes[2], codes[3]});
#endif
}

INLINE floats widen_uint8(const void *source) {
#if LANES == 16
  return to_floats((ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(source)));
#elif LANES == 8
  return to_floats((ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(source)));
#else
  const uint8_t *codes = source;
  return to_floats((ints){codes[0], codes[1], codes[2], codes[3]});
#endif
}

// An E4M3 float over 256: that is the fp16 with the same sign, exponent and fraction.
INLINE floats widen_fp8(const void *source) {
#if LANES == 16
  __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(source)), 7) & _mm256_set1_epi16(~0x4000);
#elif LANES == 8
  __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(source)), 7) & _mm_set1_epi16(~0x4000);
#else
  int16_t halves[LANES];
  for (int i = 0; i < LANES; i++) halves[i] = ((const int8_t *)source)[i] * 128 & ~0x4000;
#endif
  return widen_fp16(&halves);
}

// Byte i is table[byte i of `index`], which must be under 16.
INLINE words look_up_bytes(const int8_t table[16], words index) {
#if LANES == 16
  return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)index);
#elif LANES == 8
  return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)index);
#else
  typedef int8_t bytes VECTOR;
  bytes found = (bytes)index;
  for (int i = 0; i < 16; i++) found[i] = table[found[i]];
  return (words)found;
#endif
}

// Lane i is a[2i] b[2i] + a[2i + 1] b[2i + 1], with the shorts taken as signed.
INLINE ints dot_pairs(shorts a, shorts b) {
#if LANES == 16
  return (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
  return (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  ints low_a = (ints)((words)a << 16) >> 16, low_b = (ints)((words)b << 16) >> 16;
  return low_a * low_b + ((ints)a >> 16) * ((ints)b >> 16);
#endif
}

// Lane i is x[i / 4].
INLINE words repeat_each_4_times(words x) {
#if LANES == 16
  return (words)_mm512_permutexvar_epi32((__m512i)(ints){0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3}, (__m512i)x);
#elif LANES == 8
  return (words)_mm256_permutevar8x32_epi32((__m256i)x, (__m256i)(ints){0, 0, 0, 0, 1, 1, 1, 1});
#else
  return (words){x[0], x[0], x[0], x[0]};
#endif
}

// e^x = 2^n e^r, where n = round(x / ln 2) and r = x - n ln 2 is small enough for a short Taylor series.
// It is 0 below -87, where fp32 runs out. It is meant for x <= 0, which is all that softmax and sigmoid need.
INLINE floats exp_lanes(floats x) {
  floats shifted = x * 1.44269504f + 0x1.8p23f;  // adding this rounds, and leaves n in the low bits
  floats n = shifted - 0x1.8p23f;
  floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact when multiplied by n
  floats series = 1.0f / 720 + r * (1.0f / 5040);
  series = 1 + r * (1 + r * (1.0f / 2 + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * series)))));
  floats two_to_the_n = (floats)(((words)shifted + 127) << 23);
  return where(x < -87, full(0), series * two_to_the_n);
}

INLINE floats abs_lanes(floats x) { return (floats)((words)x & 0x7fffffff); }

INLINE floats sigmoid(floats x) {
  floats small = exp_lanes(-abs_lanes(x));
  return where(x < 0, small, full(1)) / (1 + small);
}
