# litmodel finetune_adapter --config config_hub/finetune/smollm2-135m/adapter.yaml --data FILE
model: HuggingFaceTB/SmolLM2-135M-Instruct
out_dir: out/smollm2-135m-adapter
adapter_prompt_length: 10
train:
  lr: 2.0e-2
