"""The pieces for a loop of one's own, and looking inside."""

from dataclasses import dataclass

import peft
import pytest
import torch
from tiny import DEVICE, VOCAB, assert_close, load, oracle, poisoned_cache, randomise, save_model, tiny_gpt, tokens
from tiny_adapters import finetune, save_adapter

from litmodel import GPT, LLM, KVCache, LitModelError, lora, model

ROWS = [[5, 6, 7, 8, 9, 10, 11], [3], [200, 1, 258]]
IDX = torch.tensor([[5, 258, 9, 257, 40, 41]], device=DEVICE)


def logprobs_of(reference, row, temperature=1.0):
    idx = torch.tensor([row], device=DEVICE)
    return (reference(idx).logits[0, :-1] / temperature).log_softmax(-1).gather(1, idx.T[1:])[:, 0]


def train_a_little(llm):
    optimizer = torch.optim.AdamW([p for p in llm.model.parameters() if p.requires_grad], lr=0.01)
    for _ in range(3):
        (-torch.cat(llm.logprobs(ROWS)).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi"])  # plain, with a soft cap, and with a bias in the head
def test_logprobs_and_their_gradients_equal_those_of_transformers(family, kernels, tmp_path, monkeypatch):
    monkeypatch.setattr("litmodel.kernels.cross_entropy.LOGITS_AT_ONCE", VOCAB // 4 if DEVICE == "cuda" else 3 * VOCAB)
    folder = save_model(family, tmp_path)
    llm, reference = load(folder, kernels=kernels, trainable=True), oracle(folder)
    ours, theirs = llm.logprobs(ROWS, temperature=0.7), [logprobs_of(reference, row, 0.7) for row in ROWS]
    assert_close(ours, theirs)
    weights = torch.randn(8, device=DEVICE)
    for rows in (ours, theirs):
        (torch.cat(rows) * weights).sum().backward()
    assert_close(llm.model.wte.weight.grad, reference.get_input_embeddings().weight.grad)
    assert_close(llm.model.lm_head.weight.grad, reference.lm_head.weight.grad)


class Lookups(torch.overrides.TorchFunctionMode):
    """How many tokens each call looks up in a table. A hook would see that too, but would turn the shortcut off."""

    def __init__(self, table):
        super().__init__()
        self.table, self.sizes = table, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.embedding and args[1] is self.table:
            self.sizes.append(len(args[0]))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 2, "n_expert": 3}, {"positions": "learned"}])
def test_rows_that_start_alike_are_computed_once_and_give_the_same(changes, kernels):
    rows = [[1, 2, 3, 4, 5], [9, 9], [1, 2, 6, 7], [1, 2, 3, 8, 9, 1], [1, 2], [1, 2, 3, 4, 5]]
    llm = LLM(tiny_gpt(kernels, **changes).requires_grad_())
    alone = [llm.logprobs([row])[0] for row in rows]
    with Lookups(llm.model.wte.weight) as lookups:
        together = llm.logprobs(rows)
    assert lookups.sizes == [18 if kernels == "torch" else 8]
    assert_close(together, alone)
    weights = torch.randn(18, device=DEVICE)
    assert_close(*(torch.autograd.grad(torch.cat(each) @ weights, llm.model.wte.weight) for each in (together, alone)))


@pytest.mark.parametrize("with_lora", [False, True])
def test_shared_starts_and_activation_checkpointing_work_together(with_lora, llama):
    rows, llm = [[1, 2, 3, 4, 5], [1, 2, 3, 6, 7]], load(llama, kernels="auto", trainable=not with_lora)
    if with_lora:
        llm.add_lora()
        randomise(llm.model)
    trained = [each for each in llm.model.parameters() if each.requires_grad]
    alone = [llm.logprobs([row])[0] for row in rows]
    llm.model.activation_checkpointing = True
    with Lookups(llm.model.wte.weight) as lookups:
        together = llm.logprobs(rows)
    assert lookups.sizes == [5]
    assert_close(*(torch.autograd.grad(torch.cat(each).mean(), trained) for each in (together, alone)))


def test_a_hook_that_moves_information_between_tokens_sees_whole_rows():
    rows, llm = [[1, 2, 3, 4, 5], [1, 2, 3, 6, 7]], LLM(tiny_gpt("auto"))
    llm.model.blocks[0].mlp.register_forward_hook(lambda module, inputs, output: output.roll(1, dims=0))
    fast = llm.logprobs(rows)
    llm.model.kernels = "torch"
    assert_close(fast, llm.logprobs(rows))


