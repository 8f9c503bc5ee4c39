"""The vocabulary in a tokenizer.json, or in a vocab.json and merges.txt.

A tokenizer.json is used as it is written: its rules are those that the model was trained with. `transformers` 5
puts those of a tokenizer class in their place, so its ids differ for a few models, such as SmolLM2.
"""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from litmodel.errors import LitModelError
from litmodel.files import read_json, read_text

# What a tokenizer class of `transformers` takes for granted, so that its files need not say it.
_END = "<|endoftext|>"
_DEFAULTS = {
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "GPTNeoXTokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END, "pad_token": "<|padding|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "Qwen3_5Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}
# The next three go by config.json's model_type, the outer one of a multimodal model. The class, if the files name none:
_CLASS_OF_MODEL = {
    "gpt_neox": "GPTNeoXTokenizer",
    **dict.fromkeys(("gpt2", "phi", "starcoder2"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
}
# The class, whatever they name:
_IMPOSED_CLASS = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
}
# The models that get no class:
_IGNORE_CLASS = (
    *("glm", "glm4", "glm4_moe", "gpt_bigcode", "granite", "olmo2", "olmo3", "phi3"),
    *("granitemoehybrid", "ministral", "ministral3", "mistral", "mistral3", "mixtral"),
)
QWEN_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def is_in(folder: Path) -> bool:
    choices = (["tokenizer.json"], ["vocab.json", "merges.txt"])
    return any(all((folder / name).is_file() for name in names) for names in choices)


class JsonVocabulary:
    """The `tokenizers` library does the work."""

    def __init__(self, folder: Path) -> None:
        self._backend = _load_backend(folder)
        self._settings = _read_settings(folder, self._backend)
        _configure(self._backend, folder, self._settings)
        self.named_tokens = {name: _content(token) for name, token in _named_tokens(self._settings).items()}
        self.turn_ends: set[int] = set()  # generation_config.json lists these models' own
        self._unescaping: tokenizers.Tokenizer | None = None

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    def encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        # A batch starts threads, which a short prompt has no use for. But only a batch lets other Python threads run.
        if len(texts) == 1 and len(texts[0]) < 10_000:
            return [self._backend.encode(texts[0], add_special_tokens=add_special_tokens).ids]
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def encode_escaped(self, texts: list[str], escape: str) -> list[list[int]]:
        """For texts in which `escape` stands inside the name of a token, so that the name is read as plain text."""
        if self._unescaping is None:
            # The library first finds the added tokens, and then normalises what is between them.
            backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
            steps = [backend.normalizer] if backend.normalizer else []
            backend.normalizer = normalizers.Sequence([normalizers.Replace(escape, ""), *steps])
            # A token that is `normalized` would be looked for again once the escape has gone.
            added = [token.__getstate__() for token in backend.get_added_tokens_decoder().values()]
            backend.add_tokens([_added_token(token, normalized=False) for token in added])
            backend.encode_special_tokens = self._backend.encode_special_tokens
            self._unescaping = backend
        return [each.ids for each in self._unescaping.encode_batch_fast(texts, add_special_tokens=False)]

    def added_tokens(self) -> dict[str, int]:
        """Those that are found by their text, wherever it stands."""
        return {token.content: id_ for id_, token in self._backend.get_added_tokens_decoder().items()}

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def named_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self.named_tokens[name]) if name in self.named_tokens else None

    def add(self, tokens: list[str]) -> None:
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        self._backend.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])
        self._unescaping = None

    def to_json(self) -> str:
        return self._backend.to_str()

    def has_qwen_rules(self) -> bool:
        return json.dumps(QWEN_WORD) in json.dumps(json.loads(self._backend.to_str())["pre_tokenizer"])

    def save(self, folder: Path) -> None:
        # tokenizer.json gets every rule and added token, so no class or setting is left to override it.
        kept = ("model_max_length", "split_special_tokens", "extra_special_tokens", "additional_special_tokens")
        settings = {name: self._settings[name] for name in kept if name in self._settings}
        settings |= self.named_tokens | {"tokenizer_class": "PreTrainedTokenizerFast"}
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        Path(folder, "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _load_backend(folder: Path) -> tokenizers.Tokenizer:
    whole, vocab, merges = folder / "tokenizer.json", folder / "vocab.json", folder / "merges.txt"
    text = read_text(whole) if whole.is_file() else None
    try:
        if text is None:
            return tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        what = f"{vocab} with {merges.name}" if text is None else whole
        raise LitModelError(f"Cannot read {what} ({error}). Mend it or download it again.") from error


def _read_settings(folder: Path, backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """tokenizer_config.json, with what older folders keep in other files or leave to the class's defaults."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in settings:
        settings |= read_json(folder / "special_tokens_map.json", optional=True)
    config = read_json(folder / "config.json", optional=True)
    family = config.get("model_type", "")
    name = settings.get("tokenizer_class") or config.get("tokenizer_class") or _CLASS_OF_MODEL.get(family, "")
    name = name.removesuffix("Fast")
    byte_level = "ByteLevel" in f"{backend.pre_tokenizer} {backend.decoder}"
    borrowed = family in _IGNORE_CLASS or (name == "LlamaTokenizer" and byte_level)
    if family in _IMPOSED_CLASS:
        name = _IMPOSED_CLASS[family]
    elif borrowed and (folder / "tokenizer.json").is_file():
        name = ""  # these borrow a class's name, but not its special tokens
    return _DEFAULTS.get(name, {}) | settings | {"tokenizer_class": name}


def _configure(backend: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    whole = (folder / "tokenizer.json").is_file()
    if not whole and settings["tokenizer_class"] not in ("GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer"):
        raise LitModelError(
            f"{folder} has no tokenizer.json, and vocab.json is enough only for GPT-2's, GPT-NeoX's and Qwen2's "
            "tokenizers. Write one with transformers' AutoTokenizer.save_pretrained."
        )
    _add_tokens(backend, folder, settings)
    if not whole:  # a tokenizer.json says these things itself, whatever add_prefix_space and add_bos_token say
        _set_rules(backend, settings)
        _add_bos_and_eos(backend, settings)
    backend.no_truncation()  # a training script may have saved its own settings along with the tokenizer
    backend.no_padding()
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))


def _set_rules(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """A vocab.json does not say how to split a text into words, so that follows from the name of the class."""
    name, prefix_space = settings["tokenizer_class"], bool(settings.get("add_prefix_space"))
    backend.decoder = decoders.ByteLevel()
    if name != "GPT2Tokenizer":
        backend.normalizer = normalizers.NFC()
    if name == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(tokenizers.Regex(QWEN_WORD), behavior="isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)


def _add_tokens(backend: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    """Add the tokens that the settings list, in the order that gives them their ids."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    special = [*_named_tokens(settings).values(), *(extra if isinstance(extra, list) else [])]
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        names, known = set(map(_content, special)), {t.content for t in backend.get_added_tokens_decoder().values()}
        older = read_json(folder / "added_tokens.json", optional=True)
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
