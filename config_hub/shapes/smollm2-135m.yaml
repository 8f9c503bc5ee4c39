# The shape of SmolLM2-135M, as the fields of litmodel.Config.
vocab_size: 49152
block_size: 8192
n_layer: 30
n_embd: 576
n_head: 9
n_query_groups: 3
intermediate_size: 1536
rope_base: 100000.0
tie_embeddings: true
