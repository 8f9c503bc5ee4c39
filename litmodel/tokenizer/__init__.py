"""Text and conversations <-> token ids, from the files in a Hugging Face folder.

json_vocabulary.py   tokenizer.json; chatglm.py is for the one family that has none
conversation.py      messages, tool calls and tools, checked and in one form
chat_template.py     reading and running the Jinja program that renders them
chat_format.py       what a template does: its turn markers, how it ends a reply, and what it leaves out
stream.py            ids -> text, a token at a time
reply.py             that text -> reasoning, content and tool calls. cursor.py reads it as it arrives
tool_calls.py        each format of a call, as both a parser and a grammar. lark.py writes the grammar
arguments.py         the same for the notations of its arguments, whose types schema.py works out
"""

import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, SupportsInt

from litmodel.errors import LitModelError
from litmodel.tokenizer import chatglm, json_vocabulary
from litmodel.tokenizer.chat_format import ESCAPE, ChatFormat
from litmodel.tokenizer.chat_template import open_chat_template, read_chat_template
from litmodel.tokenizer.chatglm import ChatGLMVocabulary, chatglm_version
from litmodel.tokenizer.conversation import Conversation, Messages
from litmodel.tokenizer.json_vocabulary import JsonVocabulary

__all__ = ["Tokenizer", "chatglm_version", "open_chat_template", "read_chat_template"]

