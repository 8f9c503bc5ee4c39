"""Kinds of layer that most models lack, one a file. A Config names the classes that its model needs.

experts.py            a router and many MLPs, in place of one (mixture of experts)
gated_attention.py    attention with a gate on its output
latent_attention.py   attention that caches one small vector a token (MLA)
delta_net.py          linear attention, with a matrix as its memory (Gated DeltaNet)
short_conv.py         a convolution over the last few tokens, in place of attention
gemma4.py             a block with per-layer inputs, shared keys and values, and experts beside its MLP
multi_lora.py         many LoRA adapters on one linear layer, for serving
rope_scaling.py       RoPE, stretched over a longer context
elementwise.py        for the gates of those layers
"""
