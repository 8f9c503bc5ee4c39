"""Text <-> token ids, and chat templates, from the files in a Hugging Face folder."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, SupportsInt

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from litmodel.errors import LitModelError

if TYPE_CHECKING:
    from jinja2 import Template

_Messages = Sequence[Mapping[str, Any]]

# Byte-level vocabularies spell each byte as one character: itself if it prints, or else the next one from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}

# What a tokenizer class of `transformers` takes for granted, so that its files need not say it.
_END = "<|endoftext|>"
_DEFAULTS = {
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "GPTNeoXTokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END, "pad_token": "<|padding|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_CLASS_OF_MODEL = {"gpt2": "GPT2Tokenizer", "gpt_neox": "GPTNeoXTokenizer"}


class Tokenizer:
    """A model's tokenizer. It gives the ids that `transformers.AutoTokenizer` gives for the same folder."""

    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder)
        if not self.exists(folder):
            raise LitModelError(
                f"{folder} has no tokenizer.json, nor vocab.json and merges.txt. Copy them from the original model, "
                "or write them with transformers' AutoTokenizer.save_pretrained."
            )
        self._backend = _load_backend(folder)
        try:
            settings = _read_settings(folder, self._backend)
            _configure(self._backend, folder, settings)
            self._special_tokens = {name: _content(token) for name, token in _named_tokens(settings).items()}
            self.chat_template: str | None = _read_chat_template(folder, settings)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise LitModelError(
                f"tokenizer_config.json or special_tokens_map.json in {folder} has a malformed entry ({error!r})."
            ) from error
        self._settings = settings
        self.bos_id: int | None = self._special_id("bos_token")
        self.eos_id: int | None = self._special_id("eos_token")
        self.vocab_size: int = self._backend.get_vocab_size()  # with the added tokens

    @staticmethod
    def exists(folder: str | Path) -> bool:
        """Whether a folder has a tokenizer. An adapter's often has none."""
        choices = (["tokenizer.json"], ["vocab.json", "merges.txt"])
        return any(all(Path(folder, name).is_file() for name in names) for names in choices)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text, after a BOS if the model expects one and `add_special_tokens` is set."""
        if not isinstance(text, str):
            raise LitModelError(f"Only a string can be encoded, not a {type(text).__name__}.")
        if surrogate := re.search("[\ud800-\udfff]", text):
            raise LitModelError(
                f"The text is not valid Unicode: it has the lone surrogate {surrogate[0]!a} at position "
                f"{surrogate.start()}. Check that the input is UTF-8."
            )
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[SupportsInt], *, skip_special_tokens: bool = True) -> str:
        """The text of a list or tensor of ids. Ids past the vocabulary, which a padded head can emit, have none."""
        tokens = [int(token) for token in (ids.tolist() if hasattr(ids, "tolist") else ids)]
        try:
            return self._backend.decode(tokens, skip_special_tokens=skip_special_tokens)
        except OverflowError as error:
            raise LitModelError(
                f"Token ids run from 0 up, but these run from {min(tokens)} to {max(tokens)}."
            ) from error

    def token_bytes(self, token: int, *, first: bool = False) -> bytes:
        """The UTF-8 that one token adds to a text, which may be part of a character. A special token adds none."""
        text = self.decode([token])
        if "\ufffd" in text:
            piece = self._backend.id_to_token(token) or ""
            if re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(char in _BYTE_OF for char in piece):
                return bytes(_BYTE_OF[char] for char in piece)
        if not first:  # SentencePiece drops the space that a text starts with, so see how a second copy decodes
            text = self.decode([token, token])[len(text) :]
        return text.encode()

    def render_chat(self, messages: _Messages, *, add_generation_prompt: bool = True) -> str:
        """A conversation as the text that the model was trained on, ending where the assistant's reply starts."""
        if not self.chat_template:
            raise LitModelError("This model has no chat template. Give it plain text, or choose an instruct model.")
        _check_messages(messages)
        variables = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return _compile(self.chat_template).render(self._special_tokens | variables, tools=None, documents=None)
        except LitModelError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise LitModelError(f"The model's chat template failed: {type(error).__name__}: {error}") from error

    def encode_chat(self, messages: _Messages, *, add_generation_prompt: bool = True) -> list[int]:
        """The ids of a conversation."""
        text = self.render_chat(messages, add_generation_prompt=add_generation_prompt)
        return self.encode(text, add_special_tokens=False)  # a template writes its own BOS, if it wants one

    def add_tokens(self, tokens: list[str]) -> None:
        """Make each text a single token. Those that are new get the next ids, and `vocab_size` grows."""
        if isinstance(tokens, str) or not all(isinstance(token, str) and token for token in tokens):
            raise LitModelError(f"Tokens to add must be a list of texts, none of them empty, not {tokens!r}.")
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        self._backend.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])
        self.vocab_size = self._backend.get_vocab_size()

    def save(self, folder: str | Path) -> None:
        """Write the files from which this class and `transformers` both make this tokenizer, as it now is."""
        # tokenizer.json gets every rule and added token, so no class or setting is left to override it.
        kept = ("model_max_length", "split_special_tokens", "extra_special_tokens", "additional_special_tokens")
        settings = {name: self._settings[name] for name in kept if name in self._settings}
        settings |= self._special_tokens | {"tokenizer_class": "PreTrainedTokenizerFast"}
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        Path(folder, "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
        if self.chat_template:
            Path(folder, "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")

    def encode_batch(self, texts: list[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        """`encode` for many valid texts, on every core."""
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def encode_turns(self, chats: Sequence[_Messages]) -> list[tuple[list[int], list[int]]]:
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

    def _special_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self._special_tokens[name]) if name in self._special_tokens else None


# Reading the files


def _read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file that is optional."""
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (OSError, TypeError, ValueError) as error:
        raise _damaged(path, error) from error


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise _damaged(path, error) from error


def _damaged(what: str | Path, error: Exception) -> LitModelError:
    return LitModelError(f"Cannot read {what} ({error}). Mend it or download it again.")


def _load_backend(folder: Path) -> tokenizers.Tokenizer:
    whole, vocab, merges = folder / "tokenizer.json", folder / "vocab.json", folder / "merges.txt"
    text = _read_text(whole) if whole.is_file() else None
    try:
        if text is None:
            return tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise _damaged(f"{vocab} with {merges.name}" if text is None else whole, error) from error


def _read_settings(folder: Path, backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """tokenizer_config.json, with what older folders keep in other files or leave to the class's defaults."""
    settings = _read_object(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= _read_object(folder / "special_tokens_map.json")
    config = _read_object(folder / "config.json")
    family = config.get("model_type", "")
    name = settings.get("tokenizer_class") or config.get("tokenizer_class") or _CLASS_OF_MODEL.get(family, "")
    name = name.removesuffix("Fast")
    byte_level = "ByteLevel" in f"{backend.pre_tokenizer} {backend.decoder}"
    if name == "LlamaTokenizer" and (byte_level or family in ("mistral", "mixtral", "phi3")):
        name = ""  # these borrow the name, and their tokenizer.json has the last word
    return _DEFAULTS.get(name, {}) | settings | {"tokenizer_class": name}


def _configure(backend: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    whole = (folder / "tokenizer.json").is_file()
    if not whole and settings["tokenizer_class"] not in ("GPT2Tokenizer", "GPTNeoXTokenizer"):
        raise LitModelError(
            f"{folder} has no tokenizer.json, and vocab.json is enough only for GPT-2's and GPT-NeoX's tokenizers. "
            "Write one with transformers' AutoTokenizer.save_pretrained."
        )
    _apply_class(backend, settings)
    _add_tokens(backend, folder, settings)
    if not whole:  # a tokenizer.json says itself what it adds, whatever add_bos_token says
        _add_bos_and_eos(backend, settings)
    backend.no_truncation()  # a training script may have saved its own settings along with the tokenizer
    backend.no_padding()
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))


def _apply_class(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Split text as the named class of `transformers` does, which overrides the rules in tokenizer.json."""
    name, prefix_space = settings["tokenizer_class"], settings.get("add_prefix_space")
    if name in ("GPT2Tokenizer", "GPTNeoXTokenizer"):
        backend.normalizer = normalizers.NFC() if name == "GPTNeoXTokenizer" else None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
        backend.decoder = decoders.ByteLevel()
        if name == "GPTNeoXTokenizer":
            backend.post_processor = None
    elif name == "LlamaTokenizer":
        # A text starts with a space. With `legacy`, so does whatever follows a special token.
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = decoders.Sequence(steps if scheme == "never" else [*steps, decoders.Strip(" ", left=1)])


def _add_tokens(backend: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    """Add the tokens that the settings list, in the order that gives them their ids."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    special = [*_named_tokens(settings).values(), *(extra if isinstance(extra, list) else [])]
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        names, known = set(map(_content, special)), {t.content for t in backend.get_added_tokens_decoder().values()}
        older = _read_object(folder / "added_tokens.json")
        listed = {i: {"content": text, "special": text in names} for text, i in older.items() if text not in known}
    backend.add_tokens([_added_token(listed[i]) for i in sorted(listed, key=int)])

    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([_added_token(token, special=True) for token in special if _content(token) not in known])


def _add_bos_and_eos(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    bos, eos = (
        [_content(settings[name])] if settings.get(f"add_{name}") else [] for name in ("bos_token", "eos_token")
    )
    ids = [(token, backend.token_to_id(token)) for token in bos + eos]
    backend.post_processor = processors.TemplateProcessing(single=[*bos, "$A", *eos], special_tokens=ids)


def _named_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """bos_token, eos_token and their kin, each a string or a dict. The usual ones come first."""
    usual = dict.fromkeys(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
    extra = settings.get("extra_special_tokens")
    entries = usual | settings | (extra if isinstance(extra, dict) else {})
    return {name: t for name, t in entries.items() if name.endswith("_token") and t and isinstance(t, str | dict)}


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _added_token(token: str | dict[str, Any], **overrides: bool) -> AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    given = {} if isinstance(token, str) else {flag: token[flag] for flag in flags if flag in token}
    return AddedToken(_content(token), **(given | overrides))


# Chat templates


def read_chat_template(folder: Path) -> str | None:
    """A folder's chat template. An adapter's may have one and no tokenizer."""
    return _read_chat_template(folder, _read_object(folder / "tokenizer_config.json"))


def _read_chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return _read_text(path)
    template = settings.get("chat_template")
    if isinstance(template, list):  # the others are for tool use and the like
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template


def _check_messages(messages: _Messages) -> None:
    example = '{"role": "user", "content": "Hello"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise LitModelError(f"A conversation is a list of one or more messages, such as [{example}].")
    for number, message in enumerate(messages, start=1):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(k), str) for k in ("role", "content"))):
            raise LitModelError(f"Message {number} needs a role and a content that are strings, as in {example}.")


@lru_cache(maxsize=8)
def _compile(source: str) -> "Template":
    """A template is a stranger's code, so it runs in a sandbox, with the helpers that `transformers` gives it."""
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """{% generation %} marks the assistant's text for training, and renders as what it encloses."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise LitModelError(f"The model's chat template refuses these messages: {message}")

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own would escape for HTML

    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
    sandbox.filters["tojson"] = tojson
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    return sandbox.from_string(source)
