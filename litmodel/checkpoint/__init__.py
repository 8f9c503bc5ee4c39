"""Hugging Face folders and Hub ids <-> our models. Nothing in this package is public.

hub.py         from a name to a folder
hf_config.py   the keys of config.json that families share, and generation_config.json
families.py    one record for each family
weights.py     the tensor files, and which tensor is which of ours
load.py        from a folder to a model
peft.py        PEFT's format for LoRA
unmerged.py    an adapter as a model to go on training
adapters.py    an adapter with its base
save.py        from a model to a folder
"""
