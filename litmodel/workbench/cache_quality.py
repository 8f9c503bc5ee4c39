"""Is a KV cache any good? Each one is measured beside the full cache, which keeps every token as it is.

KL          how far it moves the model's predictions on a text. It shows a little harm to many tokens
pass keys   whether the model can still repeat a number from far back. It shows the loss of the one that matters
bytes, and tokens a second
"""

import random
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel import buffers, generate
from litmodel.caches import POLICIES, CacheSettings, Policy
from litmodel.devices import explain_out_of_memory, for_inference
from litmodel.engine.frontend import frontend_of
from litmodel.errors import LitModelError
from litmodel.files import find_in_file
from litmodel.model import GPT, Batch, KVCache
from litmodel.ops import is_stock
from litmodel.ops.compiling import seconds_compiling
from litmodel.tokenizer import Tokenizer

FULL = "full"  # the name of the row that the others are measured against
ANSWER_TOKENS = 8  # five digits, and a little to spare
_LOGIT_ROWS = 64  # the logits of only so many tokens exist at once
_GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1}  # whatever the model's own defaults are

Cache = str | type[KVCache]
LLM = Any  # that of api.py, which imports this package


@dataclass(frozen=True)
class Row:
    name: str
    budget: int | None  # None if it is no policy
    kl: float  # the mean of KL(full cache || this one), in nats
    found: list[bool]  # whether it gave each pass key, from the start of the prompt to its end
    n_bytes: int  # of the cache, when it has taken `length` tokens
    prefill_speed: float  # tokens a second
    decode_speed: float


@dataclass(frozen=True)
class Comparison:
    length: int
    first_counted: int  # every row's KL is over the positions from this one on
    rows: list[Row]  # the full cache comes first


