"""ChatGLM2's and ChatGLM3's tokenizer: a SentencePiece model, special ids after its pieces, and two prompt formats."""

import json
import re
from pathlib import Path

from litmodel.errors import LitModelError
from litmodel.files import read_json, read_text

_MASKS = ["[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"]
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]  # only in version 3
_PREFIX = "[gMASK]sop"  # two tokens, which stand where other models have a BOS

_ROUNDS = r"""{{ bos_token }}
{%- for message in messages %}
    {%- if message.role != ['user', 'assistant'][loop.index0 % 2] %}
        {{- raise_exception('ChatGLM2 takes user and assistant messages in turn, and no system message.') }}
    {%- elif message.role == 'user' %}
        {{- '[Round ' ~ (loop.index0 // 2 + 1) ~ ']\n\n问：' + message.content + '\n\n答：' }}
    {%- else %}
        {{- message.content + ('' if loop.last else '\n\n') }}
    {%- endif %}
{%- endfor %}"""

_TURNS = r"""{{ bos_token }}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {#- A reply that the model wrote has its own opening line already. #}
        {{- '<|assistant|>\n ' + message.content.removeprefix('\n ') }}
    {%- elif message.role in ['system', 'user', 'observation', 'tool'] %}
        {{- '<|' + message.role.replace('tool', 'observation') + '|>\n ' + message.content }}
    {%- else %}
        {{- raise_exception('ChatGLM3 has no role ' + message.role + '.') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|assistant|>' }}
{%- elif messages[-1].role == 'assistant' %}
    {#- The model ends its reply by calling on the user, so training needs that token. #}
    {{- '<|user|>' }}
{%- endif %}"""


def is_in(folder: Path) -> bool:
    if not (folder / "tokenizer.model").is_file() or (folder / "tokenizer.json").is_file():
        return False
    name = read_json(folder / "tokenizer_config.json", optional=True).get("tokenizer_class")
    return name == "ChatGLMTokenizer" or read_json(folder / "config.json", optional=True).get("model_type") == "chatglm"


def chatglm_version(folder: str | Path) -> int:
    """2 or 3. Both have the same architecture and vocabulary, so this weighs other signs, the surest first."""
    folder = Path(folder)
    config, settings = (
        read_json(folder / "config.json", optional=True),
        read_json(folder / "tokenizer_config.json", optional=True),
    )
    if settings.get("tokenizer_class") == "ChatGLM4Tokenizer":
        raise LitModelError(f"{folder} is GLM-4 in its original format. Choose the repository whose name ends in -hf.")
    if (stated := settings.get("chatglm_version", config.get("chatglm_version"))) is not None:
        if stated not in (2, 3):
            raise LitModelError(f"chatglm_version in {folder} must be 2 or 3, not {stated!r}.")
        return int(stated)
    if (code := folder / "tokenization_chatglm.py").is_file():  # read as text, never run
        return 3 if "<|observation|>" in read_text(code) else 2
    if "<|assistant|>" in json.dumps(settings):
        return 3
    if origin := re.search(r"chatglm([23])-6b", f"{config.get('_name_or_path')} {settings.get('name_or_path')}", re.I):
        return int(origin[1])
    raise LitModelError(
        f"Cannot tell whether {folder} is ChatGLM2 or ChatGLM3, whose prompts differ. "
        'Add "chatglm_version": 2 or 3 to its tokenizer_config.json.'
    )


def prompt_format(folder: Path, template: str | None) -> str:
    """The version's own format, unless a finetune brought another. ChatGLM3's stock template never ends a reply."""
    if template and _PREFIX + "<|{{ message['role'] }}|>" not in template:
        return template
    return _ROUNDS if chatglm_version(folder) == 2 else _TURNS


