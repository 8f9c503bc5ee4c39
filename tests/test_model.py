import pytest
import torch
from saved_bytes import saved_activations
from tiny import DEVICE, assert_close, in_chunks, poisoned_cache, tiny_config, tiny_gpt, tokens

from litmodel import GPT, LitModelError
from litmodel.model import Batch, Norm

VARIANTS = {
    "mha": {"n_query_groups": 4},
    "mqa": {"n_query_groups": 1},
    "partial interleaved rope": {"rotary_percentage": 0.5, "rope_interleaved": True},
    "classic": {"positions": "learned", "norm": "layer", "gated_mlp": False, "qkv_bias": True, "tie_embeddings": True},
    "capped window": {"sliding_window": 3, "attention_softcap": 1.5, "logit_softcap": 4.0, "parallel_residual": True},
}


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def uncached(model, idx):
    """The reference: no cache, on the PyTorch path."""
    chosen, model.kernels = model.kernels, "torch"
    logits = model(idx)
    model.kernels = chosen
    return logits


@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_equals_uncached_whatever_lies_beyond_input_pos_maxp1(variant, kernels):
    model, idx = tiny_gpt(kernels, **VARIANTS[variant]), tokens(2, 10)
    expected = uncached(model, idx)
    assert_close(in_chunks(model, idx, [5, 1, 3, 1]), expected)
    assert_close(model(idx), expected)


@pytest.mark.parametrize("length", [3, 4, 5, 9])
def test_prompts_around_the_window_whole_and_in_chunks(length, kernels):
    model, idx = tiny_gpt(kernels, sliding_window=4, n_layer=1), tokens(1, length + 1)
    expected = uncached(model, idx)
    assert_close(in_chunks(model, idx, [length, 1]), expected)
    assert_close(in_chunks(model, idx, 2), expected)


def test_a_window_of_four_sees_exactly_four_tokens():
    model, idx = tiny_gpt(sliding_window=4, n_layer=1), tokens(1, 9)
    changed = idx.clone()
    changed[0, 2] = (idx[0, 2] + 1) % 61
    moved = (model(idx) - model(changed)).abs().amax(-1)[0] > 1e-5
    assert moved.nonzero().flatten().tolist() == [2, 3, 4, 5]


def test_soft_capping_stays_causal_with_a_cache(kernels):
    model, idx = tiny_gpt(kernels, attention_softcap=1.0), tokens(1, 6)
    changed = idx.clone()
    changed[0, -1] = (idx[0, -1] + 1) % 61
    before, after = in_chunks(model, idx, [2, 4]), in_chunks(model, changed, [2, 4])
    assert torch.equal(before[:, :-1], after[:, :-1])
    assert not torch.allclose(before[:, -1], after[:, -1])


@pytest.mark.parametrize("maxp1", [None, 8, [4, 8]])
def test_rows_at_their_own_positions(maxp1, kernels):
    model, idx = tiny_gpt(kernels), tokens(2, 8)
    cache = poisoned_cache(model, 2, 16)
    model(torch.cat([idx[0, :3], idx[1, :7]])[None], kv_cache=cache, cu_seqlens=tensor([0, 3, 10]))
    input_pos = tensor([[3], [7]])
    logits = model(idx.gather(1, input_pos), input_pos, maxp1 and tensor(maxp1), kv_cache=cache)
    assert_close(logits[:, 0], uncached(model, idx)[[0, 1], [3, 7]])


def test_input_pos_maxp1_is_what_trims(kernels):
    """Set below the query's own position, it still bounds what is read."""
    model, idx = tiny_gpt(kernels), tokens(1, 4)
    cache = poisoned_cache(model, 1, 16)
    model(idx, kv_cache=cache)
    assert model(idx[:, :1], tensor([9]), tensor(4), kv_cache=cache).isfinite().all()
    assert model(idx[:, :1], tensor([9]), tensor(5), kv_cache=cache).isnan().all()


def test_packed_equals_separate(kernels):
    model, rows = tiny_gpt(kernels), [tokens(1, n) for n in (5, 1, 9)]
    packed = model(torch.cat(rows, dim=1), cu_seqlens=tensor([0, 5, 6, 15]))
    assert_close(packed, torch.cat([uncached(model, row) for row in rows], dim=1))


def test_paged_equals_dense(kernels):
    model, idx = tiny_gpt(kernels), tokens(2, 10)
    where = {"kv_cache": poisoned_cache(model, 8, 4), "page_table": tensor([[5, 0, 3], [7, 2, 4]])}
    chunks = torch.arange(10, device=DEVICE).split([6, 3, 1])
    assert_close(torch.cat([model(idx[:, pos], pos, **where) for pos in chunks], dim=1), uncached(model, idx))