@pytest.mark.parametrize("settings", [{}, {"lora_head": True}])
def test_logprobs_never_keep_all_the_logits(settings, llama, monkeypatch):
    monkeypatch.setattr("litmodel.kernels.cross_entropy.LOGITS_AT_ONCE", 4 * VOCAB)
    llm, kept = load(llama, kernels="auto", device="cpu"), []
    llm.add_lora(**settings)
    llm.logprobs(ROWS)  # the checks on first use save tensors of their own
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (kept.append(t.shape), t)[1], lambda t: t):
        llm.logprobs([list(range(40))])
    assert kept and {shape[0] for shape in kept if shape[1:] == (VOCAB,)} - {72, 8} <= {3}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("settings", [{"lora_r": 3}, {"lora_head": True, "lora_mlp": False}, {"lora_tokens": [258, 9]}])
def test_add_lora_train_switch_off_and_save(family, settings, tmp_path):
    llm = load(base := save_model(family, tmp_path / "base"), kernels="auto")
    held, before = llm.model, llm.model(IDX)
    llm.add_lora(**settings)
    assert_close(llm.model(IDX), before)
    assert all(parameter.requires_grad == (".lora_" in name) for name, parameter in llm.model.named_parameters())

    train_a_little(llm)
    after = held(IDX)
    assert (after - before).abs().max() > 0.1
    with llm.adapter_disabled():
        assert_close(held(IDX), before)
        assert llm.generate("Hi", max_new_tokens=8).tokens == load(base).generate("Hi", max_new_tokens=8).tokens
    assert_close(held(IDX), after)

    llm.save(out := tmp_path / "out")
    assert_close(load(out).model(IDX), after)
    assert_close(peft.PeftModel.from_pretrained(oracle(base), out)(IDX).logits, after)
    assert llm.generate("Hi", max_new_tokens=8).tokens == load(out).generate("Hi", max_new_tokens=8).tokens


def test_add_lora_beside_quantised_weights(llama, tmp_path):
    llm = load(llama, quantize="int4", quantize_head=True, kernels="auto")
    llm.add_lora()
    train_a_little(llm)
    llm.save(tmp_path / "out")
    assert_close(load(tmp_path / "out", quantize="int4", quantize_head=True).model(IDX), llm.model(IDX))


def test_add_lora_keeps_hooks_and_subclasses():
    class Doubled(model.Linear):
        def forward(self, x, batch):
            return 2 * super().forward(x, batch)

    class Mine(GPT):
        def make_linear(self, *shape):
            return Doubled(*shape)

        def predict(self, x, batch):
            return super().predict(x, batch) + 1

    llm, idx = LLM(Mine(tiny_gpt().config).to(DEVICE)), tokens(1, 5)
    llm.model.blocks[0].attn.proj.register_forward_hook(lambda module, inputs, output: output + 1)
    before = llm.model(idx)
    llm.add_lora()
    assert_close(llm.model(idx), before)
    assert isinstance(llm.model, Mine) and llm.model.blocks[0].attn.proj.lora_B["projection"].requires_grad


def test_a_class_that_is_both_lora_and_the_users_equals_add_lora():
    @dataclass(kw_only=True)
    class MyConfig(model.Config):
        gain: float = 2.0

    class Amplified(model.Linear):
        def forward(self, x, batch):
            return self.gain * super().forward(x, batch)

    class Mine(GPT):
        def make_linear(self, *shape):
            layer = Amplified(*shape)
            layer.gain = self.config.gain
            return layer

    class Both(lora.GPT, Mine): ...

    llm = LLM(Mine(MyConfig(**vars(tiny_gpt().config), gain=3.0)).to(DEVICE))
    llm.add_lora(lora_r=2, lora_tokens=[1, 4])
    built, idx = randomise(Both(llm.model.config)).to(DEVICE), tokens(1, 5)
    llm.model.load_state_dict(built.state_dict())
    assert llm.model.config.gain == 3.0 and isinstance(built.blocks[0].mlp.down, Amplified)
    assert_close(llm.model(idx), built(idx))


