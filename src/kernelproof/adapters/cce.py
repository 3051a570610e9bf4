"""cut-cross-entropy 25.1.1, with its default settings."""

from typing import Any

import cut_cross_entropy
import torch
from torch import Tensor


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Any:
    if input.dtype == torch.float32:  # backward asserts a 16-bit input, but autocast may keep the matrix in float32
        raise NotImplementedError("no float32 backward")
    return cut_cross_entropy.linear_cross_entropy(
        input, linear_weight, target, ignore_index=ignore_index, reduction=reduction, softcap=softcap
    )
