"""The folders of the releases, and how to move what they stored to another place.

Stored files name their base model, their data and their run's folder by absolute paths. In git those paths start with
PLACEHOLDER, and `relocate` changes just that start. Everything else is as the release wrote it.
"""

import hashlib
import json
import shutil
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from litmodel import LLM

FOLDER = Path(__file__).parent
RELEASES = sorted(file.parent for file in FOLDER.glob("*/recorded.json"))
PLACEHOLDER = "/RELEASE"
# With more than 32 tokens, a quantised layer on a CPU multiplies in fp32, and so alike on every processor.
IDX = torch.arange(40)[None] ** 2 % 29


def read(file):
    return json.loads(file.read_text())


def copy(release, folder):
    """The release's files, in a place where they work."""
    folder = shutil.copytree(release / "files", folder.resolve() / "files")
    relocate(folder, PLACEHOLDER, folder.as_posix())
    return folder


def relocate(folder, old, new):
    for file in (*folder.rglob("adapter_config.json"), *folder.rglob("settings.yaml")):
        file.write_text(file.read_text().replace(old, new))
    for file in folder.rglob("training_state.pt"):
        state = torch.load(file, weights_only=True)
        with file.open("wb") as stream:
            torch.save(tree_map_only(str, lambda text: text.replace(old, new), state), stream)


def cache_entry_name(text, tokenizer):
    """What version 1 of the token cache calls the entry of this text file, where it now is.

    The name hashes the file's path, size and time, so a copy needs a new one. `tokenizer` is a result of that run.
    """
    key = hashlib.sha256(ascii((str(text), text.stat().st_size, text.stat().st_mtime_ns)).encode())
    for name in ("tokenizer.json", "tokenizer_config.json"):
        key.update((tokenizer / name).read_bytes())
    return f"v1-{key.hexdigest()[:24]}"


def load(folder, quantize=None):
    return LLM.load(folder, quantize=quantize, precision="32-true", device="cpu")


def logits(llm):
    """At every eighth position, to keep the record small."""
    return llm.logits(IDX.tolist())[0, 7::8].contiguous()


def history(run):
    """The losses of a finished run, from its last checkpoint."""
    state = torch.load(max(run.glob("step-*")) / "training_state.pt", weights_only=True)
    return {"losses": state["losses"], "val_losses": list(state["val_losses"].values())}
