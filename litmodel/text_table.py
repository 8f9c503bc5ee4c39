"""A table as plain text."""

from itertools import zip_longest

from rich.cells import cell_len


def aligned(lines: list[list[str]]) -> str:
    """Each column is as wide as its widest cell, however narrow the terminal is. An empty list is a blank line."""
    widths = [max(map(cell_len, column)) for column in zip_longest(*lines, fillvalue="")]

    def padded(cell: str, width: int) -> str:
        return cell + " " * (width - cell_len(cell))

    return "\n".join("   ".join(map(padded, line, widths)).rstrip() for line in lines)
