"""litmodel asks for nothing that Apple's `mps` lacks. These runs are on a CPU, and are held to PyTorch's sources."""

import json

import pytest
import torch
from mps import lacking_on_mps
from shrunk import save_shrunk
from tiny_adapters import save_adapter
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from litmodel import LLM, finetune
from litmodel.devices import pick_dtype
from litmodel.kernels import build, models
from litmodel.ops import backends
from litmodel.quantize import Layout, quantized_linear

PROMPT, SHORT = list(range(1, 20)), {"max_new_tokens": 2, "ignore_eos": True}
SAMPLED = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.1}


@pytest.fixture
def without_the_c(monkeypatch):
    """Then a CPU runs the same kernels and references as mps does."""
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(build, "library", build.library.__wrapped__)
    monkeypatch.setattr(backends, "noted", set())
    backends.why_unavailable.cache_clear()
    with pytest.warns(UserWarning, match="CPU kernels cannot run"):
        yield
    backends.why_unavailable.cache_clear()


def test_the_watch_sees_each_kind_of_fault():
    ints = torch.arange(3)
    with lacking_on_mps() as faults:
        ints.scatter_reduce(0, ints, ints, "amax").double()
        ints.to("meta", non_blocking=True)
        torch.special.airy_ai(torch.ones(1))
    expected = {"scatter_reduce.two on integers", "_to_copy in torch.float64", "a non_blocking copy"}
    assert faults == expected | {"special_airy_ai"}


@pytest.mark.parametrize("name", ["gpt-oss-20b", "Qwen3.6-35B-A3B", "DeepSeek-V3", "gemma-4-E2B"])
def test_generating_scoring_and_a_lora_step(name, tmp_path, without_the_c):
    folder = save_shrunk(name, tmp_path)
    with lacking_on_mps() as faults:
        llm = LLM.load(folder, device="cpu")
        llm.generate(PROMPT, **SAMPLED, **SHORT)
        llm.generate_batch([PROMPT, PROMPT[:3]], **SAMPLED, **SHORT)
        llm.logits([PROMPT, PROMPT[:3]])
        llm.add_lora()
        torch.cat(llm.logprobs([PROMPT, PROMPT[:12]])).sum().backward()  # these rows share a prefix
    assert faults == set()


def test_quantised_weights_adapters_a_draft_and_beams(llama, tmp_path, without_the_c):
    save_adapter(llama, tmp_path)
    with lacking_on_mps() as faults:
        llm = LLM.load(llama, device="cpu", quantize="int4", quantize_head=True, adapters={"a": tmp_path})
        llm.generate_batch([PROMPT, PROMPT], adapter_name=["a", None], **SHORT)
        llm.generate(PROMPT, num_beams=2, **SHORT)
        LLM.load(llama, device="cpu", adapter=tmp_path, draft=llama).generate(PROMPT, max_new_tokens=5)
    assert faults == set()


def test_finetuning_in_the_default_precision(llama, tmp_path, without_the_c):
    rows = [{"instruction": f"Say {number}.", "output": str(number)} for number in range(2)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    settings = {"precision": "bf16-true", "quantize": "int8", "device": "cpu", "train": {"max_steps": 1}}
    with lacking_on_mps() as faults:
        finetune(llama, data=tmp_path / "rows.json", out_dir=tmp_path / "out", **settings)
    assert faults == set()


class LargestFloats(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.numel = max(self.numel, result.numel())
        return result


@pytest.mark.parametrize(("format", "group_size"), [("int8", 256), ("int4", 32), ("uint4", 128)])
def test_a_decode_step_does_not_dequantise(format, group_size):
    """Fake tensors have a device and a shape, but no values. The kernel's cases check those, on a CPU."""
    backends.why_unavailable("fallback", "mps")  # the kernels register
    (kernel,) = (each for each in quantized_linear.kernels if each.backend == "fallback")
    real = models.random_weight(Layout.of(format, 256, group_size), 96, torch.device("cpu"))
    with FakeTensorMode():
        weight = real.with_rows(*(torch.empty(x.shape, dtype=x.dtype, device="mps") for x in real.operands()[:2]))
        x = torch.empty(1, 256, dtype=torch.bfloat16, device="mps")
        with LargestFloats() as largest:
            y = kernel.function(x, weight, None)
        assert kernel.when(x, weight, None) and kernel.edit() is None
    assert (y.shape, y.dtype) == ((1, 96), x.dtype) and largest.numel <= 96 * 256 // 16


def test_the_default_precision_has_the_range_of_fp32():
    assert pick_dtype(None, torch.device("mps")) == torch.bfloat16
