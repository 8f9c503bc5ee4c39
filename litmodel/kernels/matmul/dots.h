// The matmul as dot products. Up to six rows of x meet four rows of W: that is a tile.
//
// Each of those pairs has a vector of sums in a register, whose lanes run along k. So W is read just as it is stored,
// each vector of it is unpacked once for all the rows of x, and at the end each vector of sums is added across.
// A pair goes through the same operations in a tile of any height, so a row's result does not depend on its batch.
//
// `arithmetic`, `format` and `height` are always constants: the compiler makes a loop for each choice of them.
#pragma once
#include "product.h"

enum { IN_FLOATS, IN_BF16, IN_INT16 };  // the arithmetic

#define HEIGHT 6      // rows of x in a tile, at most
#define WIDTH 4       // rows of W
#define SEGMENT 1024  // inputs at a time, so that a tile's rows of x stay in the fastest cache
#define PREFETCH 1024  // how many bytes ahead a stream asks memory. The processor's own guess stops at each page

// One segment of one row of x.
typedef struct {
  union {
    float as_floats[SEGMENT];
    uint16_t as_halves[SEGMENT];
  };
  float step;
} ALIGNED Segment;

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
      for (i64 k = 0; k < length; k++) segment->as_halves[k] = to_bf16(copy[k]);
    } else if (arithmetic == IN_INT16) {
      int32_t integers[SEGMENT];
      segment->step = to_integers(copy, length, 127 * 256, integers);
      for (i64 k = 0; k < length; k += 4 * LANES) split_shorts(integers + k, (words *)(segment->as_halves + k));
    }
  }
}

// The rows of W in a tile.
typedef struct {
  const char *codes[WIDTH];   // from the start of the segment
  const char *scales[WIDTH];  // from the start of the row
  uint32_t first, count;      // the segment's first input, and how many it has
  uint32_t span, group_size;
  i64 ahead;  // how many bytes past `codes` memory is asked for weights that will be needed later
  i64 pace;   // by how much that moves on, for each 64 bytes that are read
} Tile;

// IN_INT16 sums integers, which one segment cannot overflow. The others sum floats.
typedef struct {
  floats real;
  ints whole[2];
} Sum;

// How many weights of a row one step takes.
INLINE int step_size(int arithmetic) { return arithmetic == IN_FLOATS ? LANES : arithmetic == IN_BF16 ? 2 * LANES : 4 * LANES; }

// How many rows of W go at once. Their sums and their weights must fit the registers.
INLINE int at_once(int arithmetic, int height) {
  if (height <= FEW_ROWS) return WIDTH;
  return (arithmetic == IN_INT16 ? 2 : 4) * REGISTERS / 32;
}

// One step along k, for the rows of W at `codes`. `left` of their weights remain.
INLINE void step(int arithmetic, int format, int height, const char *const codes[], const Scaling by[], const Segment *x,
                 size_t k, i64 left, Sum sums[HEIGHT][WIDTH]) {
  int width = at_once(arithmetic, height);
  floats wide[WIDTH];
  words narrow[WIDTH];
  for (int n = 0; n < width; n++) {
    const char *source = codes[n] + n_bytes(format, k);
    if (arithmetic != IN_FLOATS) narrow[n] = in_register(load_bytes(source, n_bytes(format, left)));
    else if (format == INT8) wide[n] = widen(format, source, left);  // its one scale can wait until the end
    else wide[n] = scaled(format, widen(format, source, left), by[n]);
  }
  for (int m = 0; m < height; m++) {
    const words *source = arithmetic == IN_FLOATS ? (const words *)(x[m].as_floats + k) : (const words *)(x[m].as_halves + k);
    words inputs = in_register(source[0]), more = inputs;
    if (arithmetic == IN_INT16) more = in_register(source[1]);
    for (int n = 0; n < width; n++) {
      Sum *sum = &sums[m][n];
      if (arithmetic == IN_FLOATS) sum->real = multiply_add(wide[n], (floats)inputs, sum->real);
      if (arithmetic == IN_BF16) sum->real = dot_bf16(narrow[n], inputs, sum->real);
      if (arithmetic == IN_INT16) dot_bytes_shorts((bytes)narrow[n], inputs, more, sum->whole);
    }
  }
}