def test_lora_refuses_what_it_would_hide_or_lose(llama, tmp_path):
    llm = load(llama)
    llm.model.blocks[0].attn.qkv.scale = 0.5
    with pytest.raises(LitModelError, match="has an attribute 'scale'"):
        llm.add_lora()

    llm = load(llama)
    down = llm.model.blocks[-1].mlp.down
    down.forward = down.forward
    with pytest.raises(LitModelError, match="whose forward was assigned"):
        llm.add_lora()
    assert not any("lora_" in name for name in llm.model.state_dict())

    llm = load(llama)
    llm.model.extra = model.Linear(4, {"down": 4}, False)
    llm.add_lora()
    with pytest.raises(LitModelError, match="it has extra.weight"):
        llm.save(tmp_path / "out")


@pytest.mark.parametrize("kind", ["peft", "lora", "adapter", "adapter_v2"])
def test_a_trainable_adapter_starts_where_it_was_and_saves_again(kind, llama, tmp_path):
    save_adapter(llama, tmp_path / "a") if kind == "peft" else finetune(llama, tmp_path / "a", kind)
    llm = load(tmp_path / "a", trainable=True)
    assert_close(llm.model(IDX), load(tmp_path / "a").model(IDX))
    assert all(p.requires_grad == llm.model.is_trainable(name) for name, p in llm.model.named_parameters())
    train_a_little(llm)
    llm.save(tmp_path / "b")
    assert_close(load(tmp_path / "b").model(IDX), llm.model(IDX))
    if kind in ("peft", "lora"):
        with llm.adapter_disabled():
            assert_close(llm.model(IDX), load(llama).model(IDX))


@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_that_was_trained_and_then_frozen_is_saved(tied, tmp_path):
    llm = load(save_model("llama", tmp_path / "base", tie_word_embeddings=tied))
    llm.add_lora()
    llm.model.wte.weight.requires_grad = True
    train_a_little(llm)
    llm.model.requires_grad_(False)
    llm.save(tmp_path / "out")
    assert_close(load(tmp_path / "out").model(IDX), llm.model(IDX))


@pytest.mark.parametrize("tied", [False, True])
def test_trained_token_rows_come_back_trainable_and_can_be_switched_off(tied, tmp_path):
    llm = load(base := save_model("llama", tmp_path / "base", tie_word_embeddings=tied))
    llm.add_lora(lora_tokens=[258, 9])
    train_a_little(llm)
    llm.save(tmp_path / "out")
    again = load(tmp_path / "out", trainable=True)
    assert_close(again.model(IDX), llm.model(IDX))
    with again.adapter_disabled():
        assert_close(again.model(IDX), load(base).model(IDX))


def test_a_whole_model_trains_and_saves(llama, tmp_path):
    train_a_little(llm := load(llama, trainable=True))
    llm.save(tmp_path / "out")
    assert_close(oracle(tmp_path / "out")(IDX).logits, llm.model(IDX))


def test_what_would_be_wrong_or_lost_is_refused(llama, tmp_path):
    def refused(words, call, *arguments, **options):
        with pytest.raises(LitModelError, match=words):
            call(*arguments, **options)

    save_adapter(llama, tmp_path / "a")
    merged, llm = load(tmp_path / "a"), load(llama)
    refused("trainable=True", merged.add_lora)
    refused("trainable=True", lambda: merged.adapter_disabled().__enter__())
    refused("already has an adapter", load(llama, adapters={"a": tmp_path / "a"}).add_lora)
    refused("no setting 'r'", llm.add_lora, r=4)
    refused("list of token ids", llm.logprobs, ["text"])
    refused("add_lora", load, llama, quantize="int8", trainable=True)
    llm.add_lora()
    refused("already has an adapter", llm.add_lora)
    refused("base model", llm.add_adapter, "a", tmp_path / "a")
    refused("not an empty folder", llm.save, tmp_path / "a")
    llm.model.lm_head.weight.requires_grad = True
    refused("lm_head.weight is trained whole", llm.adapter_disabled)
    llm.model.ln_f.weight.data += 1
    refused("ln_f.weight is no longer the base's", llm.save, tmp_path / "b")
    train_a_little(whole := load(llama, trainable=True))
    refused("has been changed", whole.add_lora)
    refused("distinct ids", load(llama).add_lora, lora_tokens=["<|end|>"])
    assert not (tmp_path / "b").exists()


