"""The reward of grpo.yaml."""


def ten_words(completions: list[str]) -> list[float]:
    """1 for a reply of ten words, and less the further it is from that."""
    return [1 - abs(len(text.split()) - 10) / 30 for text in completions]
