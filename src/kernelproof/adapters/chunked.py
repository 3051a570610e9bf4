"""The chunked path of PyTorch's `linear_cross_entropy`, with the default `LinearCrossEntropyOptions`."""

import torch
from torch import Tensor

from ..capabilities import declare_capabilities

if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
    raise ImportError(f"torch {torch.__version__} has no chunked linear_cross_entropy")


# torch documents that this path supports neither second derivatives, forward mode nor `torch.func`.
@declare_capabilities(transforms=False)
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Omits `label_smoothing`, with which torch falls back to the unchunked path."""
    return torch.nn.functional.linear_cross_entropy(
        input,
        linear_weight,
        target,
        linear_bias=linear_bias,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        options=torch.nn.LinearCrossEntropyOptions(),
    )
