"""LoRA on stacked experts, in each layout that has been written, against the same change made to the weights."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import save_file
from tiny import assert_same_logits, load, oracle, save_model
from tiny_adapters import CONFIG, WEIGHTS

from litmodel import LitModelError

R, BOTH = 2, ("gate_up_proj", "down_proj")
GROUPED = {"lora_B_layout": "grouped_by_expert"}


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    """By an expert's size. With 36, gate_up_proj is square."""
    return cache(lambda size: save_model("qwen3_moe", tmp_path_factory.mktemp("moe"), moe_intermediate_size=size))


@torch.no_grad()
def write_adapter(base, folder, settings, stacks=BOTH, swapped=False, columns="ore", flat=True):
    """Returns the base with the change in its weights. `columns` orders B's outputs, ranks and experts."""
    model, tensors = oracle(base), {}
    for stack, path in zip(stacks, ("experts.base_layer", "experts")[-len(stacks) :], strict=True):
        weight = model.get_parameter(f"model.layers.1.mlp.experts.{stack}")
        n_expert, n_out, n_in = weight.transpose(1, 2).shape if swapped else weight.shape
        A, B = torch.randn(n_expert, R, n_in) / 4, torch.randn(n_expert, n_out, R) / 4
        weight += ((B @ A).transpose(1, 2) if swapped else B @ A).to(weight.device)
        B, key = torch.einsum(f"eor->{columns}", B), f"base_model.model.model.layers.1.mlp.{path}"
        tensors[f"{key}.lora_A.weight"] = A.flatten(0, 1)
        tensors[f"{key}.lora_B.weight"] = (B.flatten(1) if flat else B).contiguous()
    save_file(tensors, folder / WEIGHTS)
    usual = {"peft_type": "LORA", "r": R, "lora_alpha": R, "target_parameters": [f"experts.{each}" for each in stacks]}
    (folder / CONFIG).write_text(json.dumps(usual | settings))
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("size", "settings", "layout"),
    [
        (28, {"lora_B_layout": "rank_major"}, {}),
        (28, GROUPED, {"columns": "oer"}),
        (28, GROUPED, {"columns": "oer", "flat": False}),
        (28, {"unsloth_fused_expert_lora": {"parameters": dict.fromkeys(BOTH, GROUPED)}}, {"columns": "oer"}),
        (28, {"peft_version": "0.18.1"}, {"swapped": True}),
        (28, {"peft_version": "0.18.1"} | GROUPED, {"swapped": True, "columns": "oer"}),
        (36, {"peft_version": "0.18.2.dev0"}, {"swapped": True}),
        (36, {"peft_version": "0.18.1"}, {"swapped": True, "stacks": BOTH[:1]}),
        (36, {"peft_version": "0.19.0"}, {"swapped": True, "stacks": BOTH[:1]}),
        (36, {"peft_version": "0.19.1"}, {"stacks": BOTH[:1]}),
    ],
    ids=str,
)
def test_each_layout_gives_the_change_that_was_trained(size, settings, layout, base_of, tmp_path):
    changed = write_adapter(base_of(size), tmp_path, settings, **layout)
    assert_same_logits(load(base_of(size), adapter=tmp_path).model, changed)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_B_layout": "diagonal"}, "lora_B_layout 'diagonal'"),
        ({"auto_mapping": {"unsloth_fixed": True}}, "did not record the lora_B_layout"),
        ({"peft_version": "0.18.2.dev0"}, "peft_version, 0.18.2.dev0"),
    ],
)
def test_a_layout_that_cannot_be_known_is_refused_by_name(settings, message, base_of, tmp_path):
    write_adapter(base_of(36), tmp_path, settings, stacks=BOTH[:1])
    with pytest.raises(LitModelError, match=message):
        load(base_of(36), adapter=tmp_path)
