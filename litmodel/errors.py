"""The one exception for a user's mistake."""


class LitModelError(Exception):
    """Something is wrong with the input, and the message says what and how to mend it."""


class BadOption(LitModelError):
    """`field` is the part of a request that is at fault, such as "regex" or "messages[2].content"."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field} {cause}.")
        self.field = field


class ContextTooLong(LitModelError):
    """A request does not fit the context, or the KV cache."""
