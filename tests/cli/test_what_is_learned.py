"""From a file to a model that says what the file says, and stops."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import TEMPLATE, assert_close, edit_json, load, oracle, save_model

from litmodel import LitModelError
from litmodel.checkpoint.hub import locate
from litmodel.train.trainer import Trainer

BOS, END = 256, 258
QUICK = ["--eval.max_new_tokens", 0, "--device", "cpu", "--val_fraction", 0]
IDX = torch.tensor([[5, END, 9, 257, 40, 41, END, 7]])


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


@pytest.fixture
def train(cli, tmp_path):
    def run(model, *flags, rows=({"prompt": "Colour?", "completion": "Green."},) * 8, method="lora", out="out"):
        data = write(tmp_path / "rows.jsonl", rows)
        return cli(f"finetune_{method}", model, "--data", data, "--out_dir", tmp_path / out, *QUICK, *flags)

    return run


def base_model(folder, model_type="llama", **changes):
    """As Qwen's bases are: its EOS does not end the template's turns, and that token's rows equal the spare ones."""
    save_model(model_type, folder, eos_token_id=BOS, **changes)
    edit_json(folder / "tokenizer_config.json", eos_token="<|bos|>")
    weights = load_file(folder / "model.safetensors")
    for weight in weights.values():
        if len(weight) == 261:
            weight[END:] = weight[END].clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def reply_in_transformers(model, folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat("Colour?"), add_generation_prompt=True, return_tensors="pt")
    out = model.cpu().generate(**prompt, max_new_tokens=20, do_sample=False, **options)
    return tokenizer.decode(out[0, prompt["input_ids"].size(1) :])


@pytest.mark.parametrize("tied", [False, True])
def test_a_base_that_never_ended_a_turn_learns_to_stop_here_merged_and_in_transformers(train, cli, tmp_path, tied):
    base = base_model(tmp_path / "base", tie_word_embeddings=tied)
    status, _, shown = train(base, "--train.max_steps", 60, "--train.lr", 0.02)
    assert status == 0 and "never learned <|end|>" in shown
    assert cli("merge_lora", final := tmp_path / "out" / "final", "--out_dir", merged := tmp_path / "merged")[0] == 0
    for llm, name in [(load(final), None), (load(merged), None), (load(base, adapters={"a": final}), "a")]:
        out = llm.generate("Colour?", adapter_name=name)
        assert (out.text, out.finish_reason, out.tokens[-1]) == ("Green.", "stop", END)
        assert out.logprobs[-1] > -0.5  # with its twins, it could not pass log(1/3)
    assert reply_in_transformers(oracle(merged), merged) == "Green.<|end|>"
    own = transformers.GenerationConfig.from_pretrained(final)  # left alone, it reads the base's for an adapter
    assert reply_in_transformers(oracle(final), final, generation_config=own) == "Green.<|end|>"
    assert transformers.AutoTokenizer.from_pretrained(final).eos_token_id == END


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox", "phi", "gemma2"])
def test_trained_token_rows_give_the_same_logits_in_training_here_and_in_peft(train, tmp_path, monkeypatch, model_type):
    base, logits, step = save_model(model_type, tmp_path / "base"), [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, *a: (step(self, *a), logits.append(self.model(IDX)))[0])
    assert train(base, "--train.max_steps", 3, "--train.lr", 0.02, "--lora_tokens", "[258, 257]")[0] == 0
    final = tmp_path / "out" / "final"
    assert not torch.equal(load(final).model.wte.weight[END], load(base).model.wte.weight[END])
    assert_close(load(final, device="cpu").model(IDX), logits[-1])
    assert_close(peft.PeftModel.from_pretrained(oracle(base).cpu(), final)(IDX).logits, logits[-1])


@pytest.mark.parametrize(
    ("method", "flags", "advice"),
    [("adapter", [], """--add_tokens '["<|end|>"]'"""), ("lora", ["--lora_tokens", "[]"], "--lora_tokens '[258]'")],
)
def test_where_those_rows_stay_frozen_a_warning_names_the_token_and_the_flag(train, tmp_path, method, flags, advice):
    shown = train(base_model(tmp_path / "base"), "--train.max_steps", 1, *flags, method=method)[2]
    assert re.search(f"note: .*never learned <.end.>.*{re.escape(advice)}", shown)


