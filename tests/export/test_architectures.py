"""An exported model computes in llama.cpp what it computes here."""

import json
import shutil

import forked
import gguf
import llama_cpp
import pytest
from shrunk import save_shrunk
from tiny import SIZES, VOCAB, edit_json, load, save_model, tokens

from litmodel import finetune

WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16}  # of Q8_0
SCALES = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5, "logits_scaling": 2.0}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
NO_WINDOW = {"use_sliding_window": False}
GRANITE_4 = SCALES | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 64}
GRANITE_4 |= {"mamba_n_heads": 8, "position_embedding_type": "rope"}
MODELS = {
    "llama": ("llama", {"rope_scaling": LLAMA_3 | ORIGINAL, "tie_word_embeddings": True}),
    "llama with yarn and biases": ("llama", {"rope_scaling": YARN, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "ministral": ("ministral", {"sliding_window": 40}),
    "qwen2": ("qwen2", NO_WINDOW),
    "qwen3": ("qwen3", NO_WINDOW | {"rope_scaling": YARN}),
    "gemma3": ("gemma3_text", {"num_hidden_layers": 4, "final_logit_softcapping": 3.0}),
    "granite": ("granite", SCALES),
    "granite 4": ("granitemoehybrid", GRANITE_4),
    "granite 4 without rope": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "nope"}),
}


def assert_same_logprobs(file, llm, tolerance, longest=37):
    ids = tokens(1, longest, vocab=256)[0].tolist()
    ours = llm.logits([ids])[0].log_softmax(-1).cpu()
    with llama_cpp.serving(file) as server:
        for length in (1, longest // 2, longest):
            order, theirs = server.logprobs(ids[:length], VOCAB)
            assert len(order) == VOCAB
            assert (ours[length - 1, order] - theirs).abs().max() < tolerance * ours[length - 1].std()


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_our_logits(name, cli, tmp_path, monkeypatch):
    model_type, changes = MODELS[name]
    monkeypatch.setitem(SIZES, model_type, SIZES.get(model_type, SIZES["qwen3_moe"] | {"head_dim": 12}))
    folder = save_model(model_type, tmp_path / "model", **changes)
    status, printed, shown = cli("export", folder, "--out", file := tmp_path / "m.gguf")
    assert (status, printed) == (0, f"{file}\n")
    assert ("exactly for only 40 tokens" in shown) == (name in ("mistral", "ministral"))
    assert_same_logprobs(file, load(folder), tolerance=0.02)


@pytest.mark.parametrize(("name", "longest"), [("gemma-3-multimodal", 37), ("Ministral-3-3B", 6)])
def test_the_text_model_of_a_multimodal_one(name, longest, cli, tmp_path):
    """Ministral 3 has YaRN too, and queries that grow beyond its original context, which is 8 here."""
    folder = save_shrunk(name, tmp_path / "model")
    status, _, shown = cli("export", folder, "--out", file := tmp_path / "m.gguf")
    assert status == 0 and ("exactly for only 8 tokens" in shown) == (name == "Ministral-3-3B")
    assert_same_logprobs(file, load(folder), tolerance=0.02, longest=longest)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """An adapter that changes the logits far more than any rounding, on a base that it has given a new token."""
    folder = tmp_path_factory.mktemp("tuned")
    base = save_model("llama", folder / "base", **WHOLE_BLOCKS)
    options = {"train": {"max_steps": 3, "lr": 0.02}, "eval": {"max_new_tokens": 0}, "val_fraction": 0}
    rows = [{"prompt": "a", "completion": "b<new>"}] * 4
    return base, finetune(base, data=rows, out_dir=folder / "out", quantize="int4", add_tokens=["<new>"], **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 0.02), ("bf16", 0.15), ("Q8_0", 0.3)])
