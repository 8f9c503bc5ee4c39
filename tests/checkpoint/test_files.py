import argparse
import json
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from litmodel.checkpoint.weights import WeightFiles
from litmodel.errors import LitModelError
from litmodel.files import read_json

TENSORS = {
    "a": torch.arange(12.0).reshape(3, 4),
    "b": torch.arange(5).bfloat16(),
    "c": torch.tensor(7),
    "d": torch.tensor([True, False]),
}
every_format = pytest.mark.parametrize("form", ["safetensors", "zip", "legacy"])


def save(folder, form, tensors=TENSORS, tag=""):
    if form == "safetensors":
        save_file(tensors, path := folder / f"model{tag}.safetensors")
    else:
        torch.save(tensors, path := folder / f"pytorch_model{tag}.bin", _use_new_zipfile_serialization=form == "zip")
    return path


def save_shards(folder, form, **changes):
    shard_of = {}
    for names in ("ac", "bd"):
        path = save(folder, form, {name: TENSORS[name] for name in names}, tag=f"-{names}")
        shard_of |= dict.fromkeys(names, path.name)
    weight_map = {name: shard for name, shard in (shard_of | changes).items() if shard}
    (folder / f"{path.name.replace('-bd', '')}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return {name: folder / shard for name, shard in shard_of.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_in_any_encoding(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{"é": 1}', encoding=encoding)
    assert read_json(tmp_path / "a.json") == {"é": 1}


@pytest.mark.parametrize("content", [None, b"", b'{"a":', b"[1]", b"\xff\x80\x80"])
def test_bad_json_names_the_file(tmp_path, content):
    if content is not None:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(LitModelError, match="a.json"):
        read_json(tmp_path / "a.json")


@every_format
@pytest.mark.parametrize("sharded", [False, True])
def test_reads_what_was_saved_in_any_order(tmp_path, form, sharded):
    where = save_shards(tmp_path, form) if sharded else dict.fromkeys(TENSORS, save(tmp_path, form))
    weights = WeightFiles(tmp_path)
    assert weights.shapes == {"a": (3, 4), "b": (5,), "c": (), "d": (2,)}
    assert all(weights.dtype(name) == TENSORS[name].dtype and weights.file(name) == where[name] for name in TENSORS)
    read = [(name, weights.read(name)) for name in "abcddaca"]
    del weights
    for name, tensor in read:
        torch.testing.assert_close(tensor, TENSORS[name], rtol=0, atol=0)


def test_which_file_is_chosen(tmp_path):
    with pytest.raises(LitModelError, match="has no weights"):
        WeightFiles(tmp_path)
    save(tmp_path, "zip")
    best = save(tmp_path, "safetensors")
    torch.save({"lora": torch.nn.Parameter(torch.ones(2))}, tmp_path / "adapter_model.bin")
    assert WeightFiles(tmp_path).file("a") == best
    assert not WeightFiles(tmp_path, "adapter_model").read("lora").requires_grad


@every_format
@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: data[:-3], "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: b"<html>Not found</html>", "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, form, damage, message):
    path = save_shards(tmp_path, form)["b"]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LitModelError, match=f"{path.name}.*{message}"):
        WeightFiles(tmp_path)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"e": "model-e.safetensors"}, "model-e.safetensors is missing"),
        ({"e": "model-ac.safetensors"}, "model-ac.safetensors disagree.* holds e"),
        ({"b": None}, "model-bd.safetensors disagree.* holds b"),
        ({"a": "model-bd.safetensors"}, "disagree.* holds a"),
        ({"a": "../model-ac.safetensors"}, "index.json lists '../"),
        (dict.fromkeys(TENSORS), "index.json has no 'weight_map'"),
    ],
)
def test_an_index_must_agree_with_its_shards(tmp_path, changes, message):
    save_shards(tmp_path, "safetensors", **changes)
    with pytest.raises(LitModelError, match=message):
        WeightFiles(tmp_path)


@pytest.mark.parametrize("form", ["zip", "legacy"])
@pytest.mark.parametrize("content", [[torch.ones(1)], {"model": TENSORS}, {"args": argparse.Namespace()}])
def test_a_pickle_must_be_plain_tensors(tmp_path, form, content):
    save(tmp_path, form, content)
    with pytest.raises(LitModelError, match="pytorch_model.bin.*more than named tensors"):
        WeightFiles(tmp_path)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    save(tmp_path, "zip", {"a": MakesAFile()})
    with pytest.raises(LitModelError):
        WeightFiles(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("form", ["safetensors", "zip"])
def test_mapped_pages_are_dropped_along_the_way(tmp_path, monkeypatch, form):
    def resident():
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmRSS"))

    megabyte = 2**20
    monkeypatch.setattr("litmodel.checkpoint.weights._REMAP_BYTES", 4 * megabyte)
    parameter = torch.ones(megabyte // 2)
    save(tmp_path, form, {str(i): parameter.clone() for i in range(48)})
    before = resident()
    weights = WeightFiles(tmp_path)
    for name in weights.shapes:
        parameter.copy_(weights.read(name))
        assert resident() - before < 32 * megabyte  # of 96


def test_a_legacy_pickle_is_let_go_along_the_way(tmp_path):
    save_shards(tmp_path, "legacy")
    weights = WeightFiles(tmp_path)
    read = [weakref.ref(weights.read(name).untyped_storage()) for name in "acbd"]
    assert [storage() is not None for storage in read] == [False, False, False, True]
