"""From the files that users bring to tokens. Nothing in this package is public.

records.py     what a file says: JSON, JSON Lines, CSV or Parquet
rows.py        what a record means: a conversation, or plain text
examples.py    what is learned: tokens, and which of them the loss falls on
corpus.py      plain text for pretraining, tokenised into a cache
"""
