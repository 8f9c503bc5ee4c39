# The shape of Qwen3-0.6B, as the fields of litmodel.Config.
vocab_size: 151936
block_size: 40960
n_layer: 28
n_embd: 1024
n_head: 16
n_query_groups: 8
head_size: 128
qk_norm: head
intermediate_size: 3072
rope_base: 1000000.0
norm_eps: 1.0e-6
tie_embeddings: true
