"""The tests that run on the stand-in. test_cards.py starts them, in one process for each card.

Every token comes out as 0 and every loss as 0.0, so no test here looks at a value.
"""

import gc
import os
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import pytest
import torch
from stand_in.checks import IN_EVERY_LAYER, N_TOKENS, only_triton_runs, steps_are_replayed
from stand_in.hollow import read_shape, save_hollow

import litmodel
from litmodel import GPT, LLM, LitModelError, ModelServer, windows
from litmodel.caches import H2O
from litmodel.checkpoint.load import Checkpoint
from litmodel.devices import pick_dtype
from litmodel.engine import graphs
from litmodel.ops import backends, first_use
from litmodel.train.health import LearnedNothing
from litmodel.train.trainer import Trainer

CARD = os.environ["STAND_IN_CARD"]
LLAMA = "llama-3.2-1b" if CARD == "t4" else "llama-3.1-8b"  # one for all of a card's tests, so that they share kernels
SAMPLING = {"max_new_tokens": N_TOKENS, "temperature": 0.8, "top_p": 0.9, "ignore_eos": True}


def only_on(card):
    return lambda test: test if card == CARD else None


@pytest.fixture(autouse=True)
def _without_values(monkeypatch):
    """Two checks compare values, and would fail on zeros. A kernel is trusted, and so is a replay."""
    monkeypatch.setattr(first_use, "check", lambda *_: first_use.Verdict(runs=True))
    same = graphs._same
    monkeypatch.setattr(graphs, "_same", lambda *outputs: same(*outputs) or True)
    monkeypatch.setattr(backends, "noted", set())  # or only the first test to fall back would hear of it
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    dtype = pick_dtype(None, torch.device("cuda"))
    return cache(lambda name: save_hollow(name, tmp_path_factory.mktemp(name), dtype))


def prompts_of(*lengths):
    """Each starts with a token of its own, so that they share no pages."""
    return [[number, *range(1, length)] for number, length in enumerate(lengths)]


@contextmanager
def decoding(llm):
    with only_triton_runs(*IN_EVERY_LAYER, "sample"), steps_are_replayed(llm.model.config.n_layer):
        yield


def check_the_plain_loop(llm, longest=3000):
    with decoding(llm):
        assert len(llm.generate(*prompts_of(longest), **SAMPLING).tokens) == N_TOKENS


def check_a_batch(llm, longest=3000):
    lengths = (longest, 250, 70, 3) * 2
    with decoding(llm):
        completions = llm.generate_batch(prompts_of(*lengths), **SAMPLING)
    assert [len(each.tokens) for each in completions] == [N_TOKENS] * len(lengths)


def test_generate(hollow):
    check_the_plain_loop(LLM.load(hollow(LLAMA)))


def test_a_batch(hollow):
    check_a_batch(LLM.load(hollow(LLAMA)))


def test_a_server(hollow):
    llm = LLM.load(hollow(LLAMA))
    with decoding(llm), ModelServer(llm) as server:
        assert torch.cuda.memory_allocated() > 0.75 * torch.cuda.mem_get_info()[1]  # its steps must fit in the rest
        requests = [server.submit(prompt, **SAMPLING) for prompt in prompts_of(5000, 70)]
        assert [len(each.result().tokens) for each in requests] == [N_TOKENS] * 2


@pytest.fixture
def finetune(hollow, tmp_path, monkeypatch):
    """Two steps of LoRA. Every gradient reads as zero, so a run that gets to its end says that it learned nothing."""
    monkeypatch.setattr(Checkpoint, "digest", lambda _: "")  # it would hash gigabytes of zeros

    def run(rows, **options):
        train = {"max_steps": 2, "global_batch_size": len(rows), "activation_checkpointing": CARD == "rtx4090"}
        options |= {"data": rows, "val_fraction": 0, "train": train, "eval": {"max_new_tokens": 0}}
        with (
            only_triton_runs(*IN_EVERY_LAYER, "head_cross_entropy"),
            patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step) as step,
            pytest.raises(LearnedNothing, match="In 2 of 2 steps, the gradient of every trained parameter was zero"),
        ):
            litmodel.finetune(hollow(LLAMA), out_dir=tmp_path, **options)
        trainer = step.call_args.args[0]
        assert len(trainer.optimizer.state) == len(trainer.trained) > 0  # AdamW passes over those with no gradient

    return run


