"""The vocabulary in a tokenizer.json, or a vocab.json and merges.txt, set up as `transformers` sets it up."""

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
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}
_CLASS_OF_MODEL = {
    "gpt_neox": "GPTNeoXTokenizer",
    **dict.fromkeys(("gpt2", "phi", "starcoder2"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), "GemmaTokenizer"),
}
_IGNORE_CLASS = ("glm", "gpt_bigcode", "mistral", "mixtral", "olmo2", "phi3")
_QWEN_WORD = (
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

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    def encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if len(texts) == 1:  # a batch starts threads, which one prompt has no use for
            return [self._backend.encode(texts[0], add_special_tokens=add_special_tokens).ids]
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def named_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self.named_tokens[name]) if name in self.named_tokens else None

    def add(self, tokens: list[str]) -> None:
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        self._backend.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])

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
    if family == "qwen2":  # whatever class it names
        name = "Qwen2Tokenizer"
    elif borrowed and (folder / "tokenizer.json").is_file():
        name = ""  # these borrow a class's name, and their tokenizer.json has the last word
    return _DEFAULTS.get(name, {}) | settings | {"tokenizer_class": name}


def _configure(backend: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    whole = (folder / "tokenizer.json").is_file()
    if not whole and settings["tokenizer_class"] not in ("GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer"):
        raise LitModelError(
            f"{folder} has no tokenizer.json, and vocab.json is enough only for GPT-2's, GPT-NeoX's and Qwen's "
            "tokenizers. Write one with transformers' AutoTokenizer.save_pretrained."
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
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if name in ("GPT2Tokenizer", "GPTNeoXTokenizer"):
        backend.normalizer = normalizers.NFC() if name == "GPTNeoXTokenizer" else None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
        backend.decoder = decoders.ByteLevel()
        if name == "GPTNeoXTokenizer":
            backend.post_processor = None
    elif name == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORD), behavior="isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False)
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        backend.decoder = decoders.ByteLevel()
    elif name == "GemmaTokenizer":
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.pre_tokenizer = None
        backend.decoder = decoders.Sequence(steps)
    elif name == "LlamaTokenizer":
        # A text starts with a space. With `legacy`, so does whatever follows a special token.
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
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
