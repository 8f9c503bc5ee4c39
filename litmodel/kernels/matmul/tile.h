// The inner loop of dots.h. Up to six rows of x meet four rows of W: that is a tile.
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

// One segment of one row of x.
typedef struct {
  union {
    float as_floats[SEGMENT];
    uint16_t as_halves[SEGMENT];
  };
  float step;  // for IN_INT16: what the integer 1 stands for
} ALIGNED Segment;

// Where a tile's weights are.
typedef struct {
  const char *codes[WIDTH];   // from its first input on
  const char *scales[WIDTH];  // from the start of the row
  uint32_t first, count;      // that input, and how many there are: a whole number of steps, within one segment
  uint32_t span, group_size;
  i64 ahead;  // how many bytes past `codes` memory is asked for weights that will be needed later
  i64 pace;   // by how much that moves on, for each 256 bytes that are read
} Tile;

// IN_INT16 sums integers, which one segment cannot overflow. The others sum floats.
typedef struct {
  floats real;
  ints whole[2];
} Sum;

// How many weights of a row one step takes.
INLINE int step_size(int arithmetic) {
  return arithmetic == IN_FLOATS ? LANES : arithmetic == IN_BF16 ? 2 * LANES : 4 * LANES;
}

INLINE int input_bytes(int arithmetic) { return arithmetic == IN_FLOATS ? 4 : 2; }

// How many rows of W go at once. Their sums and their weights must fit the registers.
INLINE int at_once(int arithmetic, int height) {
  if (height <= FEW_ROWS) return WIDTH;
  return (arithmetic == IN_INT16 ? 2 : 4) * REGISTERS / 32;
}

// One step along k, for the rows of W at `codes`. x begins where they do.
INLINE void step(int arithmetic, int format, int height, const char *const codes[], const Scaling by[], const char *x,
                 size_t k, Sum sums[HEIGHT][WIDTH]) {
  int width = at_once(arithmetic, height);
  words weights[WIDTH];
  for (int n = 0; n < width; n++) {
    const char *source = codes[n] + n_bytes(format, k);
    if (arithmetic != IN_FLOATS) weights[n] = *(const words *)source;
    else if (format == INT8) weights[n] = (words)widen(format, source, LANES);  // its one scale can wait until the end
    else weights[n] = (words)scaled(format, widen(format, source, LANES), by[n]);
    weights[n] = in_register(weights[n]);
  }
  for (int m = 0; m < height; m++) {
    const words *source = (const words *)(x + m * sizeof(Segment) + k * input_bytes(arithmetic));
    words inputs = in_register(source[0]), more = inputs;
    if (arithmetic == IN_INT16) more = in_register(source[1]);
    for (int n = 0; n < width; n++) {
      Sum *sum = &sums[m][n];
      if (arithmetic == IN_FLOATS) sum->real = multiply_add((floats)weights[n], (floats)inputs, sum->real);
      if (arithmetic == IN_BF16) sum->real = dot_bf16(weights[n], inputs, sum->real);
      if (arithmetic == IN_INT16) dot_bytes_shorts((bytes)weights[n], inputs, more, sum->whole);
    }
  }
}

// For row m of x and the tile's row n.
typedef struct {
  floats ALIGNED lanes[HEIGHT][WIDTH];  // where the sums wait, if the tile's rows do not all go at once
  quad dots[HEIGHT];
} Results;

// The inner loop, for the tile's rows from `first` on. If they all go at once, it also adds the lanes up.
INLINE void sum_products(int arithmetic, int format, int height, const Tile *tile, int first, const char *x,
                         Results *results) {
  int width = at_once(arithmetic, height), size = step_size(arithmetic), has_groups = format > INT8;
  if (width == WIDTH) first = 0;  // it is anyway, and now the compiler knows
  const char *codes[WIDTH];
  Sum sums[HEIGHT][WIDTH];
  for (int n = 0; n < width; n++) {
    codes[n] = tile->codes[first + n];
    for (int m = 0; m < height; m++) sums[m][n] = (Sum){0};
  }

  i64 ahead = tile->ahead * 256, pace = tile->pace * n_bytes(format, size);  // in 256ths of a byte
  size_t k = 0, count = tile->count;
  do {  // a stretch that has one scale
    size_t end = has_groups ? MIN(k + tile->span, count) : count;
    i64 group = has_groups ? (tile->first + (uint32_t)k) / tile->group_size : 0;
    Scaling by[WIDTH];
    for (int n = 0; n < width; n++) by[n] = group_scaling(format, tile->scales[first + n], group);
#pragma GCC unroll 1
    do {
      for (int n = 0; n < width; n++) __builtin_prefetch(codes[n] + (ahead >> 8));
      step(arithmetic, format, height, codes, by, x, k, sums);
      k += size, ahead += pace;
    } while (k < end);
  } while (has_groups && k < count);

  for (int m = 0; m < height; m++) {
    floats in_registers[WIDTH], *lanes = width == WIDTH ? in_registers : results->lanes[m];
    for (int n = 0; n < width; n++) {
      Sum sum = sums[m][n];
      lanes[first + n] = sum.real;
      if (arithmetic == IN_INT16) lanes[first + n] = to_floats(sum.whole[0] + sum.whole[1] * 256);
    }
    if (width == WIDTH) results->dots[m] = sum_each(lanes[0], lanes[1], lanes[2], lanes[3]);
  }
}

// Each choice of constants gets an inner loop, as a function of its own. Inlined, it would not get all the registers.
typedef void Loop(const Tile *tile, int first, const char *x, Results *results);
typedef struct {
  Loop *one, *two, *tall;  // by the tile's height
} Loops;

#define DEFINE_LOOP(name, arithmetic, format, height)                              \
  static void name(const Tile *tile, int first, const char *x, Results *results) { \
    sum_products(arithmetic, format, height, tile, first, x, results);             \
  }
#define DEFINE_LOOPS(name, arithmetic, format)      \
  DEFINE_LOOP(name##_1, arithmetic, format, 1)      \
  DEFINE_LOOP(name##_2, arithmetic, format, 2)      \
  DEFINE_LOOP(name##_6, arithmetic, format, HEIGHT) \
  static const Loops name = {name##_1, name##_2, name##_6};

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
