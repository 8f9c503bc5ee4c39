# litmodel finetune_lora --config config_hub/finetune/smollm2-135m/dpo.yaml
# With no --data, the pairs prefer a one-line answer to the model's own long one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
out_dir: out/smollm2-135m-dpo
objective: dpo
beta: 0.1
train:
  epochs: 3
  lr: 1.0e-4
