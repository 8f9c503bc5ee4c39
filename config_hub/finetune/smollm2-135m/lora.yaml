# litmodel finetune_lora --config config_hub/finetune/smollm2-135m/lora.yaml --data FILE
model: HuggingFaceTB/SmolLM2-135M-Instruct
out_dir: out/smollm2-135m-lora
lora_r: 8
lora_alpha: 16
train:
  lr: 5.0e-4
