"""The matrix of a plain layer is its weight, so it need not be multiplied by the identity."""

from torch import Tensor

from litmodel.layers.latent_attention import layer_matrix
from litmodel.model import Batch, Linear
from litmodel.ops import is_stock


def _is_plain(layer: Linear, like: Tensor, batch: Batch) -> bool:
    return is_stock(layer, Linear.forward) and layer.quantized is None and layer.bias is None


@layer_matrix.kernel("fallback", when=_is_plain)
def from_the_weight(layer: Linear, like: Tensor, batch: Batch) -> Tensor:
    return layer.weight.to(like.dtype)
