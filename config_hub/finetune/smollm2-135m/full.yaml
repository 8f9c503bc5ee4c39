# litmodel finetune_full --config config_hub/finetune/smollm2-135m/full.yaml --data FILE
model: HuggingFaceTB/SmolLM2-135M-Instruct
out_dir: out/smollm2-135m-full
train:
  lr: 5.0e-5
