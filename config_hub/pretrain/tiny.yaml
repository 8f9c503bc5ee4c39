# litmodel pretrain --config config_hub/pretrain/tiny.yaml
# A Llama of 0.9M parameters that reads 1.2M bytes, for a CPU. Without --data, it learns Python's standard library.
out_dir: out/pretrain-tiny
tokenizer: bytes
shape:
  block_size: 128
  n_layer: 4
  n_embd: 128
  n_head: 4
  intermediate_size: 384
train:
  max_steps: 600
  global_batch_size: 16
  micro_batch_size: 16
  lr: 3.0e-3
eval:
  interval: 200
