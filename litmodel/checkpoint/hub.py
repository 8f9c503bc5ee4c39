"""Turn a folder or a Hugging Face Hub id into a folder, fetching only the files that are needed.

Downloads go into huggingface_hub's cache, which other tools share and may have filled only in part. So a snapshot
counts as complete only if the repository's list of files is cached too, and all that we need of that list is there.
"""

import errno
import os
import re
import time
import warnings
from collections.abc import Iterable
from pathlib import Path

from litmodel.checkpoint.multimodal import PROCESSOR_FILES
from litmodel.checkpoint.weights import CALIBRATED_BASE, read_index, weight_file_names
from litmodel.errors import LitModelError
from litmodel.quantize import MODES

_WEIGHTS_OF = {"adapter_config.json": "adapter_model", "config.json": "model"}  # with both, it is an adapter
_EXTRAS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    CALIBRATED_BASE,
    *PROCESSOR_FILES,
)
_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = (0.5, 2, 5)  # the waits before each further try, if the Hub is busy
_QUANTISATION = re.compile(r"int[2-8]|i?q[2-8](_\w+)?|nf4|fp[48]|[48]-?bit|gptq|awq|gguf|bnb\.[\w.-]+", re.IGNORECASE)


def locate(source: str | Path, *, revision: str | None = None, weights: bool = True, refresh: bool = False) -> Path:
    """The folder that holds a model or an adapter, given a folder, a Hub id, or one with a subfolder after it.

    `weights=False` leaves the weights out of a download. A complete snapshot in the cache is used without asking the
    Hub, unless `refresh` is set.
    """
    if not isinstance(source, str | os.PathLike):
        raise LitModelError(f"A model or an adapter is named by its folder or its Hub id, not by {source!r:.80}.")
    if not str(source).strip():
        raise LitModelError("The model's name is empty. Give a folder or a Hub id such as owner/name.")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        return _check_folder(path, revision)
    if isinstance(source, Path) or not _may_be_on_the_hub(source):
        raise LitModelError(f"There is no folder {source}. Give a model's folder, or a Hub id such as owner/name.")

    revision = revision or "main"
    snapshot = None if refresh else _cached_snapshot(source, revision)
    if snapshot and _is_complete(source, snapshot, weights):
        return snapshot

    from huggingface_hub import errors

    try:
        return _download_patiently(source, revision, weights)
    except (OSError, RuntimeError, errors.HTTPError) as error:  # Xet, the Hub's downloader, raises RuntimeError
        if refusal := _explain(error, source, revision):
            raise LitModelError(refusal) from error
        if snapshot and _is_usable(source, snapshot, weights):
            warnings.warn(f"Cannot reach the Hub to check that the cache has all of {source}; using it.", stacklevel=2)
            return snapshot
        cause = str(error).partition("\n")[0]
        way_out = "Unset HF_HUB_OFFLINE" if isinstance(error, errors.OfflineModeIsEnabled) else "Check your connection"
        raise LitModelError(
            f"Cannot reach the Hugging Face Hub for {source}{'' if refresh else ', which is not fully cached'} "
            f"({cause}). {way_out}, or give a folder."
        ) from error


def check_not_swapped(source: str | Path, quantize: str | None) -> None:
    """Catch a quantisation given where the model belongs, or the reverse, before anything is downloaded."""
    usage = f"Give the model first, then --quantize {' or '.join(MODES)}"
    if _QUANTISATION.fullmatch(str(source)) and not Path(source).exists():
        raise LitModelError(f"{source} names a quantisation, but a model belongs here. {usage}.")
    if quantize in (None, "none", "int4-rtn", *MODES):
        return
    if "/" in str(quantize) or Path(str(quantize)).exists():
        raise LitModelError(f"{quantize} looks like a model, but a quantisation belongs here. {usage}.")
    raise LitModelError(f"quantize must be none, int4-rtn, int8 or int4, not {quantize!r}.")


def _check_folder(path: Path, revision: str | None) -> Path:
    if not path.is_dir():
        raise LitModelError(f"{path} is a file. Give the folder that holds config.json and the weights.")
    if revision is not None:
        raise LitModelError(f"{path} is a folder, and only Hub models have revisions. Leave out revision {revision!r}.")
    if not any((path / name).is_file() for name in _WEIGHTS_OF):
        raise LitModelError(f"{path} has no config.json or adapter_config.json. Give a model's or an adapter's folder.")
    return path


def _split(source: str) -> tuple[str, str]:
    """owner/name/checkpoint-500 -> the repository, and "checkpoint-500/". Without a subfolder, the second is ""."""
    parts = source.rstrip("/").split("/")
    return "/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:])


