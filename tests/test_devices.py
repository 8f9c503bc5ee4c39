from dataclasses import replace

import pytest
import torch
from tiny import assert_close, load, save_model
from tiny_adapters import finetune, save_adapter

from litmodel import LitModelError
from litmodel.checkpoint.adapters import Adapter
from litmodel.devices import Placement
from litmodel.engine.lora_manager import LoRAManager
from litmodel.ops.first_use import Verdict

CPU, META = torch.device("cpu"), torch.device("meta")
TWO = {"device": "cpu", "devices": 2} if torch.cuda.device_count() < 2 else {"devices": 2}


def test_consecutive_blocks_share_a_device():
    placement = Placement(tuple(torch.device("cuda", n) for n in (4, 0, 2)))
    assert [placement.device_of(f"blocks.{n}.mlp", 7).index for n in range(7)] == [4, 4, 0, 0, 2, 2, 2]
    assert placement.device_of("lm_head", 7).index == 4


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_split_equals_whole_with_adapters_and_the_engine(quantize, llama, tmp_path):
    save_adapter(llama, tmp_path / "lora", target_modules="all-linear")
    finetune(llama, tmp_path / "v2", "adapter_v2")
    for options, names in [({"adapters": {"a": tmp_path / "lora"}}, ["a", None]), ({"adapter": tmp_path / "v2"}, None)]:
        split, whole = (load(llama, quantize=quantize, **options | more) for more in (TWO, TWO | {"devices": 1}))
        assert split.model.blocks[1]._forward_pre_hooks
        assert split.generate("Hi", max_new_tokens=5).tokens == whole.generate("Hi", max_new_tokens=5).tokens
        outs = [llm.generate_batch(["Hi", "Bye"], adapter_name=names, max_new_tokens=5) for llm in (split, whole)]
        assert_close(*([out.logprobs for out in batch] for batch in outs))


@pytest.mark.parametrize("quantize", [None, "int4"])
@torch.no_grad()
def test_no_tensor_is_left_on_the_wrong_device_and_nothing_syncs(quantize, tmp_path, first_use, monkeypatch):
    """The second device is meta. PyTorch and the spy refuse mixed devices, and any look at a meta value raises."""
    launching = pytest.importorskip("litmodel.ops.launch")
    compile_for = pytest.importorskip("litmodel.workbench.compile_only").compile_for
    base, seen = save_model("gemma3_text", tmp_path / "base"), []
    save_adapter(base, tmp_path / "lora", target_modules="all-linear")
    adapter = Adapter.open(tmp_path / "lora")
    adapter = replace(adapter, base=replace(adapter.base, quantize=quantize))
    model = adapter.base.load(Placement((CPU, META)), torch.float32)
    resident = LoRAManager(model).add(*adapter.for_a_shared_batch(model))
    cache, model.kernels = model.make_kv_cache(4, 16), "triton"
    for layer, device in enumerate((CPU, META)):
        block = model.blocks[layer]
        assert {t.device for t in (*block.parameters(), *block.buffers(), cache.k[layer], cache.v[layer])} == {device}

    def spy(kernel, *args, **kwargs):
        tensors = [t for t in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        seen.append({tensor.device for tensor in tensors})

    monkeypatch.setattr("litmodel.ops.interpreter.interpret", spy)
    monkeypatch.setattr("litmodel.ops.first_use.check", lambda *_: Verdict(runs=True))  # the spy computes nothing
    where = {"kv_cache": cache, "page_table": torch.tensor([[2, 1]]), "adapter_ids": torch.tensor([resident.id])}
    with compile_for("sm_90"), monkeypatch.context() as patch:
        patch.setattr(launching.triton.JITFunction, "run", spy)
        for length in (3, 1):
            with pytest.raises(NotImplementedError, match="copy out of meta"):  # the way back to the head
                model(torch.ones(1, length, dtype=torch.long), torch.arange(length), torch.tensor(length), **where)
    assert seen.count({CPU}) == seen.count({META}) == len(seen) / 2 > 4


@pytest.mark.parametrize(
    ("devices", "message"), [(0, "count above 0"), (3, "2 blocks"), ([99], "cuda:99"), ([], "list")]
)
def test_mistakes(devices, message, llama):
    with pytest.raises(LitModelError, match=message):
        load(llama, device="cpu", devices=devices)