# Byte-level vocabularies spell each byte as one character: itself if it prints, or else the next one from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class Tokenizer:
    """A model's tokenizer. `stop_ids` are the tokens, besides its EOS, that the model's settings end a reply on."""

    def __init__(self, folder: str | Path, stop_ids: Iterable[int] = ()) -> None:
        folder = Path(folder)
        self.now: datetime | None = None  # the date for a template that prints one. By default, the clock's
        self._stop_ids = set(stop_ids)
        self._added: dict[str, int] | None = None
        self._bytes: dict[tuple[int, bool], bytes] = {}  # what `token_bytes` has found so far
        self._format: tuple[Any, ChatFormat] | None = None
        try:
            self._vocabulary = _read_vocabulary(folder)
            self.chat_template: str | None = read_chat_template(folder)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise LitModelError(
                f"tokenizer_config.json or special_tokens_map.json in {folder} has a malformed entry ({error!r})."
            ) from error
        self.bos_id: int | None = self._vocabulary.named_id("bos_token")
        self.eos_id: int | None = self._vocabulary.named_id("eos_token")
        self.vocab_size: int = len(self._vocabulary)  # with the added tokens

    @staticmethod
    def exists(folder: str | Path) -> bool:
        """Whether a folder has a tokenizer. An adapter's often has none."""
        return json_vocabulary.is_in(Path(folder)) or chatglm.is_in(Path(folder))

    @property
    def stop_ids(self) -> set[int]:
        """The ids that end a reply: EOS, the model's own, and for ChatGLM3 those that start another turn."""
        return self._stop_ids | self._vocabulary.turn_ends | (set() if self.eos_id is None else {self.eos_id})

    @property
    def has_qwen_rules(self) -> bool:
        """Whether it splits a text into words as Qwen's does."""
        return isinstance(self._vocabulary, JsonVocabulary) and self._vocabulary.has_qwen_rules()

    @property
    def added_tokens(self) -> dict[str, int]:
        """Those that are found by their text, wherever it stands, such as the special tokens."""
        if self._added is None:
            self._added = self._vocabulary.added_tokens()
        return self._added

    def to_json(self) -> str:
        """As a tokenizer.json, for another library."""
        if not isinstance(self._vocabulary, JsonVocabulary):
            raise ValueError("it has no tokenizer.json")
        return self._vocabulary.to_json()

    def stop_on(self, token: int, *, as_eos: bool = False) -> None:
        """Make a token end a reply. `as_eos` also makes it the EOS, which is all that some tools look at."""
        self._stop_ids = self.stop_ids | {token}
        if as_eos:
            self.eos_id = token
            self._vocabulary.named_tokens["eos_token"] = self._vocabulary.piece(token)

    @property
    def chat_format(self) -> ChatFormat:
        if not self.chat_template:
            way_out = "Give it plain text, choose an instruct model, or name one with --chat_template"
            raise LitModelError(f"This model has no chat template. {way_out}.")
        depends_on = self.chat_template, self.now, self.stop_ids, self.eos_id
        if self._format is None or self._format[0] != depends_on:
            self._format = depends_on, ChatFormat(self.chat_template, self._vocabulary, self.stop_ids, self.now)
        return self._format[1]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text, after a BOS if the model expects one and `add_special_tokens` is set."""
        if not isinstance(text, str):
            raise LitModelError(f"Only a string can be encoded, not a {type(text).__name__}.")
        if surrogate := re.search("[\ud800-\udfff]", text):
            raise LitModelError(
                f"The text is not valid Unicode: it has the lone surrogate {surrogate[0]!a} at position "
                f"{surrogate.start()}. Check that the input is UTF-8."
            )
        return self._vocabulary.encode([text], add_special_tokens)[0]

    def decode(self, ids: Iterable[SupportsInt], *, skip_special_tokens: bool = True) -> str:
        """The text of a list or tensor of ids. Ids past the vocabulary, which a padded head can emit, have none."""
        tokens = [int(token) for token in (ids.tolist() if hasattr(ids, "tolist") else ids)]
        try:
            return self._vocabulary.decode(tokens, skip_special_tokens)
        except OverflowError as error:
            raise LitModelError(
                f"Token ids run from 0 up, but these run from {min(tokens)} to {max(tokens)}."
            ) from error

    def token_bytes(self, token: int, *, first: bool = False) -> bytes:
        """The UTF-8 that one token adds to a text, which may be part of a character. A special token adds none."""
        if (token, first) not in self._bytes:  # every step of a batch asks this of each new token
            self._bytes[token, first] = self._find_bytes(token, first)
        return self._bytes[token, first]

    def _find_bytes(self, token: int, first: bool) -> bytes:
        text = self.decode([token])
        if "\ufffd" in text:
            piece = self._vocabulary.piece(token)
            if re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(char in _BYTE_OF for char in piece):
                return bytes(_BYTE_OF[char] for char in piece)
        if not first:  # SentencePiece drops the space that a text starts with, so see how a second copy decodes
            text = self.decode([token, token])[len(text) :]
        return text.encode()

    def render_chat(self, messages: Messages, **options: Any) -> str:
        """A conversation as the text that the model was trained on. The options are those of `encode_chat`."""
        return self._render(messages, **options).replace(ESCAPE, "")

    def encode_chat(self, messages: Messages, **options: Any) -> list[int]:
        """The ids of a conversation, up to where the assistant's reply starts.

        Text that spells one of the format's markers stays text. The options are `tools`,
        `chat_template_kwargs`, `continue_final_message` and `add_generation_prompt`.
        """
        return self.chat_format.encode([self._render(messages, **options)])[0]

    def _render(
        self,
        messages: Messages,
        *,
        tools: Any = None,
        chat_template_kwargs: Any = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
    ) -> str:
        chat = self.chat_format
        conversation = chat.prepare(Conversation.read(messages, tools, chat_template_kwargs))
        if continue_final_message:
            return chat.render_unfinished(conversation)
        return chat.render(conversation, add_generation_prompt=add_generation_prompt)

    def add_tokens(self, tokens: list[str]) -> None:
        """Make each text a single token. Those that are new get the next ids, and `vocab_size` grows."""
        if isinstance(tokens, str) or not all(isinstance(token, str) and token for token in tokens):
            raise LitModelError(f"Tokens to add must be a list of texts, none of them empty, not {tokens!r}.")
        self._vocabulary.add(tokens)
        self.vocab_size, self._format, self._added = len(self._vocabulary), None, None
        self._bytes.clear()

    def save(self, folder: str | Path) -> None:
        """Write the files that make this tokenizer again, as it now is: in `transformers` too, but for ChatGLM."""
        self._vocabulary.save(Path(folder))
        if self.chat_template:
            Path(folder, "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")

    def encode_batch(self, texts: list[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        """`encode` for many valid texts, on every core."""
        return self._vocabulary.encode(texts, add_special_tokens)


def _read_vocabulary(folder: Path) -> JsonVocabulary | ChatGLMVocabulary:
    if json_vocabulary.is_in(folder):
        return JsonVocabulary(folder)
    if chatglm.is_in(folder):
        return ChatGLMVocabulary(folder)
    alone = " A tokenizer.model alone is enough only for ChatGLM." if (folder / "tokenizer.model").exists() else ""
    raise LitModelError(
        f"{folder} has no tokenizer.json, nor vocab.json and merges.txt.{alone} Copy them from the original model, "
        "or write them with transformers' AutoTokenizer.save_pretrained."
    )