def _within(subfolder: str, paths: Iterable[str]) -> set[str]:
    return {path.removeprefix(subfolder) for path in paths if path.startswith(subfolder)}


def _may_be_on_the_hub(source: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    repo, subfolder = _split(source)
    if subfolder and (".." in subfolder or os.path.isdir(repo.partition("/")[0])):  # noqa: PTH112
        return False  # a mistyped path such as out/mine/finl
    try:
        validate_repo_id(repo)
    except ValueError:
        return False
    return True


def _needed_files(repo: str, listed: set[str], weights: bool) -> list[str]:
    """Those of a repository's files that we use, but for the shards that an index of weights may name."""
    stems = [stem for config, stem in _WEIGHTS_OF.items() if config in listed]
    if not stems:
        raise LitModelError(
            f"{repo} has no config.json or adapter_config.json. "
            "Choose a repository in the transformers or PEFT format; GGUF and ONNX cannot be loaded."
        )
    wanted = [*_WEIGHTS_OF, *_EXTRAS]
    if "tokenizer.json" in listed:
        wanted += ["tokenizer.json"]
    elif "vocab.json" in listed:
        wanted += ["vocab.json", "merges.txt"]
    elif "tokenizer.model" in listed:
        wanted += ["tokenizer.model", "tokenization_chatglm.py"]  # never run: its text tells ChatGLM2 from ChatGLM3
    if weights:
        choices = [name for name in weight_file_names(stems[0]) if name in listed]
        if not choices:
            raise LitModelError(
                f"{repo} has no {stems[0]} weights as safetensors or .bin. "
                "Choose a repository that has; GGUF and ONNX cannot be loaded."
            )
        wanted.append(choices[0])
    return [name for name in wanted if name in listed]


def _shards(file: Path) -> list[str]:
    return sorted(set(read_index(file).values())) if file.name.endswith(".index.json") else []


def _download_patiently(source: str, revision: str, weights: bool) -> Path:
    """huggingface_hub tries a file again by itself, but not the listing of a repository."""
    from huggingface_hub import errors

    for seconds in _RETRY_SECONDS:
        try:
            return _download(source, revision, weights)
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in (429, 500, 502, 503, 504):
                raise
        time.sleep(seconds)
    return _download(source, revision, weights)


def _download(source: str, revision: str, weights: bool) -> Path:
    from huggingface_hub import HfApi, hf_hub_download, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repo, subfolder = _split(source)
    info = HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    listed = _within(subfolder, (file.rfilename for file in info.siblings or ()))
    for name in _needed_files(source, listed, weights):
        file = Path(hf_hub_download(repo, subfolder + name, revision=info.sha))
        for shard in _shards(file):
            if shard not in listed:
                raise LitModelError(f"{repo} lacks {shard}, which its {name} lists. Try another revision.")
            hf_hub_download(repo, subfolder + shard, revision=info.sha)
    # This finds nothing left to fetch. It caches the list of files, and points the branch at the new snapshot.
    # It comes last, so that an interrupted update leaves the older snapshot in use.
    with disable_progress_bars():
        snapshot_download(repo, revision=revision, allow_patterns=[subfolder + name for name in _WEIGHTS_OF])
    return file.parent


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


def _cached_snapshot(source: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    repo, subfolder = _split(source)
    files = (try_to_load_from_cache(repo, subfolder + name, revision=revision) for name in _WEIGHTS_OF)
    return next((Path(file).parent for file in files if isinstance(file, str)), None)


def _is_complete(source: str, snapshot: Path, weights: bool) -> bool:
    from huggingface_hub import errors, get_cached_repo_tree

    repo, subfolder = _split(source)
    commit = snapshot.parts[-1 - subfolder.count("/")]
    try:
        listed = _within(subfolder, (file.path for file in get_cached_repo_tree(repo, revision=commit)))
    except errors.CachedRepoTreeNotFoundError:
        return False
    return _has_needed_files(repo, snapshot, listed, weights)


def _is_usable(repo: str, snapshot: Path, weights: bool) -> bool:
    """Whether a snapshot that may be incomplete has at least what nothing can run without."""
    present = {file.name for file in snapshot.iterdir() if file.is_file()}
    has_tokenizer = (
        "tokenizer.json" in present or "tokenizer.model" in present or {"vocab.json", "merges.txt"} <= present
    )
    return (has_tokenizer or "adapter_config.json" in present) and _has_needed_files(repo, snapshot, present, weights)


def _has_needed_files(repo: str, snapshot: Path, listed: set[str], weights: bool) -> bool:
    try:
        files = [snapshot / name for name in _needed_files(repo, listed, weights)]
        files += [snapshot / shard for file in files for shard in _shards(file)]
    except LitModelError:  # the Hub may have a newer commit without the fault
        return False
    return all(file.is_file() for file in files)
