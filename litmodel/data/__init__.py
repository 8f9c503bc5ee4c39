"""From the files that users bring to tokens. Nothing in this package is public.

sources.py     what a name stands for: a file, a folder, a pattern or a data set
reader.py      what a file says, as records (records.py). JSON and tables have a file each
rows.py        the one reader of rows, for every objective and for `generate --prompts`
meaning.py     what a row means: its prompt and replies. columns.py finds its parts, and messages.py reads them
replies.py     where the assistant speaks in a template's rendering of a conversation
examples.py    what is learned: tokens, and which of them the loss falls on
corpus.py      plain text for pretraining, tokenised into a cache
"""
