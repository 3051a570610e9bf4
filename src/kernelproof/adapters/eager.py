"""PyTorch, unfused."""

from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.nn.functional import cross_entropy, huber_loss, l1_loss, linear, log_softmax, mse_loss, silu, smooth_l1_loss

__all__ = [
    "cross_entropy",
    "huber_loss",
    "l1_loss",
    "linear_cross_entropy",
    "log_softmax",
    "mse_loss",
    "silu_mul",
    "smooth_l1_loss",
    "swiglu",
]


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
) -> Tensor:
    """Calls torch's own function on its default, unchunked path. If torch lacks it, composes the same calls."""
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    if hasattr(functional, "linear_cross_entropy"):
        return functional.linear_cross_entropy(
            input, linear_weight, target, linear_bias=linear_bias, weight=weight, **options
        )
    return cross_entropy(linear(input, linear_weight, linear_bias), target, weight, **options)


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def swiglu(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, w3: Tensor, b3: Tensor | None
) -> Tensor:
    return linear(silu_mul(linear(x, w1, b1), linear(x, w2, b2)), w3, b3)
