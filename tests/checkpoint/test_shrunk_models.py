"""Today's models, shrunk from their real configs, against `transformers` and PEFT."""

import json
import shlex
import shutil
from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from shrunk import CONFIGS, MODELS, real_settings, save_shrunk, whole_oracle
from tiny import (
    DEVICE,
    VOCAB,
    assert_batched_equals_alone,
    assert_close,
    assert_same_logits,
    edit_json,
    in_chunks,
    load,
    oracle,
    tokens,
)
from tiny_adapters import finetune, save_adapter

from litmodel import GPT, LitModelError
from litmodel.checkpoint.families import read_config
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.multimodal import is_of_other_senses

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft.tuners", "error:.*missing adapter keys")
every_model = pytest.mark.parametrize("name", MODELS)
# Triton's interpreter takes seconds a model. Each kernel that these launch, another model launches with the same flags.
NOTHING_NEW_FOR_TRITON = {
    "gemma-3-multimodal",
    "gemma-4-12B",
    "granite-4.0-350m",
    "Mistral-Small-3.1-24B",
    "Qwen3-Next-80B-A3B",
    "Qwen3.5-27B",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's folder, made once. Tests that change it take a copy."""
    return cache(lambda name: save_shrunk(name, tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("name", sorted(file.stem for file in CONFIGS.glob("*.json")))
def test_at_its_real_size_it_has_as_many_weights_as_in_transformers(name, tmp_path):
    settings = real_settings(name)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    config = Checkpoint.open(tmp_path).config
    text_config = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
    if config.n_expert:  # thousands of modules would take long
        config.n_expert = 16
        for key in {"num_experts", "num_local_experts", "n_routed_experts"} & vars(text_config).keys():
            setattr(text_config, key, 16)
    with torch.device("meta"):
        ours, theirs = GPT(config), transformers.AutoModel.from_config(text_config)
    head = 0 if config.tie_embeddings else ours.lm_head.weight.numel()
    assert sum(parameter.numel() for parameter in ours.parameters()) - head == theirs.num_parameters()


@every_model
def test_logits_agree_with_and_without_a_cache(name, kernels, unchecked, saved):
    if kernels == "triton" and DEVICE == "cpu" and name in NOTHING_NEW_FOR_TRITON:
        pytest.skip("other models cover its kernels")
    model, reference, idx = load(saved(name), kernels=kernels).model, whole_oracle(saved(name)), tokens(1, 12)
    assert_same_logits(model, reference, length=12)
    assert_close(in_chunks(model, idx, [7, 4, 1]), reference(idx).logits)


@every_model
def test_both_spellings_of_the_config_are_one_model(name, saved):
    publishers, theirs = (json.loads((saved(name) / file).read_text()) for file in ("config.json", "theirs.json"))
    assert read_config(publishers) == read_config(theirs)


@every_model
def test_batched_equals_alone(name, saved):
    assert_batched_equals_alone(load(saved(name), kernels="auto"))


@every_model
def test_finetune_lora_learns_and_peft_and_the_merged_model_agree(name, saved, cli, tmp_path):
    base, data, adapter, merged = saved(name), tmp_path / "rows.csv", tmp_path / "final", tmp_path / "merged"
    data.write_text("prompt,completion\nHi,Hello\nBye,Farewell\n")
    flags = ["--data", data, "--out_dir", tmp_path, "--train.max_steps", 6, "--train.lr", 0.01]
    assert cli("finetune_lora", base, *flags, "--eval.max_new_tokens", 1)[0] == 0

    tuned = load(adapter)
    row = tuned.tokenizer.encode("<|start|>user\nHi<|end|>\n<|start|>assistant\nHello")
    assert tuned.logprobs([row])[0][-5:].sum() > load(base).logprobs([row])[0][-5:].sum()
    assert cli("merge_lora", adapter, "--out_dir", merged)[0] == 0
    idx = tokens(2, 23, vocab=VOCAB)
    expected = tuned.model.double()(idx).float()  # so that each of the others is charged only with its own rounding
    assert_close(peft.PeftModel.from_pretrained(whole_oracle(base), adapter)(idx).logits, expected)
    assert_close(whole_oracle(merged)(idx).logits, expected)
    assert_close(load(merged).model(idx), expected)


@pytest.mark.parametrize("name", ["gemma-4-26B-A4B", "DeepSeek-V3", "gpt-oss-20b", "Qwen3-Next-80B-A3B"])
def test_finetune_full_changes_every_parameter_and_no_buffer(name, saved, cli, tmp_path):
    (data := tmp_path / "rows.csv").write_text("prompt,completion\nHi,Hello there\nBye,Farewell for now\n")
    flags = ["--data", data, "--out_dir", tmp_path, "--train.max_steps", 2, "--train.lr", 0.01]
    assert cli("finetune_full", saved(name), *flags, "--eval.max_new_tokens", 1)[0] == 0
    before, after = whole_oracle(saved(name)), whole_oracle(tmp_path / "final")
    for key, parameter in before.named_parameters():
        assert torch.equal(parameter, after.get_parameter(key)) == is_of_other_senses(key), key
    assert all(torch.equal(buffer, after.get_buffer(key)) for key, buffer in before.named_buffers())


@every_model
def test_random_lora_is_the_same_in_peft_unmerged_and_in_a_shared_batch(name, saved, tmp_path):
    base, out = saved(name), tmp_path / "out"
    model = finetune(base, out, "lora", {"lora_r": 3, "lora_alpha": 5})
    theirs, idx = peft.PeftModel.from_pretrained(whole_oracle(base), out), tokens(1, 9)
    assert_same_logits(model, theirs)
    assert_same_logits(load(out, trainable=True).model, theirs)
    assert_close(in_chunks(model, idx, [8, 1]), theirs(idx).logits)

    prompt, options = idx[0].tolist(), {"max_new_tokens": 3, "ignore_eos": True}
    shared = load(base, adapters={"it": out}).generate_batch([prompt] * 2, adapter_name=["it", None], **options)
    for completion, source in zip(shared, (out, base), strict=True):
        assert completion.logprobs == pytest.approx(load(source).generate(prompt, **options).logprobs, abs=1e-4)


@pytest.mark.parametrize("name", ["DeepSeek-V3", "Qwen3-Next-80B-A3B", "gpt-oss-20b"])
def test_rslora_on_experts_has_the_same_scale_in_peft(name, saved, tmp_path):
    base, out = saved(name), tmp_path / "out"
    model = finetune(base, out, "lora", {"lora_r": 3, "lora_alpha": 2, "lora_rslora": True})
    theirs = peft.PeftModel.from_pretrained(whole_oracle(base), out)
    assert_same_logits(model, theirs)
    assert_same_logits(load(out, trainable=True).model, theirs)


def test_qwen3_5_has_renormalised_experts_in_every_layer_whatever_its_file_says(tmp_path):
    folder = save_shrunk("Qwen3.6-35B-A3B", tmp_path)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"norm_topk_prob": False, "mlp_only_layers": [0]})
    assert_same_logits(load(folder).model, whole_oracle(folder))


@every_model
def test_an_adapter_that_peft_made(name, saved, tmp_path):
    model = whole_oracle(saved(name))
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if Checkpoint.open(saved(name)).config.n_expert else None
    settings = peft.LoraConfig(r=3, target_modules="all-linear", target_parameters=stacks, init_lora_weights=False)
    theirs = peft.get_peft_model(model, settings).eval()
    theirs.save_pretrained(tmp_path)
    assert_same_logits(load(tmp_path).model, theirs)


@every_model
@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_rows_have_the_gradients_of_separate_ones(name, checkpointing, saved):
    llm, reference = load(saved(name), kernels="auto", trainable=True), whole_oracle(saved(name))
    rows = [tokens(n) for n in (9, 2, 14)]
    reference.get_input_embeddings().padding_idx = None  # or that row would get no gradient
    llm.model.activation_checkpointing = checkpointing
    torch.cat(llm.logprobs([row.tolist() for row in rows])).sum().backward()
    for row in rows:
        reference(row[None]).logits[0, :-1].log_softmax(-1).gather(1, row[1:, None]).sum().backward()
    expected = reference.get_input_embeddings().weight.grad
    torch.testing.assert_close(llm.model.wte.weight.grad, expected, atol=1e-4 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("GLM-4.5-Air", {"use_qk_norm": True, "n_group": 3, "topk_group": 1, "norm_topk_prob": False}),
        ("DeepSeek-V2-Lite", {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 2}),
        ("DeepSeek-V2-Lite", {"q_lora_rank": 16, "attention_bias": True, "routed_scaling_factor": 16.0}),
        ("DeepSeek-V3", {"rope_interleave": False, "rope_scaling": None, "v_head_dim": 30}),
        ("granite-4.0-350m", {"position_embedding_type": "nope", "attention_bias": True}),
        ("LFM2.5-350M", {"conv_bias": True, "block_auto_adjust_ff_dim": False, "tie_embedding": False}),
        ("LFM2.5-350M", {"layer_types": None, "full_attn_idxs": [0]}),
        ("Qwen3-Next-80B-A3B", {"mlp_only_layers": [0], "attention_bias": True}),
        ("gemma-4-E2B", {"use_double_wide_mlp": False, "attention_bias": True, "attention_k_eq_v": True}),
    ],
)
def test_options_within_a_family(name, changes, tmp_path):
    folder = save_shrunk(name, tmp_path, **changes)
    model, reference, idx = load(folder).model, whole_oracle(folder), tokens(1, 9)
    assert_same_logits(model, reference)
    assert_close(in_chunks(model, idx, [8, 1]), reference(idx).logits)


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        ("GLM-4.5-Air", "model.layers.2.eh_proj.weight"),
        ("Qwen3.6-35B-A3B", "mtp.layers.0.mlp.experts.gate_up_proj"),
        ("gemma-4-E2B", "model.language_model.layers.3.self_attn.k_proj.weight"),
        ("gemma-3-multimodal", "vision_tower.some.weight"),
    ],
)
def test_what_no_token_passes_through_is_skipped_and_saved_again(name, unused, saved, tmp_path):
    base = shutil.copytree(saved(name), tmp_path / "base")
    before = load_file(saved(name) / "model.safetensors") | {unused: torch.randn(2, 4, 3).half()}
    save_file(before, base / "model.safetensors")
    (base / "preprocessor_config.json").write_text("{}")
    load(base).save(tmp_path / "out")
    after = load_file(tmp_path / "out" / "model.safetensors")
    for key in (unused, *filter(is_of_other_senses, before)):
        torch.testing.assert_close(after[key], before[key], atol=0, rtol=0)
    assert (tmp_path / "out" / "preprocessor_config.json").exists() == (name != "GLM-4.5-Air")

    save_file(before | {"model.layers.7.mlp.up_proj.weight": torch.zeros(1)}, base / "model.safetensors")
    with pytest.raises(LitModelError, match="layers.7.mlp.up_proj.weight, which config.json has no place for"):
        load(base)


