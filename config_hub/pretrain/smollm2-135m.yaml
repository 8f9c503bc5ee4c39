# litmodel pretrain --config config_hub/pretrain/smollm2-135m.yaml --data FOLDER
# SmolLM2-135M's shape on 2.6B tokens, about 20 a parameter, for one GPU or several (--devices).
out_dir: out/pretrain-smollm2-135m
tokenizer: HuggingFaceTB/SmolLM2-135M
shape: ../shapes/smollm2-135m.yaml
precision: bf16-true
train:
  max_steps: 10000
  max_seq_length: 2048
  global_batch_size: 128
  micro_batch_size: 4
  lr: 2.0e-3
  lr_warmup_steps: 500
  save_interval: 500
  keep_checkpoints: 3
eval:
  interval: 500
