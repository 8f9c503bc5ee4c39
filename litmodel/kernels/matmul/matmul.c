// y[m, n] = b[n] + Σ_k x[m, k] W[n, k]
//
// W is stored as fp32, bf16, fp16 or a format of quantize.py, and is widened to fp32 only on its way to the sum.
// With few rows of x, the time is that of reading W. One stream of addresses does not keep a core's memory
// requests in flight, so each thread reads its share as several streams, far apart and each in address order.
//
//     up to 12 rows of x    a dot product for each output, widening in registers
//     more                  gemm.h
#include "matmul.h"

#define BLOCK (8 * LANES)     // 4-bit weights in one vector
#define PREFETCH 2048         // bytes to ask for ahead of time: the processor's own prefetcher stops at each page
#define STREAMS 3             // rows of W that a thread reads at once
#define MOST_ROWS (LANES == 16 ? 8 : 4)  // rows of x that meet them at once: their sums must fit the registers

// Twice the value of each of MXFP4's codes.
static const int8_t DOUBLED_FP4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// A weight is scale * value + offset, where the value is what its code is widened to. Each lane has its own pair.
typedef struct {
  floats scale, offset;
} Scaling;

// A row of x as `dots_4_bit` wants it, a block at a time. Each lane stands for eight inputs.
typedef struct {
  shorts rounded[4];  // rounded[s][j] is round(x[4j + s] / step), to meet nibble s of the codes' short j
  floats step;
  floats sum;  // of the eight inputs, for the zero point
  ints offset;  // -8 times the sum of the rounded inputs, which centres the codes
  ints group;  // group[i] is that of the block's i-th 32 inputs
} RoundedBlock;

INLINE int is_4_bit(int format) { return format == INT4 || format == UINT4 || format == MXFP4; }

INLINE i64 n_bytes(int format, size_t count) {
  return is_4_bit(format) ? (count + 1) / 2 : count * (format == FP32 ? 4 : format <= FP16 ? 2 : 1);
}

INLINE const char *row_of(Weights w, i64 n) { return w.codes + n * n_bytes(w.format, w.K); }

INLINE const void *scales_of(int format, Weights w, i64 n) {
  i64 row_bytes = (w.K + w.group_size - 1) / w.group_size * (format == MXFP4 ? 1 : format == INT8 ? 2 : 4);
  return format <= FP16 ? NULL : (const char *)w.scales + n * row_bytes;
}

INLINE uint32_t scale_bits(int format, const void *scales, i64 group) {
  if (format <= FP16) return 0;
  if (format == MXFP4) return ((const uint8_t *)scales)[group];
  return format == INT8 ? ((const uint16_t *)scales)[group] : ((const uint32_t *)scales)[group];
}

// What those bits mean. The values of 4-bit integers are centred on 0, and MXFP4's are doubled.
INLINE Scaling scaling(int format, words bits) {
  floats scale = (floats)(bits & ~255u), zero = to_floats((ints)(bits & 255));
  switch (format) {
    case INT8: return (Scaling){(floats)(bits << 16)};
    case INT4: return (Scaling){(floats)(bits << 16), (floats)(bits & 0xffff0000)};
    case UINT8: return (Scaling){scale, scale * -zero};
    case UINT4: return (Scaling){scale, scale * (8 - zero)};
    case FP8: return (Scaling){(floats)bits * 256};
    case MXFP4: return (Scaling){where(bits == 0, full(0x1p-127f), (floats)(bits << 23)) / 2};
    default: return (Scaling){full(1)};
  }
}

INLINE Scaling group_scaling(int format, const void *scales, i64 group) {
  return scaling(format, (words){0} + scale_bits(format, scales, group));
}

// The values from k on, of which `count` are left in the row.
INLINE floats widen(int format, const char *row, i64 k, i64 count) {
  const void *source = row + n_bytes(format, k);
  if (is_4_bit(format)) {
    uint32_t bits[2] = {0};
    memcpy(bits, source, n_bytes(format, MIN(count, LANES)));
    words lane;
    for (int i = 0; i < LANES; i++) lane[i] = i;
    words eights = (words)where(lane < 8, (floats)((words){0} + bits[0]), (floats)((words){0} + bits[1]));
    words codes = eights >> lane % 8 * 4 & 15;
    if (format == MXFP4) return to_floats((ints)look_up_bytes(DOUBLED_FP4, codes << 24) >> 24);
    return to_floats((ints)codes - 8);
  }
  words last;
  if (count < LANES) {
    last = load_bytes(source, n_bytes(format, count));
    source = &last;
  }
  switch (format) {
    case BF16: return widen_bf16(source);
    case FP16: return widen_fp16(source);
    case INT8: return widen_int8(source);
    case UINT8: return widen_uint8(source);
    case FP8: return widen_fp8(source);
    default: return *(const floats *)source;
  }
}

