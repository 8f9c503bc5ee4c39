"""The parts of `tokenizer.py`: vocabularies, chat templates, and decoding a token at a time."""
