// The matmul as dot products, for every format. tile.h has the inner loop, and this file puts the tiles in order.
//
//     few rows of x    The time is that of reading W. So it is read as a few long streams.
//     many rows        The time is that of the arithmetic. So a block of W stays in the cache while they all meet it.
#pragma once
#include "tile.h"

#define PREFETCH 1024  // how many bytes ahead a stream asks memory. The processor's own guess stops at each page

INLINE int arithmetic_of(const Product *p) {
  if (p->rounds && p->w.format == BF16 && HAS_BF16_DOT) return IN_BF16;
  return p->rounds && p->w.format == INT8 ? IN_INT16 : IN_FLOATS;
}

// The bytes that x takes, as (segments, M).
INLINE i64 dots_memory(i64 M, i64 K) { return (K + SEGMENT - 1) / SEGMENT * M * sizeof(Segment); }

// Row m of x.
static void prepare_for_dots(const Product *p, const float *x, i64 m) {
  int arithmetic = arithmetic_of(p);
  for (i64 first = 0; first < p->w.K; first += SEGMENT) {
    Segment *segment = (Segment *)p->inputs + first / SEGMENT * p->M + m;
    float copy[SEGMENT];
    i64 length = copy_padded(x + first, p->w.K - first, SEGMENT, arithmetic == IN_FLOATS ? segment->as_floats : copy);
    if (arithmetic == IN_BF16) {
      for (i64 k = 0; k < length; k += 2 * LANES)
        *(words *)(segment->as_halves + k) = narrow_to_bf16(copy + k);
    } else if (arithmetic == IN_INT16) {
      int32_t integers[SEGMENT];
      segment->step = to_integers(copy, length, 127 * 256, integers);
      for (i64 k = 0; k < length; k += 4 * LANES) split_shorts(integers + k, (words *)(segment->as_halves + k));
    }
  }
}

static Loop *loop_for(const Product *p, int height) {
  const Loops *in_floats[] = {&fp32_in_floats,  &bf16_in_floats,  &fp16_in_floats, &int8_in_floats, &int4_in_floats,
                              &uint8_in_floats, &uint4_in_floats, &fp8_in_floats,  &mxfp4_in_floats};
  const Loops *loops = in_floats[p->w.format];
  if (arithmetic_of(p) != IN_FLOATS) loops = arithmetic_of(p) == IN_BF16 ? &bf16_in_bf16 : &int8_in_int16;
  return height == 1 ? loops->one : height == 2 ? loops->two : loops->tall;
}

// Some tiles side by side, all with the same rows of x.
typedef struct {
  Weights w;
  int arithmetic, at_once;
  Loop *loop;
  i64 row_bytes, scales_bytes;
  Tile tile;  // the one at hand
} Strip;

INLINE Strip strip_of(const Product *p, int height, i64 ahead, i64 pace) {
  Weights w = p->w;
  int arithmetic = arithmetic_of(p);
  Tile tile = {.span = span_of(w, SEGMENT), .group_size = w.group_size, .ahead = ahead, .pace = pace};
  i64 row_bytes = n_bytes(w.format, w.K), scales_bytes = count_groups(w) * scale_bytes(w.format);
  return (Strip){w, arithmetic, at_once(arithmetic, height), loop_for(p, height), row_bytes, scales_bytes, tile};
}

// Add the tile's dot products to `sums`. Its inputs begin `offset` bytes into each segment.
INLINE void add_dots(int height, const Strip *strip, const Tile *tile, const Segment *x, i64 offset,
                     quad sums[HEIGHT]) {
  Results results;
  for (int first = 0; first < WIDTH; first += strip->at_once)
    strip->loop(tile, first, (const char *)x + offset, &results);
  quad scale = {1, 1, 1, 1};
  for (int n = 0; n < WIDTH && strip->w.format == INT8; n++)
    scale[n] = group_scaling(INT8, tile->scales[n], 0).scale[0];
  for (int m = 0; m < height; m++) {
    const floats *lanes = results.lanes[m];
    quad dots;
    if (strip->at_once == WIDTH) dots = results.dots[m];
    else dots = sum_each(lanes[0], lanes[1], lanes[2], lanes[3]);
    if (strip->arithmetic == IN_INT16) dots *= x[m].step;
    sums[m] = multiply_add_4(dots, scale, sums[m]);
  }
}

// A row's last weights may not fill a step. They get a tile of their own, on a copy with zeros after it.
static void add_last_step(int height, const Strip *strip, const Segment *x, i64 left, quad sums[HEIGHT]) {
  Tile tile = strip->tile;
  words copies[WIDTH];
  for (int n = 0; n < WIDTH; n++) {
    copies[n] = load_bytes(tile.codes[n] + n_bytes(strip->w.format, tile.count), n_bytes(strip->w.format, left));
    tile.codes[n] = (const char *)(copies + n);
  }
  tile.first += tile.count, tile.count = step_size(strip->arithmetic);
  add_dots(height, strip, &tile, x, strip->tile.count * input_bytes(strip->arithmetic), sums);
}

