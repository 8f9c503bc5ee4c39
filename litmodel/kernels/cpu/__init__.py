"""The kernels for a CPU, in C: `--kernels native`. They compute in fp32, and autograd does not see them.

matmul.c       a linear layer, straight from fp32, bf16, fp16 or quantised weights
prefill.c      attention for a prompt
decode.c       attention for single queries, against a dense or paged cache
norm.c         RMSNorm, with the residual add before it
rope.c         RoPE, and the write to the cache
activation.c   the gated activation
experts.c      a mixture of experts, reading only the chosen ones. experts.py launches it
conv.c         the short convolution of a recurrent layer
delta_rule.c   Gated DeltaNet's memory, a token at a time
recurrent.py   calls those two
simd.h         the vector instructions, for each kind of processor
launchers.py   checks the tensors, makes the outputs, and calls the C
build.py       compiles the C on first use, and caches it
replay.py      records a decode step and replays it without its Python, as a CUDA graph would
"""