def test_peft_refuses_our_adapter_on_the_text_model_alone_and_we_read_one_made_there(saved, tmp_path):
    base = saved("Qwen3.5-27B")
    finetune(base, tmp_path / "ours", "lora")
    with pytest.raises(ValueError, match="exclude"):
        peft.PeftModel.from_pretrained(oracle(base), tmp_path / "ours")
    theirs = save_adapter(base, tmp_path / "theirs", target_modules="all-linear")
    assert_same_logits(load(tmp_path / "theirs").model, theirs)


def test_a_multimodal_model_is_saved_with_a_larger_vocabulary(saved, tmp_path):
    model = finetune(saved("gemma-3-multimodal"), tmp_path / "out", vocab_size=VOCAB + 3)
    assert_same_logits(model, whole_oracle(tmp_path / "out"))


def test_the_routers_correction_is_never_rounded(saved, tmp_path):
    key, llm = "model.layers.1.mlp.gate.e_score_correction_bias", load(saved("DeepSeek-V3"), precision="bf16-true")
    llm.save(tmp_path / "out")
    before, after = (load_file(folder / "model.safetensors") for folder in (saved("DeepSeek-V3"), tmp_path / "out"))
    torch.testing.assert_close(after[key], before[key], atol=0, rtol=0)


@every_model
@pytest.mark.parametrize(
    "options", [{"precision": "bf16-true"}, {"quantize": "int8"}, {"devices": ["cpu", "cpu"]}], ids=str
)
def test_other_ways_to_load_stay_near(name, options, saved):
    idx = tokens(1, 9)
    exact, near = (
        load(saved(name)).model(idx),
        in_chunks(load(saved(name), kernels="auto", **options).model, idx, [8, 1]),
    )
    assert (near - exact).abs().median() < 0.05 * exact.std()  # the median, as rounding may change a token's experts


