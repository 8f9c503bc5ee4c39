// y[m, n] = b[n] + Σ_k x[m, k] W[n, k]
//
// W is stored as fp32, bf16, fp16, int8 or int4 (see quantize.py), and is widened to fp32 only on its way to the sum.
// With few rows of x, the time is that of reading W. One stream of addresses does not keep a core's memory
// requests in flight, so each thread reads its share as several streams, far apart and each in address order.
//
//     up to 12 rows of x    a dot product for each output, widening in registers
//     more                  gemm.h
#include "simd.h"

enum { FP32, BF16, FP16, INT8, INT4 };

#define GROUP 32              // int4 weights that share a scale and a zero point
#define BLOCK (8 * LANES)     // int4 weights in one vector
#define PREFETCH 2048         // bytes to ask for ahead of time: the processor's own prefetcher stops at each page
#define STREAMS 3             // rows of W that a thread reads at once
#define MOST_ROWS (LANES == 16 ? 8 : 4)  // rows of x that meet them at once: their sums must fit the registers

typedef struct {
  const char *codes;
  const void *scales;  // int8: a bf16 for each row. int4: for each group a word, the zero point above the scale
  i64 format, N, K;
} Weights;

// A row of x as `dots_int4` wants it, a block at a time. Each lane stands for eight inputs.
typedef struct {
  shorts rounded[4];  // rounded[s][j] is round(x[4j + s] / step), to meet nibble s of the codes' short j
  floats step;
  floats sum;  // of the eight inputs, for the zero point
  ints offset;  // -8 times the sum of the rounded inputs, which centres the codes
} RoundedBlock;

INLINE i64 n_bytes(int format, i64 count) {
  return format == INT4 ? (count + 1) / 2 : count * (format == FP32 ? 4 : format == INT8 ? 1 : 2);
}

INLINE const char *row_of(Weights w, i64 n) { return w.codes + n * n_bytes(w.format, w.K); }

INLINE const uint32_t *groups_of(Weights w, i64 n) { return (const uint32_t *)w.scales + n * ((w.K + GROUP - 1) / GROUP); }

INLINE float scale_of(Weights w, i64 n) {
  return w.format == INT8 ? ((floats)(words){(uint32_t)((const uint16_t *)w.scales)[n] << 16})[0] : 1;
}

// The weights from k on, of which `count` are left in the row.
INLINE floats widen(int format, const char *row, i64 k, i64 count) {
  const void *source = row + n_bytes(format, k);
  words last;
  if (count < LANES) {
    last = load_bytes(source, n_bytes(format, count));
    source = &last;
  }
  if (format == FP32) return *(const floats *)source;
  return format == BF16 ? widen_bf16(source) : format == FP16 ? widen_fp16(source) : widen_int8(source);
}

// One step along k, in which each weight is widened once and meets every row of x.
INLINE void dots_step(int format, int n_rows, floats sums[MOST_ROWS][STREAMS], const char *rows[], const float *x[],
                      i64 k, i64 count) {
  floats weights[STREAMS];
  for (int s = 0; s < STREAMS; s++) weights[s] = widen(format, rows[s], k, count);
  for (int m = 0; m < n_rows; m++) {
    floats inputs = load(x[m] + k, count);
    for (int s = 0; s < STREAMS; s++) sums[m][s] += weights[s] * inputs;
  }
}

// M rows of x with one row of W from each stream, whose numbers are in `n`. The last of x is repeated up to `n_rows`.
INLINE void dots(int format, int n_rows, Weights w, const char *rows[], const i64 n[], const float *x, i64 M, float *y) {
  floats sums[MOST_ROWS][STREAMS] = {0};
  const float *x_rows[MOST_ROWS];
  for (int m = 0; m < n_rows; m++) x_rows[m] = x + MIN(m, M - 1) * w.K;
  i64 k = 0, line = 64 / n_bytes(format, 1);  // the weights in a cache line
  for (; k + line <= w.K; k += line) {
    for (int s = 0; s < STREAMS; s++) __builtin_prefetch(rows[s] + n_bytes(format, k) + PREFETCH);
    for (i64 i = 0; i < line; i += LANES) dots_step(format, n_rows, sums, rows, x_rows, k + i, LANES);
  }
  for (; k < w.K; k += LANES) dots_step(format, n_rows, sums, rows, x_rows, k, w.K - k);
  for (int m = 0; m < n_rows; m++)
    for (int s = 0; s < STREAMS; s++)
      if (m < M) y[m * w.N + n[s]] = sum_lanes(sums[m][s]) * scale_of(w, n[s]);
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
static void round_row(const float *x, i64 K, RoundedBlock *blocks) {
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
  }
}

