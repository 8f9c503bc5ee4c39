"""Whatever is done to a model, and whatever was kept from before, the next tokens are those of the uncached model."""

import copy
import gc
import pickle
import weakref
from contextlib import ExitStack
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE, load, randomise, tiny_gpt
from torch import nn

from litmodel import GPT, LLM, KVCache, LitModelError, ModelServer, SamplingParams, model, use_kernels
from litmodel.engine.engine import Engine
from litmodel.engine.fast_generate import fast_generate
from litmodel.engine.speculation import ModelDraft
from litmodel.ops.replay import CpuGraph

pytestmark = pytest.mark.filterwarnings("ignore:.*(has changed since|cannot be stacked|has a hook)")

PROMPT = list(range(18))  # More than a page, so that the engine caches a prefix.
N_BEFORE, N_AFTER = 6, 5  # A step is replayed from the fourth token on.
GREEDY = {"temperature": 0, "max_new_tokens": N_BEFORE + N_AFTER}


def make_llm():
    llm = LLM(tiny_gpt("auto", n_expert=3, expert_size=16, expert_layers=[0], rope_layers=[0]))
    llm.add_lora(lora_r=2, lora_mlp=False)
    randomise(llm.model)
    return llm


@torch.no_grad()
def assert_is_the_uncached_models(gpt, before, tokens, logprobs):
    with use_kernels("torch"):
        logits = gpt(torch.tensor([before + tokens[:-1]], device=DEVICE))[0, len(before) - 1 :]
    best = logits.log_softmax(-1).max(-1)
    assert tokens == best.indices.tolist() and logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


def expert(gpt):
    return gpt.blocks[0].mlp.experts[2].down


def patch(undo, owner, name, value):
    undo.enter_context(pytest.MonkeyPatch.context()).setattr(owner, name, value)


def doubled(forward):
    return lambda *arguments: 2 * forward(*arguments)


CHANGES = {
    "a write": lambda gpt, _: gpt.blocks[0].attn.qkv.weight.mul_(2),
    "a write to an expert": lambda gpt, _: expert(gpt).weight.mul_(9),
    "new data": lambda gpt, _: setattr(expert(gpt).weight, "data", 9 * expert(gpt).weight),
    "a new weight": lambda gpt, _: setattr(gpt.wte, "weight", nn.Parameter(-gpt.wte.weight)),
    "assign=True": lambda gpt, _: gpt.load_state_dict(make_llm().model.state_dict(), assign=True),
    "share_memory": lambda gpt, _: gpt.share_memory(),
    "rounded": lambda gpt, _: gpt.bfloat16().float(),
    "a block more": lambda gpt, _: gpt.blocks.append(copy.deepcopy(gpt.blocks[0])),
    "a block twice": lambda gpt, _: gpt.blocks.insert(0, gpt.blocks[1]),
    "a block less": lambda gpt, _: gpt.blocks.__delitem__(0),
    "reordered blocks": lambda gpt, _: setattr(gpt, "blocks", gpt.blocks[::-1]),
    "a hook": lambda gpt, _: gpt.blocks[0].norm_2.register_forward_hook(lambda module, inputs, y: -y),
    "a method": lambda gpt, _: setattr(expert(gpt), "forward", doubled(expert(gpt).forward)),
    "a class's method": lambda gpt, undo: patch(undo, model.Norm, "forward", doubled(model.Norm.forward)),
    "a function": lambda gpt, undo: patch(undo, model, "ACTIVATIONS", {"silu": F.elu}),
    "an attribute": lambda gpt, _: setattr(gpt.blocks[0].attn, "window", 3),
    "the config": lambda gpt, _: setattr(gpt.blocks[0].mlp.config, "n_expert_per_token", 1),
    "a list in the config": lambda gpt, _: gpt.blocks[0].config.rope_layers.append(1),
    "the adapter off": lambda gpt, undo: undo.enter_context(LLM(gpt).adapter_disabled()),
    "the adapter merged": lambda gpt, _: gpt.merge(),
}


# Each of these runs the model, calls `change`, and runs it on. It returns the text before that, and what came after.


def between_calls(write):
    def run(llm, change):
        write(llm)
        change()
        out = write(llm)
        return PROMPT, out.tokens, out.logprobs

    return run


def an_idle_server(llm, change):
    with ModelServer(llm, max_batch_size=1) as server:
        return between_calls(lambda _: server.submit(PROMPT, **GREEDY).result())(llm, change)


