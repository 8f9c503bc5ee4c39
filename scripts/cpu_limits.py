"""What a CPU's cores can do at most, with the instructions that our kernels are built for."""

import time
from functools import cache

import torch
from torch import Tensor

from litmodel.kernels.build import call

_STEPS, _CHAINS = 2_000_000, 12
_SOURCE = (
    f"""#include "simd.h"
#define STEPS {_STEPS}
#define CHAINS {_CHAINS}
"""
    + r"""
// Each thread reads its share as four streams, which is the fastest way that we know.
void read_all(const char *bytes, uint32_t *result, i64 size, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 thread = 0; thread < threads; thread++) {
    i64 length = size / threads / 4 / 64 * 64 - 4160;  // so that the streams do not compete for places in the cache
    const char *own = bytes + size / threads / 64 * 64 * thread;
    words all = {0};
    for (i64 line = 0; line < length; line += 64)
      for (int stream = 0; stream < 4; stream++) {
        __builtin_prefetch(own + stream * length + line + 1024);
        all ^= *(const words *)(own + stream * length + line);
      }
    result[thread] = all[0];
  }
}

// Multiply and add, in registers alone. Each counts the products of one step.
#define SPIN(name, type, products, step)                        \
  void name(float *result, i64 threads) {                       \
    _Pragma("omp parallel for num_threads(threads)")            \
    for (i64 thread = 0; thread < threads; thread++) {          \
      type sums[CHAINS];                                        \
      for (int i = 0; i < CHAINS; i++) sums[i] = (type)opaque(repeated(0)); \
      words a = repeated(result[1]), b = a;                     \
      for (i64 n = 0; n < STEPS; n++)                           \
        for (int i = 0; i < CHAINS; i++) { a = opaque(a); type sum = sums[i]; sums[i] = step; } \
      for (int i = 0; i < CHAINS; i++) result[2] += sums[i][0]; \
    }                                                           \
    result[0] = (float)products * LANES * threads;              \
  }

INLINE words opaque(words x) {
#ifdef NEON
  __asm__ volatile("" : "+w"(x));
#else
  __asm__ volatile("" : "+v"(x));
#endif
  return x;
}

SPIN(in_floats, floats, 1, multiply_add((floats)a, (floats)b, sum))
SPIN(in_bf16, floats, (HAS_BF16_DOT ? 2 : 0), dot_bf16(a, b, sum))
SPIN(in_int16, ints, 2, dot_shorts((shorts)a, (shorts)b, sum))
SPIN(in_int8, ints, 8, dot_bytes((bytes)a, (bytes)b, (bytes)b, (bytes)a, sum))
"""
)


@cache
def _far_more_than_any_cache() -> Tensor:
    return torch.ones(2**30, dtype=torch.uint8)


def bytes_a_second() -> float:
    memory, result = _far_more_than_any_cache(), torch.zeros(torch.get_num_threads(), dtype=torch.int32)
    started = time.perf_counter()
    for _ in range(4):
        call("read_all", memory, result, len(memory), source=_SOURCE)
    return 4 * len(memory) / (time.perf_counter() - started)


def flops(quantize: str | None) -> float:
    """In the arithmetic that the default precision has for such weights."""

    def of(name: str) -> float:
        result, started = torch.zeros(3), time.perf_counter()
        call(name, result, source=_SOURCE)
        return 2 * float(result[0]) * _STEPS * _CHAINS / (time.perf_counter() - started)

    names = {None: ["in_floats", "in_bf16"], "int8": ["in_int16"], "int4": ["in_int8"]}[quantize]
    return max(of(name) for name in names for _ in range(5))
