"""The one exception for a user's mistake."""


class LitModelError(Exception):
    """Something is wrong with the input, and the message says what and how to mend it."""
