// The short causal convolution, on a ragged batch.
//
//     y[t] = bias + Σ_i weight[i] x[t - (size - 1) + i]        channel by channel
//
// What came before a sequence's first token is in its row of `past`, which ends up with the last size - 1 inputs.
#include "../simd.h"

#define BLOCK 256  // channels that a thread takes at a time

static const float ZEROS[BLOCK];

// A block of channels of one sequence.
typedef struct {
  const float *x, *past;  // `past` is NULL if nothing came before
  i64 x_stride, past_stride, n_past;
} Inputs;

// Token t of the sequence. The past has the tokens from -n_past to -1.
INLINE const float *input_at(Inputs in, i64 t) {
  if (t >= 0) return in.x + t * in.x_stride;
  return in.past ? in.past + (in.n_past + t) * in.past_stride : ZEROS;
}

static void convolve(Inputs in, const float *weight, const float *bias, float *y, i64 y_stride, i64 length, i64 width) {
  i64 size = in.n_past + 1;
  float taps[size][BLOCK];  // the weights, transposed so that a vector holds one tap of many channels
  for (i64 i = 0; i < size; i++)
    for (i64 c = 0; c < width; c++) taps[i][c] = weight[c * size + i];

  for (i64 t = 0; t < length; t++) {
    const float *seen[size];
    for (i64 i = 0; i < size; i++) seen[i] = input_at(in, t - in.n_past + i);
    for (i64 c = 0; c < width; c += LANES) {
      floats sum = load(bias + c, width - c);
      for (i64 i = 0; i < size; i++) sum += load(taps[i] + c, width - c) * load(seen[i] + c, width - c);
      store(y + t * y_stride + c, sum, width - c);
    }
  }
}

// x and y are (N, channels), `weight` is (channels, size), and `past` is (rows, size - 1, channels) or NULL.
// With no `state_rows`, sequence s has row s.
void causal_conv(const float *x, i64 x_stride, const float *weight, const float *bias, float *y, float *past,
                 const i64 *cu_seqlens, const i64 *input_pos, const i64 *state_rows, i64 n_sequences, i64 N,
                 i64 channels, i64 size, i64 threads) {
#pragma omp parallel for num_threads(threads) collapse(2) schedule(UNEVEN) if (N * channels > 4096)
  for (i64 s = 0; s < n_sequences; s++)
    for (i64 c = 0; c < channels; c += BLOCK) {
      i64 first = MAX(cu_seqlens[s], 0), length = MIN(cu_seqlens[s + 1], N) - first;
      if (length <= 0) continue;
      i64 width = MIN(BLOCK, channels - c), n_past = size - 1;
      float *own = past ? past + (state_rows ? state_rows[s] : s) * n_past * channels + c : NULL;
      Inputs in = {x + first * x_stride + c, input_pos[first] == 0 ? NULL : own, x_stride, channels, n_past};
      convolve(in, weight + c * size, bias ? bias + c : ZEROS, y + first * channels + c, channels, length, width);

      // The oldest goes first, as a short sequence keeps some of its past, and moves it up.
      for (i64 i = 0; own && i < n_past; i++) memcpy(own + i * channels, input_at(in, length - n_past + i), 4 * width);
    }
}
