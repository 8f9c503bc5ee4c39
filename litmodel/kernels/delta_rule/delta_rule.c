// The gated delta rule, a token at a time, on a ragged batch.
//
//     S = exp(decay) S        S += k (beta (v - Sᵀ k))ᵀ        y = Sᵀ q
//
// A thread takes one head of one sequence, so S comes from memory once and then stays in the processor's cache. That
// serves a prompt too: the chunked form needs more arithmetic, which pays only on tensor cores.
// A column of S never meets another, so a vector holds LANES columns, and no vector is ever summed across.
#include "../simd.h"

#define WIDTH (LANES == 16 ? 8 : 4)  // vectors of columns. Each needs two registers

// One head of one token. q and k are as they came, and their scales give them the right lengths.
typedef struct {
  const float *q, *k, *v;
  float *y;
  float q_scale, k_scale, fade, beta;
} Token;

INLINE float inverse_length(const float *x, i64 size) {
  floats squares = {0};
  for (i64 c = 0; c < size; c += LANES) squares += load(x + c, size - c) * load(x + c, size - c);
  return 1 / sqrtf(sum_lanes(squares) + 1e-6f);
}

// Take a token into `n_vectors` vectors of S's columns, from column c on. Each vector has `count` of them.
INLINE void update(int n_vectors, i64 count, float *S, i64 c, Token token, i64 key_size, i64 value_size) {
  floats recalled[WIDTH] = {0}, correction[WIDTH], y[WIDTH] = {0};
  for (i64 i = 0; i < key_size; i++) {
    float k = token.k[i];
    for (int w = 0; w < n_vectors; w++) recalled[w] += k * load(S + i * value_size + c + w * LANES, count);
  }
  for (int w = 0; w < n_vectors; w++) {
    floats error = load(token.v + c + w * LANES, count) - recalled[w] * (token.fade * token.k_scale);
    correction[w] = error * (token.beta * token.k_scale);
  }
  for (i64 i = 0; i < key_size; i++) {
    float k = token.k[i], q = token.q[i];
    for (int w = 0; w < n_vectors; w++) {
      float *place = S + i * value_size + c + w * LANES;
      floats updated = token.fade * load(place, count) + k * correction[w];
      store(place, updated, count);
      y[w] += q * updated;
    }
  }
  for (int w = 0; w < n_vectors; w++) store(token.y + c + w * LANES, y[w] * token.q_scale, count);
}

// q and k are (N, key_heads, key_size), and v and y are (N, heads, value_size). Each input has its own stride between
// tokens. `decay` and `beta` are (N, heads). `memory` is (rows, heads, key_size, value_size), and with no `state_rows`,
// sequence s has row s. If there is no memory, `scratch` has one S for each thread.
void delta_rule(const float *q, i64 q_stride, const float *k, i64 k_stride, const float *v, i64 v_stride,
                const float *decay, const float *beta, float *y, float *memory, float *scratch, const i64 *cu_seqlens,
                const i64 *input_pos, const i64 *state_rows, i64 n_sequences, i64 N, i64 key_heads, i64 heads,
                i64 key_size, i64 value_size, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 thread = 0; thread < threads; thread++)
    for (i64 task = thread; task < n_sequences * heads; task += threads) {  // so a long sequence's heads are shared out
      i64 s = task / heads, head = task % heads;
      i64 first = MAX(cu_seqlens[s], 0), end = MIN(cu_seqlens[s + 1], N);
      if (first >= end) continue;
      i64 row = state_rows ? state_rows[s] : s, area = key_size * value_size;
      float *S = memory ? memory + (row * heads + head) * area : scratch + thread * area;
      if (!memory || input_pos[first] == 0) memset(S, 0, 4 * area);

      i64 key_head = head / (heads / key_heads);
      for (i64 t = first; t < end; t++) {
        Token token = {
            .q = q + t * q_stride + key_head * key_size,
            .k = k + t * k_stride + key_head * key_size,
            .v = v + t * v_stride + head * value_size,
            .y = y + (t * heads + head) * value_size,
            .fade = expf(decay[t * heads + head]),
            .beta = beta[t * heads + head],
        };
        token.q_scale = inverse_length(token.q, key_size) / sqrtf(key_size);
        token.k_scale = inverse_length(token.k, key_size);
        i64 c = 0;
        for (; c + WIDTH * LANES <= value_size; c += WIDTH * LANES)
          update(WIDTH, LANES, S, c, token, key_size, value_size);
        for (; c < value_size; c += LANES) update(1, value_size - c, S, c, token, key_size, value_size);
      }
    }
}
