"""From a user's file to tokens: records (what the file says), rows (what it means), examples (what is learned)."""

from pathlib import Path

from litmodel.train.data.encode import encode_rows
from litmodel.train.data.examples import Examples
from litmodel.train.data.rows import Row, Rows, read_rows
from litmodel.train.data.templates import choose_template

EXAMPLE_FILE = Path(__file__).with_name("example.jsonl")  # model-written answers in the voice of a ship's captain

__all__ = ["EXAMPLE_FILE", "Examples", "Row", "Rows", "choose_template", "encode_rows", "read_rows"]
