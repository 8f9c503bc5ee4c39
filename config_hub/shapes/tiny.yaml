# A shape for trying things out, as the fields of litmodel.Config.
vocab_size: 512
block_size: 4096
n_layer: 2
n_embd: 64
n_head: 4
n_query_groups: 2
intermediate_size: 128
