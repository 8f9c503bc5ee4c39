# litmodel finetune_adapter --config config_hub/finetune/llama-3.1-8b/adapter.yaml --data FILE
model: meta-llama/Llama-3.1-8B-Instruct
out_dir: out/llama-3.1-8b-adapter
precision: bf16-true
train:
  lr: 9.0e-3
  global_batch_size: 16
  activation_checkpointing: true