// dots[m][n] is the dot product of x[m] and the tile's row n.
INLINE void multiply_tile(int arithmetic, int format, int height, const Tile *tile, const Segment *x, quad dots[HEIGHT]) {
  int width = at_once(arithmetic, height), size = step_size(arithmetic), has_groups = format > INT8;
  int stride = has_groups ? 32 : 512 / code_bits(format);  // the weights in a cache line, or in the smallest group
  i64 pace = tile->pace * n_bytes(format, stride) / 64;
  floats totals[HEIGHT][WIDTH];
#pragma GCC unroll 1
  for (int first = 0; first < WIDTH; first += width) {
    const char *const *codes = tile->codes + first;
    Scaling by[WIDTH];
    Sum sums[HEIGHT][WIDTH];
    for (int m = 0; m < height; m++)
      for (int n = 0; n < width; n++) sums[m][n] = (Sum){0};

    size_t k = 0;
    for (i64 ahead = tile->ahead; k < tile->count;) {
      size_t end = has_groups ? MIN(k + tile->span, tile->count) : tile->count;
      i64 group = has_groups ? (tile->first + (uint32_t)k) / tile->group_size : 0;
      for (int n = 0; n < width; n++) by[n] = group_scaling(format, tile->scales[first + n], group);
      for (; k + stride <= end; k += stride, ahead += pace) {
        for (int n = 0; n < width; n++) __builtin_prefetch(codes[n] + ahead);
#pragma GCC unroll 1
        for (int i = 0; i < stride; i += size) step(arithmetic, format, height, codes, by, x, k + i, size, sums);
      }
      for (; k < end; k += size) step(arithmetic, format, height, codes, by, x, k, end - k, sums);
    }

    for (int m = 0; m < height; m++)
      for (int n = 0; n < width; n++) {
        Sum sum = sums[m][n];
        totals[m][first + n] = sum.real;
        if (arithmetic == IN_INT16) totals[m][first + n] = to_floats(sum.whole[0] + sum.whole[1] * 256);
      }
  }
  for (int m = 0; m < height; m++) dots[m] = sum_each(totals[m][0], totals[m][1], totals[m][2], totals[m][3]);
}

// The tiles of `height` rows of x, from m on.
typedef struct {
  i64 m, start, end;  // `start` and `end` are rows of W
  i64 first, last;    // inputs
  i64 ahead, pace;    // as in `Tile`
} Strip;

// A tall tile has neighbouring rows of W. A short one has a row from each quarter of the strip, and so reads four
// streams of addresses, each in order. One stream would not keep enough of a core's requests to memory in flight.
INLINE void multiply_strip(int arithmetic, int format, int height, const Product *p, Strip strip) {
  Weights w = p->w;
  i64 n_tiles = (strip.end - strip.start + WIDTH - 1) / WIDTH, scales_bytes = count_groups(w) * scale_bytes(format);
  Tile tile = {.span = span_of(w, SEGMENT), .group_size = w.group_size, .ahead = strip.ahead, .pace = strip.pace};
  for (i64 t = 0; t < n_tiles; t++)
    for (i64 k = strip.first; k < strip.last; k += SEGMENT) {
      i64 rows[WIDTH];
      quad dots[HEIGHT], scale = {1, 1, 1, 1};
      for (int n = 0; n < WIDTH; n++) {
        rows[n] = strip.start + (height == HEIGHT ? t * WIDTH + n : n * n_tiles + t);
        i64 row = MIN(rows[n], strip.end - 1);  // past the end, the last one is repeated
        tile.codes[n] = w.codes + row * n_bytes(format, w.K) + n_bytes(format, k);
        tile.scales[n] = w.scales + row * scales_bytes;
        if (format == INT8) scale[n] = group_scaling(format, tile.scales[n], 0).scale[0];
      }
      tile.first = k, tile.count = MIN(SEGMENT, w.K - k);
      const Segment *x = (const Segment *)p->inputs + k / SEGMENT * p->M + strip.m;
      multiply_tile(arithmetic, format, height, &tile, x, dots);

      for (int m = 0; m < height; m++) {
        float *y = p->y + (strip.m + m) * w.N;
        if (arithmetic == IN_INT16) dots[m] *= x[m].step;
        const float *before = k ? y : p->bias;
        int are_neighbours = height == HEIGHT && rows[WIDTH - 1] < strip.end;
        quad sums = {0};
        if (before && are_neighbours) sums = *(const quad *)(before + rows[0]);
        for (int n = 0; n < WIDTH && before && !are_neighbours; n++) sums[n] = before[MIN(rows[n], strip.end - 1)];
        sums = multiply_add_4(dots[m], scale, sums);
        if (are_neighbours) *(quad *)(y + rows[0]) = sums;
        for (int n = 0; n < WIDTH && !are_neighbours && rows[n] < strip.end; n++) y[rows[n]] = sums[n];
      }
    }
}

