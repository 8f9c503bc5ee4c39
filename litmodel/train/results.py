"""The folders of results and checkpoints: telling ours from the user's, and sharing and deleting ours."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from litmodel.errors import LitModelError
from litmodel.files import read_json, share_file
from litmodel.train.card import CARD_FILE
from litmodel.train.records import settings_file
from litmodel.train.state import STATE_FILE

_IN_A_RESULT = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|(adapter_model|model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?"
    r"|base_int4\.safetensors"
    r"|tokenizer\.(json|model)|chat_template\.jinja|training_state\.pt|(video_)?(pre)?processor_config\.json"
)


def checkpoints_in(out_dir: Path) -> list[Path]:
    """Oldest first. One appears under its name only when it is whole."""
    found = [path for path in out_dir.glob("step-*") if re.fullmatch(r"step-\d{6,}", path.name)]
    return sorted(filter(is_our_result, found), key=lambda path: int(path.name.removeprefix("step-")))


def is_our_result(folder: Path) -> bool:
    """It has our training state; or it is beside our settings, and has a tokenizer as we save one."""
    if (folder / STATE_FILE).is_file() and (folder / "tokenizer_config.json").is_file():
        return True
    with suppress(LitModelError):
        kind = read_json(folder / "tokenizer_config.json").get("tokenizer_class")
        return kind in ("PreTrainedTokenizerFast", "ChatGLMTokenizer") and settings_file(folder.parent).exists()
    return False


def share_result(source: Path, target: Path) -> None:
    """The weights take no more room. The small files are copies, so that an edit to one leaves the other alone."""
    target.mkdir(exist_ok=True)
    for file in source.iterdir():
        if _IN_A_RESULT.fullmatch(file.name) or file.name == CARD_FILE:
            (share_file if file.suffix == ".safetensors" else shutil.copyfile)(file, target / file.name)


def has_only_our_files(folder: Path) -> bool:
    """If the user has added one, the folder is not ours to delete."""
    if folder.is_symlink():
        return False
    others = {file.name for file in folder.iterdir() if not _IN_A_RESULT.fullmatch(file.name)}
    if (folder / STATE_FILE).exists():
        return not others or (others == {"best"} and has_only_our_files(folder / "best"))
    return others <= {CARD_FILE}


def hidden(folder: Path) -> Path:
    """Rename a folder that is to be deleted, so that half of one is never left under its name."""
    return folder.rename(folder.with_name(f".{folder.name}.partial-old"))
