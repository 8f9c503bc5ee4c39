# litmodel finetune_adapter_v2 --config config_hub/finetune/llama-3.2-1b/adapter_v2.yaml --data FILE
model: meta-llama/Llama-3.2-1B-Instruct
out_dir: out/llama-3.2-1b-adapter_v2
precision: bf16-true
train:
  lr: 5.0e-4
  global_batch_size: 16