def test_llama_adapter_passes_over_recurrent_layers_and_refuses_other_attention(saved, tmp_path):
    model = finetune(saved("LFM2.5-350M"), tmp_path / "out", "adapter")
    assert [name.split(".")[1] for name in model.state_dict() if "adapter_gate" in name] == ["1"]
    idx = tokens(1, 7)
    assert_close(load(tmp_path / "out").model(idx), model(idx))
    with pytest.raises(LitModelError, match="latent_attention.py. Use LoRA"):
        finetune(saved("DeepSeek-V3"), tmp_path / "other", "adapter_v2")


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "gpt-oss-20b", "DeepSeek-V3", "gemma-4-E2B"])
def test_a_trace_has_the_attention_of_transformers(name, saved):
    llm, idx = load(saved(name)), tokens(1, 9)
    attends = torch.tensor([not llm.model.config.recurs(layer) for layer in range(llm.model.config.n_layer)])
    ours, theirs = llm.trace(idx[0].tolist()).attention, whole_oracle(saved(name))(idx, output_attentions=True)
    assert_close(ours[attends], torch.cat(theirs.attentions))
    assert ours[~attends].isnan().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama4"}, "'llama4' is not supported"),
        ({"model_type": "granitemoehybrid"}, "Mamba layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention", "mamba"]}, "Mamba layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"]}, "num_local_experts"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4' is not supported"),
        ({"model_type": "gemma3"}, "needs a text_config"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ],
)
def test_what_we_lack_is_refused_by_name(changes, message, tmp_path):
    shutil.copyfile(CONFIGS / "DeepSeek-V3.json", tmp_path / "config.json")
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(LitModelError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("copy", ["unsloth/Qwen3-4B-unsloth-bnb-4bit", "unsloth/Qwen3-4B-bnb-4bit"])
def test_an_adapter_of_a_bitsandbytes_copy_gets_a_command_that_runs_it(copy, llama, cli, tmp_path, monkeypatch):
    finetune(llama, tmp_path / "my adapter", "lora")
    edit_json(tmp_path / "my adapter" / "adapter_config.json", base_model_name_or_path=copy)
    shutil.copytree(llama, tmp_path / "unsloth" / "Qwen3-4B")
    monkeypatch.chdir(tmp_path)
    status, _, said = cli("generate", "my adapter", "--prompt", "Hi")
    command = " ".join(said.split("`")[1].split())
    assert (status, command) == (1, "litmodel generate unsloth/Qwen3-4B --adapter 'my adapter' --quantize int4")
    assert cli(*shlex.split(command)[1:], "--prompt", "Hi", "--max_new_tokens", 2)[0] == 0
