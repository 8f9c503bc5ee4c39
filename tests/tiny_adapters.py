"""Adapters with random values on tiny models, saved by PEFT or by us."""

import peft
import torch
from tiny import DEVICE, assert_close, load, oracle, tokens

from litmodel import GPT
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import save_result
from litmodel.methods import builder
from litmodel.tokenizer import Tokenizer

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def save_adapter(base, folder, vocab_size=None, **settings):
    """Have PEFT save an adapter with random values in all that it trains, and return its model."""
    model = oracle(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    settings = {"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)
    return model.eval()


def finetune(source, out, method=None, settings=None, also=(), vocab_size=None, tokenizer=None):
    """Put random values in all that the method trains, and in the modules `also`, and save the result."""
    base = Checkpoint.open(source)
    build = builder(method, settings or {}) if method else GPT
    model = base.load(torch.device(DEVICE), torch.float32, build, vocab_size=vocab_size)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(model.is_trainable(name) or name.rpartition(".")[0] in also)
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    out.mkdir()
    save_result(model, base, tokenizer or Tokenizer(source), out)
    return model


def assert_reloads(model, folder):
    idx = tokens(2, 11, vocab=model.config.vocab_size)
    assert_close(load(folder).model(idx), model(idx))