INLINE floats scaled(int format, floats values, Scaling by) {
  int has_offset = format == INT4 || format == UINT4 || format == UINT8;
  return has_offset ? values * by.scale + by.offset : values * by.scale;
}

// One step along k, in which each weight is widened once and meets every row of x.
INLINE void dots_step(int format, int n_rows, floats sums[MOST_ROWS][STREAMS], const char *rows[], const Scaling by[],
                      const float *x[], i64 k, i64 count) {
  floats weights[STREAMS];
  for (int s = 0; s < STREAMS; s++) weights[s] = widen(format, rows[s], k, count);
  for (int s = 0; s < STREAMS && format != INT8; s++) weights[s] = scaled(format, weights[s], by[s]);
  for (int m = 0; m < n_rows; m++) {
    floats inputs = load(x[m] + k, count);
    for (int s = 0; s < STREAMS; s++) sums[m][s] += weights[s] * inputs;
  }
}

// M rows of x with one row of W from each stream, whose numbers are in `n`. The last of x is repeated up to `n_rows`.
INLINE void dots(int format, int n_rows, Weights w, const char *rows[], const i64 n[], const float *x, i64 M, float *y) {
  floats sums[MOST_ROWS][STREAMS] = {0};
  const float *x_rows[MOST_ROWS];
  const void *scales[STREAMS];
  Scaling by[STREAMS] = {0};
  for (int m = 0; m < n_rows; m++) x_rows[m] = x + MIN(m, M - 1) * w.K;
  for (int s = 0; s < STREAMS; s++) scales[s] = scales_of(format, w, n[s]);
  i64 k = 0, line = 64 / n_bytes(format, 1);  // the weights in a cache line
  for (i64 group = 0; k < w.K; group++) {
    i64 end = format == UINT8 || format == FP8 ? MIN(k + w.group_size, w.K) : w.K;
    for (int s = 0; s < STREAMS; s++) by[s] = group_scaling(format, scales[s], group);
    for (; k + line <= end; k += line) {
      for (int s = 0; s < STREAMS; s++) __builtin_prefetch(rows[s] + n_bytes(format, k) + PREFETCH);
      for (i64 i = 0; i < line; i += LANES) dots_step(format, n_rows, sums, rows, by, x_rows, k + i, LANES);
    }
    for (; k < end; k += LANES) dots_step(format, n_rows, sums, rows, by, x_rows, k, end - k);
  }
  for (int m = 0; m < n_rows; m++)
    for (int s = 0; s < STREAMS; s++)  // int8 has one scale a row, so it can wait until now
      if (m < M) y[m * w.N + n[s]] = sum_lanes(sums[m][s]) * (format == INT8 ? by[s].scale[0] : 1);
}

// Each branch gets its own copy of the loop, with the number of rows a constant.
INLINE void dots_of_any_height(int format, Weights w, const char *rows[], const i64 n[], const float *x, i64 M, float *y) {
  if (M == 1) dots(format, 1, w, rows, n, x, M, y);
  else if (M == 2) dots(format, 2, w, rows, n, x, M, y);
  else if (M <= 4 || MOST_ROWS == 4) dots(format, 4, w, rows, n, x, M, y);
  else if (M <= 6) dots(format, MIN(6, MOST_ROWS), w, rows, n, x, M, y);
  else dots(format, MOST_ROWS, w, rows, n, x, M, y);
}

