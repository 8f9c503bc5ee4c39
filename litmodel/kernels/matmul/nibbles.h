// The matmul for 4-bit weights, in integers: x is rounded to int8, and an instruction takes 64 products on AVX-512.
//
// A group's scale can be applied only once its integers are summed. In dots.h a lane sees just eight weights of a
// group, so the scales would cost more than the products. Here a lane is one output, and sums whole groups:
//
//     W as it is stored        turned into a panel
//     a0 a1 a2 a3 ...          a0 b0 c0 ...        Each of these is a word of eight codes.
//     b0 b1 b2 b3 ...          a1 b1 c1 ...
//     c0 c1 c2 c3 ...          a2 b2 c2 ...        sums[m] += panel[word] · x[m][word], with x repeated in every lane
//
// An output goes through the same operations in a tile of any height, so a row's result does not depend on its batch.
#pragma once
#include "product.h"

#define OUTPUTS 32  // of a panel
#define VECTORS (OUTPUTS / LANES)
#define DEPTH 256                   // inputs of a panel. Those of a row of x share one step
#define TALL (LANES == 16 ? 8 : 4)  // rows of x in a tile, at most
#define EACH_SUM for (int m = 0; m < height; m++) for (int v = 0; v < width; v++)

typedef words Turned[VECTORS];  // one word of each of a panel's rows
typedef floats Outputs[VECTORS];

// DEPTH inputs of one row of x.
typedef struct {
  uint32_t words[DEPTH / 8][2];  // a byte of codes has an even weight and an odd one. So of eight, the even come first
  float span_sums[DEPTH / 32];   // they meet the weights' offsets
  float step;
} ALIGNED Rounded;

// The bytes that x takes, as (panels, M). A tile may read past the last row.
INLINE i64 nibbles_memory(i64 M, i64 K) { return ((K + DEPTH - 1) / DEPTH * M + TALL) * sizeof(Rounded); }

// Row m of x.
static void prepare_for_nibbles(const Product *p, const float *x, i64 m) {
  i64 span = span_of(p->w, DEPTH);
  for (i64 first = 0; first < p->w.K; first += DEPTH) {
    Rounded *rounded = (Rounded *)p->inputs + first / DEPTH * p->M + m;
    float copy[DEPTH];
    int32_t integers[DEPTH];
    int8_t narrow[DEPTH];
    i64 length = copy_padded(x + first, p->w.K - first, DEPTH, copy);
    rounded->step = to_integers(copy, length, 127, integers);
    for (i64 k = 0; k < length; k++) narrow[k] = integers[k];
    for (i64 k = 0; k < length; k += 8)
      for (int i = 0; i < 8; i++) ((int8_t *)rounded->words)[k + i] = narrow[k + i % 4 * 2 + i / 4];
    for (i64 start = 0, number = 0; start < length; start += span, number++) {
      ints sums = {0};
      for (i64 k = start; k < MIN(start + span, length); k += LANES) sums += *(ints *)(integers + k);
      rounded->span_sums[number] = sum_lanes(to_floats(sums));
    }
  }
}

// Some of the bytes of a panel's rows, where they are stored.
typedef struct {
  const char *first;
  i64 stride, n_rows, length;
} Rows;

// Asks memory for what will soon be needed. The processor's own guess stops at the end of each page.
typedef struct {
  const char *address;
  i64 pace;
} Prefetcher;

INLINE void prefetch(Prefetcher *ahead, int n_times) {
  for (int i = 0; i < n_times; i++, ahead->address += ahead->pace) __builtin_prefetch(ahead->address);
}

// Turn LANES words, from `word` on, of the rows that go to vector v. What lies past their ends is zero.
INLINE void turn_square(const Rows *rows, int v, i64 word, Turned *turned) {
  floats square[LANES];
  const char *source = rows->first + v * LANES * rows->stride + 4 * word;
  i64 left = rows->length - 4 * word;
  if (rows->n_rows == OUTPUTS && left >= 4 * LANES) {
    for (int i = 0; i < LANES; i++, source += rows->stride) square[i] = *(const floats *)source;
  } else if (rows->n_rows == OUTPUTS && left % 4 == 0) {
    for (int i = 0; i < LANES; i++, source += rows->stride) square[i] = load((const float *)source, left / 4);
  } else {
    floats edge[LANES] = {0};
    for (i64 i = 0; i < MIN(LANES, rows->n_rows - v * LANES); i++)
      edge[i] = (floats)load_bytes(source + i * rows->stride, left);
    for (int i = 0; i < LANES; i++) square[i] = edge[i];
  }
  transpose(square);
  for (int i = 0; i < LANES; i++) turned[word + i][v] = (words)square[i];
}

// `turned` has room for the words of a row, rounded up to a multiple of LANES.
static void turn(const Rows *rows, Turned *turned, Prefetcher *prefetcher) {
  Prefetcher ahead = *prefetcher;
  for (int v = 0; v < VECTORS; v++)
    for (i64 word = 0; 4 * word < rows->length; word += LANES) {
      if (ahead.pace) prefetch(&ahead, (LANES * MIN(4 * LANES, rows->length - 4 * word) + 127) / 128);
      turn_square(rows, v, word, turned);
    }
  *prefetcher = ahead;
}

typedef struct {
  Turned codes[DEPTH / 8];
  Outputs scale[DEPTH / 32], offset[DEPTH / 32];  // for each span
  i64 count, span;
} ALIGNED Panel;

