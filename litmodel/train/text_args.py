"""The data settings of pretraining. They are apart from pretrain.py so that --help need not import Lightning."""

from dataclasses import dataclass

from litmodel.errors import LitModelError


@dataclass(kw_only=True)
class TextArgs:
    """What to train on.

    Args:
        data: A text file, a JSON Lines file with a text field, a folder of .txt, .md and .jsonl files, or a list of
            them, such as '[a.txt, books]'. By default, the source of Python's standard library.
        val_data: The same, to validate on. At most 4 million tokens of it are used.
        val_fraction: Or, the share of data to hold out for that. By default a tenth, up to 65,536 tokens.
        cache_dir: Where the tokenised text is kept for later runs. By default ~/.cache/litmodel/tokens.
    """

    data: list[str] | str | None = None
    val_data: list[str] | str | None = None
    val_fraction: float | None = None
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        if self.val_fraction is not None and self.val_data is not None:
            raise LitModelError("Give val_data or val_fraction, not both.")
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise LitModelError(f"val_fraction must be at least 0 and below 1, not {self.val_fraction}.")

    def names(self) -> dict[str, list[str] | None]:
        """`data` and `val_data`, each as a list."""
        given = {"data": self.data, "val_data": self.val_data}
        return {key: [value] if isinstance(value, str) else value for key, value in given.items()}
