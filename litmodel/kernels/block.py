"""One token through a dense block in seven launches, where the source's lines take eleven.

    norm + qkv -> RoPE -> attention (two) -> proj + add -> norm + gate_up + activation -> down + add

The four with a plus are the kernel in matvec.py. cuBLAS may read weights so much faster than it does that the eleven
win all the same, and only the GPU can say. So on first use, both ways are timed.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from litmodel.kernels import autotune, source
from litmodel.kernels.dispatch import Kernels

if TYPE_CHECKING:
    from litmodel.model import Batch


def decode(block: Any, x: Tensor, batch: "Batch") -> Tensor | None:
    """`block(x, batch)` for one token, if this way computes the same and is the faster."""
    if not _is_plain(block, batch) or (x.is_cuda and torch.is_autocast_enabled("cuda")):  # it would be ignored
        return None
    # Timing runs the block many times. That does no harm, as it writes the same key and value to the same slot.
    folded, separate = partial(with_matvecs, block, x, batch), partial(block, x, batch)
    shapes = x.dtype, *((parameter.shape, parameter.dtype) for parameter in block.parameters())
    return folded() if autotune.is_faster(folded, separate, x.device, shapes) else None


def with_matvecs(block: Any, x: Tensor, batch: "Batch") -> Tensor | None:
    """What the `forward` of `Block`, `Attention` and `MLP` do. None if one of the kernels steps aside."""
    attn, mlp, kernels = block.attn, block.mlp, batch.kernels
    if (qkv := matvec(kernels, x, attn.qkv, norm=block.norm_1)) is None:
        return None

    config = attn.config
    heads = qkv.view(1, -1, config.head_size)
    q, k, v = heads.split_with_sizes([config.n_head, config.n_query_groups, config.n_query_groups], dim=1)
    if config.qk_norm:
        q, k = attn.q_norm(q, batch), attn.k_norm(k, batch)
    rope = (batch.local_rope if attn.window else batch.rope) if config.rotates(attn.layer) else None
    if (rotated := kernels.rope(q, k, v, rope, config.rope_interleaved, attn.layer, batch)) is None:
        return None
    attended = attn.attend(*rotated, batch).flatten(1)

    if (stream := matvec(kernels, attended, attn.proj, residual=x)) is None:
        return None
    if (hidden := matvec(kernels, stream, mlp.gate_up, norm=block.norm_2, activation=mlp.config.activation)) is None:
        return None
    return matvec(kernels, hidden, mlp.down, residual=stream)


def matvec(
    kernels: Kernels,
    x: Tensor,
    linear: Any,
    norm: Any = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor | None:
    """residual + activation(linear(norm(x))), leaving out what is None."""
    norm_arguments = norm_shapes = None
    if norm is not None:
        settings = norm.config.norm_eps, norm.config.norm_plus_one
        norm_arguments, norm_shapes = (norm.weight, *settings), (norm.weight.dtype, *settings)
    function = activation and source.find("model.ACTIVATIONS")[activation]  # if it is swapped, it is probed anew
    layer_shapes = x.size(1), linear.weight.dtype, linear.bias is not None
    shapes = layer_shapes, norm_shapes, activation, function, residual is not None
    return kernels.run("matvec", shapes, x, linear.weight, linear.bias, norm_arguments, activation, residual)


def _is_plain(block: Any, batch: "Batch") -> bool:
    """Whether it is made of model.py's own parts, with no hooks, and they are laid out as in Llama."""
    if source.files_behind(block, batch.kv_cache) != {"model"}:
        return False
    parts = [(block.norm_1, "Norm"), (block.attn, "Attention"), (block.norm_2, "Norm"), (block.mlp, "MLP")]
    if not all(source.is_stock(part, f"model.{kind}.forward") for part, kind in parts):
        return False
    has_layer_norm = block.norm_1.bias is not None or block.norm_2.bias is not None
    has_post_norm = isinstance(block.post_norm_1, nn.Module) or isinstance(block.post_norm_2, nn.Module)
    has_other_stream = block.config.shared_norm or block.config.parallel_residual or block.config.residual_scale != 1
    has_other_queries = block.attn.config.qk_norm == "all" or block.attn.config.query_growth
    return block.mlp.config.gated_mlp and not (has_layer_norm or has_post_norm or has_other_stream or has_other_queries)
