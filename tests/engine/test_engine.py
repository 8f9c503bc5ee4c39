"""Batched equals alone equals the plain loop equals PEFT."""

import json
import shutil

import pytest
import torch
from tiny import DEVICE, EOS, VOCAB, assert_close, load, oracle, save_model, tokens
from tiny_adapters import finetune, save_adapter

from litmodel import LitModelError
from litmodel.engine import runner
from litmodel.engine.engine import Engine

SHARED = list(range(40, 75))
REQUESTS = [  # prompt, adapter, options
    (SHARED + [1, 2], None, {}),
    ([7], "small", {}),
    (SHARED + [3], "wide", {}),
    (SHARED + [4, 5, 6], None, {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.3}),
    ([9, VOCAB + 1, 8], "grown", {}),
    (SHARED[:14], "wide", {"num_beams": 3, "length_penalty": 0.7}),
    (SHARED[:20], "ends", {}),
    ([5, 6], "small", {"temperature": 1.2, "min_p": 0.05, "seed": 2}),
]


def ids(*values):
    return torch.tensor([values], device=DEVICE)


def run(llm, requests, length=7, **limits):
    engine = Engine(llm.model, llm.frontend.loras, 128, **limits)
    jobs = [
        llm.frontend.make_request(prompt, {"max_new_tokens": length} | options, adapter_name=name)
        for prompt, name, options in requests
    ]
    assert len(list(engine.run(jobs))) == len(jobs)
    assert engine.scheduler.blocks.n_free == engine.scheduler.blocks.n_pages
    return jobs, engine


def assert_same(jobs, expected):
    for job, alone in zip(jobs, expected, strict=True):
        assert job.error is None
        out = job.completion
        assert (out.tokens, out.text, out.finish_reason) == (alone.tokens, alone.text, alone.finish_reason)
        assert out.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def alone(llm, requests, length=7):
    return [llm.generate(p, adapter_name=name, max_new_tokens=length, **options) for p, name, options in requests]


def test_each_request_alone_is_the_plain_loop_and_peft(llm, llama, adapters):
    for (prompt, name, options), out in zip(REQUESTS, alone(llm, REQUESTS), strict=True):
        folder, theirs = adapters.get(name, (llama, oracle(llama)))
        assert out.tokens == load(folder).generate(prompt, max_new_tokens=7, **options).tokens
        if "temperature" not in options:
            expected = theirs.generate(input_ids=ids(*prompt), max_new_tokens=7, **options)
            assert out.tokens == expected[0, len(prompt) :].tolist()


def test_a_mixed_batch_gives_each_what_it_gets_alone(llm):
    expected = alone(llm, REQUESTS, 24)
    for limits in [{}, {"max_batch_size": 3, "max_batch_tokens": 10}, {"kv_cache_tokens": 96}]:
        jobs, engine = run(llm, REQUESTS, 24, **limits)
        assert_same(jobs, expected)
        assert (engine.scheduler.n_preemptions > 0) == ("kv_cache_tokens" in limits)


def test_the_kernels_give_the_same(kernels, llm):
    """Triton's interpreter is slow, so these are few: two adapters, a shared page, sampling and beams."""
    requests = [(SHARED[:17], None, {}), (SHARED[:18], None, REQUESTS[3][2]), REQUESTS[1]]
    requests.append(([5, 6], "wide", {"num_beams": 2}))
    expected, llm.model.kernels = alone(llm, requests, 3), kernels
    assert_same(run(llm, requests, 3)[0], expected)


def test_replayed_steps_give_the_same_and_a_later_hook_is_obeyed(llm, monkeypatch):
    expected, llm.model.kernels = alone(llm, REQUESTS, 12), "auto"
    monkeypatch.setattr(runner, "_pads_cheaply", lambda model: True)  # so that a CPU replays them too
    jobs, engine = run(llm, REQUESTS, 12, kv_cache_tokens=176)
    assert_same(jobs, expected)
    assert engine.runner.graphs.replays

    rows = []
    llm.model.ln_f.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    list(engine.run([llm.frontend.make_request([1, 2], {"max_new_tokens": 6, "ignore_eos": True}) for _ in range(3)]))
    assert rows == [3] * 6


