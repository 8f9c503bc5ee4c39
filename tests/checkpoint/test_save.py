"""What we write, read by transformers and PEFT."""

import json
import shutil
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny import EOS, SIZES, VOCAB, assert_close, assert_same_logits, load, oracle, save_model
from tiny_adapters import assert_reloads, finetune

from litmodel import GPT, Config, LitModelError
from litmodel.checkpoint import save
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import save_result
from litmodel.methods import SUMMARIES
from litmodel.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft.tuners")
ONLY_Q_AND_V = {"lora_key": False, "lora_projection": False, "lora_mlp": False}
CHAT = [{"role": "user", "content": "Hi <new>"}]


@pytest.mark.parametrize("model_type", SIZES)
@pytest.mark.parametrize(
    "settings",
    [{"lora_head": True}, ONLY_Q_AND_V, ONLY_Q_AND_V | {"lora_rslora": True, "lora_projection": True}],
    ids=["all", "q-v", "rslora"],
)
def test_peft_gives_our_logits(model_type, settings, tmp_path):
    base, out = save_model(model_type, tmp_path / "base"), tmp_path / "out"
    model = finetune(base, out, "lora", settings | {"lora_r": 3, "lora_alpha": 5})
    assert_same_logits(model, peft.PeftModel.from_pretrained(oracle(base), out))
    assert all(".lora_" in name for name in load_file(out / "adapter_model.safetensors"))
    assert_reloads(model, out)


@pytest.mark.parametrize("model_type", SIZES)
@pytest.mark.parametrize(("tied", "lora_head"), [(False, False), (True, False), (True, True)])
def test_added_tokens_are_stored_whole(model_type, tied, lora_head, tmp_path):
    base, out = save_model(model_type, tmp_path / "base", tie_word_embeddings=tied), tmp_path / "out"
    model = finetune(base, out, "lora", {"lora_head": lora_head}, ("wte", "lm_head"), VOCAB + 2)
    grown = oracle(base)
    grown.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    assert_same_logits(model, peft.PeftModel.from_pretrained(grown, out))
    assert_reloads(model, out)
    assert load(out).model.config.tie_embeddings == (tied and not lora_head)


def test_new_rows_start_as_the_mean(llama):
    base, cpu = Checkpoint.open(llama), torch.device("cpu")
    old, new = base.load(cpu, torch.float32), base.load(cpu, torch.float32, vocab_size=VOCAB + 2)
    for before, after in [(old.wte.weight, new.wte.weight), (old.lm_head.weight, new.lm_head.weight)]:
        assert torch.equal(after[:VOCAB], before)
        assert_close(after[VOCAB:], before.mean(0).expand(2, -1))


@pytest.mark.parametrize("model_type", SIZES)
@pytest.mark.parametrize("sharded", [False, True])
def test_transformers_gives_a_whole_models_logits(model_type, sharded, tmp_path, monkeypatch):
    if sharded:
        monkeypatch.setattr(save, "_SHARD_BYTES", 100_000)
    base, out = save_model(model_type, tmp_path / "base", tie_word_embeddings=sharded), tmp_path / "out"
    model = finetune(base, out, vocab_size=VOCAB + 3)
    assert (len(list(out.glob("*.safetensors"))) > 1) == sharded
    assert_same_logits(model, oracle(out))
    assert_reloads(model, out)
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == EOS


@pytest.mark.parametrize("method", ["adapter", "adapter_v2"])
@pytest.mark.parametrize("vocab_size", [None, VOCAB + 2])
def test_our_format_reloads(method, vocab_size, llama, tmp_path):
    also = ("wte", "lm_head") if vocab_size else ()
    model = finetune(llama, tmp_path / "out", method, {"adapter_prompt_length": 3}, also, vocab_size)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert set(load_file(tmp_path / "out" / "adapter_model.safetensors")) == trained
    assert_reloads(model, tmp_path / "out")
    assert load(tmp_path / "out", precision="bf16-true").generate("Hi", max_new_tokens=2).tokens


def test_a_new_method_needs_only_an_entry(llama, tmp_path, monkeypatch):
    @dataclass(kw_only=True)
    class ShiftConfig(Config):
        gain: float = 1.0

    class Shifted(GPT):
        def __init__(self, config):
            super().__init__(config)
            self.shift = torch.nn.Parameter(torch.zeros(config.vocab_size))

        def is_trainable(self, name):
            return name == "shift"

        def predict(self, x, batch):
            return super().predict(x, batch) + self.config.gain * self.shift

    with monkeypatch.context() as patch:
        patch.setitem(SUMMARIES, "shift", "")
        patch.setitem(sys.modules, "litmodel.shift", SimpleNamespace(Config=ShiftConfig, GPT=Shifted))
        model = finetune(llama, tmp_path / "out", "shift", {"gain": 3.0})
        assert_reloads(model, tmp_path / "out")
    with pytest.raises(LitModelError, match="List its module in litmodel/methods.py"):
        save_result(model, Checkpoint.open(llama), None, tmp_path)
    with pytest.raises(LitModelError, match="'shift' is not a finetuning method"):
        load(tmp_path / "out")


@pytest.mark.parametrize("method", [None, "lora", "adapter"])
def test_the_training_template_and_tokens_are_saved(method, llama, tmp_path):
    tokenizer = Tokenizer(llama)
    tokenizer.chat_template = "Q: {{ messages[0].content }}{{ eos_token }}\nA:"
    tokenizer.add_tokens(["<new>", "<|end|>"])
    finetune(llama, tmp_path / "out", method, tokenizer=tokenizer)
    ids = tokenizer.encode_chat(CHAT)
    assert ids[6:8] == [EOS + 1, EOS] and tokenizer.vocab_size == EOS + 2
    assert load(tmp_path / "out").tokenizer.encode_chat(CHAT) == ids
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(CHAT)["input_ids"] == ids


def test_a_relative_base_is_recorded_as_absolute(llama, tmp_path, monkeypatch):
    shutil.copytree(llama, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    finetune("base", tmp_path / "out", "lora")
    settings = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(tmp_path.resolve() / "base")
