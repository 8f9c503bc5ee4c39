// What prefill.c and backward.c share: a tile of one head's queries, with a query in each lane of a vector.
// So a softmax works lane by lane, and the keys and values are read where they lie, a number at a time.
#pragma once
#include "mods.h"
#include "softmax.h"

#define WIDTH (LANES == 8 ? 2 : 4)  // vectors of queries. AVX2 has only 16 registers
#define QUERIES (WIDTH * LANES)
#define ROWS 6  // of a matmul, whose sums are kept in registers

typedef floats PerQuery[WIDTH];  // one number for each query of a tile

typedef struct {
  const float *data;
  i64 row_stride, column_stride;
} Matrix;

// out[r * out_step] += factor Σ_c a[r, c] b[c * b_step]. A block of rows that hangs over the end repeats the last one.
INLINE void add_scaled_product(PerQuery *out, i64 out_step, const PerQuery factor, Matrix a, const PerQuery *b,
                               i64 b_step, i64 n_rows, i64 n_columns) {
  for (i64 first = 0; first < n_rows; first += ROWS) {
    const float *rows[ROWS];
    for (int r = 0; r < ROWS; r++) rows[r] = a.data + MIN(first + r, n_rows - 1) * a.row_stride;
    floats sums[ROWS][WIDTH] = {0};
    for (i64 c = 0; c < n_columns; c++)
      for (int r = 0; r < ROWS; r++)
        for (int w = 0; w < WIDTH; w++)
          sums[r][w] = multiply_add(full(rows[r][c * a.column_stride]), b[c * b_step][w], sums[r][w]);
    for (int r = 0; r < ROWS; r++)
      for (int w = 0; w < WIDTH && first + r < n_rows; w++) {
        floats *total = &out[(first + r) * out_step][w];
        *total = multiply_add(sums[r][w], factor[w], *total);
      }
  }
}

INLINE void add_product(PerQuery *out, i64 out_step, Matrix a, const PerQuery *b, i64 b_step, i64 n_rows,
                        i64 n_columns) {
  PerQuery one;
  for (int w = 0; w < WIDTH; w++) one[w] = full(1);
  add_scaled_product(out, out_step, one, a, b, b_step, n_rows, n_columns);
}

INLINE Matrix from_row(Matrix a, i64 row) { return (Matrix){a.data + row * a.row_stride, a.row_stride, 1}; }

INLINE Matrix transposed(Matrix a) { return (Matrix){a.data, a.column_stride, a.row_stride}; }

// out[c][i] = x[i, c] * factor, for `count` rows that lie `stride` apart. Spare lanes repeat the last row.
INLINE void to_lanes(PerQuery *out, const float *x, i64 count, i64 stride, i64 head_size, float factor) {
  for (int w = 0; w < WIDTH; w++)
    for (i64 c = 0; c < head_size; c += LANES) {
      floats square[LANES];
      for (int i = 0; i < LANES; i++) square[i] = load(x + MIN(w * LANES + i, count - 1) * stride + c, head_size - c);
      transpose(square);
      for (i64 i = 0; i < MIN(LANES, head_size - c); i++) out[c + i][w] = square[i] * factor;
    }
}

// The way back: y[i, c] = x[c][i] * factor[i].
INLINE void from_lanes(float *y, const PerQuery *x, i64 count, i64 stride, i64 head_size, const PerQuery factor) {
  for (int w = 0; w * LANES < count; w++)
    for (i64 c = 0; c < head_size; c += LANES) {
      floats square[LANES];
      for (int i = 0; i < LANES; i++) square[i] = x[MIN(c + i, head_size - 1)][w] * factor[w];
      transpose(square);
      for (i64 i = 0; i < MIN(LANES, count - w * LANES); i++)
        store(y + (w * LANES + i) * stride + c, square[i], head_size - c);
    }
}

// Who the queries are.
typedef struct {
  const Mods *mods;
  int32_t b, h, window;
  i64 start, end;  // the keys that any of them can see
  int32_t ALIGNED position[QUERIES];
} Tile;

INLINE Tile tile_of(const Mods *mods, i64 b, i64 h, const i64 *input_pos, i64 count, i64 L, i64 window) {
  Tile tile = {mods, b, h, window ? MIN(window, INT32_MAX) : INT32_MAX, L, 0};
  for (i64 i = 0; i < QUERIES; i++) {
    i64 p = tile.position[i] = input_pos[MIN(i, count - 1)];
    tile.start = MIN(tile.start, MAX(p - tile.window + 1, 0));
    tile.end = MAX(tile.end, MIN(p + 1, L));
  }
  return tile;
}

INLINE At at(const Tile *tile, int query, i64 key) { return (At){tile->b, tile->h, tile->position[query], key}; }

// hidden[j][i] is all ones if query i does not see key start + j. Returns whether any query sees any of the keys.
INLINE int find_hidden(int32_t hidden[KEYS][QUERIES], const Tile *tile, i64 start, i64 n_keys) {
  int32_t ALIGNED sees_any[QUERIES] = {0};
  for (i64 j = 0; j < n_keys; j++)
    EACH_LANE for (int i = 0; i < QUERIES; i++) {
      int32_t distance = tile->position[i] - (int32_t)(start + j);
      int32_t sees = (distance >= 0) & (distance < tile->window) & mask_mod(tile->mods, at(tile, i, start + j));
      hidden[j][i] = sees - 1;
      sees_any[i] |= sees;
    }
  int32_t any = 0;
  for (int i = 0; i < QUERIES; i++) any |= sees_any[i];
  return any;
}

INLINE void modify_scores(PerQuery *modified, const PerQuery *scores, const Tile *tile, i64 start, i64 n_keys) {
  for (i64 j = 0; j < n_keys; j++)
    EACH_LANE for (int i = 0; i < QUERIES; i++)
      ((float *)modified[j])[i] = score_mod(tile->mods, at(tile, i, start + j), ((const float *)scores[j])[i]);
}