class ChatGLMVocabulary:
    """The `sentencepiece` library encodes the text between special tokens, each stretch on its own."""

    def __init__(self, folder: Path) -> None:
        self._generation, file = chatglm_version(folder), folder / "tokenizer.model"
        try:
            from sentencepiece import SentencePieceProcessor
        except ImportError as error:
            raise LitModelError(f'Reading {file} needs sentencepiece: pip install "litmodel[sentencepiece]"') from error
        try:
            self._model = SentencePieceProcessor(model_file=str(file))
        except (OSError, RuntimeError) as error:
            raise LitModelError(f"Cannot read {file} ({error}). Mend it or download it again.") from error

        roles = _ROLES if self._generation == 3 else []
        self._pieces: list[str] = self._model.id_to_piece(list(range(len(self._model)))) + _MASKS + roles
        extra = {piece: i for i, piece in enumerate(self._pieces) if i >= len(self._model)}
        self._special = {self._model.unk_id(), *filter(self._model.is_control, range(len(self._model)))}
        self._special |= set(extra.values())
        self._prefix = [extra["[gMASK]"], extra["sop"]]
        self._whole = {role: extra[role] for role in roles}  # found anywhere in a text; "sop" is also in "Aesop"
        self.named_tokens = {"bos_token": _PREFIX, "eos_token": self._pieces[self._model.eos_id()]}
        self.turn_ends = {extra["<|user|>"], extra["<|observation|>"]} if roles else set()

        self._added = read_json(folder / "tokenizer_config.json", optional=True).get("added_tokens_decoder", {})
        for number, token in sorted((int(number), token) for number, token in self._added.items()):
            if number > len(self):
                raise LitModelError(f"tokenizer_config.json in {folder} adds the id {number}, but not {len(self)}.")
            if number == len(self):
                self._pieces.append(token["content"])
                self._special |= {number} if token.get("special") else set()
            if number > max(extra.values()) or token.get("special") is False:
                self._whole[token["content"]] = number

    def __len__(self) -> int:
        return len(self._pieces)

    def encode(self, texts: list[str], add_special_tokens: bool, escape: str = "") -> list[list[int]]:
        # ChatGLM3 encodes the newline after a role apart from the content. Templates write "\n " for that seam, with
        # the space that SentencePiece is about to put before the content.
        longest_first = "|".join(map(re.escape, sorted(self._whole, key=len, reverse=True)))
        seams = "".join(rf"|(?<={re.escape(role)})\n ?" for role in _ROLES if role in self._whole)
        splitter = re.compile(f"({longest_first or '(?!)'}{seams})")
        rows = []
        for text in texts:
            ids = list(self._prefix) if add_special_tokens or text.startswith(_PREFIX) else []
            for i, part in enumerate(splitter.split(text.removeprefix(_PREFIX))):
                if part in self._whole:
                    ids.append(self._whole[part])
                else:
                    ids += self._model.encode("\n" if i % 2 else part.replace(escape, ""))
            rows.append(ids)
        return rows

    def encode_escaped(self, texts: list[str], escape: str) -> list[list[int]]:
        return self.encode(texts, False, escape)

    def added_tokens(self) -> dict[str, int]:
        return self._whole

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        if min(ids, default=0) < 0:
            raise OverflowError  # as `tokenizers` does
        pieces = [self.piece(token) for token in ids if not (skip_special_tokens and token in self._special)]
        pieces = [piece for piece in pieces if piece]
        pieces[:1] = [piece.removeprefix("▁") for piece in pieces[:1]]  # the space that encoding put first
        return b"".join(map(_utf8, pieces)).decode(errors="replace")

    def piece(self, token: int) -> str:
        return self._pieces[token] if token < len(self) else ""

    def named_id(self, name: str) -> int | None:
        return {"bos_token": self._prefix[0], "eos_token": self._model.eos_id()}.get(name)

    def add(self, tokens: list[str]) -> None:
        for token in tokens:
            if token not in self._whole:
                if token not in self._pieces:
                    self._pieces.append(token)
                self._whole[token] = self._pieces.index(token)
                self._added[str(self._whole[token])] = {"content": token, "special": False}

    def save(self, folder: Path) -> None:
        settings = {"tokenizer_class": "ChatGLMTokenizer", "chatglm_version": self._generation}
        text = json.dumps(settings | {"added_tokens_decoder": self._added}, indent=2)
        (folder / "tokenizer_config.json").write_text(text, encoding="utf-8")
        (folder / "tokenizer.model").write_bytes(self._model.serialized_model_proto())


def _utf8(piece: str) -> bytes:
    is_byte = re.fullmatch("<0x[0-9A-F]{2}>", piece)
    return bytes.fromhex(piece[3:5]) if is_byte else piece.replace("▁", " ").encode()
