"""Writes layers.safetensors: tiny layers that AutoAWQ, AutoGPTQ and GPTQModel packed, and what each unpacks them to.

    pip install --no-deps --target /tmp/packers autoawq==0.2.9 auto-gptq==0.7.1 gptqmodel==7.7.0
    python tests/checkpoint/packed/make.py /tmp/packers

Each needs many other packages, to run whole models. So only the files that pack and unpack are run, one by one.
"""

import __future__

import ast
import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch
import transformers.pytorch_utils
from safetensors.torch import save_file
from torch import nn

IN_FEATURES = 64


def definitions(file, kinds=ast.FunctionDef | ast.ClassDef | ast.Assign, **names):
    """The functions, classes and constants of one of their files. What it imports is `names`, or else a mock."""
    tree = ast.parse(Path(sys.argv[1], file).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    scope = {alias.asname or alias.name: MagicMock() for node in imports for alias in node.names}
    scope |= {"torch": torch, "t": torch, "nn": nn, "np": np, "math": math, "transformers": transformers} | names
    tree.body = [node for node in tree.body if isinstance(node, kinds)]
    exec(compile(tree, file, "exec", flags=__future__.annotations.compiler_flag), scope)
    return SimpleNamespace(**scope)


def on_a_grid(out_features, bits, group_size, desc_act=False, least_zero=0):
    """A layer that is ready to be packed, its scales and zero points, and the group of each input."""
    g_idx = torch.arange(IN_FEATURES, dtype=torch.int32) // (IN_FEATURES if group_size == -1 else group_size)
    g_idx = g_idx[torch.randperm(IN_FEATURES)] if desc_act else g_idx
    scales = (torch.rand(out_features, g_idx.max() + 1) + 0.1).div(2**bits).half().float()
    zeros = torch.randint(least_zero, 2**bits, scales.shape).float()
    zeros[1], zeros[4] = least_zero, 2**bits - 1
    linear = nn.Linear(IN_FEATURES, out_features, bias=False)
    linear.weight.data = scales[:, g_idx] * (torch.randint(2**bits, linear.weight.shape) - zeros[:, g_idx])
    return linear, scales, zeros, g_idx


def autoawq(bits, group_size, **_):
    linear, scales, zeros, _ = on_a_grid(32, bits, group_size)
    no_gpu = {"try_import": lambda _: (None, ""), "get_best_device": lambda: "cpu"}
    gemm = definitions("awq/modules/linear/gemm.py", Function=object, **no_gpu)
    layer = gemm.WQLinear_GEMM.from_linear(linear, bits, group_size, scales=scales.T, zeros=zeros.T)
    unpack = definitions("awq/utils/packing_utils.py").dequantize_gemm
    return layer.state_dict(), unpack(layer.qweight, layer.qzeros, layer.scales, bits, group_size).T


def auto_gptq(bits, group_size, desc_act=False, **_):
    linear, scales, zeros, g_idx = on_a_grid(32, bits, group_size, desc_act, least_zero=1)  # it cannot pack a 0
    cuda = definitions("auto_gptq/nn_modules/qlinear/qlinear_cuda.py", _autogptq_cuda_available=False)
    layer = cuda.QuantLinear(bits, group_size, IN_FEATURES, 32, bias=False)
    layer.pack(linear, scales, zeros, g_idx)
    return layer.half().state_dict(), layer(torch.eye(IN_FEATURES).half()).T


def gptqmodel(bits, group_size, checkpoint_format, desc_act=False, **_):
    linear, scales, zeros, g_idx = on_a_grid(8, bits, group_size, desc_act)
    qlinear = definitions("gptqmodel/nn_modules/qlinear/__init__.py", _ConvNd=nn.Conv1d)
    shape = {"in_features": IN_FEATURES, "out_features": 8, "bias": False, "pack_dtype": torch.int32}

    class Layer(qlinear.PackableQuantLinear):
        validate = classmethod(lambda *_, **__: (True, None))  # it asks which GPU kernels there are

    layer = Layer(bits=bits, group_size=group_size, desc_act=desc_act, sym=False, backend=None, adapter=None, **shape)
    layer.pack_original(linear, scales, zeros, g_idx)
    layer.enable_wf_unsqueeze, layer.dequant_dtype = True, torch.int16  # its TorchLinear would set these
    weight = layer.dequantize_weight().T
    if checkpoint_format == "gptq":
        model = definitions("gptqmodel/utils/model.py", ast.FunctionDef, BaseQuantLinear=Layer, log=MagicMock())
        model.convert_gptq_v2_to_v1_format_module(layer, layer)
    return {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales", "g_idx")}, weight


V1, V2 = ({"quant_method": "gptq", "checkpoint_format": version} for version in ("gptq", "gptq_v2"))
LAYERS = {
    "autoawq": {"quant_method": "awq", "version": "gemm", "zero_point": True, "bits": 4, "group_size": 32},
    "auto_gptq act-order": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    "auto_gptq 8 bits, one group": {"quant_method": "gptq", "bits": 8, "group_size": -1},
    "gptqmodel v1": V1 | {"bits": 4, "group_size": 32},
    "gptqmodel v1, 8 bits, act-order": V1 | {"bits": 8, "group_size": 32, "desc_act": True},
    "gptqmodel v2, one group": V2 | {"bits": 4, "group_size": -1},
    "gptqmodel v2, 8 bits": V2 | {"bits": 8, "group_size": 32},
}

if __name__ == "__main__":
    torch.manual_seed(0)
    tensors = {}
    for name, config in LAYERS.items():
        stored, weight = globals()[name.split()[0]](**config)
        tensors |= {f"{name}.{key}": x.contiguous() for key, x in (stored | {"unpacked": weight}).items()}
    save_file(tensors, Path(__file__).with_name("layers.safetensors"), {"configs": json.dumps(LAYERS)})
