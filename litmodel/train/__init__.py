"""Training. Nothing in this package is public.

finetune.py, pretrain.py    the commands: read the data, load the model, and hand both to the trainer
trainer.py                  the loop and the optimiser step; start here
objectives.py               the loss
batches.py                  which examples and which learning rate each step gets
out_dir.py, state.py        the run's folder, and what a checkpoint holds so that the run can resume
stopping.py                 making sure that the result ends its replies
from_adapter.py             going on from an adapter
preview.py                  --dry_run
distributed.py              devices and processes: DDP and FSDP
logging.py                  what a run shows and logs
settings.py                 the options
"""