// For each span,  Σ (scale code + offset) x  =  scale Σ code x + offset Σ x.
INLINE void add_tile(int format, int height, int width, const Panel *panel, int first, const Rounded *x, Outputs *y,
                     Prefetcher *ahead) {
  floats totals[TALL][VECTORS];
  EACH_SUM totals[m][v] = full(0);
  for (size_t word = 0, span = 0; 8 * word < panel->count; span++) {
    size_t end = MIN(8 * word + panel->span, panel->count);
    ints sums[TALL][VECTORS];
    EACH_SUM sums[m][v] = (ints){0};
    for (; 8 * word < end; word++) {
      prefetch(ahead, 1);
      EACH_SUM {
        words codes = panel->codes[word][first + v];
        bytes even = to_unsigned(format, (bytes)(codes & 0x0f0f0f0f));
        bytes odd = to_unsigned(format, (bytes)(codes >> 4 & 0x0f0f0f0f));
        const uint32_t *inputs = x[m].words[word];
        sums[m][v] = dot_bytes(even, (bytes)repeated(inputs[0]), odd, (bytes)repeated(inputs[1]), sums[m][v]);
      }
    }
    EACH_SUM {
      totals[m][v] = multiply_add(to_floats(sums[m][v]), panel->scale[span][first + v], totals[m][v]);
      totals[m][v] = multiply_add(panel->offset[span][first + v], full(x[m].span_sums[span]), totals[m][v]);
    }
  }
  EACH_SUM y[m][first + v] = multiply_add(totals[m][v], full(x[m].step), y[m][first + v]);
}

// y[m] += x[m] · panel, for `height` rows. As many vectors go at once as the registers have room for.
INLINE void add_tiles(int format, int height, const Panel *panel, const Rounded *x, Outputs *y, Prefetcher *ahead) {
  int width = MIN(VECTORS, REGISTERS / 2 / height);
#pragma GCC unroll 1
  for (int first = 0; first < VECTORS; first += width) add_tile(format, height, width, panel, first, x, y, ahead);
}

// OUTPUTS outputs from n on. Meanwhile, memory is asked for the rows of W from `next` on.
INLINE void multiply_panels(int format, const Product *p, i64 n, i64 next) {
  Weights w = p->w;
  i64 M = p->M, n_rows = MIN(OUTPUTS, w.N - n), n_tiles = (M + TALL - 1) / TALL;
  i64 row_bytes = n_bytes(format, w.K), scales_bytes = count_groups(w) * scale_bytes(format);
  Outputs ALIGNED sums[MOST_ROWS];
  for (int v = 0; v < VECTORS; v++) {
    floats bias = {0};
    if (p->bias && v * LANES < n_rows) bias = load(p->bias + n + v * LANES, n_rows - v * LANES);
    for (i64 m = 0; m < (M <= FEW_ROWS ? M : n_tiles * TALL); m++) sums[m][v] = bias;
  }
  Turned ALIGNED scales[scales_bytes / 4 + LANES];
  Prefetcher ahead = {w.scales + next * scales_bytes, 64};
  turn(&(Rows){w.scales + n * scales_bytes, scales_bytes, n_rows, scales_bytes}, scales, &ahead);

  Panel panel;
  panel.span = span_of(w, DEPTH);
  Prefetcher scales_ahead = ahead;
  for (i64 k = 0; k < w.K; k += DEPTH) {
    panel.count = MIN(DEPTH, w.K - k);
    for (i64 span = 0; span * panel.span < panel.count; span++) {
      uint32_t byte = (uint32_t)(k + span * panel.span) / (uint32_t)w.group_size * scale_bytes(format);
      prefetch(&scales_ahead, 1);
      for (int v = 0; v < VECTORS; v++) {
        words bits = scales[byte / 4][v];
        if (format == MXFP4) bits = bits >> byte % 4 * 8 & 255;
        Scaling by = scaling_of(format, bits);
        panel.scale[span][v] = by.scale;
        panel.offset[span][v] = multiply_add(by.scale, full(-middle_of(format)), by.offset);
      }
    }
    // Half of the next rows' bytes are asked for as this panel is turned, and half as it is used.
    ahead = (Prefetcher){w.codes + next * row_bytes + OUTPUTS * k / 2, 64};
    turn(&(Rows){w.codes + n * row_bytes + k / 2, row_bytes, n_rows, n_bytes(format, panel.count)}, panel.codes,
         &ahead);
    ahead.pace = (64 + n_tiles - 1) / n_tiles;
    const Rounded *x = (const Rounded *)p->inputs + k / DEPTH * M;
    for (i64 m = 0; m < M; m += TALL) {
      if (M - m == 1) add_tiles(format, 1, &panel, x + m, sums + m, &ahead);
      else if (M - m == 2) add_tiles(format, 2, &panel, x + m, sums + m, &ahead);
      else add_tiles(format, TALL, &panel, x + m, sums + m, &ahead);  // rows past the last make sums that are dropped
    }
  }

  for (i64 m = 0; m < M; m++)
    for (int v = 0; v * LANES < n_rows; v++) store(p->y + m * w.N + n + v * LANES, sums[m][v], n_rows - v * LANES);
}

// The outputs from `start` to `end`. This thread's next ones begin at `next`.
static void multiply_by_nibbles(const Product *p, i64 start, i64 end, i64 next) {
  for (i64 n = start; n < end; n += OUTPUTS) {
    i64 after = n + OUTPUTS < end ? n + OUTPUTS : next;
    if (p->w.format == INT4) multiply_panels(INT4, p, n, after);
    if (p->w.format == UINT4) multiply_panels(UINT4, p, n, after);
    if (p->w.format == MXFP4) multiply_panels(MXFP4, p, n, after);
  }
}