// Turning every nibble into a float would take longer than reading it. So x is rounded to 16-bit integers instead,
// with a step for each eight inputs, and the products are of integers.
static void round_row(const float *x, i64 K, i64 group_size, RoundedBlock *blocks) {
  for (i64 first = 0; first < K; first += BLOCK, blocks++) {
    float inputs[BLOCK] = {0};
    memcpy(inputs, x + first, 4 * MIN(BLOCK, K - first));
    floats by_lane[8], largest = {0}, sum = {0};
    for (int i = 0; i < 8; i++) {
      for (int lane = 0; lane < LANES; lane++) by_lane[i][lane] = inputs[8 * lane + i];
      largest = where(abs_lanes(by_lane[i]) > largest, abs_lanes(by_lane[i]), largest);
      sum += by_lane[i];
    }
    floats step = where(largest > 1e-30f, largest / 32767, full(1));
    words rounded[8], offset = {0};
    for (int i = 0; i < 8; i++) {
      rounded[i] = (words)(by_lane[i] / step + 0x1.8p23f) - 0x4b400000;  // the sum's low bits are the rounded value
      offset -= 8 * rounded[i];
    }
    for (int s = 0; s < 4; s++) blocks->rounded[s] = (shorts)((rounded[s] & 0xffff) | rounded[s + 4] << 16);
    blocks->step = step, blocks->sum = sum, blocks->offset = (ints)offset;
    for (int i = 0; i < LANES / 4; i++) blocks->group[i] = MIN(first + 32 * i, K - 1) / group_size;
  }
}

// One block of Σ_g scale_g Σ_k value_k x_k + offset_g Σ_k x_k, from k on. `count` weights are left in the row.
INLINE floats dot_block(int format, const char *row, const void *scales, const RoundedBlock *x, size_t k, i64 count) {
  shorts nibbles = (shorts)load_bytes(row + k / 2, n_bytes(format, count));
  ints products = format == MXFP4 ? (ints){0} : x->offset;
  for (int s = 0; s < 4; s++) {
    shorts values = nibbles >> 4 * s & 15;
    if (format == MXFP4) values = (shorts)look_up_bytes(DOUBLED_FP4, (words)(values << 8));  // 256 times too large
    products += dot_pairs(values, x->rounded[s]);
  }
  words bits = {0};
  if (format == INT4) bits = load_bytes((const uint32_t *)scales + k / 32, 4 * ((count + 31) / 32));
  else for (int i = 0; i < LANES / 4; i++) bits[i] = scale_bits(format, scales, x->group[i]);
  Scaling by = scaling(format, repeat_each_4_times(bits));
  if (format == MXFP4) return to_floats(products >> 8) * x->step * by.scale;
  return to_floats(products) * x->step * by.scale + x->sum * by.offset;
}

INLINE void dots_4_bit(int format, Weights w, const char *rows[], const i64 n[], const RoundedBlock *x, float *y) {
  floats sums[STREAMS] = {0};
  const void *scales[STREAMS];
  for (int s = 0; s < STREAMS; s++) scales[s] = scales_of(format, w, n[s]);
  size_t k = 0, K = w.K;
  for (; k + BLOCK <= K; k += BLOCK, x++)
    for (int s = 0; s < STREAMS; s++) {
      __builtin_prefetch(rows[s] + k / 2 + PREFETCH);
      if (format == INT4) __builtin_prefetch((const uint32_t *)scales[s] + k / 32 + PREFETCH / 16);
      sums[s] += dot_block(format, rows[s], scales[s], x, k, BLOCK);
    }
  for (int s = 0; s < STREAMS && k < K; s++) sums[s] += dot_block(format, rows[s], scales[s], x, k, K - k);
  for (int s = 0; s < STREAMS; s++) y[n[s]] = sum_lanes(sums[s]);
}

INLINE void widen_row_as(int format, Weights w, i64 n, float *target) {
  const char *row = row_of(w, n);
  const void *scales = scales_of(format, w, n);
  for (i64 k = 0, group = 0; k < w.K; group++) {
    Scaling by = group_scaling(format, scales, group);
    i64 end = MIN(k + w.group_size, w.K);
    for (; k + LANES <= end; k += LANES) {
      __builtin_prefetch(row + n_bytes(format, k) + PREFETCH);
      store(target + k, scaled(format, widen(format, row, k, LANES), by), LANES);
    }
    if (k < end) store(target + k, scaled(format, widen(format, row, k, end - k), by), end - k);
    k = end;
  }
}

// Here and in `dot_rows`, each case gets its own copy of the loop, with the format a constant.
void widen_row(Weights w, i64 n, float *target) {
  switch (w.format) {
    case FP32: widen_row_as(FP32, w, n, target); break;
    case BF16: widen_row_as(BF16, w, n, target); break;
    case FP16: widen_row_as(FP16, w, n, target); break;
    case INT8: widen_row_as(INT8, w, n, target); break;
    case INT4: widen_row_as(INT4, w, n, target); break;
    case UINT8: widen_row_as(UINT8, w, n, target); break;
    case UINT4: widen_row_as(UINT4, w, n, target); break;
    case FP8: widen_row_as(FP8, w, n, target); break;
    case MXFP4: widen_row_as(MXFP4, w, n, target); break;
  }
}