def test_an_adapter_is_merged_into_the_base_that_it_was_trained_beside(dtype, tolerance, tuned, cli, tmp_path):
    base, result = tuned
    assert cli("export", result, "--out", file := tmp_path / "m.gguf", "--dtype", dtype)[0] == 0
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) == 2}
    assert kinds == {dtype.upper()}
    assert_same_logprobs(file, load(result), tolerance)
    for other in (load(base), *[load(result, quantize="none")] * (dtype == "f16")):
        with pytest.raises(AssertionError):
            assert_same_logprobs(file, other, tolerance)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("gpt2", {}, "of the type gpt2 cannot be exported. Llama, Mistral"),
        ("qwen3_moe", {}, "of the type qwen3_moe cannot"),
        ("gemma2", {}, "of the type gemma2 cannot"),
        ("llama", {"hidden_act": "gelu"}, "llama has no activation 'gelu'"),
        ("qwen3", {"rope_scaling": LLAMA_3 | ORIGINAL}, "qwen3 has no rope_scaling 'llama3'"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_before_the_weights_load(model_type, changes, message, cli, tmp_path):
    folder = save_model(model_type, tmp_path / "model", **changes)
    (folder / "model.safetensors").unlink()
    status, _, shown = cli("export", folder, "--out", tmp_path / "m.gguf")
    assert status == 1 and message in shown and len(shown.splitlines()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_other_methods_are_refused(cli, llama, tmp_path):
    options = {"train": {"max_steps": 1}, "eval": {"max_new_tokens": 0}, "data": [{"text": "abc"}], "val_fraction": 0}
    result = finetune(llama, method="adapter_v2", out_dir=tmp_path, **options)
    assert "Only LoRA can be merged" in cli("export", result, "--out", tmp_path / "m.gguf")[2]


def test_weights_beyond_fp16_are_refused(cli, llama, tmp_path):
    llm = load(llama)
    llm.model.blocks[1].mlp.down.weight.data[0, 0] = 1e5
    llm.save(tmp_path / "large")
    assert "blk.1.ffn_down.weight is not finite" in cli("export", tmp_path / "large", "--out", tmp_path / "m.gguf")[2]
    assert cli("export", tmp_path / "large", "--out", tmp_path / "m.gguf", "--dtype", "bf16")[0] == 0


def test_no_file_is_overwritten(cli, llama, tmp_path):
    (tmp_path / "Modelfile").write_text("mine")
    assert cli("export", llama, "--out", file := tmp_path / "m.gguf")[0] == 0
    assert (tmp_path / "Modelfile").read_text() == "mine"
    assert (tmp_path / "Modelfile.2").read_text().startswith('FROM "./m.gguf"')
    before = file.read_bytes()
    assert "already exists" in cli("export", llama, "--out", file, "--dtype", "q8_0")[2]
    assert file.read_bytes() == before


def test_a_full_disk_is_one_line_and_leaves_nothing(llama, tmp_path):
    status, shown = forked.run("export", llama, "--out", tmp_path / "m.gguf", max_file_size=50_000)
    assert status == 1 and shown.startswith("error: Cannot write") and shown.endswith("give another --out.\n")
    assert len(shown.splitlines()) == 1 and not list(tmp_path.iterdir())


def test_the_stop_tokens_and_the_sampling_are_the_models(cli, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", eos_token="<|bos|>")
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 7, "eos_token_id": 257}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    cli("export", folder, "--out", tmp_path / "m.gguf")
    question = [{"role": "user", "content": "Hi"}]
    with llama_cpp.serving(tmp_path / "m.gguf") as server:
        for token, ends in {256: "stop", 257: "stop", 258: "stop", 65: "length"}.items():
            assert server.chat(question, logit_bias=[[token, 99]], max_tokens=3)[1] == ends
        params = server.ask("/props")["default_generation_settings"]["params"]
    assert (params["temperature"], params["top_k"], params["top_p"], params["min_p"]) == (0.5, 7, 1, 0)
    lines = (tmp_path / "Modelfile").read_text().splitlines()
    assert {f'PARAMETER stop """<|{name}|>"""' for name in ("bos", "start", "end")} < set(lines)
    assert {"PARAMETER temperature 0.5", "PARAMETER top_k 7", "PARAMETER repeat_penalty 1.0"} < set(lines)
