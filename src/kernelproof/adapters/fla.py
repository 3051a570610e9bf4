"""flash-linear-attention (fla-core 0.6.2), with its default settings."""

import os
from typing import Any

from fla.modules import FusedCrossEntropyLoss, activations
from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss
from torch import Tensor
from torch.nn.functional import linear

from ..capabilities import declare_capabilities


@declare_capabilities(excludes={"given.probabilities": True})
def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Any:
    if input.ndim != 2 or target.is_floating_point():
        raise NotImplementedError("only (N, C) logits with index targets")
    return FusedCrossEntropyLoss(
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        lse_square_scale=z_loss,
        logit_softcapping=softcap,
    )(input, target)


# FusedCrossEntropyLoss asserts that its tensors are on an accelerator, and the interpreter's are on the CPU.
# An absent operator is reported as unsupported, whereas one that raises for every case fails.
if os.environ.get("TRITON_INTERPRET") == "1":
    del cross_entropy


# The documented reductions are "mean" and "sum".
@declare_capabilities(excludes={"options.reduction": "none"})
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Any:
    if reduction == "none":  # `kernelproof bench` does not read the declaration
        raise NotImplementedError("no reduction='none'")
    return fused_linear_cross_entropy_loss(
        input,
        target,
        linear_weight,
        linear_bias,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        logit_softcapping=softcap,
    )


def silu_mul(gate: Tensor, up: Tensor) -> Any:
    if gate.ndim == 0:
        raise NotImplementedError("no scalars")
    return activations.swiglu(gate, up)


def swiglu(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, w3: Tensor, b3: Tensor | None
) -> Any:
    """Makes the same calls as fla's GatedMLP."""
    return activations.swiglu_linear(linear(x, w1, b1), linear(x, w2, b2), w3, b3)