def compare_caches(
    llm: LLM,
    *,
    cache: Sequence[Cache] = tuple(POLICIES),
    cache_budget: Sequence[int] | None = None,
    kv_dtype: Sequence[str] = (),
    text: str | None = None,
    length: int = 1024,
    n_pass_keys: int = 5,
    seed: int = 0,
) -> Comparison:
    """Measure the full cache, and each of these. Afterwards, `llm` has the cache that it had before.

    Args:
        llm: The model.
        cache: sinks, h2o, snapkv, classes of your own, or FILE.py:NAME. A policy gets a row for each budget.
        cache_budget: By default, an eighth, a quarter and half of `length`.
        kv_dtype: bf16, fp16 or int8. Each gets a row, with no policy.
        text: By default, the prose of Python's own help.
        length: How many tokens the text is cut to. A prompt and its reply have as many together.
        n_pass_keys: How many prompts hide a pass key, each at another depth.
        seed: For the pass keys.
    """
    settings = choose_settings(cache, cache_budget, kv_dtype, length)
    model = frontend_of(llm).model
    if not is_stock(model, GPT.forward):
        way_out = "Move that change to `transform` or `predict`"
        raise LitModelError(f"{type(model).__name__} has its own `forward` or a hook, which KL would skip. {way_out}.")
    tokens = _first_tokens(llm, text, length)
    prompts = pass_key_prompts(llm.tokenizer, tokens, n_pass_keys, seed)
    # Until it first evicts, a policy is the full cache. To count those positions would flatter the larger budgets.
    first_counted = max(length // 2, *(each.cache_budget or 0 for _, each in settings))

    before, rows, reference = CacheSettings.of(model), [], None
    try:
        _try_each(model, settings, tokens)
        for number, (name, each) in enumerate(settings, start=1):
            print(f"Measuring {number} of {len(settings)}: {_title(name, each)}", file=sys.stderr)
            with _using(model, name, each):
                hidden, batch, n_bytes = _read_text(model, tokens, first_counted)
                reference = hidden if reference is None else reference
                kl = _mean_kl(model, reference, hidden, batch)
                del batch  # it holds the cache
                found = [_finds(llm, prompt, key) for prompt, key in prompts]
                rows.append(Row(name, each.cache_budget, kl, found, n_bytes, *_speeds(llm, tokens)))
    finally:
        before.apply_to(model)
    return Comparison(length, first_counted, rows)


def choose_settings(
    caches: Sequence[Cache], budgets: Sequence[int] | None, kv_dtypes: Sequence[str], length: int
) -> list[tuple[str, CacheSettings]]:
    """Each row's name and settings, with all checked that can be before there is a model."""
    for name, values in {"cache": caches, "cache_budget": budgets or (), "kv_dtype": kv_dtypes}.items():
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise LitModelError(f"{name} must be a list, such as [{values!r}].")
    if type(length) is not int or length < 64:
        raise LitModelError(f"length must be a whole number of tokens, 64 or more, not {length!r}.")
    for budget in budgets or ():
        if type(budget) is not int or not 0 < budget < length:
            cause = f"cache_budget must be a whole number from 1 to {length - 1}, not {budget!r}"
            raise LitModelError(f"{cause}: a policy evicts only if the length, {length}, is over its budget.")

    settings = [(FULL, CacheSettings())]
    settings += [(str(dtype), CacheSettings.read(dtype)) for dtype in dict.fromkeys(kv_dtypes)]
    for given in dict.fromkeys(caches):
        name, kind = getattr(given, "__name__", str(given)), POLICIES.get(str(given), given)
        if isinstance(kind, str) and ":" in kind:
            kind = find_in_file(kind, "cache", "class")
        with _blaming(name, kind):
            if isinstance(kind, type) and issubclass(kind, Policy):
                sizes = sorted(set(budgets or (length // 8, length // 4, length // 2)))
                settings += [(name, CacheSettings.read(None, kind, size)) for size in sizes]
            else:
                settings.append((name, CacheSettings.read(None, kind)))
    if budgets and not any(each.cache_budget for _, each in settings):
        raise LitModelError(f"cache_budget needs a policy in `cache`: {', '.join(POLICIES)}, or a Policy.")
    return settings


def python_prose() -> str:
    """English that is on every machine: the paragraphs of Python's `help`, without its code, lists and headings."""
    names = sorted(topics, key=lambda name: (name not in ("objects", "execmodel"), name))  # these two read best
    paragraphs = [paragraph.strip("\n") for name in names for paragraph in topics[name].split("\n\n")]
    prose = [" ".join(each.split()) for each in paragraphs if each[:1].isalpha() and each.endswith(".")]
    return "\n\n".join(dict.fromkeys(prose))  # some topics repeat others, and a repeat would be easy to predict


def _first_tokens(llm: LLM, text: str | None, length: int) -> list[int]:
    if length > llm.max_seq_length:
        raise LitModelError(f"length is {length}, but the model's context holds {llm.max_seq_length}. Lower it.")
    start = (python_prose() if text is None else text)[: 100 * length]  # to tokenise a whole book would be slow
    if len(tokens := llm.tokenizer.encode(start)) < length:
        cause = f"The {'default ' * (text is None)}text has {len(tokens)} tokens, and length is {length}"
        raise LitModelError(f"{cause}. Give a longer text, or a smaller length.")
    return tokens[:length]


def pass_key_prompts(tokenizer: Tokenizer, tokens: list[int], count: int, seed: int) -> list[tuple[list[int], str]]:
    """Prompts that hide a number in the text, at evenly spread depths, and then ask for it. Each with its number."""
    if type(count) is not int or count < 1:
        raise LitModelError(f"n_pass_keys must be a whole number above 0, not {count!r}.")

    def hide(key: str, depth: float, n_tokens: int) -> list[int]:
        place = round(depth * n_tokens)
        before, after = tokenizer.decode(tokens[:place]), tokenizer.decode(tokens[place:n_tokens])
        needle = f"The pass key is #{key}. Remember it: #{key}."
        question = f"{before}\n\n{needle}\n\n{after}\n\nWhat is the pass key?"
        reply_start = "The pass key is #"  # without it, a small model often fails even with the full cache
        if not tokenizer.chat_template:
            return tokenizer.encode(f"{question}\n{reply_start}")
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply_start}]
        return tokenizer.encode_chat(messages, continue_final_message=True)

    draw, prompts = random.Random(seed), []
    for number in range(count):
        key, depth, n_tokens = str(draw.randrange(10_000, 100_000)), (number + 0.5) / count, len(tokens)
        # The text gives way to the template, the question and the answer.
        while (excess := len(prompt := hide(key, depth, n_tokens)) + ANSWER_TOKENS - len(tokens)) > 0:
            if (n_tokens := n_tokens - excess) < 1:
                raise LitModelError(f"A length of {len(tokens)} leaves no room to hide a pass key in. Raise it.")
        prompts.append((prompt, key))
    return prompts


def _title(name: str, settings: CacheSettings) -> str:
    return f"{name} with a budget of {settings.cache_budget}" if settings.cache_budget else name


@contextmanager
def _blaming(title: str, kind: Cache) -> Iterator[None]:
    """Among many caches, an error must say whose it is. If it is in a user's class, the message gives the line."""
    try:
        with explain_out_of_memory("Give a smaller length."):
            yield
    except LitModelError as error:
        raise LitModelError(f"{title}: {error}") from error
    except Exception as error:
        if kind in (KVCache, *POLICIES.values()):  # then the fault is ours, and its traceback is wanted
            raise
        where = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == kind.__module__:
                where = f" ({frame.f_code.co_filename}, line {line})"
        cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        raise LitModelError(f"{title} raised {cause}{where}.") from error


@contextmanager
def _using(model: GPT, name: str, settings: CacheSettings) -> Iterator[None]:
    with _blaming(_title(name, settings), settings.cache_class):
        settings.apply_to(model)
        with torch.inference_mode(), for_inference(model):
            yield


def _try_each(model: GPT, settings: list[tuple[str, CacheSettings]], tokens: list[int]) -> None:
    """So that a mistake in the last row does not wait for all the others. A policy evicts, at its smallest budget."""
    tried = set()
    for name, each in settings:
        with _using(model, name, each):
            if name not in tried:
                prompt = tokens[: (each.cache_budget or 1) + 1]
                generate.prefill(model, model.make_kv_cache(1, len(tokens)), prompt)
                tried.add(name)


def _read_text(model: GPT, tokens: list[int], first_counted: int) -> tuple[Tensor, Batch, int]:
    """Run the text through a new cache, in the chunks of `prefill`, and stop short of the head.

    Returns the residual stream from `first_counted` on, a batch for the head, and the cache's bytes. That stream is
    kept in place of the logits, which are as wide as the vocabulary.
    """
    cache = model.make_kv_cache(1, len(tokens))
    idx, length = torch.tensor([tokens], device=model.device), torch.tensor(len(tokens), device=model.device)
    start, counted = 0, []
    while start < len(tokens):
        end = int(min(start + generate.chunk_size(model), start + cache.make_room(start), len(tokens)))
        input_pos = torch.arange(start, end, device=model.device)
        batch = Batch.gather(model, idx[:, start:end], input_pos, input_pos[-1] + 1, cache, rope_length=length)
        counted.append(model.transform(idx[0, start:end], batch)[max(0, first_counted - start) :].clone())
        start = end
    return torch.cat(counted), batch, _bytes_of(cache)


def _bytes_of(cache: KVCache) -> int:
    """With what a policy keeps beside the keys and values. Memory that two buffers share counts once."""
    storages = [buffer.untyped_storage() for buffer in chain(buffers.with_rows(cache), *cache.states.values())]
    return sum({(storage.device, storage.data_ptr()): storage.nbytes() for storage in storages}.values())


def _mean_kl(model: GPT, reference: Tensor, hidden: Tensor, batch: Batch) -> float:
    # The KL of a 16-bit cache can be as small as fp32's own rounding. MPS has nothing wider.
    dtype = torch.float32 if model.device.type == "mps" else torch.float64
    total = 0.0
    for pair in zip(reference.split(_LOGIT_ROWS), hidden.split(_LOGIT_ROWS), strict=True):
        log_p, log_q = (model.predict(x, batch).to(dtype).log_softmax(dim=-1) for x in pair)
        total += F.kl_div(log_q, log_p, reduction="sum", log_target=True).item()
    return total / len(hidden)


def _finds(llm: LLM, prompt: list[int], key: str) -> bool:
    return key in llm.generate(prompt, max_new_tokens=ANSWER_TOKENS, **_GREEDY).text


def _speeds(llm: LLM, tokens: list[int]) -> tuple[float, float]:
    """Prefill and decode, in tokens a second. The pass keys have run first, so all is warm."""
    n_new = len(tokens) // 16  # enough to take in an eviction, at each of the default budgets
    prompt = tokens[:-n_new]
    request = llm.frontend.make_request(prompt, _GREEDY | {"max_new_tokens": n_new, "ignore_eos": True})
    times = [time.perf_counter() - seconds_compiling()]
    for _ in llm.frontend.stream(request):  # this is the loop of `llm.generate`
        times.append(time.perf_counter() - seconds_compiling())
    return len(prompt) / (times[1] - times[0]), (n_new - 1) / (times[-1] - times[1])
