"""How much a client may ask for."""

from dataclasses import asdict, dataclass

from litmodel.errors import LitModelError

MAX_TOP_LOGPROBS = 20
# Stop strings are searched for on the engine's thread after every token, so many long ones would slow everyone.
MAX_STOPS, MAX_STOP_LENGTH = 16, 256


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Limits on requests.

    Args:
        max_body_bytes: The largest request body. A larger one gets a 413.
        max_prompt_tokens: The longest prompt. By default, what the context and the KV cache hold. Longer gets a 400.
        max_n: The most sequences in one request, which is its prompts times n times num_beams. More gets a 400.
        max_queue: The most sequences that are running or waiting. A request that would pass it gets a 429.
        max_logprobs: The most log-probabilities in one reply, those of the top tokens included. More gets a 400.
        send_timeout: Seconds that a client may leave its stream unread. Its request is then cancelled.
    """

    max_body_bytes: int = 2**21
    max_prompt_tokens: int | None = None
    max_n: int = 128
    max_queue: int = 1024
    max_logprobs: int = 2**19
    send_timeout: int = 30

    def __post_init__(self) -> None:
        for name, limit in asdict(self).items():
            if limit is not None and limit < 1:
                raise LitModelError(f"{name} must be 1 or more, not {limit}.")
