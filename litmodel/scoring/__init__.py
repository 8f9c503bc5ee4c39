"""How well a model does a task: for `evaluate --data`, `--eval.metric` and GRPO. Nothing in this package is public.

task.py       rows with their gold answers, and the metrics to score them by; start here
replies.py    the engine's reply to a row
matching.py   exact_match, contains and json_match
rewards.py    calling a reward or a metric of the user's own
intervals.py  how far a score can be trusted
report.py     the tables and the files of `evaluate`
"""