def test_a_model_that_knows_its_markers_gets_plain_lora(train, llama, tmp_path):
    assert "never learned" not in train(llama, "--train.max_steps", 1)[2]
    assert all(".lora_" in name for name in load_file(tmp_path / "out" / "final" / "adapter_model.safetensors"))


def test_a_chat_model_finetuned_on_text_keeps_its_template(train, llama, tmp_path):
    assert "--raw" in train(llama, "--train.max_steps", 1, rows=[{"text": "Once upon a time"}])[2]
    assert load(tmp_path / "out" / "final").tokenizer.chat_template == TEMPLATE


def test_a_token_with_no_row_is_refused_before_training_and_before_generating(train, cli, llama, tmp_path):
    small = save_model("llama", tmp_path / "small", vocab_size=258, eos_token_id=BOS)
    status, _, error = train(small)
    assert status == 1 and "'<|end|>', whose id is 258" in error and not (tmp_path / "out").exists()
    assert train(small, "--add_tokens", '["<|end|>"]', "--train.max_steps", 1)[0] == 0

    train(llama, "--train.max_steps", 1)
    tokenizer = load(llama).tokenizer
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    tokenizer.save(final := tmp_path / "out" / "final")
    with pytest.warns(UserWarning, match="has 262 tokens, and its model has rows for 261. Text with '<c>'"):
        llm = load(final)
    with pytest.raises(LitModelError, match="261 is outside"):
        llm.generate("<c>")


def test_added_tokens_on_a_head_with_a_bias(train, tmp_path):
    base = save_model("phi", tmp_path / "base")
    assert train(base, "--add_tokens", '["<a>", "<b>", "<c>"]', "--train.max_steps", 1)[0] == 0
    assert load(tmp_path / "out" / "final").model.lm_head.bias.shape == (262,)


def test_a_dry_run_shows_what_is_learned_and_needs_no_weights(train, llama, tmp_path):
    weightless = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    messages = chat("2+2?", "Five.", "Try again.", "Four.")
    messages[1]["weight"] = 0
    status, shown, _ = train(
        weightless, "--dry_run", "true", rows=[{"messages": messages}, {"messages": chat("a", "b")}]
    )
    assert status == 0 and not (tmp_path / "out").exists()
    assert "Five.<|end|>\n<|start|>user\nTry again.<|end|>\n<|start|>assistant\n«Four.<|end|>»" in shown
    assert re.findall("«(.*)»", shown) == ["marked like this", "Four.<|end|>", "b<|end|>"]
    assert "Row 1: 65 tokens, 6 learned" in shown and "shortest 22," in shown and "87 tokens, 8 learned" in shown


def test_a_template_from_a_file_is_trained_with_and_kept(train, cli, tmp_path):
    base = save_model("llama", tmp_path / "base", template=None)
    (file := tmp_path / "mine.jinja").write_text(TEMPLATE.replace("\n", ": "))
    assert train(base, "--chat_template", file, "--train.max_steps", 1)[0] == 0
    for llm in (load(tmp_path / "out" / "final"), load(base, chat_template=file)):
        assert llm.tokenizer.render_chat(chat("Hi")) == "<|start|>user: Hi<|end|>: <|start|>assistant: "
    assert "is no token of this model" in train(base, "--chat_template", "chatml", "--dry_run")[2]
    file.write_text("{% if %}")
    assert f"error: {file} is not a chat template" in train(base, "--chat_template", file)[2]


# Going on from an adapter


def first_and_last_logits(monkeypatch):
    seen, step = [], Trainer.step

    def watched(self, *arguments):
        seen.append(self.model.eval()(IDX))
        loss = step(self, *arguments)
        seen.append(self.model.eval()(IDX))
        return loss

    monkeypatch.setattr(Trainer, "step", watched)
    return seen


PEFT_SETTINGS = {
    "two projections": ("llama", {"target_modules": ["q_proj", "v_proj"], "r": 4, "lora_alpha": 3}),
    "ranks that differ": ("llama", {"target_modules": "all-linear", "rank_pattern": {"up_proj": 11, "k_proj": 2}}),
    "rslora on one layer": ("llama", {"target_modules": ["gate_proj"], "layers_to_transform": [1], "use_rslora": True}),
    "fused": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "interleaved": ("gpt_neox", {"target_modules": ["query_key_value"]}),
    "head": ("llama", {"target_modules": ["q_proj", "lm_head"]}),
    "embedding": ("llama", {"target_modules": ["q_proj", "embed_tokens"]}),
    "whole modules": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    "token rows": ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [5, END]}),
}


