"""After an edit to the source, let the fast paths that still agree with it run again. See kernels/source.py."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.kernels import shared_prefixes, source
from litmodel.kernels.backends import OPERATIONS, SHORTCUTS
from litmodel.logprobs import MicroBatch, chunked_cross_entropy, cross_entropy, pack
from litmodel.methods import SUMMARIES, builder
from litmodel.model import GPT, Batch, attention

References = dict[str, tuple[str, ...]]  # by fast path, the names that it stands in for

_ALSO_COVERED = {"norm": ["add_norm"]}  # operations whose cases are among those of another
# Between them, these have every file in layers/ with which rows may share their start.
_SHARING_LAYERS: list[dict[str, Any]] = [
    {"n_expert": 3, "attention_gate": True},
    {"kv_latent_size": 8, "latent_key_size": 8, "latent_value_size": 8},
    {"block": "gemma4", "layer_input_size": 4, "n_kv_shared_layers": 1, "n_expert": 3},
]


def covered_by(name: str, backend: str) -> References:
    """The fast paths that a kernel's cases put to the test."""
    names = [each for each in (name, *_ALSO_COVERED.get(name, ())) if each in OPERATIONS]
    return {f"{backend} {each}": OPERATIONS[each].reference for each in names}


def sound_shortcuts() -> References:
    """A replay is compared with the eager step each time that it is first used, so only the others need a check."""
    checks = {"chunked loss": _chunked_loss_agrees, "shared prefixes": _sharing_agrees}
    return {key: names for key, names in SHORTCUTS.items() if key not in checks or checks[key]()}


def stale(references: References) -> list[str]:
    """Those that step aside, because the source has changed since they were last renewed."""
    return [key for key, names in references.items() if source.first_change(key, names)]


def renew(references: References) -> None:
    try:
        source.renew(references)
    except OSError as error:
        raise LitModelError(f"Cannot write {source.FINGERPRINTS}: {error.strerror}.") from error


def _chunked_loss_agrees() -> bool:
    """Does it still give what the lines of `cross_entropy` give, by way of `GPT.forward`?"""
    gpt = _random_model(GPT)
    idx, targets = torch.randint(50, (1, 12)), torch.randint(50, (10,))
    rows = MicroBatch(idx, torch.tensor([0, 5, 12]), torch.arange(2, 12), targets, [3, 7])
    return torch.equal(chunked_cross_entropy(gpt, rows, "none", 0.7), cross_entropy(gpt, rows, "none", 0.7))


@torch.no_grad()
def _sharing_agrees() -> bool:
    """Is attention still the only thing, in any method's model, that moves information between tokens?"""
    rows = [np.array(row) for row in ([1, 2, 3, 4], [1, 2, 5], [1, 2, 3, 6, 7])]
    packed = pack([(row, row > 0) for row in (np.append(row, 9) for row in rows)], "cpu")
    ids, sharing = packed.idx.flatten(), shared_prefixes.find_sharing(rows, "cpu")
    assert sharing
    models = [_random_model(build) for build in (GPT, *(builder(method, {}) for method in SUMMARIES))]
    for gpt in models + [_random_model(GPT, **changes) for changes in _SHARING_LAYERS]:
        gpt.double()
        batch = Batch.gather(gpt, packed.idx, cu_seqlens=packed.cu_seqlens)
        try:
            shared = shared_prefixes.transform(gpt, ids, batch, sharing, attention)
        except (RuntimeError, IndexError):  # some layer now reads the lengths of the rows
            return False
        if not torch.allclose(shared, gpt.transform(ids, batch)):
            return False
    return True


def _random_model(build: Callable[[Config], GPT], **changes: Any) -> GPT:
    gpt = build(Config(vocab_size=50, block_size=16, n_layer=2, n_head=2, n_embd=16, **changes)).train()
    gpt.kernels = "torch"  # so that only the source's own lines run
    for parameter in gpt.parameters():
        torch.nn.init.normal_(parameter)  # with small weights, every loss would be near log(vocab_size)
    return gpt
