// The online softmax that prefill.c and decode.c share.
//
// Each tile of keys has a softmax of its own: its largest score, Σ exp(score - max), and Σ exp(score - max) v. The
// tiles are then folded together, in order. They begin at fixed positions, and both kernels add up every sum in the
// same order. So a query gets the very same bits from either, whatever its batch and however many threads there are.
//
// That matters because the next matmul may round its input (matmul.c). A last bit could tip one of those roundings,
// that would tip more in the next layer, and now and then a request would get another token than it does alone.
#pragma once
#include "../simd.h"

#define KEYS 48        // in a tile
#define LOWEST -1e30f  // the max of no scores at all. With -infinity, their weights would be NaN

// The position at which the tile after this one's begins.
INLINE i64 next_tile(i64 position) { return (position / KEYS + 1) * KEYS; }

// A sink is a first key, with a score of its own and a value of zero. It may be NULL.
INLINE float first_max(const float *sink) { return sink ? MAX(*sink, LOWEST) : LOWEST; }
INLINE float first_sum(const float *sink) { return sink ? 1 : 0; }

// By how much to multiply the weighted values so far, and those of a tile, before they are added.
typedef struct {
  floats before, tile;
} Shares;

// Each was weighed against its own max, and from now on both are weighed against the larger.
INLINE Shares fold(floats *max, floats *sum, floats tile_max, floats tile_sum) {
  floats new_max = larger(tile_max, *max);
  Shares shares = {exp_lanes(*max - new_max), exp_lanes(tile_max - new_max)};
  *max = new_max;
  *sum = multiply_add(tile_sum, shares.tile, *sum * shares.before);
  return shares;
}

// A query that saw no key gets zeros.
INLINE floats reciprocal(floats sum) { return where(sum == 0, full(0), 1 / sum); }