def test_lora(finetune):
    finetune([{"prompt": f"{number} " * 100, "completion": "word " * 160} for number in range(4)])  # 1,020 tokens each


def test_grpo(finetune):
    def reward(completions, **_):
        return list(range(len(completions)))

    rows = [{"prompt": f"{number} " * 50} for number in range(2)]
    with steps_are_replayed(read_shape(LLAMA).n_layer):  # those of the second step's rollouts
        finetune(rows, objective="grpo", reward=reward, beta=0.04, num_samples=8, max_new_tokens=N_TOKENS)


# What a KV cache may forget or round. Each needs kernels of its own, so it runs on one card.


@only_on("h100")
@pytest.mark.parametrize("check", [check_the_plain_loop, check_a_batch])
def test_windows(hollow, check):
    llm = LLM.load(hollow("gemma-3-multimodal"))  # 27B. The long prompts go round its windows of 1,024 twice
    assert windows.forgetful_layers(llm.model)
    check(llm)


@only_on("rtx4090")
@pytest.mark.parametrize("check", [check_the_plain_loop, check_a_batch])
def test_int8_keys_and_values(hollow, check):
    llm = LLM.load(hollow(LLAMA), kv_dtype="int8")
    assert llm.model.make_kv_cache(1, 16).k[0].element_size() == 1
    check(llm)


@only_on("rtx4090")
@pytest.mark.parametrize("check", [check_the_plain_loop, check_a_batch])
def test_eviction(hollow, check):
    """The same with one sync in `score` must fail, which shows that the measured steps include an eviction."""

    class Syncing(H2O):
        def score(self, held):
            held.attention.sum().item()
            return held.attention

    llm = LLM.load(hollow(LLAMA), cache="h2o", cache_budget=256)  # it evicts at every 32nd token
    check(llm, longest=300)
    llm.set_cache(Syncing, cache_budget=256)
    with pytest.raises(AssertionError, match="a decode step syncs"):
        check(llm, longest=300)


# The checks can fail. These run on the smallest model, whose eager steps cost the least.


class Peeking(GPT):
    def forward(self, *args, **kwargs):
        logits = super().forward(*args, **kwargs)
        logits.sum().item()
        return logits


@only_on("t4")
def test_a_model_that_calls_item_is_caught(hollow):
    llm = LLM.load(hollow(LLAMA), model_class=Peeking)
    with pytest.warns(match="no CUDA graph"), pytest.raises(AssertionError, match="a decode step syncs"):
        check_the_plain_loop(llm)


@only_on("t4")
def test_a_capture_that_syncs_is_caught_and_spoils_no_later_one(hollow, monkeypatch):
    monkeypatch.setattr(Peeking, "safe_to_replay", True, raising=False)
    llm = LLM.load(hollow(LLAMA), model_class=Peeking)
    with pytest.warns(match="cannot be recorded"), pytest.raises(AssertionError, match="a capture broke a rule"):
        check_the_plain_loop(llm)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    # While torch takes a capture to be under way, it draws no random numbers and frees no memory.
    torch.rand(2**30, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**32
    check_the_plain_loop(LLM.load(hollow(LLAMA)))


@only_on("t4")
def test_a_hook_that_costs_the_graph_and_a_kernel_is_caught(hollow):
    llm = LLM.load(hollow(LLAMA))
    llm.model.blocks[0].norm_2.register_forward_hook(lambda *_: None)
    with pytest.warns(match="no CUDA graph"), pytest.raises(AssertionError, match="not one replay"):
        check_the_plain_loop(llm)
    with pytest.raises(AssertionError, match="add_and_norm"), only_triton_runs("add_and_norm"):
        llm.logits([[1, 2, 3]])


@only_on("t4")
def test_what_does_not_fit_is_refused(hollow):
    with pytest.raises(LitModelError, match="the weights need 16.1 GB"):
        LLM.load(hollow("llama-3.1-8b"))
    with pytest.raises(LitModelError, match="Out of memory. Give fewer rows"):
        LLM.load(hollow(LLAMA)).logits(prompts_of(*[2048] * 32))  # 17 GB of logits
