"""Training. Nothing in this package is public.

finetune.py, pretrain.py    the commands: read the data, load the model, and hand both to the trainer
trainer.py                  the loop and the optimiser step; start here
objectives.py               the loss
batches.py                  which examples and which learning rate each step gets
state.py                    the run's folder: checkpoints, resuming and the result
distributed.py              devices and processes: DDP and FSDP
logging.py                  what a run shows and logs
settings.py                 the options
"""
