"""Our tokenizer, as one of llama.cpp's two: byte-level BPE, or SentencePiece.

A tokenizer.json spells out its rules. A GGUF file only names them, so rules that llama.cpp has no name for are refused.
"""

import json
import re
import warnings
from typing import Any

from gguf import GGUFWriter, TokenType

from litmodel.errors import LitModelError
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.json_vocabulary import QWEN_WORD

_LLAMA_3_WORD = QWEN_WORD.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORD = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# How a text is split into words, and whether a word that is a token skips the merges -> llama.cpp's name for that.
_PRE_TOKENIZERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((QWEN_WORD,), False): "qwen2",
    ((_LLAMA_3_WORD,), False): "dbrx",
    ((_LLAMA_3_WORD,), True): "llama-bpe",
    ((_TEKKEN_WORD,), True): "tekken",
}
_SPACE = "▁"  # as SentencePiece writes it
_NO_MERGE = f"{_SPACE} {_SPACE}"  # llama.cpp needs at least one, and byte-level text never has this character


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules = json.loads(tokenizer.to_json())
        self._model = self._rules["model"]
        self._steps = [*_steps(self._rules["normalizer"]), *_steps(self._rules["pre_tokenizer"])]
        if self._model["type"] != "BPE":
            raise _cannot(f"is a {self._model['type']}, not a BPE")
        is_byte_level = any(step["type"] == "ByteLevel" for step in self._steps)
        self._pre_tokenizer = self._name_of_rules() if is_byte_level else None
        if not is_byte_level and not (self._model["byte_fallback"] and _SPACE in str(self._steps)):
            raise _cannot("is neither byte-level nor a SentencePiece with a token for each byte")

    def _name_of_rules(self) -> str:
        splits = tuple(filter(None, map(_split_of, self._steps)))
        if not self._model["merges"]:  # each byte is then a token, wherever the words end
            return "gpt-2"
        if (name := _PRE_TOKENIZERS.get((splits, self._model["ignore_merges"]))) is None:
            raise _cannot("splits a text into words by rules that llama.cpp has no name for")
        return name

    @property
    def stop_ids(self) -> list[int]:
        """That which ends a turn comes first."""
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            return sorted(tokenizer.stop_ids)
        return sorted(tokenizer.chat_format.stop_ids, key=lambda id_: (id_ != tokenizer.chat_format.end_of_turn, id_))

    @property
    def adds_bos(self) -> bool:
        """llama.cpp has one setting for chats and for plain text. With a template, it is right for chats."""
        tokenizer = self._tokenizer
        return tokenizer.encode("")[:1] == [tokenizer.bos_id] and self._start_of_chat() in (None, tokenizer.bos_id)

    def _start_of_chat(self) -> int | None:
        tokenizer = self._tokenizer
        return tokenizer.encode_chat([{"role": "user", "content": "Hi"}])[0] if tokenizer.chat_template else None

    def write(self, writer: GGUFWriter, size: int) -> None:
        """`size` is the number of rows in the model's embedding."""
        tokenizer, ids = self._tokenizer, self._model["vocab"] | self._tokenizer.added_tokens
        pieces = {id_: piece for piece, id_ in ids.items()}
        writer.add_token_list([pieces.get(id_, f"[PAD{id_}]") for id_ in range(size)])
        added = {token["id"]: token for token in self._rules["added_tokens"]}
        writer.add_token_types([self._type_of(pieces.get(id_), added.get(id_)) for id_ in range(size)])
        if self._pre_tokenizer:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._pre_tokenizer)
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]] or [_NO_MERGE])
        else:
            writer.add_tokenizer_model("llama")
            writer.add_token_scores(self._scores(ids, size))
            writer.add_add_space_prefix(self._adds_space())

        stop_ids = [id_ for id_ in self.stop_ids if id_ < size]
        if tokenizer.eos_id is None or tokenizer.eos_id >= size:
            raise _cannot("has no eos_token. Set one in tokenizer_config.json")
        others = [id_ for id_ in stop_ids if id_ != tokenizer.eos_id]
        writer.add_eos_token_id(tokenizer.eos_id)
        writer.add_bos_token_id(tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id)
        for add, id_ in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
            add(id_)
        if left_out := [pieces.get(id_) for id_ in others[2:]]:
            warnings.warn(f"GGUF has room for three stop tokens. Only the Modelfile has {left_out}.", stacklevel=2)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        if tokenizer.chat_template:
            writer.add_chat_template(tokenizer.chat_format.template_with_system)

    def _type_of(self, piece: str | None, added: dict[str, Any] | None) -> TokenType:
        if piece is None:
            return TokenType.UNUSED
        if added and added["special"]:
            return TokenType.UNKNOWN if piece == self._model["unk_token"] else TokenType.CONTROL
        if not self._pre_tokenizer and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return TokenType.BYTE
        # Gemma's runs of spaces are added tokens too. llama.cpp would print such a token as it is spelled.
        is_spaces = not self._pre_tokenizer and not piece.strip(_SPACE)
        return TokenType.USER_DEFINED if added and not is_spaces else TokenType.NORMAL

    def _scores(self, ids: dict[str, int], size: int) -> list[float]:
        """SentencePiece first joins the pair whose token has the highest score, as BPE does its earliest merge."""
        merges = self._model["merges"]
        scores = [-float(len(merges))] * size
        for rank, pair in reversed(list(enumerate(merges))):
            if (id_ := ids["".join(pair)]) < size:
                scores[id_] = -float(rank)
        return scores

    def _adds_space(self) -> bool:
        """llama.cpp adds one at the start and after each special token, or nowhere.

        Mistral's rule is the start alone. A chat starts with a special token, so for a chat model that is nowhere.
        """
        schemes = {"always" if step["type"] == "Prepend" else step.get("prepend_scheme") for step in self._steps}
        starts_with_marker = self._start_of_chat() in self._tokenizer.added_tokens.values()
        return "always" in schemes or ("first" in schemes and not starts_with_marker)


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    return [step for inner in stage.get("normalizers", stage.get("pretokenizers", ())) for step in _steps(inner)]


def _split_of(step: dict[str, Any]) -> str | None:
    """How one step cuts a text, if it does. A step that we do not know gives its type, which no rule has."""
    match step:
        case {"type": "NFC"} | {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}:
            return None
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": word}, "behavior": "Isolated", "invert": False}:
            return word
        case {"type": "Split", "pattern": {"Regex": word}, "behavior": "Removed", "invert": True}:
            return word
    return step["type"]


def _cannot(cause: str) -> LitModelError:
    return LitModelError(f"This model cannot be exported: its tokenizer {cause}.")
