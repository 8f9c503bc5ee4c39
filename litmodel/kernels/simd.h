// Vectors of floats, and the few operations on them that C lacks. Only this file knows about processors.
//
// A vector type takes +, * and the rest lane by lane, and a scalar beside one stands for a vector full of it.
// It knows AVX-512, AVX2 and Arm's NEON. Each last `#else` is plain vector C, for any other processor.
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
#elif defined(__aarch64__)
#include <arm_neon.h>
#define NEON
#define LANES 4
#else
#define LANES 4
#endif

#if LANES == 16 || defined(NEON)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define INLINE static inline __attribute__((always_inline))
#define VECTOR __attribute__((vector_size(4 * LANES), aligned(1), may_alias))  // it may lie at any address
#define ALIGNED __attribute__((aligned(64)))  // to a cache line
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
typedef int16_t shorts VECTOR;  // twice as many lanes
typedef int8_t bytes VECTOR;    // four times as many
typedef float quad __attribute__((vector_size(16), aligned(1), may_alias));  // four floats, on any processor

// Loading and storing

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
INLINE floats load(const float *source, i64 count) {
#if LANES == 8 && !defined(__SANITIZE_ADDRESS__)
  if (count < LANES) return (floats)_mm256_maskload_ps(source, (__m256i)((ints){0, 1, 2, 3, 4, 5, 6, 7} < (int)count));
#endif
  return (floats)load_bytes(source, 4 * count);
}

INLINE void store(float *target, floats x, i64 count) {
  if (count >= LANES) {
    *(floats *)target = x;
  } else {
    floats part = x;  // taking the address of x itself would keep it out of a register
    memcpy(target, &part, 4 * count);
  }
}

// Arithmetic

// torch.where. A comparison of vectors gives such a mask.
INLINE floats where(ints mask, floats a, floats b) { return (floats)((mask & (ints)a) | (~mask & (ints)b)); }

INLINE floats full(float value) { return value - (floats){0}; }

INLINE floats larger(floats a, floats b) { return where(a > b, a, b); }

INLINE words repeated(uint32_t word) { return (words){0} + word; }

INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }

// To the nearest, for |x| < 2^22. Adding a large number rounds, and leaves the result in the sum's low bits.
INLINE ints to_ints(floats x) { return (ints)(x + 0x1.8p23f) - 0x4b400000; }

