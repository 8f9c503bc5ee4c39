"""`litmodel compare_caches`: its figures are those that a plain computation gives, and its mistakes get one line."""

import json
import re
import sys
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from tiny import DEVICE, load, oracle, save_model

from litmodel import Completion, LitModelError, generate
from litmodel.caches import CacheSettings
from litmodel.cli import compare_caches as command
from litmodel.workbench import cache_quality
from litmodel.workbench.cache_quality import ANSWER_TOKENS, compare_caches, pass_key_prompts, python_prose

LENGTH = 192  # a token is a byte here, so the template, the key and the question take over half
QUICK = "--length", LENGTH, "--n_pass_keys", 1, "--precision", "32-true", "--kernels", "torch"
MINE = """
from litmodel import KVCache
from litmodel.caches import Buffer, Policy

class Short(Policy):
    def score(self, held):
        return -held.keys.norm(dim=-1)

class Broken(Policy):
    def score(self, held):
        return held.norms

class Coarse(KVCache):
    notes = Buffer(width=3)

    def write(self, layer, slots, k, v):
        return super().write(layer, slots, k.round(), v)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("long"), max_position_embeddings=256)


@pytest.fixture(autouse=True)
def _beside_the_users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "short.txt").write_text("Too short.")


@torch.no_grad()
def test_kl_is_that_of_transformers_with_a_mask(folder, monkeypatch):
    monkeypatch.setattr(generate, "PREFILL_CHUNK", 70)  # so that the counted positions start inside a chunk
    llm = load(folder, kv_dtype="int8")
    comparison = compare_caches(llm, cache=["sinks"], cache_budget=[104, 64], length=LENGTH, n_pass_keys=1)
    assert CacheSettings.of(llm.model) == CacheSettings.read("int8")
    assert (comparison.first_counted, [row.budget for row in comparison.rows]) == (104, [None, 64, 104])

    idx, model = torch.tensor([llm.tokenizer.encode(python_prose())[:LENGTH]], device=DEVICE), oracle(folder)
    log_p = model(idx).logits[0].log_softmax(dim=-1)
    for row in comparison.rows[1:]:
        kept, mask = [], torch.full((LENGTH, LENGTH), -torch.inf, device=DEVICE)
        for position in range(LENGTH):
            if len(kept) == row.budget:
                del kept[4 : 4 + row.budget // 8]
            kept.append(position)
            mask[position, kept] = 0
        log_q = model(idx, attention_mask=mask[None, None]).logits[0].log_softmax(dim=-1)
        assert row.kl == pytest.approx((log_p.exp() * (log_p - log_q)).sum(dim=-1)[104:].mean().item(), rel=1e-4)
    assert comparison.rows[0].kl == 0


def test_the_command_measures_a_users_classes_beside_ours(cli, folder, tmp_path):
    mine = "--cache", "mine.py:Short", "--cache", "mine.py:Coarse"
    status, out, err = cli("compare_caches", folder, *QUICK, *mine, "--cache_budget", 96, "--kv_dtype", "[fp16, int8]")
    assert status == 0 and "8 of 8" in err and "full cache misses" in err and "positions 96 to 191" in out
    rows = json.loads((tmp_path / "out/compare_caches/results.json").read_text())["rows"]

    slot = 2 * 20 * 4  # a key and a value, in fp32. There are two layers, each with two KV heads
    a_head = {"full": LENGTH * slot, "fp16": LENGTH * slot // 2, "int8": LENGTH * 2 * (20 + 4)}
    a_head |= {"sinks": 96 * (slot + 4), "h2o": 96 * (slot + 8), "snapkv": 96 * (slot + 8)}
    a_head |= {"mine.py:Short": 96 * (slot + 4), "mine.py:Coarse": LENGTH * (slot + 3 * 4)}
    if DEVICE == "cuda":
        a_head["int8"] = LENGTH * 2 * 32  # a slot is padded there
    assert {row["name"]: row["n_bytes"] for row in rows} == {name: 4 * size for name, size in a_head.items()}
    kl = {row["name"]: row["kl"] for row in rows}
    assert 0 == kl["full"] < kl["fp16"] < kl["int8"] < kl["mine.py:Coarse"] and len(set(kl.values())) == len(kl)
    for line, row in zip(out.splitlines()[1:], rows, strict=False):
        name, budget, shown, *_ = line.split()
        assert (name, budget) == (row["name"], str(row["budget"] or "-"))
        assert float(shown) == pytest.approx(row["kl"], rel=0.05)
    assert (tmp_path / "out/compare_caches/plot.png").read_bytes().startswith(b"\x89PNG")


def test_keys_are_marked_by_the_reply_and_speeds_by_the_clock(folder, monkeypatch):
    llm, replies = load(folder), count()

    def every_other_reply_is_right(prompt, **_):
        key = re.search(r"#(\d+)", llm.tokenizer.decode(prompt))[1]
        return Completion(f"{int(key) + next(replies) % 2}.")

    monkeypatch.setattr(llm, "generate", every_other_reply_is_right)
    monkeypatch.setattr(cache_quality, "time", SimpleNamespace(perf_counter=count(step=0.25).__next__))
    (row,) = compare_caches(llm, cache=[], length=LENGTH, n_pass_keys=3).rows
    assert row.found == [True, False, True]
    assert (row.prefill_speed, row.decode_speed) == pytest.approx(((LENGTH - 12) / 0.25, 1 / 0.25))


@pytest.mark.parametrize("has_template", [True, False])
def test_pass_keys_lie_at_their_depths_in_prompts_that_fill_the_length(has_template, folder):
    tokenizer = load(folder).tokenizer
    tokenizer.chat_template = tokenizer.chat_template if has_template else None
    tokens = tokenizer.encode("x" * 1000)
    prompts = pass_key_prompts(tokenizer, tokens, 4, seed=1)
    assert prompts == pass_key_prompts(tokenizer, tokens, 4, seed=1) != pass_key_prompts(tokenizer, tokens, 4, seed=2)
    for (prompt, key), depth in zip(prompts, (1 / 8, 3 / 8, 5 / 8, 7 / 8), strict=True):
        text = tokenizer.decode(prompt, skip_special_tokens=False)
        assert len(prompt) == 1000 - ANSWER_TOKENS and text.endswith("The pass key is #")
        assert text.startswith("<|start|>user") == has_template
        assert text.partition(key)[0].count("x") / text.count("x") == pytest.approx(depth, abs=0.002)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--text short.txt", "The text has 10 tokens, and length is 192"),
        ("--text absent.txt", "Cannot read absent.txt"),
        ("--cache_budget 64,192", "from 1 to 191, not 192"),
        ("--cache_budget half", "not 'half'"),
        ("--cache_budget 5", "too small for Sinks"),
        ("--cache lru", "cache must be sinks, h2o, snapkv or FILE.py:NAME"),
        ("--cache [] --cache_budget 64", "needs a policy"),
        ("--kv_dtype int4", "kv_dtype must be"),
        ("--length 300", "context holds 256"),
        ("--length 64", "no room to hide a pass key"),
        ("--n_pass_keys 0", "n_pass_keys must be"),
        ("--out_dir short.txt", "Cannot write short.txt"),
        ("--cache mine.py:Broken", r"mine.py:Broken with a budget of 24 raised AttributeError.*mine.py, line 11"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_is_measured(flags, words, cli, folder):
    length = () if "--length" in flags else ("--length", LENGTH)
    status, out, err = cli("compare_caches", folder, *length, "--kernels", "torch", *flags.split())
    assert (status, out, len(err.splitlines())) == (1, "", 1) and re.search(words, err)


def test_without_matplotlib_it_says_so_first_and_gives_the_rest(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, out, err = cli("compare_caches", folder, *QUICK, "--cache", "[]", "--out_dir", "here")
    assert status == 0 and "full" in out and "litmodel[plot]" in err.splitlines()[0]
    assert [file.name for file in (tmp_path / "here").iterdir()] == ["results.json"]


def test_a_config_file_gives_lists_as_the_flags_do(cli, folder, tmp_path, monkeypatch):
    def stop(*settings):
        raise LitModelError(settings)

    monkeypatch.setattr(command, "choose_settings", stop)
    (tmp_path / "mine.yaml").write_text("cache: [h2o, mine.py:Short]\ncache_budget: 64\nkv_dtype: [int8]")
    err = cli("compare_caches", folder, "--config", "mine.yaml", "--cache_budget", "32,16")[2]
    assert err == "error: (['h2o', 'mine.py:Short'], [64, 32, 16], ['int8'], 1024)\n"


def test_a_hook_that_kl_would_skip_is_refused(folder):
    llm = load(folder)
    llm.model.register_forward_hook(lambda module, inputs, logits: logits / 2)
    with pytest.raises(LitModelError, match="its own `forward` or a hook"):
        compare_caches(llm, length=LENGTH)
