"""Training. Only `finetune` and `pretrain`, in api.py, are public.

finetune.py, pretrain.py    the commands: read the data, load the model, and hand both to the trainer
trainer.py                  the loop and the optimiser step; start here
objectives.py               the loss; dpo.py and grpo.py have the two other objectives
health.py                   whether a run is learning, and whether it has diverged
metric.py                   --eval.metric, on the weights in training
user_code.py                how a run records the user's own functions and classes
inputs.py                   a finetuning run's tokenizer and rows
batches.py                  which examples and which learning rate each step gets
optimizers.py, rates.py     the optimiser, with Muon beside AdamW; and the learning rates, with any scheduler
class_path.py, rehearsal.py finding those two classes, and trying them on a toy
out_dir.py, state.py        the run's folder, and what a checkpoint holds so that the run can resume
results.py, card.py         which folders in it are ours; and the model card of a result
stopping.py                 making sure that the result ends its replies
preview.py                  --dry_run
distributed.py              devices and processes: DDP and FSDP
logging.py                  what a run shows and logs
records.py, compare.py      the table of metrics and the commit; and `litmodel compare`, which reads them
settings.py                 the options
"""
