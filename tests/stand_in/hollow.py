"""Checkpoints of real sizes whose weights are holes in their files. They take no disk, and load as any other does."""

import json
import math
from collections import defaultdict
from pathlib import Path

import torch
import yaml
from tiny import save_tokenizer

from litmodel import GPT, Config
from litmodel.checkpoint.families import read_config
from litmodel.checkpoint.save import to_hf_config
from litmodel.checkpoint.weights import map_weights, tensors_of

ROOT = Path(__file__).parent.parent.parent


def read_shape(name):
    """One from config_hub/shapes, or else from tests/configs."""
    if (path := ROOT / "config_hub" / "shapes" / f"{name}.yaml").exists():
        return Config(**yaml.safe_load(path.read_text()))
    return read_config(json.loads((ROOT / "tests" / "configs" / f"{name}.json").read_text()))[1]


def save_hollow(name, folder, dtype):
    """In the dtype that it will be loaded in, so that the host has nothing to convert."""
    settings = to_hf_config(read_shape(name))
    family, config = read_config(settings)
    with torch.device("meta"):
        model = GPT(config)

    shards = defaultdict(dict)  # one for each block, as a host may refuse to map a file that is larger than its memory
    for mapping in map_weights(family, model):
        if not (mapping.ours == "lm_head" and config.tie_embeddings):
            shard = "-".join(mapping.ours.split(".")[:2]) + ".safetensors"
            for kind, tensor in tensors_of(model.get_submodule(mapping.ours)).items():
                shards[shard][f"{mapping.theirs}.{kind}"] = mapping.shape(tensor)
    for shard, shapes in shards.items():
        _save_shard(folder / shard, shapes, dtype)

    index = {"weight_map": {tensor: shard for shard, shapes in shards.items() for tensor in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(settings))
    save_tokenizer(folder)
    return folder


def _save_shard(path, shapes, dtype):
    """A safetensors file is the length of its header, the header, and then the tensors."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        kind = {torch.bfloat16: "BF16", torch.float16: "F16"}[dtype]
        entries[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
