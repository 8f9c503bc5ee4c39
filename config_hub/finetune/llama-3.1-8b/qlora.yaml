# litmodel finetune_lora --config config_hub/finetune/llama-3.1-8b/qlora.yaml --data FILE
model: meta-llama/Llama-3.1-8B-Instruct
out_dir: out/llama-3.1-8b-qlora
quantize: int4
precision: bf16-true
lora_r: 16
lora_alpha: 32
train:
  lr: 2.0e-4
  global_batch_size: 16
  activation_checkpointing: true