def test_samples_of_a_prompt_are_together_with_seeds_counting_up(llama):
    llm, options = load(llama), {"temperature": 1.0, "max_new_tokens": 6}
    expected = [llm.generate(prompt, seed=7 + n, **options).tokens for prompt in ("a", "b") for n in range(3)]
    assert [out.tokens for out in llm.generate_batch(["a", "b"], num_samples=3, seed=7, **options)] == expected
    assert len({tuple(out.tokens) for out in llm.generate_batch(["a"], num_samples=3, **options)}) == 3


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_trace_equals_what_transformers_shows(family, tmp_path):
    folder, ids = save_model(family, tmp_path), list(range(30, 42))
    trace, reference = load(folder, kernels="auto").trace(ids), oracle(folder)
    theirs = reference(torch.tensor([ids], device=DEVICE), output_hidden_states=True, output_attentions=True)
    assert_close(trace.hidden_states[:-1], torch.cat(theirs.hidden_states[:-1]))  # their last has been normalised
    assert_close(trace.attention, torch.cat(theirs.attentions))
    assert_close(trace.logits, theirs.logits[0])
    assert_close(trace.logit_lens(4)[-1], theirs.logits[0, 4])
    if family == "llama":
        assert_close(trace.logit_lens()[1], reference.lm_head(reference.model.norm(theirs.hidden_states[1][0, -1])))


def test_inputs_embeds(llama):
    ours, embeds = load(llama, kernels="auto").model, torch.randn(2, 5, 72, device=DEVICE, requires_grad=True)
    results = ours(inputs_embeds=embeds), oracle(llama)(inputs_embeds=embeds).logits
    assert_close(*results)
    assert_close(*(torch.autograd.grad(logits[:, -1, 7].sum(), embeds) for logits in results))
    with pytest.raises(LitModelError, match="either idx, or inputs_embeds"):
        ours(IDX, inputs_embeds=embeds)


@pytest.mark.parametrize("changes", [{"sliding_window": 3, "attention_softcap": 2.0}, {"n_expert": 2}])
def test_the_model_compiles_as_one_graph(changes):
    torch.compiler.reset()
    gpt, idx = tiny_gpt("auto", n_layer=1, **changes).requires_grad_(), tokens(2, 7)
    compiled = torch.compile(gpt, fullgraph=True, backend="aot_eager")
    ragged = {"cu_seqlens": torch.tensor([0, 4, 14], device=DEVICE)}
    for inputs, options in [(idx, {}), (idx.view(1, -1), ragged)]:
        results = compiled(inputs, **options), gpt(inputs, **options)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(logits.mean(), gpt.wte.weight) for logits in results))

    if gpt.config.n_expert:  # the rest is about the cache, which experts never touch
        return
    cache, positions = poisoned_cache(gpt, 2, 9), torch.arange(7, device=DEVICE)
    with torch.no_grad():
        steps = [compiled(idx[:, at], at, kv_cache=cache) for at in positions.split([5, 1, 1])]
        assert_close(torch.cat(steps, dim=1), gpt(idx))
        pages = {
            "kv_cache": poisoned_cache(gpt, 6, 4),
            "page_table": torch.tensor([[5, 0, 0], [1, 3, 2]], device=DEVICE),
        }
        assert_close(compiled(idx.view(1, -1), **ragged, **pages), gpt(idx.view(1, -1), **ragged))


class Ring(KVCache):
    """Keeps the newest tokens, so a model with no window computes what one with a window does."""

    def room(self, n_sequences, page_table):
        return torch.inf

    def slots(self, sequence, input_pos, page_table):
        return sequence, input_pos % self.row_length

    def key_positions(self, sequence, length):
        kept = torch.arange(max(0, length - self.row_length), length)
        return kept[(kept % self.row_length).argsort()]


@pytest.mark.parametrize(("window", "prompt_length"), [(None, 3), (None, 11), (4, 11)])
def test_a_cache_that_evicts_generates_past_its_size(kernels, window, prompt_length):
    gpt, windowed = tiny_gpt(kernels, sliding_window=window), tiny_gpt(sliding_window=window or 6)
    windowed.load_state_dict(gpt.state_dict())
    small = gpt.make_kv_cache(1, 6)
    gpt.make_kv_cache = lambda *sizes: Ring(small.k, small.v)
    prompt = tokens(prompt_length).tolist()
    ours, expected = (LLM(each).generate(prompt, max_new_tokens=10) for each in (gpt, windowed))
    assert ours.tokens == expected.tokens and ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