// One block of Σ_g scale_g Σ_k (code_k - 8) x_k + zero_g Σ_k x_k. `count` weights are left in the row.
INLINE floats dot_block(const char *codes, const uint32_t *groups, const RoundedBlock *x, i64 count) {
  shorts nibbles = (shorts)load_bytes(codes, n_bytes(INT4, count));
  words group = repeat_each_4_times(load_bytes(groups, 4 * ((count + GROUP - 1) / GROUP)));
  ints products = x->offset;
  for (int s = 0; s < 4; s++) products += dot_pairs(nibbles >> 4 * s & 15, x->rounded[s]);
  return to_floats(products) * x->step * (floats)(group << 16) + x->sum * (floats)(group & 0xffff0000);
}

INLINE void dots_int4(Weights w, const i64 n[STREAMS], const RoundedBlock *x, float *y) {
  floats sums[STREAMS] = {0};
  const char *rows[STREAMS];
  const uint32_t *groups[STREAMS];
  for (int s = 0; s < STREAMS; s++) rows[s] = row_of(w, n[s]), groups[s] = groups_of(w, n[s]);
  size_t k = 0, K = w.K;
  for (; k + BLOCK <= K; k += BLOCK, x++)
    for (int s = 0; s < STREAMS; s++) {
      __builtin_prefetch(rows[s] + k / 2 + PREFETCH);
      __builtin_prefetch(groups[s] + k / GROUP + PREFETCH / 16);
      sums[s] += dot_block(rows[s] + k / 2, groups[s] + k / GROUP, x, BLOCK);
    }
  for (int s = 0; s < STREAMS && k < K; s++) sums[s] += dot_block(rows[s] + k / 2, groups[s] + k / GROUP, x, K - k);
  for (int s = 0; s < STREAMS; s++) y[n[s]] = sum_lanes(sums[s]);
}

INLINE void widen_row_as(int format, Weights w, i64 n, float *target) {
  const char *row = row_of(w, n);
  float scale = scale_of(w, n);
  for (i64 k = 0; k < w.K; k += LANES) {
    __builtin_prefetch(row + n_bytes(format, k) + PREFETCH);
    store(target + k, widen(format, row, k, w.K - k) * scale, w.K - k);
  }
}

static void widen_row_int4(Weights w, i64 n, float *target) {
  words lane;
  for (int i = 0; i < LANES; i++) lane[i] = i;
  for (i64 k = 0; k < w.K; k += LANES) {
    const char *codes = row_of(w, n) + k / 2;
    __builtin_prefetch(codes + PREFETCH);
    words bits = load_bytes(codes, n_bytes(INT4, w.K - k));
    words eights = (words)where(lane < 8, (floats)((words){0} + bits[0]), (floats)((words){0} + bits[1]));
    words group = (words){0} + groups_of(w, n)[k / GROUP];
    floats centred = to_floats((ints)(eights >> lane % 8 * 4 & 15) - 8);
    store(target + k, centred * (floats)(group << 16) + (floats)(group & 0xffff0000), w.K - k);
  }
}

// Here and in `dot_rows`, each case gets its own copy of the loop, with the format a constant.
static void widen_row(Weights w, i64 n, float *target) {
  switch (w.format) {
    case FP32: widen_row_as(FP32, w, n, target); break;
    case BF16: widen_row_as(BF16, w, n, target); break;
    case FP16: widen_row_as(FP16, w, n, target); break;
    case INT8: widen_row_as(INT8, w, n, target); break;
    case INT4: widen_row_int4(w, n, target); break;
  }
}

// Outputs start to end, for a few rows of x.
static void dot_rows(Weights w, i64 start, i64 end, const float *x, i64 M, float *scratch, float *y) {
  i64 K = w.K, n_blocks = (K + BLOCK - 1) / BLOCK;
  int in_integers = w.format == INT4 && M <= 3;
  RoundedBlock *rounded = (RoundedBlock *)scratch;
  for (i64 m = 0; m < M && in_integers; m++) round_row(x + m * K, K, rounded + m * n_blocks);

  i64 per_stream = (end - start + STREAMS - 1) / STREAMS;
  for (i64 row = 0; row < per_stream; row++) {
    i64 n[STREAMS];  // a stream that has run out repeats the last row
    const char *rows[STREAMS];
    for (int s = 0; s < STREAMS; s++) n[s] = MIN(start + s * per_stream + row, end - 1), rows[s] = row_of(w, n[s]);
    if (in_integers) {
      for (i64 m = 0; m < M; m++) dots_int4(w, n, rounded + m * n_blocks, y + m * w.N);
      continue;
    }
    // For more rows, int4 weights are worth widening once, into the cache.
    for (int s = 0; s < STREAMS && w.format == INT4; s++)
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
            i64 scratch_size, float *transposed, i64 format, i64 M, i64 N, i64 K, i64 threads) {
  Weights w = {codes, scales, format, N, K};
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
void widen_weights(const char *codes, const void *scales, float *wide, i64 format, i64 N, i64 K, i64 threads) {
  Weights w = {codes, scales, format, N, K};
#pragma omp parallel for num_threads(threads)
  for (i64 n = 0; n < N; n++) widen_row(w, n, wide + n * K);
}