def after_the_change(tokens, logprobs, n_before=N_BEFORE):
    return PROMPT + list(tokens[:n_before]), list(tokens[n_before:]), list(logprobs[n_before:])


def a_stream(llm, change, draft=None):
    stream = fast_generate(llm.model, PROMPT, SamplingParams(**GREEDY), draft=draft)
    first = list(islice(stream, N_BEFORE))
    change()
    return after_the_change(*zip(*first, *stream, strict=True))


def a_stream_that_drafts_for_itself(llm, change):
    """Its guesses are right, so the logits of several tokens are waiting when the change comes."""
    return a_stream(llm, change, ModelDraft(llm.model))


def a_batch_under_way(llm, change):
    """A step has been launched, and its token has not been read."""
    engine, request = Engine(llm.model, llm.frontend.loras, 64), llm.frontend.make_request(PROMPT, GREEDY)
    engine.add(request)
    while len(request.completion.tokens) < N_BEFORE:
        engine.step()
    change()
    assert list(engine.run([])) == [request] and request.error is None
    return after_the_change(request.completion.tokens, request.completion.logprobs)


KEPT = {
    "a recorded step": between_calls(lambda llm: llm.generate(PROMPT, **GREEDY)),
    "a kept engine": between_calls(lambda llm: llm.generate_batch([PROMPT], **GREEDY)[0]),
    "an idle server": an_idle_server,
    "a stream": a_stream,
    "a draft": a_stream_that_drafts_for_itself,
    "a batch under way": a_batch_under_way,
}


@pytest.fixture(autouse=True)
def _sure_draft(monkeypatch):
    monkeypatch.setattr(ModelDraft, "_UNSURE", -torch.inf)


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("change", CHANGES)
def test_nothing_that_is_kept_goes_stale(change, kept):
    llm = make_llm()
    with ExitStack() as undo:
        result = KEPT[kept](llm, torch.no_grad()(lambda: CHANGES[change](llm.model, undo)))
        assert_is_the_uncached_models(llm.model, *result)


@pytest.mark.parametrize("kept", [name for name in KEPT if name != "an idle server"])  # which refuses
def test_a_cast_is_followed(kept):
    llm = make_llm()
    assert_is_the_uncached_models(llm.model, *KEPT[kept](llm, llm.model.double))


def test_a_request_that_is_running_in_a_server_follows_a_change():
    llm = make_llm()

    def change(tokens, logits):
        if len(tokens) == len(PROMPT) + N_BEFORE - 1:
            with torch.inference_mode(False):
                CHANGES["a block more"](llm.model, None)
        return logits

    with ModelServer(llm, max_batch_size=1) as server:
        out = server.submit(PROMPT, logits_processor=change, **GREEDY).result()
    assert_is_the_uncached_models(llm.model, *after_the_change(out.tokens, out.logprobs))


def test_a_request_ends_though_the_model_changes_before_every_step():
    llm = LLM(tiny_gpt("auto"))
    engine = Engine(llm.model, llm.frontend.loras, 64, max_batch_tokens=7)
    engine.add(request := llm.frontend.make_request(PROMPT, GREEDY))
    for _ in range(50):
        llm.model.ln_f.weight.mul_(1)
        engine.step()
    assert request.completion.finish_reason == "length"
    assert_is_the_uncached_models(llm.model, PROMPT, request.completion.tokens, request.completion.logprobs)


KINDS = {
    "delta_net": {"recurrent": "delta_net", "recurrent_layers": [1], "delta_key_size": 8, "delta_value_size": 8},
    "short_conv": {"recurrent": "short_conv", "recurrent_layers": [1]},
    "latent": {"kv_latent_size": 8, "latent_key_size": 8, "latent_value_size": 8, "n_query_groups": 4},
    "gemma4": {"block": "gemma4", "sliding_window": 4, "sliding_layers": [1], "local_query_groups": 1},
}


