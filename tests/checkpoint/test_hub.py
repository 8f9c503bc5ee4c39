import errno
from pathlib import Path

import huggingface_hub
import pytest
from stand_in_hub import StandInHub

from litmodel.checkpoint.hub import locate
from litmodel.errors import LitModelError

REPO = "owner/model"
SMALL = {"config.json": {}, "generation_config.json": {}, "tokenizer.json": {}, "chat_template.jinja": "hi"}
MODEL = SMALL | {"model.safetensors": "weights"}
CLUTTER = dict.fromkeys(
    ["README.md", "modeling.py", "onnx/config.json", "original/model.safetensors", "consolidated.safetensors"], "x"
)


def sharded(stem, suffix):
    shards = [f"{stem}-1.{suffix}", f"{stem}-2.{suffix}"]
    index = {"weight_map": dict(zip("ab", shards, strict=True))}
    return {f"{stem}.{suffix}.index.json": index} | dict.fromkeys(shards, "x")


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture
def hub(tmp_path):
    with StandInHub(tmp_path / "home") as hub:
        yield hub


@pytest.mark.parametrize(
    "needed, spare",
    [
        (MODEL, {"pytorch_model.bin": "x", "vocab.json": {}, "merges.txt": "x"}),
        (SMALL | sharded("model", "safetensors"), {"model-3.safetensors": "x", **sharded("pytorch_model", "bin")}),
        (MODEL | {"chat_template.json": {}, "processor_config.json": {}}, {"tekken.json": {}}),
        (SMALL | sharded("pytorch_model", "bin"), {"training_args.bin": "x"}),
        ({"config.json": {}, "vocab.json": {}, "merges.txt": "x", "pytorch_model.bin": "x"}, {}),
        ({"adapter_config.json": {}, "adapter_model.safetensors": "x"}, {"adapter_model.bin": "x"}),
        (SMALL | {"adapter_config.json": {}, "adapter_model.bin": "x"}, {"model.safetensors": "x"}),
    ],
)
def test_fetches_only_what_is_needed_and_then_stays_off_the_network(hub, capfd, needed, spare):
    hub.publish(REPO, needed | spare | CLUTTER)
    folder = locate(REPO)
    assert sorted(hub.fetched) == sorted(needed) and names_in(folder) == set(needed)
    assert capfd.readouterr().out == ""
    hub.requests.clear()
    assert locate(REPO) == locate(REPO, weights=False) == locate(REPO, revision=folder.name) == folder
    assert hub.requests == [] and capfd.readouterr() == ("", "")


def test_weights_can_be_fetched_later(hub):
    hub.publish(REPO, MODEL)
    assert names_in(locate(REPO, weights=False)) == set(SMALL)
    assert names_in(locate(REPO)) == set(MODEL)
    assert sorted(hub.fetched) == sorted(MODEL)


def test_completes_what_another_tool_began(hub):
    hub.publish(REPO, MODEL)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(REPO, name)
    assert names_in(locate(REPO)) == set(MODEL)
    assert sorted(hub.fetched) == sorted(MODEL)


def test_completes_a_snapshot_that_lacks_a_shard(hub):
    hub.publish(REPO, SMALL | sharded("model", "safetensors"))
    (locate(REPO) / "model-2.safetensors").resolve().unlink()
    hub.down = True
    with pytest.raises(LitModelError, match="not fully cached"):
        locate(REPO)
    hub.down = False
    assert (locate(REPO) / "model-2.safetensors").read_text() == "x"


def test_refresh_follows_the_branch(hub):
    old = hub.publish(REPO, MODEL)
    locate(REPO)
    new = hub.publish(REPO, MODEL | {"model.safetensors": "better"})
    assert locate(REPO).name == old
    assert (locate(REPO, refresh=True) / "model.safetensors").read_text() == "better"
    assert locate(REPO).name == new
    hub.down = True
    with pytest.raises(LitModelError, match="Cannot reach"):
        locate(REPO, refresh=True)


@pytest.mark.parametrize("revision", ["step1", "refs/pr/1"])
def test_revisions_are_kept_apart(hub, revision):
    hub.publish(REPO, MODEL)
    hub.publish(REPO, MODEL | {"model.safetensors": "other"}, revision=revision)
    for hub.down in (False, True):
        assert (locate(REPO, revision=revision) / "model.safetensors").read_text() == "other"
        assert (locate(REPO) / "model.safetensors").read_text() == "weights"


def test_offline_mode(hub, monkeypatch):
    hub.publish(REPO, MODEL)
    folder = locate(REPO)
    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert locate(REPO) == folder
    with pytest.raises(LitModelError, match="not fully cached.*Unset HF_HUB_OFFLINE"):
        locate("owner/other")
    assert hub.requests == []