@pytest.mark.parametrize("variant", ["mqa", "capped window"])
def test_paged_sequences_of_different_lengths_decode_together(variant, kernels):
    model, idx = tiny_gpt(kernels, **VARIANTS[variant]), tokens(3, 12)
    where = {"kv_cache": poisoned_cache(model, 10, 4), "page_table": tensor([[5, 0, 3], [7, 2, 4], [9, 8, 6]])}
    model(torch.cat([idx[0, :1], idx[1, :11], idx[2, :6]])[None], cu_seqlens=tensor([0, 1, 12, 18]), **where)
    input_pos = tensor([[1], [11], [6]])
    assert_close(model(idx.gather(1, input_pos), input_pos, **where)[:, 0], uncached(model, idx)[[0, 1, 2], [1, 11, 6]])


def test_a_paged_step_copies_only_its_own_pages():
    model, table = tiny_gpt().cpu(), torch.tensor([[900, 7]])
    cache = model.make_kv_cache(2000, 4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        model(torch.ones(1, 6, dtype=torch.long), kv_cache=cache, page_table=table)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < cache.k[0].nbytes / 20


def test_the_cache_is_n_query_groups_wide():
    cache = tiny_gpt().make_kv_cache(3, 11)
    assert [tuple(buffer.shape) for buffer in cache.k + cache.v] == [(3, 2, 11, 24)] * 4


def test_the_head_runs_only_where_logits_are_wanted():
    model, idx, rows = tiny_gpt(), tokens(2, 9), []
    expected = model(idx)
    model.lm_head.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    assert_close(model(idx, logits_at=tensor([2, 8])), expected[:, [2, 8]])
    assert rows == [4]


GEMMA4 = {"block": "gemma4", "n_layer": 4, "layer_input_size": 6, "n_kv_shared_layers": 2, "post_norms": True}


@pytest.mark.parametrize("choice", ["torch", "auto"])
@pytest.mark.parametrize(
    "changes",
    [{}, {"n_expert": 3}, GEMMA4 | {"sliding_window": 3, "sliding_layers": [0, 2]}],
    ids=["llama", "experts", "gemma 4"],
)
def test_activation_checkpointing_gives_the_same_gradients_and_keeps_less(changes, choice):
    model, idx = tiny_gpt(choice, **changes).train().requires_grad_(), tokens(2, 17)
    upstream, gradients, n_bytes = torch.randn(2, 17, 61, device=DEVICE), [], []
    for model.activation_checkpointing in (False, True):
        with saved_activations() as sizes:
            logits = model(idx)
        gradients.append(torch.autograd.grad(logits, list(model.parameters()), upstream))
        n_bytes.append(sum(sizes.values()))
    assert_close(*gradients)
    assert 0 < n_bytes[1] < n_bytes[0] / 3


def test_half_precision_leaves_the_rope_frequencies_alone():
    model, idx = tiny_gpt(), tokens(1, 64)
    before = Batch.gather(model, idx).rope
    assert model.bfloat16()(idx).dtype == torch.bfloat16
    assert all(map(torch.equal, Batch.gather(model.float(), idx).rope, before))


def test_a_new_model_starts_near_the_uniform_distribution():
    logits = GPT(tiny_config())(torch.randint(61, (2, 9)))
    assert 0.01 < logits.std() < 0.5


def test_misuse_is_named():
    model, idx = GPT(tiny_config()), torch.zeros(2, 9, dtype=torch.long)
    with pytest.raises(LitModelError, match="0 to 8.*only 8 tokens"):
        model(idx, kv_cache=model.make_kv_cache(2, 8))
    with pytest.raises(LitModelError, match="only 64 tokens"):
        model(idx, torch.arange(60, 69))
    with pytest.raises(LitModelError, match="2 sequences"):
        model(idx, kv_cache=model.make_kv_cache(1, 16))
    with pytest.raises(LitModelError, match=r"\(B, T\)"):
        model(idx[0])


@pytest.mark.parametrize(
    "change", [{"n_query_groups": 3}, {"n_layer": 0}, {"norm": "batch"}, {"rope_scaling": "x"}, {"sliding_window": 0}]
)
def test_an_impossible_config_names_its_field(change):
    with pytest.raises(LitModelError, match=next(iter(change))):
        tiny_config(**change)


LAYER_KINDS = {
    "usual": {},
    "gated": {"attention_gate": True},
    "latent": {"kv_latent_size": 8, "latent_key_size": 6, "latent_value_size": 6},
    "gemma4": {"block": "gemma4", "qk_norm": "head"},
}
SETTINGS = {
    "attention_scale": 0.9,
    "sliding_window": 2,
    "qk_norm": "all",
    "attention_softcap": 0.1,
    "attention_sinks": True,
    "query_growth": 0.5,
    "rope_layers": [0],
    "residual_scale": 0.5,
    "parallel_residual": True,
    "post_norms": True,
    "attention_gate": True,
    "keys_as_values": True,
    "n_kv_shared_layers": 1,
    "layer_input_size": 4,
}


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_a_setting_changes_the_logits_or_is_refused_by_name(kind):
    settings, idx = LAYER_KINDS[kind] | {"rope_original_block_size": 4}, tokens(1, 9)
    plain = tiny_gpt(**settings)
    for name, value in SETTINGS.items():
        if settings.get(name) == value:
            continue
        try:
            changed = tiny_gpt(**settings | {name: value})
        except LitModelError as error:
            assert name in str(error)
            continue
        shapes = {key: tensor.shape for key, tensor in changed.state_dict().items()}
        shared = {key: tensor for key, tensor in plain.state_dict().items() if shapes.get(key) == tensor.shape}
        changed.load_state_dict(shared, strict=False)
        assert not torch.allclose(changed(idx), plain(idx), atol=1e-4), name


WINDOWED_GEMMA4 = {"block": "gemma4", "head_size": 16, "sliding_window": 3, "sliding_layers": [0]}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"n_expert": 4, "shared_expert_gate": True}, "shared_expert_size"),
        ({"n_expert": 4, "swiglu_limit": 7.0, "gated_mlp": False}, "gated_mlp"),
        ({"block": "gemma4", "n_kv_shared_layers": 2}, "n_kv_shared_layers"),
        (WINDOWED_GEMMA4 | {"n_kv_shared_layers": 1}, "n_kv_shared_layers"),
        (WINDOWED_GEMMA4 | {"local_head_size": 4}, "rope_local_base"),
        (WINDOWED_GEMMA4 | {"local_head_size": 32, "rope_local_base": 100.0}, "local_head_size"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, cause):
    with pytest.raises(LitModelError, match=cause):
        tiny_gpt(**settings)


