shape:
  block_size: 40
  n_layer: 1
  n_embd: 12
  n_head: 2
  sliding_window: 5
  qk_norm: all
  norm: layer
  post_norms: true
  intermediate_size: 20
tokenizer: /RELEASE/base
revision: null
data:
- /RELEASE/text.txt
val_data: null
val_fraction: null
cache_dir: /RELEASE/tokens
encoding: null
out_dir: /RELEASE/pretrain
resume: false
seed: 1337
precision: null
device: cpu
devices: null
num_nodes: null
strategy: ddp
kernels: auto
logger_name: csv
train:
  epochs: null
  max_steps: 4
  global_batch_size: 2
  micro_batch_size: null
  max_seq_length: 16
  lr: 0.01
  lr_warmup_steps: null
  weight_decay: 0.1
  max_norm: 1.0
  save_interval: 2
  keep_checkpoints: null
  activation_checkpointing: false
eval:
  interval: null
  max_new_tokens: 0
