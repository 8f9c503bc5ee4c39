"""ChatGLM2 and ChatGLM3 in their original files, against `GlmForCausalLM` and `sentencepiece`."""

import io
import json
import shutil
import sys

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import save_file
from stand_in_hub import StandInHub
from tiny import DEVICE, assert_close, assert_same_logits, edit_json, in_chunks, load, randomise, tokens

from litmodel.checkpoint.adapters import Adapter
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.save import save_merged
from litmodel.data.examples import choose_template, encode_rows
from litmodel.data.rows import Rows
from litmodel.errors import LitModelError
from litmodel.tokenizer import Tokenizer, chatglm_version
from litmodel.tokenizer.stream import TextStream
from litmodel.train.finetune import finetune
from litmodel.train.settings import DataArgs, ObjectiveArgs, RunArgs, TrainArgs

PIECES, VOCAB, EOS = 300, 320, 2
PREFIX = [PIECES + 1, PIECES + 3]
SYSTEM, USER, ASSISTANT, OBSERVATION = range(PIECES + 5, PIECES + 9)
NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.layers": "transformer.encoder.layers",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
    "self_attn.q_proj": "self_attention.query_key_value",
    "self_attn.o_proj": "self_attention.dense",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def glm(**rope):
    torch.manual_seed(1)
    sizes = {"hidden_size": 48, "intermediate_size": 52, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": VOCAB}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5} | rope
    config = transformers.GlmConfig(**sizes, **heads, rms_norm_eps=1e-5, pad_token_id=0, rope_parameters=rope)
    return randomise(transformers.GlmForCausalLM(config)).to(DEVICE)


@pytest.fixture(scope="module")
def pieces():
    model, text = io.BytesIO(), ["the cat sat on Aesop's mat", "[Round 1] 问：你好 答：hello there"] * 5
    rules = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_writer=model, vocab_size=PIECES, model_type="bpe", minloglevel=2, **rules
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture
def make(tmp_path, pieces):
    def make(version, **changes):
        (folder := tmp_path / "base").mkdir()
        theirs, tensors = glm().cpu().state_dict(), {"transformer.rotary_pos_emb.inv_freq": torch.ones(4)}
        for name, tensor in theirs.items():
            if "q_proj" in name:
                tensor = torch.cat([theirs[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
            for old, new in NAMES.items():
                name = name.replace(old, new)
            if "self_attn" not in name:
                tensors[name] = tensor
        shard_of = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(tensors)}
        for shard in set(shard_of.values()):
            torch.save({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
        config = {"model_type": "chatglm", "num_layers": 2, "hidden_size": 48, "ffn_hidden_size": 52, "kv_channels": 16}
        config |= {"num_attention_heads": 6, "multi_query_attention": True, "multi_query_group_num": 2}
        config |= {"padded_vocab_size": VOCAB, "seq_length": 128, "add_qkv_bias": True, "eos_token_id": EOS}
        config |= {"tie_word_embeddings": False, "_name_or_path": f"THUDM/chatglm{version}-6b"}
        (folder / "config.json").write_text(json.dumps(config | changes))
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ChatGLMTokenizer"}))
        (folder / "tokenizer.model").write_bytes(pieces.serialized_model_proto())
        return folder

    return make


@pytest.mark.parametrize(
    ("version", "ratio", "rope"),
    [(3, 1, {}), (2, 4, {"rope_type": "linear", "factor": 4.0}), (3, 4, {"rope_theta": 4e4})],
)
def test_logits(make, version, ratio, rope):
    assert_same_logits(load(make(version, rope_ratio=ratio)).model, glm(**rope))


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_cached_equals_uncached(make, kernels):
    model, idx = load(make(3)).model, tokens(1, 7, vocab=VOCAB)
    expected = model(idx)
    model.kernels = kernels
    assert_close(in_chunks(model, idx, [5, 1, 1]), expected)


def test_version_2_prompts(make, pieces):
    tokenizer = Tokenizer(make(2))
    text = "[Round 1]\n\n问：Aesop\n\n答：a <|user|>\n\n[Round 2]\n\n问：你好\n\n答："
    assert tokenizer.encode_chat(chat("Aesop", "a <|user|>", "你好")) == PREFIX + pieces.encode(text)
    assert tokenizer.encode("sop") == tokenizer.encode("[gMASK]sopsop") == PREFIX + pieces.encode("sop")
    assert (tokenizer.stop_ids, tokenizer.vocab_size) == ({EOS}, PIECES + 5)
    with_system = [{"role": "system", "content": "a"}, *chat("b")]
    assert tokenizer.encode_chat(with_system) == tokenizer.encode_chat(chat("a\n\nb"))


def test_version_3_prompts(make, pieces):
    tokenizer, expected = Tokenizer(make(3)), list(PREFIX)
    messages = [{"role": "system", "content": " Aesop"}, *chat("", "\nthe cat"), {"role": "tool", "content": "你好"}]
    for role, message in zip((SYSTEM, USER, ASSISTANT, OBSERVATION), messages, strict=True):
        expected += [role, *pieces.encode("\n"), *pieces.encode(message["content"])]
    assert tokenizer.encode_chat(messages) == [*expected, ASSISTANT]
    assert tokenizer.stop_ids == {EOS, USER, OBSERVATION}
    written = tokenizer.decode(pieces.encode("\n") + pieces.encode("sat"))
    assert tokenizer.encode_chat(chat("a", written, "b")) == tokenizer.encode_chat(chat("a", "sat", "b"))


def test_streaming(make):
    tokenizer, text = Tokenizer(make(3)), " the  cat\n你好 🦙"
    stream, ids = TextStream(tokenizer), [*tokenizer.encode(text), VOCAB - 1, USER, EOS]
    assert "".join(map(stream.push, ids)) + stream.flush() == tokenizer.decode(ids) == text


@pytest.mark.parametrize("stop", [EOS, USER, OBSERVATION])
def test_generation_stops(make, stop):
    llm = load(make(3))
    llm.model.lm_head.register_forward_hook(lambda _, __, out: out + 100 * (torch.arange(VOCAB) == stop).to(out))
    out = llm.generate("the cat", max_new_tokens=3, temperature=0)
    assert (out.tokens, out.finish_reason) == ([stop], "stop")


def test_added_tokens_survive_saving(make, tmp_path, pieces):
    tokenizer = Tokenizer(make(3))
    tokenizer.add_tokens(["<new>", "<|user|>"])
    tokenizer.save(tmp_path)
    assert Tokenizer(tmp_path).encode("a<new><|user|>") == [*PREFIX, *pieces.encode("a"), PIECES + 9, USER]


def test_peft_adapter(make, tmp_path):
    base, reference, tensors = make(3), glm(), {}
    for n, layer in enumerate(reference.model.layers):
        a, b = torch.randn(2, 48) / 8, torch.randn(160, 2) / 8
        name = f"base_model.model.transformer.encoder.layers.{n}.self_attention.query_key_value"
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        for part, change in zip("qkv", (3 * b @ a).split([96, 32, 32]), strict=True):
            getattr(layer.self_attn, f"{part}_proj").weight.data += change.to(DEVICE)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["query_key_value"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(base)}))
    llm = load(tmp_path)
    assert_same_logits(llm.model, reference)
    assert llm.tokenizer.encode_chat(chat("a")) == Tokenizer(base).encode_chat(chat("a"))


def write_rows(folder, *rows):
    (file := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return file


@pytest.mark.parametrize("version", [2, 3])
def test_the_loss_falls_on_replies_and_their_ends(make, tmp_path, version):
    tokenizer = Tokenizer(make(version))
    rows = Rows(write_rows(tmp_path, {"messages": chat("a", "cat", "b", "mat")}))
    tokenizer.chat_template = choose_template(rows, tokenizer)
    examples = encode_rows(rows, tokenizer, 128)
    targets = [token for ids, mask in examples for token, is_target in zip(ids, mask, strict=True) if is_target]
    learnt = tokenizer.decode(targets, skip_special_tokens=False)
    assert learnt == {2: "cat</s>mat</s>", 3: "\n cat<|user|> \n mat<|user|>"}[version]


def test_a_plain_text_finetune_keeps_the_prefix(make, tmp_path):
    tokenizer = Tokenizer(make(3))
    ids, _ = encode_rows(Rows(write_rows(tmp_path, {"text": "the cat"})), tokenizer, 128)[0]
    assert ids.tolist() == [*tokenizer.encode("the cat"), tokenizer.eos_id] and ids[:2].tolist() == [301, 303]


@pytest.mark.parametrize("version", [2, 3])
def test_finetune_merge_and_reload(make, tmp_path, version):
    base = make(version, rope_ratio=2)
    data = DataArgs(data=str(write_rows(tmp_path, {"messages": chat("a", "the cat")})), val_fraction=0)
    run = RunArgs(out_dir=str(tmp_path / "run"), precision="32-true", train=TrainArgs(max_steps=2))
    result = finetune(str(base), method="lora", settings={}, data=data, objective=ObjectiveArgs(), run=run)
    save_merged(Adapter.open(result), tmp_path / "merged")
    before, tuned, idx = load(base), load(result), tokens(1, 9, vocab=VOCAB)
    shutil.rmtree(base)
    merged = load(tmp_path / "merged")
    assert not torch.equal(tuned.model(idx), before.model(idx))
    assert_close(merged.model(idx), tuned.model(idx))
    prompt, options = before.tokenizer.encode_chat(chat("a")), {"max_new_tokens": 3, "temperature": 0}
    for llm in (tuned, merged):
        assert llm.tokenizer.encode_chat(chat("a")) == prompt
        assert llm.tokenizer.stop_ids == before.tokenizer.stop_ids
        assert llm.generate("a", **options).tokens == tuned.generate(prompt, **options).tokens


def test_the_version_comes_from_the_files(make, tmp_path):
    folder = make(2).rename(tmp_path / "chatglm3-6b")
    assert chatglm_version(folder) == 2
    edit_json(folder / "config.json", drop=["_name_or_path"])
    with pytest.raises(LitModelError, match="Cannot tell"):
        chatglm_version(folder)
    edit_json(folder / "tokenizer_config.json", chat_template="<|assistant|>")
    assert chatglm_version(folder) == 3
    for version, code in ((2, "raise SystemExit"), (3, "raise SystemExit('<|observation|>')")):
        (folder / "tokenization_chatglm.py").write_text(code)
        assert chatglm_version(folder) == version


@pytest.mark.parametrize("has_json", [False, True])
def test_tokenizer_model_is_fetched_only_when_needed(tmp_path, has_json):
    with StandInHub(tmp_path) as hub:
        hub.publish("a/b", dict.fromkeys(["config.json", "tokenizer.model", *["tokenizer.json"] * has_json], "{}"))
        locate("a/b", weights=False)
    assert ("tokenizer.model" in hub.fetched) == (not has_json)


@pytest.mark.parametrize("key", ["quantization_bit", "pre_seq_len"])
def test_refused_settings(make, key):
    with pytest.raises(LitModelError, match=key):
        load(make(3, **{key: 4}))


def test_refused_tokenizers(make, monkeypatch):
    folder = make(3)
    (folder / "tokenizer.model").write_text("damaged")
    with pytest.raises(LitModelError, match="Cannot read .*tokenizer.model"):
        Tokenizer(folder)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(LitModelError, match=r'pip install "litmodel\[sentencepiece\]"'):
        Tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="ChatGLM4Tokenizer")
    with pytest.raises(LitModelError, match="GLM-4"):
        Tokenizer(folder)