def test_groups_of_one_expert_choose_as_no_groups_do():
    settings, idx = {"n_expert": 4, "router": "sigmoid"}, tokens(1, 9)
    grouped = tiny_gpt(**settings, n_expert_groups=4, n_expert_groups_per_token=2)
    plain = tiny_gpt(**settings)
    plain.load_state_dict(grouped.state_dict())
    assert_close(grouped(idx), plain(idx))


def test_gemma4_scales_each_layer_by_its_own_head_size():
    model = tiny_gpt(**WINDOWED_GEMMA4, local_head_size=4, rope_local_base=100.0)
    assert [block.attn.scale for block in model.blocks] == [0.5, 0.25]


def test_only_layers_that_write_to_the_stream_start_smaller():
    torch.manual_seed(0)
    attention = GPT(tiny_config(n_layer=8, n_embd=64, kv_latent_size=32, q_latent_size=32)).blocks[0].attn
    for layer, std in [(attention.q_down, 0.02), (attention.kv_down, 0.02), (attention.proj, 0.005)]:
        assert layer.weight.std().item() == pytest.approx(std, rel=0.1)


def test_the_factories_build_every_norm_and_mlp():
    made = []

    class Mine(GPT):
        def make_norm(self, size):
            made.append(super().make_norm(size))
            return made[-1]

        def make_mlp(self, layer):
            made.append(super().make_mlp(layer))
            return made[-1]

    model = Mine(tiny_config(qk_norm="head", post_norms=True, n_expert=3, expert_layers=[1]))
    norms = [module for module in model.modules() if isinstance(module, Norm)]
    assert set(made) == {*norms, *(block.mlp for block in model.blocks)} and len(norms) == 13


def test_printing_a_model_shows_its_shapes():
    printed = str(GPT(tiny_config()))
    for line in ("Embedding(61 x 40)", "40 -> 192 (query 96 + key 48 + value 48)", "Norm(40, rms", "n_query_groups=2"):
        assert line in printed


def test_a_norm_that_autocast_widens_keeps_the_streams_dtype(monkeypatch):
    """CUDA's autocast runs LayerNorm in fp32. A linear layer would then copy its weight to fp32 as well."""
    layer_norm, seen = torch.nn.functional.layer_norm, set()
    monkeypatch.setattr(torch.nn.functional, "layer_norm", lambda *arguments: layer_norm(*arguments).float())
    model = tiny_gpt(norm="layer").bfloat16()
    for linear in (model.blocks[0].attn.qkv, model.blocks[0].mlp.gate_up, model.lm_head):
        linear.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    model(tokens(1, 3))
    assert seen == {torch.bfloat16}
