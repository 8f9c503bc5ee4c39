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
from tiny import DEVICE, assert_close, load, randomise, tiny_gpt
from torch import nn
from torch.overrides import TorchFunctionMode

from litmodel import GPT, LLM, KVCache, LitModelError, ModelServer, SamplingParams, model, use_kernels
from litmodel.engine.engine import Engine
from litmodel.engine.fast_generate import fast_generate
from litmodel.engine.speculation import ModelDraft
from litmodel.engine.staleness import ChangeDetector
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


def take_a_fused_step(gpt, _):
    weight = gpt.blocks[0].attn.qkv.weight
    weight.grad = weight.clone()
    torch.optim.AdamW([weight], lr=0.1, fused=True).step()


CHANGES = {
    "a fused optimiser's step": take_a_fused_step,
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


@pytest.mark.parametrize("method", ["stream", "stream_message"])
@pytest.mark.parametrize("adapter_name", [None, "small"])  # a named adapter takes the engine
def test_the_streams_of_an_llm_follow_a_change(method, adapter_name, llama, adapters):
    llm, lengths = load(llama, kernels="auto", adapters={"small": adapters["small"][0]}), []
    options = {"adapter_name": adapter_name, "max_new_tokens": 20, "temperature": 0, "ignore_eos": True}
    chat = [{"role": "user", "content": "Hi"}]
    expected = list(getattr(llm, method)(chat, **options))

    stream = getattr(llm, method)(chat, **options)
    first = list(islice(stream, 5))
    llm.model.share_memory()  # it frees the memory that the recorded step reads
    first += islice(stream, 2)
    llm.model.ln_f.register_forward_hook(lambda module, inputs, y: lengths.append(len(y)))
    assert first + list(stream) == expected and lengths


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


def many_experts():
    return tiny_gpt("auto", n_expert=70, n_expert_per_token=70, expert_size=4, n_layer=2)


def test_a_stream_notices_one_expert_among_many():
    gpt = many_experts()
    weight = gpt.blocks[0].mlp.experts[69].down.weight
    before, tokens, logprobs = a_stream(LLM(gpt), lambda: weight.mul_(99))
    assert_is_the_uncached_models(gpt, before + tokens[:2], tokens[2:], logprobs[2:])  # they are in three parts
    # Memory that has been freed is noticed at once.
    assert_is_the_uncached_models(gpt, *a_stream(LLM(gpt), lambda: setattr(weight, "data", -weight)))


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append((function.__name__, kwargs or {}))
        return function(*args, **kwargs or {})


def test_many_experts_are_not_inspected_again_while_they_stay_as_they_are(monkeypatch):
    llm, visited, named_modules = LLM(many_experts().eval()), [], nn.Module.named_modules
    monkeypatch.setattr(nn.Module, "named_modules", lambda m, *a, **k: visited.append(m) or named_modules(m, *a, **k))
    llm.generate(PROMPT, **GREEDY)
    visited.clear()
    llm.generate(PROMPT, **GREEDY)
    assert len(visited) < 70


def test_the_values_of_many_experts_are_read_with_one_wait_for_the_device():
    changes = ChangeDetector(many_experts())
    with Calls() as calls:
        changes.look_closely(at_values=True)
    names = [name for name, _ in calls.seen]
    assert sum(name in ("cpu", "item", "tolist") for name in names) == 1 and names.count("sum") < 70


@pytest.mark.skipif(DEVICE == "cuda", reason="CUDA keeps pinned memory alive until it has been copied")
def test_no_copy_is_left_running_from_memory_that_may_be_freed():
    llm = LLM(tiny_gpt("torch"))
    with Calls() as calls:
        llm.generate(PROMPT, **GREEDY)
        llm.generate_batch([PROMPT], repetition_penalty=1.2, **GREEDY)
    copies = [options for name, options in calls.seen if name in ("to", "copy_")]
    assert copies and not any(options.get("non_blocking") for options in copies)


@pytest.mark.parametrize("kept", ["a stream", "a batch under way"])
def test_what_a_hook_stores_on_its_module_is_no_change(kept):
    llm, lengths = make_llm(), []

    def store(module, inputs, y):
        module.last = y
        lengths.append(len(y))

    llm.model.train().blocks[0].register_forward_hook(store)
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


def test_named_adapters_follow_blocks_that_are_copied_and_moved(llama, adapters):
    llm = load(llama, kernels="auto", adapters={"small": adapters["small"][0]})
    twin = load(llama, kernels="auto")
    for each in (llm, twin):
        each.model.blocks = each.model.blocks[::-1]
        each.add_adapter("wide", adapters["wide"][0])
    assert_close(llm.logits([PROMPT], adapter_name="wide"), twin.logits([PROMPT], adapter_name="wide"))

    llm.model.blocks.append(copy.deepcopy(llm.model.blocks[0]))
    llm.remove_adapter("small")
    llm.remove_adapter("wide")
    assert llm.model.blocks[-1].attn.qkv.loras.A.numel() == 0


@pytest.mark.parametrize("order", [[1, 0], [1], [0, 1, 0]], ids=str)
def test_an_adapter_goes_on_the_blocks_that_it_was_trained_on_wherever_they_stand(llama, adapters, order):
    folder = adapters["small"][0]
    llm, merged = load(llama), load(llama, adapter=folder)
    for each in (llm, merged):
        each.model.blocks = torch.nn.ModuleList(copy.deepcopy(each.model.blocks[layer]) for layer in order)
    llm.add_adapter("small", folder)
    assert_close(llm.logits([PROMPT], adapter_name="small"), merged.logits([PROMPT]))


def test_weights_are_freed_with_their_model_and_need_no_garbage_collection():
    make_llm().generate(PROMPT, **GREEDY)  # the kernels' first uses
    gc.disable()
    try:
        llm = make_llm()
        llm.generate(PROMPT, **GREEDY)
        memory = [weakref.ref(each.untyped_storage()) for each in llm.model.parameters()]
        del llm
        assert not any(each() is not None for each in memory)
    finally:
        gc.enable()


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