typedef void StripLoops(const Product *p, Strip strip, int height);
#define DEFINE_LOOPS(name, arithmetic, format)                             \
  static void name(const Product *p, Strip strip, int height) {            \
    if (height == 1) multiply_strip(arithmetic, format, 1, p, strip);      \
    else if (height == 2) multiply_strip(arithmetic, format, 2, p, strip); \
    else multiply_strip(arithmetic, format, HEIGHT, p, strip);             \
  }

DEFINE_LOOPS(fp32_in_floats, IN_FLOATS, FP32)
DEFINE_LOOPS(bf16_in_floats, IN_FLOATS, BF16)
DEFINE_LOOPS(fp16_in_floats, IN_FLOATS, FP16)
DEFINE_LOOPS(int8_in_floats, IN_FLOATS, INT8)
DEFINE_LOOPS(int4_in_floats, IN_FLOATS, INT4)
DEFINE_LOOPS(uint8_in_floats, IN_FLOATS, UINT8)
DEFINE_LOOPS(uint4_in_floats, IN_FLOATS, UINT4)
DEFINE_LOOPS(fp8_in_floats, IN_FLOATS, FP8)
DEFINE_LOOPS(mxfp4_in_floats, IN_FLOATS, MXFP4)
DEFINE_LOOPS(bf16_in_bf16, IN_BF16, BF16)
DEFINE_LOOPS(int8_in_int16, IN_INT16, INT8)

static StripLoops *loops_for(const Product *p) {
  StripLoops *in_floats[] = {fp32_in_floats,  bf16_in_floats,  fp16_in_floats, int8_in_floats, int4_in_floats,
                             uint8_in_floats, uint4_in_floats, fp8_in_floats,  mxfp4_in_floats};
  if (arithmetic_of(p) == IN_FLOATS) return in_floats[p->w.format];
  return arithmetic_of(p) == IN_BF16 ? bf16_in_bf16 : int8_in_int16;
}

// The outputs from `start` to `end`. This thread's next ones begin at `next`.
static void multiply_by_dots(const Product *p, i64 start, i64 end, i64 next) {
  StripLoops *loops = loops_for(p);
  i64 K = p->w.K, M = p->M, format = p->w.format;
  if (M <= FEW_ROWS) return loops(p, (Strip){0, start, end, 0, K, PREFETCH, 64}, M);

  // A block of W, one segment long, stays in the cache while all the rows of x meet it. Each strip meanwhile fetches its
  // share of the next block.
  for (i64 k = 0; k < K; k += SEGMENT) {
    i64 count = MIN(SEGMENT, K - k), next_k = k + count < K ? k + count : 0, next_count = MIN(SEGMENT, K - next_k);
    i64 to_next = (next_k ? 0 : next - start) * n_bytes(format, K) + n_bytes(format, next_k) - n_bytes(format, k);
    for (i64 m = 0, height; m < M; m += height) {
      height = M - m >= HEIGHT ? HEIGHT : MIN(M - m, FEW_ROWS);
      i64 ahead = to_next + n_bytes(format, next_count) * m / M, pace = 64 * next_count * height / (count * M) + 1;
      loops(p, (Strip){m, start, end, k, MIN(k + SEGMENT, K), ahead, pace}, height);
    }
  }
}