def test_another_tools_snapshot_works_offline_with_a_warning_if_it_can_run(hub):
    hub.publish(REPO, MODEL)
    (folder,) = {Path(huggingface_hub.hf_hub_download(REPO, name)).parent for name in MODEL}
    hub.down = True
    with pytest.warns(UserWarning, match="Cannot reach the Hub"):
        assert locate(REPO) == folder
    (folder / "tokenizer.json").unlink()
    with pytest.raises(LitModelError, match="not fully cached"):
        locate(REPO)


def test_an_unreachable_hub_is_not_retried(hub):
    hub.down = True
    with pytest.raises(LitModelError, match="Cannot reach.*Check your connection"):
        locate(REPO)
    assert sum(REPO in path for path in hub.requests) == 1


def test_a_gated_model_needs_the_token(hub, monkeypatch):
    hub.publish(REPO, MODEL, gated=True)
    with pytest.raises(LitModelError, match="gated.*hf auth login"):
        locate(REPO)
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    assert names_in(locate(REPO)) == set(MODEL)


def test_unknown_model_and_revision(hub):
    hub.publish(REPO, MODEL)
    with pytest.raises(LitModelError, match="owner/typo is neither a folder nor a model"):
        locate("owner/typo")
    with pytest.raises(LitModelError, match="no revision 'v9'"):
        locate(REPO, revision="v9")


@pytest.mark.parametrize(
    "files, message",
    [
        ({"model.gguf": "x"}, "no config.json.*GGUF"),
        (SMALL | {"model.gguf": "x"}, "no model weights"),
        (SMALL | {"model.safetensors.index.json": {"weight_map": {"a": "gone.safetensors"}}}, "lacks gone"),
        (SMALL | {"model.safetensors.index.json": {"weight_map": {"a": "modeling.py"}}}, "lists 'modeling.py'"),
    ],
)
def test_repositories_that_cannot_be_loaded(hub, files, message):
    hub.publish(REPO, files | CLUTTER)
    with pytest.raises(LitModelError, match=message):
        locate(REPO)
    assert set(hub.fetched).isdisjoint({"model.gguf", *CLUTTER})


@pytest.mark.parametrize(
    "error, message",
    [
        (OSError(errno.ENOSPC, "full"), "disk is full"),
        (RuntimeError("I/O error: No space left on device (os error 28)"), "disk is full"),
        (OSError(errno.EACCES, "denied"), "Cannot write to the cache"),
    ],
)
def test_a_failed_update_says_why_and_keeps_the_old_snapshot(hub, monkeypatch, error, message):
    def fail(*args, **kwargs):
        raise error

    old = hub.publish(REPO, MODEL)
    locate(REPO)
    hub.publish(REPO, MODEL | {"model.safetensors": "better"})
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(LitModelError, match=message):
        locate(REPO, refresh=True)
    assert locate(REPO).name == old


@pytest.mark.parametrize("config", ["config.json", "adapter_config.json"])
def test_a_folder_wins_over_a_hub_id(hub, tmp_path, monkeypatch, config):
    monkeypatch.chdir(tmp_path)
    Path(REPO).mkdir(parents=True)
    with pytest.raises(LitModelError, match="has no config.json"):
        locate(REPO)
    Path(REPO, config).write_text("{}")
    assert locate(REPO) == locate(Path(REPO)) == Path(REPO)
    with pytest.raises(LitModelError, match="is a file"):
        locate(Path(REPO, config))
    with pytest.raises(LitModelError, match="Leave out revision 'main'"):
        locate(REPO, revision="main")
    assert hub.requests == []


@pytest.mark.parametrize(
    "source", ["./gone", "../gone", "/gone", "~/gone", "~gone", "tests/b/c", "a b", Path("gone"), ""]
)
def test_a_missing_path_is_not_looked_for_on_the_hub(hub, source):
    with pytest.raises(LitModelError, match="no folder|is empty"):
        locate(source)
    assert hub.requests == []


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_but_not_for_ever(hub, status, monkeypatch):
    monkeypatch.setattr("litmodel.checkpoint.hub._RETRY_SECONDS", (0, 0))
    hub.publish(REPO, MODEL)
    hub.busy = [status] * 3
    with pytest.raises(LitModelError, match=str(status)):
        locate(REPO)
    hub.busy = [status]
    assert names_in(locate(REPO)) == set(MODEL)


def test_a_subfolder_of_a_repository(hub):
    inside = SMALL | sharded("model", "safetensors")
    hub.publish(REPO, MODEL | {f"runs/checkpoint-500/{name}": content for name, content in inside.items()})
    assert names_in(folder := locate(f"{REPO}/runs/checkpoint-500")) == set(inside)
    assert all(name.startswith("runs/checkpoint-500/") for name in hub.fetched)
    hub.requests.clear()
    assert locate(f"{REPO}/runs/checkpoint-500") == folder and not hub.requests
    with pytest.raises(LitModelError, match="checkpoint-600 has no config.json"):
        locate(f"{REPO}/runs/checkpoint-600")