def test_launching_a_step_never_syncs(llm, monkeypatch):
    compile_for = pytest.importorskip("litmodel.workbench.compile_only").compile_for
    llm.remove_adapter("grown")
    llm.remove_adapter("ends")
    monkeypatch.setattr(runner, "_pads_cheaply", lambda model: True)
    llm.model.to("meta").kernels = "triton"
    engine = Engine(llm.model, llm.frontend.loras, 128)
    for prompt, name, options in REQUESTS[1:4]:
        engine.add(llm.frontend.make_request(prompt, {"max_new_tokens": 9} | options, adapter_name=name))
    monkeypatch.setattr(runner, "Pending", lambda *_: None)  # the one copy to the host, which the host does not await
    with compile_for("sm_90") as launches, torch.inference_mode():
        for _ in range(2):  # the prompts, and then a decode step on tokens that nobody has read
            launches.clear()
            engine._launch(engine.scheduler.plan())
    names = " ".join(launch.name for launch in launches)
    assert "lora" in names and "decode" in names and "choose" in names and "prefill" not in names


def test_shared_prefixes_run_once_but_never_across_adapters(llm):
    lengths = []
    llm.model.register_forward_pre_hook(lambda model, inputs: lengths.append(inputs[0].numel()))
    _, engine = run(llm, [(SHARED, None, {}), (SHARED, None, {}), (SHARED, "small", {})], 1)
    list(engine.run([llm.frontend.make_request([*SHARED, 1], {"max_new_tokens": 1}, adapter_name="small")]))
    assert lengths == [35 + 3 + 35, 4]


@pytest.mark.parametrize("penalty", [-1.0, 0.0, 1.0, 2.5])
@pytest.mark.parametrize(("beams", "repetition"), [(2, 1.0), (5, 1.4)])
def test_beam_search_equals_transformers(beams, repetition, penalty, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, *range(0, 250, 18)]}))
    llm, reference = load(folder), oracle(folder)
    options = {"num_beams": beams, "length_penalty": penalty, "repetition_penalty": repetition, "max_new_tokens": 14}
    prompts = [tokens(n, vocab=250).tolist() for n in (1, 5, 15, 16, 30)]
    outs = llm.generate_batch(prompts, **options)
    for prompt, out in zip(prompts, outs, strict=True):
        assert out.tokens == reference.generate(ids(*prompt), pad_token_id=260, **options)[0, len(prompt) :].tolist()
    assert penalty >= 1 or any(out.finish_reason == "stop" for out in outs)  # long beams do not always win


def test_stop_strings_end_beams_and_samples(llm):
    for options in ({"num_beams": 3, "length_penalty": 0.0}, {"temperature": 1.0, "seed": 0}):
        text = llm.generate("Hi", max_new_tokens=30, **options).text
        stop = next(char for char in text[2:] if char.isascii())
        out = llm.generate_batch(["Hi"], max_new_tokens=30, stop=stop, **options)[0]
        assert out.finish_reason == "stop" and stop not in out.text and stop in llm.tokenizer.decode(out.tokens)


@torch.no_grad()
def test_scoring_a_prompt_in_chunks_and_after_its_prefix_is_cached(llm, llama):
    expected = oracle(llama)(ids(*SHARED)).logits[0].log_softmax(-1)
    engine = Engine(llm.model, llm.frontend.loras, 128, max_batch_tokens=6)
    for start in (1, 1, 16, 17, 34):
        job = llm.frontend.make_request(SHARED, {"max_new_tokens": 1})
        job.score_from, job.n_top_logprobs = start, 2
        list(engine.run([job]))
        assert job.prompt_logprobs == pytest.approx(
            [expected[i - 1, SHARED[i]].item() for i in range(start, 35)], abs=1e-4
        )
        assert [[t for t, _ in best] for best in job.top_logprobs] == expected[start - 1 :].topk(2).indices.tolist()


def test_a_scored_job_that_is_preempted_scores_only_its_prompt(llm):
    engine = Engine(llm.model, llm.frontend.loras, 128, kv_cache_tokens=64)
    jobs = [llm.frontend.make_request([n] * 5, {"max_new_tokens": 40, "ignore_eos": True}) for n in (1, 2)]
    for job in jobs:
        job.score_from, job.n_top_logprobs = 1, 2
    list(engine.run(jobs))
    assert engine.scheduler.n_preemptions
    assert [(len(job.prompt_logprobs), len(job.top_logprobs)) for job in jobs] == [(4, 44)] * 2


def test_one_row_of_nan_logits_fails_alone(llm):
    expected = alone(llm, REQUESTS[:3])
    llm.model.wte.weight[200] = torch.nan
    jobs, _ = run(llm, [([200], None, {}), ([200], None, {"num_beams": 2}), *REQUESTS[:3]])
    assert all("not finite" in str(job.error) for job in jobs[:2])
    assert_same(jobs[2:], expected)


