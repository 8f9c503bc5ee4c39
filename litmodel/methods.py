"""The finetuning methods that subclass GPT. Each is a module of this package with a `Config` and a `GPT`.

A line here is all that a new one needs: it gets a `finetune_NAME` command, and its results save and reload.
"""

SUMMARIES = {
    "lora": "Train a LoRA adapter on a file of examples.",
    "adapter": "Train a LLaMA-Adapter: a learned prompt in each layer.",
    "adapter_v2": "Train a LLaMA-Adapter V2: that, plus scales, biases and norms.",
}
