# litmodel finetune_adapter --config config_hub/finetune/llama-3.2-1b/adapter.yaml --data FILE
model: meta-llama/Llama-3.2-1B-Instruct
out_dir: out/llama-3.2-1b-adapter
precision: bf16-true
train:
  lr: 9.0e-3
  global_batch_size: 16
