# litmodel finetune_adapter_v2 --config config_hub/finetune/smollm2-135m/adapter_v2.yaml --data FILE
model: HuggingFaceTB/SmolLM2-135M-Instruct
out_dir: out/smollm2-135m-adapter_v2
adapter_prompt_length: 10
train:
  lr: 1.0e-3