// a b + c. Written with * and +, it is rounded once or twice as the compiler likes, and two loops may then disagree.
INLINE floats multiply_add(floats a, floats b, floats c) {
#if LANES == 16
  return (floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
#elif LANES == 8
  return (floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
#elif defined(NEON)
  return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

INLINE quad multiply_add_4(quad a, quad b, quad c) {
#if LANES > 4
  return _mm_fmadd_ps(a, b, c);
#else
  return multiply_add(a, b, c);
#endif
}

// x, in a register of its own. The compiler would sometimes load it again for each use.
INLINE words in_register(words x) {
#if LANES > 4
  __asm__("" : "+v"(x));
#endif
  return x;
}

// Moving numbers between lanes

// 0, 1, 2 and so on.
INLINE ints lane_numbers(void) {
  ints numbers;
  for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

// Lane i is x[index[i]].
INLINE floats pick(floats x, ints index) {
#if LANES == 16
  return (floats)_mm512_permutexvar_ps((__m512i)index, (__m512)x);
#elif LANES == 8
  return (floats)_mm256_permutevar8x32_ps((__m256)x, (__m256i)index);
#else
  return (floats){x[index[0]], x[index[1]], x[index[2]], x[index[3]]};
#endif
}

// A mask of the first `count` lanes.
INLINE ints lanes_below(i64 count) { return lane_numbers() < (int)MIN(count, LANES); }

// In every lane.
INLINE floats largest_lane(floats x) {
  for (int apart = 1; apart < LANES; apart *= 2) x = larger(pick(x, lane_numbers() ^ apart), x);
  return x;
}

// Lane j of vector i changes places with lane i of vector j.
// The first two steps transpose each square of 4 by 4 lanes, and the others move those squares about.
INLINE void transpose(floats x[LANES]) {
#if LANES == 16
  __m512 t[16];
  for (int i = 0; i < 16; i += 2)
    t[i] = _mm512_unpacklo_ps(x[i], x[i + 1]), t[i + 1] = _mm512_unpackhi_ps(x[i], x[i + 1]);
  for (int i = 0; i < 16; i++) {
    __m512 a = t[i / 4 * 4 + i / 2 % 2], b = t[i / 4 * 4 + i / 2 % 2 + 2];
    x[i] = i % 2 ? _mm512_shuffle_ps(a, b, 0xee) : _mm512_shuffle_ps(a, b, 0x44);
  }
  for (int i = 0; i < 16; i++)
    t[i] = i & 4 ? _mm512_shuffle_f32x4(x[i - 4], x[i], 0xdd) : _mm512_shuffle_f32x4(x[i], x[i + 4], 0x88);
  for (int i = 0; i < 16; i++)
    x[i] = i & 8 ? _mm512_shuffle_f32x4(t[i - 8], t[i], 0xdd) : _mm512_shuffle_f32x4(t[i], t[i + 8], 0x88);
#elif LANES == 8
  __m256 t[8], u[8];
  for (int i = 0; i < 8; i += 2)
    t[i] = _mm256_unpacklo_ps(x[i], x[i + 1]), t[i + 1] = _mm256_unpackhi_ps(x[i], x[i + 1]);
  for (int i = 0; i < 8; i++) {
    __m256 a = t[i / 4 * 4 + i / 2 % 2], b = t[i / 4 * 4 + i / 2 % 2 + 2];
    u[i] = i % 2 ? _mm256_shuffle_ps(a, b, 0xee) : _mm256_shuffle_ps(a, b, 0x44);
  }
  for (int i = 0; i < 8; i++)
    x[i] = i & 4 ? _mm256_permute2f128_ps(u[i - 4], u[i], 0x31) : _mm256_permute2f128_ps(u[i], u[i + 4], 0x20);
#elif defined(NEON)
  floats t[4] = {vzip1q_f32(x[0], x[2]), vzip2q_f32(x[0], x[2]), vzip1q_f32(x[1], x[3]), vzip2q_f32(x[1], x[3])};
  for (int i = 0; i < 4; i++) x[i] = i % 2 ? vzip2q_f32(t[i / 2], t[i / 2 + 2]) : vzip1q_f32(t[i / 2], t[i / 2 + 2]);
#else
  floats old[4] = {x[0], x[1], x[2], x[3]};
  for (int i = 0; i < 4; i++) x[i] = (floats){old[0][i], old[1][i], old[2][i], old[3][i]};
#endif
}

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

// The sum of each one's lanes. All four are added up in the same order, and share the work.
INLINE quad sum_each(floats a, floats b, floats c, floats d) {
#if LANES == 16
  __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  __m256 half = _mm512_castps512_ps256(all) + (__m256)_mm512_extractf64x4_pd((__m512d)all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#elif LANES == 8
  __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
#elif defined(NEON)
  return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
#else
  return (quad){sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)};
#endif
}

// Narrow numbers

INLINE uint32_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  return bits;
}

// bits / 2^n, rounded to the nearest, and to the even one in a tie. A fraction that overflows raises the exponent.
INLINE uint32_t drop_bits(uint32_t bits, int n) { return (bits + (1u << (n - 1)) - 1 + (bits >> n & 1)) >> n; }

// A bf16 is the high half of an fp32.
INLINE uint16_t to_bf16(float x) { return isnan(x) ? 0x7fc0 : drop_bits(bits_of(x), 16); }

// Two vectors of floats, as one of bf16s.
INLINE words narrow_to_bf16(const float *x) {
#if LANES == 16 && defined(__AVX512BF16__)
  return (words)_mm512_cvtne2ps_pbh(load(x + LANES, LANES), load(x, LANES));
#else
  uint16_t halves[2 * LANES];
  for (int i = 0; i < 2 * LANES; i++) halves[i] = to_bf16(x[i]);
  return *(words *)halves;
#endif
}

INLINE floats widen_bf16(const void *source) {
#if LANES == 16
  return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source)) << 16);
#elif LANES == 8
  return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128(source)) << 16);
#elif defined(NEON)
  return (floats)vshll_n_u16((uint16x4_t)vld1_u8(source), 16);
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
#elif defined(NEON)
  return (floats)vcvt_f32_f16((float16x4_t)vld1_u8(source));
#else
  // Move the exponent and the fraction into place, and make up for the difference between the exponents' biases.
  words bits = (words)widen_bf16(source);
  words magnitude = (words)((floats)((bits & 0x7fff0000) >> 3) * 0x1p112f);
  words not_finite = (words)((bits & 0x7c000000) == 0x7c000000) & 0x7f800000;
  return (floats)(magnitude | not_finite | (bits & 0x80000000));
#endif
}

#ifdef NEON
INLINE int16x4_t four_int8(const void *source) {
  uint32_t four;
  memcpy(&four, source, 4);
  return vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(four)));
}
#endif

INLINE ints widen_int8(const void *source) {
#if LANES == 16
  return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(source));
#elif LANES == 8
  return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(source));
#elif defined(NEON)
  return vmovl_s16(four_int8(source));
#else
  const int8_t *codes = source;
  return (ints){codes[0], codes[1], codes[2], codes[3]};
#endif
}

// An E4M3 float over 256: that is the fp16 with the same sign, exponent and fraction.
INLINE floats widen_fp8(const void *source) {
#if LANES == 16
  __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(source)), 7) & _mm256_set1_epi16(~0x4000);
