"""Liger-Kernel 0.8.7, with its default settings."""

from typing import Any

from liger_kernel.transformers import functional as liger
from torch import Tensor
from torch.nn.functional import linear

from ..capabilities import declare_capabilities

# liger_swiglu loads a row as one block and raises for a wider row. It tiles the row only on Blackwell GPUs.
MAX_GATE_COLUMNS = 65536


# Forward stores the gradient in the logits, and backward scales it there. The upstream gradient is only read.
@declare_capabilities(mutates=["input"], excludes={"given.probabilities": True})
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Any:
    if input.ndim != 2 or target.is_floating_point():
        raise NotImplementedError("only (N, C) logits with index targets")
    return liger.liger_cross_entropy(
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        lse_square_scale=z_loss,
        softcap=softcap,
    )


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Any:
    return liger.liger_fused_linear_cross_entropy(
        input,
        linear_weight,
        target,
        bias=linear_bias,
        ce_weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        lse_square_scale=z_loss,
        softcap=softcap,
    )


# Backward stores each gradient in its input. The upstream gradient is only read.
@declare_capabilities(mutates=["gate", "up"], max_sizes={"columns": MAX_GATE_COLUMNS})
def silu_mul(gate: Tensor, up: Tensor) -> Any:
    if gate.ndim == 0:
        raise NotImplementedError("no scalars")
    return liger.liger_swiglu(gate, up)


@declare_capabilities(max_sizes={"hidden": MAX_GATE_COLUMNS})
def swiglu(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, w3: Tensor, b3: Tensor | None
) -> Tensor:
    """Makes the same calls as LigerSwiGLUMLP."""
    return linear(liger.liger_swiglu(linear(x, w1, b1), linear(x, w2, b2)), w3, b3)
