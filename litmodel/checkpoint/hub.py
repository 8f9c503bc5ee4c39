"""Turn a folder or a Hugging Face Hub id into a folder, fetching only the files that are needed.

Downloads go into huggingface_hub's cache, which other tools share and fill in their own ways. So a snapshot counts as
complete only when each file that we could use is either in it or marked as absent from the repository:

    models--owner--name/refs/main                       the commit that a branch or tag stood for
                        snapshots/<commit>/<file>       what has been downloaded
                        .no_exist/<commit>/<file>       what the repository is known to lack
"""

import errno
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from litmodel.checkpoint.files import read_index, weight_file_names
from litmodel.errors import LitModelError

_WEIGHTS_OF = {"adapter_config.json": "adapter_model", "config.json": "model"}  # with both, it is an adapter
_EXTRAS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_TIMEOUT_SECONDS = 10


class _NotCached(Exception):
    """The cache has neither a file nor a mark that the repository lacks it."""


def locate(source: str | Path, *, revision: str | None = None, weights: bool = True, refresh: bool = False) -> Path:
    """The folder that holds a model or an adapter, given a folder or a Hub id.

    `weights=False` leaves the weights out of a download. A complete snapshot in the cache is used without asking the
    Hub, unless `refresh` is set.
    """
    if not str(source).strip():
        raise LitModelError("The model's name is empty. Give a folder or a Hub id such as owner/name.")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        return _check_folder(path, revision)
    if isinstance(source, Path) or not _is_hub_id(source):
        raise LitModelError(f"There is no folder {source}. Give a model's folder, or a Hub id such as owner/name.")

    revision = revision or "main"
    if not refresh and (snapshot := _cached_snapshot(source, revision)) and _is_complete(source, snapshot, weights):
        return snapshot

    from huggingface_hub import errors

    try:
        return _download(source, revision, weights)
    except (OSError, RuntimeError, errors.HTTPError) as error:  # Xet, the Hub's downloader, raises RuntimeError
        if refusal := _explain(error, source, revision):
            raise LitModelError(refusal) from error
        if not refresh and (snapshot := _cached_snapshot(source, revision)) and _is_usable(source, snapshot, weights):
            warnings.warn(f"Cannot reach the Hub to check that the cache has all of {source}; using it.", stacklevel=2)
            return snapshot
        cause = str(error).partition("\n")[0]
        way_out = "Unset HF_HUB_OFFLINE" if isinstance(error, errors.OfflineModeIsEnabled) else "Check your connection"
        raise LitModelError(
            f"Cannot reach the Hugging Face Hub for {source}{'' if refresh else ', which is not fully cached'} "
            f"({cause}). {way_out}, or give a folder."
        ) from error


def _check_folder(path: Path, revision: str | None) -> Path:
    if not path.is_dir():
        raise LitModelError(f"{path} is a file. Give the folder that holds config.json and the weights.")
    if revision is not None:
        raise LitModelError(f"{path} is a folder, and only Hub models have revisions. Leave out revision {revision!r}.")
    if not any((path / name).is_file() for name in _WEIGHTS_OF):
        raise LitModelError(f"{path} has no config.json or adapter_config.json. Give a model's or an adapter's folder.")
    return path


def _is_hub_id(source: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(source)
    except ValueError:
        return False
    return True


def _gather(repo: str, get: Callable[[str], Path | None], weights: bool) -> None:
    """Ask `get` for each file that is needed. It answers None for one that the repository lacks."""
    stems = [stem for config, stem in _WEIGHTS_OF.items() if get(config)]
    if not stems:
        raise LitModelError(
            f"{repo} has no config.json or adapter_config.json. "
            "Choose a repository in the transformers or PEFT format; GGUF and ONNX cannot be loaded."
        )
    for name in _EXTRAS:
        get(name)
    if not get("tokenizer.json"):
        get("merges.txt")
        if not get("vocab.json") and get("tokenizer.model"):
            get("tokenization_chatglm.py")  # never run: its text tells ChatGLM2 from ChatGLM3
    if not weights:
        return

    best = next(filter(None, map(get, weight_file_names(stems[0]))), None)  # lazy: it stops at the first that exists
    if best is None:
        raise LitModelError(
            f"{repo} has no {stems[0]} weights as safetensors or .bin. "
            "Choose a repository that has; GGUF and ONNX cannot be loaded."
        )
    if best.suffix == ".json":
        for shard in sorted(set(read_index(best).values())):
            if not get(shard):
                raise LitModelError(f"{repo} lacks {shard}, which its {best.name} lists. Try another revision.")


def _download(repo: str, revision: str, weights: bool) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    info = HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    commit, names = str(info.sha), {file.rfilename for file in info.siblings or ()}
    snapshot = _cache_folder(repo) / "snapshots" / commit

    def get(name: str) -> Path | None:
        if name in names:
            return Path(hf_hub_download(repo, name, revision=commit))
        _write(_absence_mark(snapshot, name), "")
        return None

    _gather(repo, get, weights)
    if revision != commit:  # last, so that an interrupted update leaves the older snapshot in use
        _write(_cache_folder(repo) / "refs" / revision, commit)
    return snapshot


def _explain(error: Exception, repo: str, revision: str) -> str | None:
    """Why a download failed, or None if the Hub just could not be reached."""
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    status = getattr(getattr(error, "response", None), "status_code", None)
    code = getattr(error, "errno", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Ask for access at https://huggingface.co/{repo}, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}. Give one of its branches, tags or commits."
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return f"{repo} is neither a folder nor a model on the Hub. Check the spelling; if it is private, {log_in}."
    if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return f"The disk is full, so {repo} does not fit in {constants.HF_HUB_CACHE}. Free some space or set HF_HOME."
    if code in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return f"Cannot write to the cache in {constants.HF_HUB_CACHE}. Set HF_HOME to a folder that you can write to."
    return None


def _cache_folder(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{repo.replace('/', '--')}"


def _absence_mark(snapshot: Path, name: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def _write(path: Path, text: str) -> None:
    if not path.is_file() or path.read_text() != text:  # another process may be reading it
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def _cached_snapshot(repo: str, revision: str) -> Path | None:
    ref = _cache_folder(repo) / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    snapshot = _cache_folder(repo) / "snapshots" / commit
    return snapshot if commit.isalnum() and snapshot.is_dir() else None


def _is_complete(repo: str, snapshot: Path, weights: bool) -> bool:
    def get(name: str) -> Path | None:
        if (snapshot / name).is_file():
            return snapshot / name
        if _absence_mark(snapshot, name).is_file():
            return None
        raise _NotCached

    try:
        _gather(repo, get, weights)
    except (_NotCached, LitModelError):  # the Hub may have a newer commit without the fault
        return False
    return True


def _is_usable(repo: str, snapshot: Path, weights: bool) -> bool:
    """Whether a snapshot that another tool filled, leaving no marks, has at least what nothing can run without."""

    def get(name: str) -> Path | None:
        return snapshot / name if (snapshot / name).is_file() else None

    try:
        _gather(repo, get, weights)
    except LitModelError:
        return False
    has_tokenizer = get("tokenizer.json") or get("tokenizer.model") or (get("vocab.json") and get("merges.txt"))
    return bool(get("adapter_config.json") or has_tokenizer)