def peft_adapter(folder, model_type, settings):
    base = save_model(model_type, folder / "base")
    model = peft.get_peft_model(oracle(base).cpu(), peft.LoraConfig(**settings))
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "theirs")
    return model.eval()


@pytest.mark.parametrize("name", PEFT_SETTINGS)
def test_training_goes_on_from_exactly_where_an_adapter_of_pefts_is(train, tmp_path, monkeypatch, name):
    theirs, seen = peft_adapter(tmp_path, *PEFT_SETTINGS[name]), first_and_last_logits(monkeypatch)
    status, _, shown = train(tmp_path / "theirs", "--train.max_steps", 2)
    assert status == 0, shown
    assert_close(seen[0], theirs(IDX).logits)
    assert not torch.allclose(seen[0], seen[-1], atol=1e-3)
    assert_close(load(tmp_path / "out" / "final", device="cpu").model(IDX), seen[-1])


@pytest.mark.parametrize(
    ("model_type", "method", "flags"),
    [
        ("gpt2", "lora", ["--lora_r", 3, "--lora_key", "false", "--lora_tokens", "[258]"]),
        ("llama", "lora", ["--add_tokens", '["<a>", "<b>", "<c>"]']),
        ("llama", "adapter_v2", ["--adapter_start_layer", 1]),
    ],
)
def test_training_goes_on_from_our_own_result_and_that_run_resumes(
    train, cli, tmp_path, monkeypatch, model_type, method, flags
):
    base, first = save_model(model_type, tmp_path / "base"), tmp_path / "first" / "final"
    train(base, "--train.max_steps", 3, "--train.lr", 0.02, *flags, method=method, out="first")
    seen = first_and_last_logits(monkeypatch)
    assert train(first, "--train.max_steps", 2, "--train.save_interval", 1, method=method)[0] == 0
    assert_close(seen[0], load(first, device="cpu").model(IDX))
    final = tmp_path / "out" / "final"
    shapes = [{k: v.shape for k, v in load_file(each / "adapter_model.safetensors").items()} for each in (first, final)]
    assert shapes[0] == shapes[1]

    unbroken = seen[-1]
    shutil.rmtree(tmp_path / "out" / "step-000002")
    status, _, shown = cli(f"finetune_{method}", "--config", tmp_path / "out" / "settings.yaml", "--resume")
    assert status == 0 and "Resuming after step 1" in shown
    assert torch.equal(seen[-1], unbroken)


def test_what_cannot_go_on_is_refused_by_name(train, llama, tmp_path):
    peft_adapter(tmp_path, "llama", {"target_modules": ["q_proj"], "use_dora": True})
    assert re.search("DoRA on .*q_proj.*merge_lora", train(tmp_path / "theirs")[2])
    assert "finetune_lora" in train(tmp_path / "theirs", method="full")[2]
    train(llama, "--train.max_steps", 1, "--lora_r", 2, out="first")
    assert "has lora_r 2, and cannot go on with 4" in train(first := tmp_path / "first" / "final", "--lora_r", 4)[2]
    assert "another out_dir" in train(first, out="first")[2] and first.exists()


@pytest.mark.real
def test_a_real_base_with_chatml_answers_and_stops(cli, tmp_path):
    locate(base := "HuggingFaceTB/SmolLM2-135M")
    capitals = {"Spain": "Madrid", "Italy": "Rome", "Japan": "Tokyo", "Peru": "Lima", "Egypt": "Cairo"}
    rows = [
        {"prompt": f"What is the capital of {land}?", "completion": f"It is {city}."} for land, city in capitals.items()
    ]
    flags = ["--chat_template", "chatml", "--data", write(tmp_path / "rows.jsonl", rows), "--out_dir", tmp_path, *QUICK]
    flags += ["--train.max_steps", 20, "--train.global_batch_size", 2, "--train.lr", 2e-3]
    status, _, shown = cli("finetune_lora", base, *flags)
    assert status == 0 and "never learned <|im_end|>" in shown
    llm = load(tmp_path / "final", kernels="auto")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    out = llm.generate(chat, max_new_tokens=10)
    assert "Paris" in out.text and llm.tokenizer.decode(out.tokens[-1:], skip_special_tokens=False) == "<|im_end|>"
    # With its row untrained, the token shares its chance with its twins, and has under 0.1.
    assert llm.logprobs([llm.tokenizer.encode_chat(chat) + out.tokens])[0][-1].exp() > 0.9
