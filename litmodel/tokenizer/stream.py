"""Turn tokens into text as they arrive."""

import codecs
from collections.abc import Sequence

from litmodel.errors import LitModelError
from litmodel.tokenizer import Tokenizer


class TextStream:
    """Decodes token by token, holding back half a character or what may be the start of a stop string.

    `context` is the tail of a raw prompt. It is not shown, but it makes the new tokens continue a text, so a
    SentencePiece completion keeps its leading space.

    The pieces join to `tokenizer.decode` of the tokens. The one exception is invalid UTF-8 from a byte-fallback
    tokenizer: `decode` gives up on the whole run of bytes, where this keeps the good characters that it has shown.

    A special token has no text, though a stop string may name one. Those that `markers` name are spelled out, or a
    reply's reasoning would run into its answer.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), context: Sequence[int] = (), markers: Sequence[str] = ()
    ) -> None:
        self._stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in self._stop):
            raise LitModelError(f"Each stop string needs at least one character, but got {stop!r}.")
        # On its way through, such a token is a lone surrogate: a character that no decoded text can hold.
        named = "\0".join((*self._stop, *markers))
        special = {name: token for name, token in tokenizer.added_tokens.items() if name in named} if named else {}
        special = {name: token for name, token in special.items() if not tokenizer.token_bytes(token)}
        self._stand_in = {token: chr(0xD800 + number) for number, token in enumerate(special.values())}
        shown = "\0".join(markers)
        self._spell = {ord(self._stand_in[token]): name * (name in shown) for name, token in special.items()}
        for name, token in special.items():
            self._stop += tuple(string.replace(name, self._stand_in[token]) for string in self._stop if name in string)
        self.stopped = False
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")  # it keeps an unfinished character
        self._at_start = True
        self._held = ""
        self._given: list[str] = []
        for token in context:
            self._decode(token)

    @property
    def text(self) -> str:
        """Everything given out so far."""
        return "".join(self._given)

    def push(self, token: int) -> str:
        """Take one token, and give the text that is now safe to show."""
        text = self._decode(token)
        if token in self._stand_in:  # a character that is unfinished belongs before it, and not within a call
            text += self._utf8.decode(b"", final=True) + self._stand_in[token]
        return self._release(text, final=False)

    def flush(self) -> str:
        """Give what was held back, once no more tokens will come."""
        return self._release(self._utf8.decode(b"", final=True), final=True)

    def _decode(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token, first=self._at_start)
        if self._at_start and self._tokenizer.token_bytes(token):  # a special token does not start the text
            self._at_start = False
        return self._utf8.decode(data)

    def _release(self, new: str, *, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        if not self._stop:
            end = len(text)
        elif found := [text.index(string) for string in self._stop if string in text]:
            self.stopped = True
            end = min(found)
        else:
            end = len(text) if final else self._safe_length(text)
        piece, self._held = text[:end].translate(self._spell), text[end:]
        self._given.append(piece)
        return piece

    def _safe_length(self, text: str) -> int:
        """The length of the text without its longest ending that could still grow into a stop string."""
        for start in range(len(text)):
            if any(string.startswith(text[start:]) for string in self._stop):
                return start
        return len(text)
