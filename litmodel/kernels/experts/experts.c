// A mixture of experts. Only the weights of the chosen experts are read, and each only once for all of its tokens.
//
//     y[t] = Σ_s weights[t, s] down_e(act(gate_up_e(x[t])))        e = chosen[t, s]
//
// A token and one of its experts are a pair. The experts take turns, in order, and all the threads share each one's
// matmuls. The choices are read here and not in Python, so a recorded step follows them.
#include "../matmul/matmul.h"

// From activation.c.
void gated_activation(const float *gate_up, float *y, i64 kind, i64 n_rows, i64 size, i64 threads);

#define CLAMPED -1     // beside the kinds of activation.c
#define MANY_ROWS 12  // with more, copying them is worth sharing among the threads

// The same linear layer of every expert.
typedef struct {
  const char *codes, *scales;
  i64 codes_stride, scales_stride;  // in bytes, from one expert to the next
  const float *bias;
  const i64 *input_order;  // for GPTQ's act-order: the input that each column meets
  i64 format, group_size, N, K;
} StackedLinear;

// M rows of x through one expert's layer. It may change x.
static void run_layer(StackedLinear w, i64 expert, float *x, i64 M, float *y, i64 may_round, i64 threads) {
  for (i64 m = 0; m < M && w.input_order; m++) {
    float copy[w.K];
    memcpy(copy, x + m * w.K, sizeof(float) * w.K);
    for (i64 k = 0; k < w.K; k++) x[m * w.K + k] = copy[w.input_order[expert * w.K + k]];
  }
  const char *codes = w.codes + expert * w.codes_stride;
  const char *scales = w.scales ? w.scales + expert * w.scales_stride : NULL;
  const float *bias = w.bias ? w.bias + expert * w.N : NULL;
  Weights weights = {codes, scales, w.format, w.N, w.K, w.group_size};
  multiply(weights, x, bias, y, M, may_round, threads);
}

static void clamped_swiglu(const float *gate_up, float *y, float limit, float alpha, i64 M, i64 size, i64 threads) {
#pragma omp parallel for num_threads(threads) if (M > 1 && M * size > 8192)
  for (i64 m = 0; m < M; m++)
    for (i64 c = 0; c < size; c += LANES) {
      floats gate = load(gate_up + m * 2 * size + c, size - c);
      floats up = load(gate_up + m * 2 * size + size + c, size - c);
      gate = where(gate > limit, full(limit), gate);
      up = where(up > limit, full(limit), where(up < -limit, full(-limit), up));
      store(y + m * size + c, gate * sigmoid(alpha * gate) * (up + 1), size - c);
    }
}

// A counting sort. Expert e's pairs are then in `order`, up to ends[e] and from where those of e - 1 end.
static void sort_pairs(const i64 *chosen, i64 n_pairs, i64 n_expert, i64 *order, i64 *ends) {
  memset(ends, 0, sizeof(i64) * (n_expert + 1));
  for (i64 pair = 0; pair < n_pairs; pair++)
    if (chosen[pair] >= 0 && chosen[pair] < n_expert) ends[chosen[pair] + 1]++;
  for (i64 e = 1; e < n_expert; e++) ends[e] += ends[e - 1];
  for (i64 pair = 0; pair < n_pairs; pair++)
    if (chosen[pair] >= 0 && chosen[pair] < n_expert) order[ends[chosen[pair]]++] = pair;
}

// x and y are (n_tokens, n_embd), and `weights` and `chosen` are (n_tokens, per_token). The rest is room to work in:
// `order` for the pairs, `ends` for n_expert + 1, and `rows`, `before_act` and `hidden` for `most_rows` rows of n_embd,
// 2 * size and size. `may_round` is as in matmul.h.
void mix_experts(const float *x, const float *weights, const i64 *chosen, float *y,
                 const char *up_codes, const char *up_scales, i64 up_codes_stride, i64 up_scales_stride,
                 const float *up_bias, const i64 *up_order, i64 up_format, i64 up_group_size,
                 const char *down_codes, const char *down_scales, i64 down_codes_stride, i64 down_scales_stride,
                 const float *down_bias, const i64 *down_order, i64 down_format, i64 down_group_size,
                 i64 kind, i64 gated, double limit, double alpha,
                 i64 *order, i64 *ends, float *rows, float *before_act, float *hidden, i64 most_rows,
                 i64 may_round,
                 i64 n_tokens, i64 per_token, i64 n_expert, i64 n_embd, i64 size, i64 threads) {
  StackedLinear gate_up = {up_codes, up_scales, up_codes_stride, up_scales_stride, up_bias, up_order,
                           up_format, up_group_size, gated ? 2 * size : size, n_embd};
  StackedLinear down = {down_codes, down_scales, down_codes_stride, down_scales_stride, down_bias, down_order,
                        down_format, down_group_size, n_embd, size};

  sort_pairs(chosen, n_tokens * per_token, n_expert, order, ends);
  memset(y, 0, sizeof(float) * n_tokens * n_embd);
  for (i64 pair = 0; pair < n_tokens * per_token; pair++)  // a kernel cannot raise, so a bad choice shows as NaN
    if (chosen[pair] < 0 || chosen[pair] >= n_expert)
      for (i64 c = 0; c < n_embd; c++) y[pair / per_token * n_embd + c] = NAN;

  for (i64 expert = 0, n_done = 0; expert < n_expert; expert++)
    while (n_done < ends[expert]) {
      const i64 *pairs = order + n_done;
      i64 M = MIN(most_rows, ends[expert] - n_done);
      n_done += M;
#pragma omp parallel for num_threads(threads) if (M > MANY_ROWS)
      for (i64 m = 0; m < M; m++) memcpy(rows + m * n_embd, x + pairs[m] / per_token * n_embd, sizeof(float) * n_embd);

      run_layer(gate_up, expert, rows, M, before_act, may_round, threads);
      if (kind == CLAMPED) {
        clamped_swiglu(before_act, hidden, limit, alpha, M, size, threads);
      } else if (gated) {
        gated_activation(before_act, hidden, kind, M, size, threads);
      } else {  // all the rows are one long gate, and its `up` is 1
        for (i64 i = 0; i < M * size; i++) before_act[M * size + i] = 1;
        gated_activation(before_act, hidden, kind, 1, M * size, threads);
      }
      run_layer(down, expert, hidden, M, rows, may_round, threads);

      // The threads share the columns, as a token may have chosen this expert twice.
#pragma omp parallel for num_threads(threads) if (M > MANY_ROWS)
      for (i64 first = 0; first < n_embd; first += 128)
        for (i64 m = 0; m < M; m++) {
          float weight = weights[pairs[m]], *sum = y + pairs[m] / per_token * n_embd;
          for (i64 c = first; c < MIN(first + 128, n_embd); c += LANES) {
            floats output = load(rows + m * n_embd + c, n_embd - c);
            store(sum + c, multiply_add(full(weight), output, load(sum + c, n_embd - c)), n_embd - c);
          }
        }
    }
}
