"""Text and conversations <-> token ids, from the files in a Hugging Face folder."""

import re
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import SupportsInt

from litmodel.errors import LitModelError
from litmodel.tokenizer import chatglm, json_vocabulary
from litmodel.tokenizer.chat_template import Messages, read_chat_template, render
from litmodel.tokenizer.chatglm import ChatGLMVocabulary, chatglm_version
from litmodel.tokenizer.json_vocabulary import JsonVocabulary

__all__ = ["Tokenizer", "chatglm_version", "read_chat_template"]

# Byte-level vocabularies spell each byte as one character: itself if it prints, or else the next one from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class Tokenizer:
    """A model's tokenizer. It gives the ids that `transformers.AutoTokenizer` gives for the same folder."""

    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder)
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
        """The ids that end a reply: EOS, and for ChatGLM3 those that start another speaker's turn."""
        return self._vocabulary.turn_ends | (set() if self.eos_id is None else {self.eos_id})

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

    def render_chat(self, messages: Messages, *, add_generation_prompt: bool = True) -> str:
        """A conversation as the text that the model was trained on, ending where the assistant's reply starts."""
        if not self.chat_template:
            raise LitModelError("This model has no chat template. Give it plain text, or choose an instruct model.")
        named = self._vocabulary.named_tokens
        return render(self.chat_template, messages, add_generation_prompt=add_generation_prompt, **named)

    def encode_chat(self, messages: Messages, *, add_generation_prompt: bool = True) -> list[int]:
        """The ids of a conversation."""
        text = self.render_chat(messages, add_generation_prompt=add_generation_prompt)
        return self.encode(text, add_special_tokens=False)  # a template writes its own BOS, if it wants one

    def add_tokens(self, tokens: list[str]) -> None:
        """Make each text a single token. Those that are new get the next ids, and `vocab_size` grows."""
        if isinstance(tokens, str) or not all(isinstance(token, str) and token for token in tokens):
            raise LitModelError(f"Tokens to add must be a list of texts, none of them empty, not {tokens!r}.")
        self._vocabulary.add(tokens)
        self.vocab_size = len(self._vocabulary)

    def save(self, folder: str | Path) -> None:
        """Write the files that make this tokenizer again, as it now is: in `transformers` too, but for ChatGLM."""
        self._vocabulary.save(Path(folder))
        if self.chat_template:
            Path(folder, "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")

    def encode_batch(self, texts: list[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        """`encode` for many valid texts, on every core."""
        return self._vocabulary.encode(texts, add_special_tokens)

    def encode_turns(self, chats: Sequence[Messages]) -> list[tuple[list[int], list[int]]]:
        """For chats that end with a reply: the ids that generation is fed before it, and the ids that follow them."""
        prompts = [self.render_chat(chat[:-1]) for chat in chats]
        wholes = [self.render_chat(chat, add_generation_prompt=False) for chat in chats]
        ids = self.encode_batch(prompts + wholes, add_special_tokens=False)
        turns = []
        for i, (chat, prompt, whole) in enumerate(zip(chats, prompts, wholes, strict=True)):
            prompt_ids, whole_ids, reply = ids[i], ids[len(chats) + i], chat[-1]["content"]
            if not whole.startswith(prompt) or reply.strip() not in whole[len(prompt) :]:
                # The template rewrites a finished turn, say without its reasoning. Take the reply as it was written,
                # less an opening such as <think> that the prompt has already.
                opening = prompt[len(commonprefix([prompt, whole])) :]
                turns.append((prompt_ids, self._encode_continuation(reply.removeprefix(opening))))
            elif whole_ids[: len(prompt_ids)] != prompt_ids:  # a token spans the seam, which generation cannot do
                turns.append((prompt_ids, self._encode_continuation(whole[len(prompt) :])))
            else:
                turns.append((prompt_ids, whole_ids[len(prompt_ids) :]))
        return turns

    def _encode_continuation(self, text: str) -> list[int]:
        """SentencePiece starts a text with a space. A first character that merges with nothing takes that space."""
        start, ids = (self.encode(each, add_special_tokens=False) for each in ("\1", "\1" + text))
        return ids[len(start) :] if ids[: len(start)] == start else self.encode(text, add_special_tokens=False)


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