void dot_rows(Weights w, i64 start, i64 end, const float *x, i64 M, float *scratch, float *y) {
  i64 K = w.K, n_blocks = (K + BLOCK - 1) / BLOCK;
  int in_integers = is_4_bit(w.format) && M <= 3;
  RoundedBlock *rounded = (RoundedBlock *)scratch;
  for (i64 m = 0; m < M && in_integers; m++) round_row(x + m * K, K, w.group_size, rounded + m * n_blocks);

  i64 per_stream = (end - start + STREAMS - 1) / STREAMS;
  for (i64 row = 0; row < per_stream; row++) {
    i64 n[STREAMS];  // a stream that has run out repeats the last row
    const char *rows[STREAMS];
    for (int s = 0; s < STREAMS; s++) n[s] = MIN(start + s * per_stream + row, end - 1), rows[s] = row_of(w, n[s]);
    if (in_integers) {
      for (i64 m = 0; m < M; m++) {
        if (w.format == INT4) dots_4_bit(INT4, w, rows, n, rounded + m * n_blocks, y + m * w.N);
        if (w.format == UINT4) dots_4_bit(UINT4, w, rows, n, rounded + m * n_blocks, y + m * w.N);
        if (w.format == MXFP4) dots_4_bit(MXFP4, w, rows, n, rounded + m * n_blocks, y + m * w.N);
      }
      continue;
    }
    if (M == 1 && (w.format == UINT8 || w.format == FP8)) {
      if (w.format == UINT8) dots(UINT8, 1, w, rows, n, x, 1, y);
      if (w.format == FP8) dots(FP8, 1, w, rows, n, x, 1, y);
      continue;
    }
    // For more rows, weights in groups are worth widening once, into the cache.
    for (int s = 0; s < STREAMS && w.format > INT8; s++)
      widen_row(w, n[s], scratch + s * K), rows[s] = (const char *)(scratch + s * K);
    for (i64 m = 0; m < M; m += MOST_ROWS) {
      i64 height = MIN(MOST_ROWS, M - m);
      switch (w.format) {
        case BF16: dots_of_any_height(BF16, w, rows, n, x + m * K, height, y + m * w.N); break;
        case FP16: dots_of_any_height(FP16, w, rows, n, x + m * K, height, y + m * w.N); break;
        case INT8: dots_of_any_height(INT8, w, rows, n, x + m * K, height, y + m * w.N); break;
        default: dots_of_any_height(FP32, w, rows, n, x + m * K, height, y + m * w.N);
      }
    }
  }
}

#include "gemm.h"

// x is (M, K) and y is (M, N). `scratch` has `scratch_size` floats for each thread: at least 12 K + 512.
// `transposed` has room for x, with M rounded up to a multiple of 32. It is NULL if M is 12 or less.
void matmul(const float *x, const char *codes, const void *scales, const float *bias, float *y, float *scratch,
            i64 scratch_size, float *transposed, i64 format, i64 group_size, i64 M, i64 N, i64 K, i64 threads) {
  Weights w = {codes, scales, format, N, K, group_size};
  if (transposed) {
#pragma omp parallel for num_threads(threads)
    for (i64 b = 0; b < (M + GEMM_M - 1) / GEMM_M; b++) transpose_block(x, M, K, b, transposed);
  }
#pragma omp parallel for num_threads(threads)
  for (i64 thread = 0; thread < threads; thread++) {
    i64 start = N * thread / threads, end = N * (thread + 1) / threads;
    float *own = scratch + thread * scratch_size;
    if (transposed) {
      for (i64 m = 0; m < M; m += 256)  // so that this part of x stays in the cache
        gemm_rows(w, start, end, transposed + m * K, MIN(256, M - m), own, y + m * N);
    } else {
      dot_rows(w, start, end, x, M, own, y);
    }
    for (i64 m = 0; m < M && bias; m++)
      for (i64 n = start; n < end; n++) y[m * N + n] += bias[n];
  }
}

// W as fp32, for the BLAS to multiply.
void widen_weights(const char *codes, const void *scales, float *wide, i64 format, i64 group_size, i64 N, i64 K,
                   i64 threads) {
  Weights w = {codes, scales, format, N, K, group_size};
#pragma omp parallel for num_threads(threads)
  for (i64 n = 0; n < N; n++) widen_row(w, n, wide + n * K);
}
