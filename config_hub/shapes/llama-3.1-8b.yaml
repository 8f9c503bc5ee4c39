# The shape of Llama-3.1-8B, as the fields of litmodel.Config.
vocab_size: 128256
block_size: 131072
n_layer: 32
n_embd: 4096
n_head: 32
n_query_groups: 8
intermediate_size: 14336
rope_base: 500000.0
rope_scaling: llama3
rope_factor: 8.0
rope_original_block_size: 8192
rope_fast_turns: 4.0
