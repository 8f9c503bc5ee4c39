"""Making sure that a finetuned model ends its replies. A base model with a chat template has two reasons not to.

Its settings stop on another token than the one that the template ends a reply with. And that token was never in its
training text, so its row of the head is the same as those of other unused tokens, and cannot be told from them.
"""

import json
import shlex
import warnings
from typing import Any

import torch

from litmodel.checkpoint.load import Checkpoint
from litmodel.data.examples import Examples
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.chat_template import variables_of
from litmodel.train.distributed import say

# A row is untrained if another is nearer to it than this share of the usual distance between rows. For SmolLM2-135M's
# <|im_end|>, that share is 0.02 in the base and 0.15 in the instruct model.
_TWIN = 0.06


def stop_on_end_of_turn(tokenizer: Tokenizer) -> None:
    """Add the template's end-of-turn token to the stop tokens, which are saved with the result."""
    chat = tokenizer.chat_format
    if chat.end_of_turn is None and (text := chat.closing_text.strip()):
        warnings.warn(
            f"The chat template ends a reply with {text!r}, which is no token of this model, so replies will end "
            "with that text. --add_tokens can make the template's markers tokens.",
            stacklevel=2,
        )
    if chat.end_of_turn is not None and chat.end_of_turn not in tokenizer.stop_ids:
        tokenizer.stop_on(chat.end_of_turn, as_eos="eos_token" not in variables_of(chat.template))


def settings_for_untrained(
    examples: Examples, tokenizer: Tokenizer, base: Checkpoint, settings: dict[str, Any], may_choose: bool
) -> dict[str, Any]:
    """LoRA's `lora_tokens`, if we `may_choose` them. Otherwise a warning names the tokens that need training."""
    trained = settings.get("lora_tokens") or []
    tokens = [token for token in _untrained_targets(examples, tokenizer, base) if token not in trained]
    if not tokens or settings.get("lora_head"):  # LoRA on the head can move single rows
        return {}
    names = [tokenizer.decode([token], skip_special_tokens=False) for token in tokens]
    never, needed = f"The base has never learned {', '.join(names)}", sorted(trained + tokens)
    if may_choose:
        say(f"{never}, so {'its row is' if len(tokens) == 1 else 'their rows are'} trained too (--lora_tokens)")
        return {"lora_tokens": needed}
    flag = (
        f"--lora_tokens '{needed}'" if "lora_tokens" in settings else f"--add_tokens {shlex.quote(json.dumps(names))}"
    )
    warnings.warn(f"{never}, so the result may never write that, or never stop. {flag} trains it.", stacklevel=2)
    return {}


def _untrained_targets(examples: Examples, tokenizer: Tokenizer, base: Checkpoint) -> list[int]:
    """Those of the added tokens that the examples teach whose rows in the base's head have a twin."""
    added = set(tokenizer.chat_format.added_tokens.values())
    candidates = sorted(examples.distinct_tokens(only_targets=True) & added)
    head = base.head_weight()
    candidates = [token for token in candidates if token < len(head)]
    if not candidates:
        return []
    rows = head[candidates].float()
    distances = torch.cat([torch.cdist(rows, chunk.float()) for chunk in head.split(8192)], dim=1)
    nearest = distances.topk(2, largest=False).values[:, 1]  # the nearest of all is the row itself
    has_twin = nearest < _TWIN * distances.median(dim=1).values
    return [token for token, untrained in zip(candidates, has_twin, strict=True) if untrained]
