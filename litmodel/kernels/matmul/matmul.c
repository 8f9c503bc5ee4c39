// y[m, n] = b[n] + Σ_k x[m, k] W[n, k]
//
// W is stored as fp32, bf16, fp16 or a format of quantize.py, and is read where it lies: it stays the tensor that
// PyTorch has. This file shares the work among the threads, and two kernels do it.
//
// A dot product instruction is two or four times as fast as floats are, but both of its operands must be narrow. The
// weights already are. So if the caller allows it, x is rounded, each row by itself:
//
//     weights    x        an input's error                           kernel
//     any        fp32     none                                       dots.h
//     bf16       bf16     2^-9 of itself                             dots.h, if the processor has the instruction
//     int8       int16    2^-16 of the largest of 1,024 neighbours   dots.h
//     4 bits     int8     2^-8 of the largest of 256                 nibbles.h
#include <stdlib.h>

#include "dots.h"
#include "nibbles.h"

// How many outputs a thread takes at a time. With few rows of x, long stretches of W are read the fastest.
static i64 task_size(const Product *p, i64 threads) {
  if (p->M > FEW_ROWS) return p->w.N >= 32 * threads * OUTPUTS ? 2 * OUTPUTS : OUTPUTS;
  i64 n_tasks = threads * (1 + p->w.N * n_bytes(p->w.format, p->w.K) / threads / (1 << 20));
  return (p->w.N + n_tasks * OUTPUTS - 1) / (n_tasks * OUTPUTS) * OUTPUTS;
}

void multiply(Weights w, const float *x, const float *bias, float *y, i64 M, i64 may_round, i64 threads) {
  if (M == 0 || w.N == 0) return;
  int is_in_nibbles = may_round && code_bits(w.format) == 4;
  i64 n_rows = MIN(M, MOST_ROWS);
  void *inputs = aligned_alloc(64, is_in_nibbles ? nibbles_memory(n_rows, w.K) : dots_memory(n_rows, w.K));
  for (i64 i = 0; i < M * w.N && !inputs; i++) y[i] = NAN;  // a kernel cannot raise an error

  for (i64 first = 0; first < M && inputs; first += MOST_ROWS) {
    Product p = {w, MIN(MOST_ROWS, M - first), inputs, bias, y + first * w.N, may_round};
#pragma omp parallel for num_threads(threads) if (p.M > FEW_ROWS)
    for (i64 m = 0; m < p.M; m++)
      (is_in_nibbles ? prepare_for_nibbles : prepare_for_dots)(&p, x + (first + m) * w.K, m);

    // A faster core takes more tasks. Each thread claims its next one early, so as to know which weights to fetch.
    i64 size = task_size(&p, threads), n_taken = threads * size;
#pragma omp parallel for num_threads(threads) if (w.N > size)
    for (i64 thread = 0; thread < threads; thread++)
      for (i64 start = thread * size, next; start < w.N; start = next) {
        next = __atomic_fetch_add(&n_taken, size, __ATOMIC_RELAXED);
        i64 end = MIN(start + size, w.N), to_fetch = next < w.N ? next : start;
        (is_in_nibbles ? multiply_by_nibbles : multiply_by_dots)(&p, start, end, to_fetch);
      }
  }
  free(inputs);
}

void matmul(const float *x, const char *codes, const char *scales, const float *bias, float *y, i64 format,
            i64 group_size, i64 M, i64 N, i64 K, i64 may_round, i64 threads) {
  multiply((Weights){codes, scales, format, N, K, group_size}, x, bias, y, M, may_round, threads);
}
