# litmodel finetune_lora --config config_hub/finetune/smollm2-135m/grpo.yaml
# Run it from the repository's root, where the reward's path leads. The prompts are those of the example set.
model: HuggingFaceTB/SmolLM2-135M-Instruct
out_dir: out/smollm2-135m-grpo
objective: grpo
reward: config_hub/finetune/smollm2-135m/rewards.py:ten_words
num_samples: 8
max_new_tokens: 48
temperature: 0.8
train:
  max_steps: 24
  global_batch_size: 4
  lr: 5.0e-4
