"""The real models whose shapes the kernels are compiled and timed at."""

from litmodel.config import Config

LLAMA_8B = Config(vocab_size=128256, n_embd=4096, n_head=32, n_query_groups=8, intermediate_size=14336)
LLAMA_1B = Config(vocab_size=128256, n_embd=2048, n_head=32, n_query_groups=8, intermediate_size=8192)
QWEN_06B = Config(vocab_size=151936, n_embd=1024, n_head=16, n_query_groups=8, head_size=128, intermediate_size=3072)
SMOL_135M = Config(vocab_size=49152, n_embd=576, n_head=9, n_query_groups=3, intermediate_size=1536)
SMOL_17B = Config(vocab_size=49152, n_embd=2048, n_head=32, intermediate_size=8192)


def heads(config: Config) -> tuple[int, int, int]:
    return config.n_head, config.n_query_groups, config.head_size