def test_a_step_that_raises_leaves_nothing_stale_behind(llm):
    engine, expected = Engine(llm.model, llm.frontend.loras, 128), alone(llm, REQUESTS[:1])
    hook = llm.model.blocks[1].register_forward_pre_hook(lambda *_: torch.empty(2**60))
    first, second = (llm.frontend.make_request(REQUESTS[0][0], {"max_new_tokens": 7}) for _ in range(2))
    list(engine.run([first]))
    hook.remove()
    assert "Out of memory" in str(first.error)
    assert_same(list(engine.run([second])), expected)


def test_longrope_and_experts_with_an_adapter(tmp_path):
    scaling = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    scaling["original_max_position_embeddings"] = 36
    base = save_model("mixtral", tmp_path / "base", rope_parameters=scaling, head_dim=12)
    save_adapter(base, tmp_path / "lora", target_modules="all-linear")
    outs = load(base, adapters={"a": tmp_path / "lora"}).generate_batch(
        [SHARED, SHARED, SHARED * 2], adapter_name=["a", None, None], max_new_tokens=6
    )
    for out, folder, prompt in zip(outs, [tmp_path / "lora", base, base], [SHARED, SHARED, SHARED * 2], strict=True):
        assert out.logprobs == pytest.approx(load(folder).generate(prompt, max_new_tokens=6).logprobs, abs=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_logits_of_ragged_rows(side, llm, llama, adapters, kernels):
    llm.model.kernels = kernels
    rows, names = [[0, 5, 0, EOS], [3], [VOCAB + 1, 2]], ["ends", None, "grown"]  # 0 and EOS are common pad ids
    logits = llm.logits(rows, padding_side=side, adapter_name=names)
    assert logits.shape == (3, 4, VOCAB + 2)
    for padded, row, name in zip(logits, rows, names, strict=True):
        expected = (adapters[name][1] if name else oracle(llama))(ids(*row)).logits[0]
        real = padded[4 - len(row) :] if side == "left" else padded[: len(row)]
        assert_close(real[:, : expected.size(1)], expected)
        assert padded.isneginf().sum() == padded.numel() - expected.numel()


def test_new_tokens_work_and_the_base_cannot_emit_them(llm):
    assert llm.frontend.make_request("<d>", {}, raw=True, adapter_name="grown").prompt == [VOCAB + 1]
    flat = {"temperature": 50.0, "seed": 0, "max_new_tokens": 100, "ignore_eos": True}
    outs = llm.generate_batch([[n] for n in range(24)], adapter_name=[None, "grown"] * 12, **flat | {"seed": None})
    assert max(max(out.tokens) for out in outs[0::2]) == VOCAB - 1
    assert max(max(out.tokens) for out in outs[1::2]) >= VOCAB
    with pytest.raises(LitModelError, match="outside"):
        llm.generate([VOCAB])


def test_adapters_on_a_quantised_base(llama, adapters):
    llm = load(llama, quantize="int8", adapters={"wide": adapters["wide"][0]})
    expected = load(adapters["wide"][0], quantize="int8").logits([SHARED])
    assert_close(llm.logits([SHARED], adapter_name="wide"), expected)


def test_what_cannot_share_a_batch_is_refused_with_the_way_to_run_it(llm, llama, tmp_path):
    save_adapter(llama, tmp_path / "dora", use_dora=True)
    save_adapter(llama, tmp_path / "norm", modules_to_save=["norm"])
    finetune(llama, tmp_path / "prompt", "adapter")
    for name, reason in {"dora": "DoRA", "norm": "a weight of its own", "prompt": "adapter, not LoRA"}.items():
        with pytest.raises(LitModelError, match=f"{reason}.*litmodel generate {tmp_path / name}"):
            llm.add_adapter(name, tmp_path / name)
    assert llm.adapter_names == ["small", "wide", "ends", "grown"]


def test_mistakes_are_named(llm, adapters):
    for call, message in [
        (lambda: llm.generate("Hi", adapter_name="x"), "no adapter named 'x'. Loaded: small, wide"),
        (lambda: llm.remove_adapter("x"), "no adapter named 'x'"),
        (lambda: llm.add_adapter("small", adapters["wide"][0]), "already"),
        (lambda: llm.generate_batch(["a", "b"], adapter_name=["small"]), "1 names for 2"),
        (lambda: llm.generate_batch(["a", []]), r"prompts\[1\]: The prompt is empty"),
        (lambda: llm.generate_batch("a"), "a list of prompts"),
        (lambda: llm.generate_batch(["a"], max_batch_size=0), "max_batch_size"),
        (lambda: llm.generate("a", num_beams=2, temperature=0.5), "does not sample"),
        (lambda: llm.logits([[1]], padding_side="up"), "padding_side"),
    ]:
        with pytest.raises(LitModelError, match=message):
            call()
    assert llm.generate_batch([]) == []
