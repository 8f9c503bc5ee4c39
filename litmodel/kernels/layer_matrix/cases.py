"""A plain layer's matrix."""

from collections.abc import Iterator

from torch import nn

from litmodel.kernels.ragged import batch_of
from litmodel.layers import latent_attention
from litmodel.model import Linear
from litmodel.ops import Case, Draw


@latent_attention.layer_matrix.cases
def layer_matrix(draw: Draw) -> Iterator[Case]:
    for in_features, out_features in ((5, 9), (8, 3)):
        layer = Linear(in_features, {"value": out_features}, bias=False)
        layer.weight = nn.Parameter(draw.normal(out_features, in_features))
        like = draw.normal(1)
        yield Case(f"{out_features} x {in_features}", (layer, like, batch_of(draw.device, [1])), frozen=(like,))