#elif LANES == 8
  __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(source)), 7) & _mm_set1_epi16(~0x4000);
#elif defined(NEON)
  int16x4_t halves = vshl_n_s16(four_int8(source), 7) & vdup_n_s16(~0x4000);
#else
  int16_t halves[LANES];
  for (int i = 0; i < LANES; i++) halves[i] = ((const int8_t *)source)[i] * 128 & ~0x4000;
#endif
  return widen_fp16(&halves);
}

// Byte i is table[index[i]], which must be under 16.
INLINE bytes look_up(const int8_t table[16], bytes index) {
#if LANES == 16
  return (bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)index);
#elif LANES == 8
  return (bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)index);
#elif defined(NEON)
  return (bytes)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)index);
#else
  for (int i = 0; i < 16; i++) index[i] = table[index[i]];
  return index;
#endif
}

// Dot products. In each lane, one instruction multiplies two or four narrow numbers by as many others, and sums them.

#if LANES == 16 && defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define HAS_BF16_DOT 1
#else
#define HAS_BF16_DOT 0
#endif

// A lane of a or b is two bf16s.
INLINE floats dot_bf16(words a, words b, floats sums) {
#if HAS_BF16_DOT && LANES == 16
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#elif HAS_BF16_DOT
  return vbfdotq_f32(sums, (bfloat16x8_t)a, (bfloat16x8_t)b);
#else
  sums = multiply_add((floats)(a << 16), (floats)(b << 16), sums);
  return multiply_add((floats)(a & 0xffff0000), (floats)(b & 0xffff0000), sums);
#endif
}

// A lane of a or b is two int16s.
INLINE ints dot_shorts(shorts a, shorts b, ints sums) {
#if LANES == 16 && defined(__AVX512VNNI__)
  return (ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif LANES == 16
  return sums + (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
  return sums + (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(NEON)
  return sums + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  ints low_a = (ints)((words)a << 16) >> 16, low_b = (ints)((words)b << 16) >> 16;
  return sums + low_a * low_b + ((ints)a >> 16) * ((ints)b >> 16);
#endif
}

INLINE shorts even_bytes(bytes x) { return (shorts)((words)x << 8) >> 8; }
INLINE shorts odd_bytes(bytes x) { return (shorts)x >> 8; }

// a·b + c·d, where a lane of each is four int8s. Those of a and c must be from 0 to 31.
INLINE ints dot_bytes(bytes a, bytes b, bytes c, bytes d, ints sums) {
#if LANES == 16 && defined(__AVX512VNNI__)
  __m512i first = _mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
  return (ints)_mm512_dpbusd_epi32(first, (__m512i)c, (__m512i)d);
#elif LANES == 16
  shorts pairs = (shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
  return dot_shorts(pairs + (shorts)_mm512_maddubs_epi16((__m512i)c, (__m512i)d), (shorts){0} + 1, sums);
#elif LANES == 8
  shorts pairs = (shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
  return dot_shorts(pairs + (shorts)_mm256_maddubs_epi16((__m256i)c, (__m256i)d), (shorts){0} + 1, sums);
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(vdotq_s32(sums, a, b), c, d);
#else
  shorts pairs = even_bytes(a) * even_bytes(b) + odd_bytes(a) * odd_bytes(b);
  pairs += even_bytes(c) * even_bytes(d) + odd_bytes(c) * odd_bytes(d);
  return sums + ((ints)((words)pairs << 16) >> 16) + ((ints)pairs >> 16);
#endif
}

// Four int8s in each lane, by four int16s. Those come as two vectors, which `split_shorts` makes from four of int32s.
// The answer is sums[0] + 256 sums[1], as Arm has no dot product for int16, and so takes each one's two bytes apart.
#ifdef __ARM_FEATURE_DOTPROD
INLINE void split_shorts(const int32_t *x, words halves[2]) {
  bytes low, high;
  for (int i = 0; i < 4 * LANES; i++) low[i] = x[i], high[i] = (x[i] + 128) >> 8;
  halves[0] = (words)low, halves[1] = (words)high;
}

INLINE void dot_bytes_shorts(bytes a, words low, words high, ints sums[2]) {
  sums[0] = vdotq_s32(sums[0], a, (bytes)low);
  sums[1] = vdotq_s32(sums[1], a, (bytes)high);
}
#else
INLINE void split_shorts(const int32_t *x, words halves[2]) {
  int16_t even[2 * LANES], odd[2 * LANES];
  for (int i = 0; i < 2 * LANES; i++) even[i] = x[2 * i], odd[i] = x[2 * i + 1];
  halves[0] = *(words *)even, halves[1] = *(words *)odd;
}

INLINE void dot_bytes_shorts(bytes a, words even, words odd, ints sums[2]) {
  sums[0] = dot_shorts(odd_bytes(a), (shorts)odd, dot_shorts(even_bytes(a), (shorts)even, sums[0]));
}
#endif

// Functions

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
