"""Hugging Face folders and Hub ids <-> our models. Nothing in this package is public.

hub.py             from a name to a folder
hf_config.py       the keys of config.json that families share, and generation_config.json
families.py        one record for each family
weights.py         the tensor files, and which tensor is which of ours
stored.py          those tensors under the names that the family expects. It draws on the next three
multimodal.py      the text model inside a multimodal checkpoint
stacks.py          experts that are stored stacked
quantized.py       FP8, MXFP4, AWQ, GPTQ, and our own format for quantised weights
updates.py         an adapter's change to one module
with_class.py      what a result records of a user's class
load.py            from a folder to a model
peft.py            PEFT's format for LoRA
trained_beside.py  what an adapter records of its base: which weights, and how quantised
unmerged.py        an adapter as a model to go on training
adapters.py        an adapter with its base
describe.py        from a model to the settings that describe it
save.py            from a model to a folder
elsewhere.py       the lines that open a result in `transformers` and PEFT
"""