// The same for these rows of W, over the segment from input k on.
INLINE void add_segment(int height, Strip *strip, const i64 rows[WIDTH], i64 k, const Segment *x, quad sums[HEIGHT]) {
  i64 count = MIN(SEGMENT, strip->w.K - k), left = count & (step_size(strip->arithmetic) - 1);
  strip->tile.first = k, strip->tile.count = count - left;
  for (int n = 0; n < WIDTH; n++) {
    strip->tile.codes[n] = strip->w.codes + rows[n] * strip->row_bytes + k * code_bits(strip->w.format) / 8;
    strip->tile.scales[n] = strip->w.scales + rows[n] * strip->scales_bytes;
  }
  if (count > left) add_dots(height, strip, &strip->tile, x, 0, sums);
  if (left) {
    quad copy[HEIGHT];  // so that `sums` can stay in registers
    for (int m = 0; m < height; m++) copy[m] = sums[m];
    add_last_step(height, strip, x, left, copy);
    for (int m = 0; m < height; m++) sums[m] = copy[m];
  }
}

// Six rows of x from m on, and the segment from input k on. A tile has neighbouring rows of W, from `start` to `end`.
static void tall_strip(const Product *p, Strip strip, i64 m, i64 start, i64 end, i64 k) {
  const Segment *x = (const Segment *)p->inputs + k / SEGMENT * p->M + m;
  i64 N = p->w.N, stride = k ? N : 0;
  float *y = p->y + m * N;
  const float *before = k ? y : p->bias;
  for (i64 n = start; n < end; n += WIDTH) {
    // The next six rows of x may be in another core's cache, so each tile asks for a part of them.
    const char *next = (const char *)(x + HEIGHT) + (n - start) / WIDTH * 128;
    for (int i = 0; i < 2 * HEIGHT; i++) __builtin_prefetch(next + i / 2 * sizeof(Segment) + i % 2 * 64);
    quad sums[HEIGHT];
    for (int i = 0; i < HEIGHT; i++) sums[i] = before ? *(const quad *)(before + i * stride + n) : (quad){0};
    add_segment(HEIGHT, &strip, (i64[]){n, n + 1, n + 2, n + 3}, k, x, sums);
    for (int i = 0; i < HEIGHT; i++) *(quad *)(y + i * N + n) = sums[i];
  }
}

// One or two rows of x, and the inputs from `first` to `last`. A tile has a row of W from each quarter of the strip,
// and so reads four streams of addresses, each in order. One would keep too few of a core's requests in flight.
static void short_strip(const Product *p, Strip strip, int height, i64 m, i64 start, i64 end, i64 first, i64 last) {
  i64 N = p->w.N, quarter = (end - start + WIDTH - 1) / WIDTH;
  float *y = p->y + m * N;
  for (i64 row = start; row < start + quarter; row++) {
    i64 rows[WIDTH];  // past the end, the first is repeated
    for (int n = 0; n < WIDTH; n++) rows[n] = row + n * quarter < end ? row + n * quarter : row;
    quad sums[HEIGHT];
    for (int i = 0; i < height; i++) {
      const float *before = first ? y + i * N : p->bias;
      sums[i] = before ? (quad){before[rows[0]], before[rows[1]], before[rows[2]], before[rows[3]]} : (quad){0};
    }
    for (i64 k = first; k < last; k += SEGMENT)
      add_segment(height, &strip, rows, k, (const Segment *)p->inputs + k / SEGMENT * p->M + m, sums);
    for (int i = 0; i < height; i++)
      for (int n = 0; n < WIDTH; n++) y[i * N + rows[n]] = sums[i][n];
  }
}

// The outputs from `start` to `end`. This thread's next ones begin at `next`.
static void multiply_by_dots(const Product *p, i64 start, i64 end, i64 next) {
  i64 K = p->w.K, M = p->M, format = p->w.format;
  if (M <= FEW_ROWS) return short_strip(p, strip_of(p, M, PREFETCH, 256), M, 0, start, end, 0, K);

  // A block is one segment of these rows of W. Each strip fetches its share of the next block.
  for (i64 k = 0; k < K; k += SEGMENT) {
    i64 count = MIN(SEGMENT, K - k);
    i64 next_k = k + count < K ? k + count : 0, next_count = MIN(SEGMENT, K - next_k);
    i64 to_next = (next_k ? 0 : next - start) * n_bytes(format, K) + n_bytes(format, next_k) - n_bytes(format, k);
    for (i64 m = 0, height; m < M; m += height) {
      height = M - m >= HEIGHT && (end - start) % WIDTH == 0 ? HEIGHT : MIN(M - m, FEW_ROWS);
      i64 ahead = to_next + n_bytes(format, next_count) * m / M, pace = 256 * next_count * height / (count * M) + 1;
      Strip strip = strip_of(p, height, ahead, pace);
      if (height == HEIGHT) tall_strip(p, strip, m, start, end, k);
      else short_strip(p, strip, height, m, start, end, k, k + count);
    }
  }
}