@pytest.mark.parametrize("kept", ["a stream", "a batch under way"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_layer_can_be_moved(kind, kept):
    llm = LLM(tiny_gpt("auto", **KINDS[kind]))
    assert_is_the_uncached_models(llm.model, *KEPT[kept](llm, lambda: CHANGES["a block twice"](llm.model, None)))


def test_a_stream_notices_one_expert_among_many():
    gpt = tiny_gpt("auto", n_expert=70, n_expert_per_token=70, expert_size=4, n_layer=2)
    before, tokens, logprobs = a_stream(LLM(gpt), lambda: gpt.blocks[0].mlp.experts[69].down.weight.mul_(99))
    assert_is_the_uncached_models(gpt, before + tokens[:2], tokens[2:], logprobs[2:])  # they are in three parts


@pytest.mark.parametrize("kept", ["a stream", "a batch under way"])
def test_what_a_hook_stores_on_its_module_is_no_change(kept):
    llm, lengths = make_llm(), []

    def store(module, inputs, y):
        module.last = y
        lengths.append(len(y))

    llm.model.blocks[0].register_forward_hook(store)
    KEPT[kept](llm, lambda: None)
    assert lengths == [len(PROMPT)] + [1] * (N_BEFORE + N_AFTER - 1)


def test_a_model_that_is_as_it_was_goes_on_replaying(monkeypatch):
    llm, kind, graphs = make_llm(), torch.cuda.CUDAGraph if DEVICE == "cuda" else CpuGraph, []
    replay = kind.replay
    monkeypatch.setattr(kind, "replay", lambda graph: (graphs.append(graph), replay(graph)))

    def change_and_change_back():
        with llm.adapter_disabled():
            llm.logits([PROMPT])
        llm.trace(PROMPT)
        llm.model.state_dict()

    change_and_change_back()
    a_stream(llm, change_and_change_back)
    assert len(graphs) >= N_BEFORE + N_AFTER - 3 and len(set(graphs)) == 1


def test_an_adapter_that_is_added_leaves_the_others_their_keys(llama, adapters):
    llm, lengths = load(llama), []
    llm.model.blocks[0].register_forward_hook(lambda module, inputs, y: lengths.append(len(y)))
    a_batch_under_way(llm, lambda: llm.add_adapter("wide", adapters["wide"][0]))
    assert lengths == [len(PROMPT)] + [1] * (N_BEFORE + N_AFTER - 1)


def test_a_model_that_its_own_hook_refers_to_is_freed():
    gpt = tiny_gpt("auto")
    gpt.ln_f.register_forward_hook(lambda *_, model=gpt: None)
    LLM(gpt).generate(PROMPT, **GREEDY)
    left = weakref.ref(gpt)
    del gpt
    gc.collect()
    assert left() is None


@pytest.mark.parametrize(
    "copy_of", [copy.deepcopy, lambda llm: pickle.loads(pickle.dumps(llm))], ids=["copy", "pickle"]
)
def test_a_copy_of_an_llm_is_whole_and_its_own(copy_of, llama, adapters):
    llm = load(llama, kernels="auto", adapters={"wide": adapters["wide"][0]})

    def write(llm):
        options = {"max_new_tokens": 6, "temperature": 0}
        return [llm.generate("Hi", **options), *llm.generate_batch(["Hi"], adapter_name="wide", **options)]

    expected, twin = write(llm), copy_of(llm)
    llm.model.ln_f.weight.neg_()
    assert write(llm) != expected
    llm.remove_adapter("wide")
    assert write(twin) == expected
    twin.remove_adapter("wide")
    assert twin.model.blocks[0].attn.qkv.loras.A.numel() == 0


class Ring(KVCache):
    def slots(self, sequence, input_pos, page_table):
        return sequence, input_pos % self.row_length


class Backwards(KVCache):
    def slots(self, sequence, input_pos, page_table):
        rows, offsets = super().slots(sequence, input_pos, page_table)
        return rows, self.row_length - 1 - offsets


def llm_with(kind):
    gpt = tiny_gpt("auto")
    gpt.make_kv_cache = lambda *sizes: kind(**vars(GPT.make_kv_cache(gpt, *sizes)))
    return LLM(gpt)


def test_the_engine_refuses_a_cache_that_takes_tokens_off_their_pages():
    llm = llm_with(Ring)
    for use in (ModelServer, lambda llm: llm.generate_batch([PROMPT]), lambda llm: llm.generate(PROMPT, num_beams=2)):
        with pytest.raises(LitModelError, match="Ring has its own size, `slots`"):
            use(llm)


def test_the_engine_takes_a_cache_that_only_orders_its_pages_differently():
    llm = llm_with(Backwards)
    for out in llm.generate_batch([PROMPT, PROMPT], **GREEDY):
        assert_is_the_uncached_models(llm.model, PROMPT, out.tokens, out.logprobs)
