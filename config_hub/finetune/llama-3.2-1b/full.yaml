# litmodel finetune_full --config config_hub/finetune/llama-3.2-1b/full.yaml --data FILE
model: meta-llama/Llama-3.2-1B-Instruct
out_dir: out/llama-3.2-1b-full
precision: bf16-true
train:
  lr: 2.0e-5
  global_batch_size: 32
  keep_checkpoints: 2
