"""The built-in Triton kernels, as functions. This module is also the suite's default implementation."""

import math
from typing import Any

import torch
from torch import Tensor

from . import cross_entropy as _cross_entropy
from . import linear as _linear
from . import linear_cross_entropy as _linear_cross_entropy
from . import log_softmax as _log_softmax
from . import pointwise_loss as _pointwise_loss
from . import silu_mul as _silu_mul
from . import swiglu as _swiglu
from .arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_chunking_options,
    check_classes,
    check_integer,
    check_loss_options,
    check_number,
    check_reduction,
    check_tensor,
)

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

PROFILE = "strict"


def _get_autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def _get_result_dtype(input: Tensor) -> torch.dtype:
    """Under autocast, losses and log-probabilities are float32, as PyTorch's are."""
    return input.dtype if _get_autocast_dtype(input) is None else torch.float32


def log_softmax(input: Tensor, dim: int = -1) -> Tensor:
    check_tensor("input", input)
    ndim = max(input.ndim, 1)
    if not -ndim <= check_integer("dim", dim) < ndim:
        raise IndexError(f"dim must be between {-ndim} and {ndim - 1}, not {dim}")
    if input.ndim == 0:
        return log_softmax(input[None])[0]
    return _log_softmax.log_softmax((input,), _log_softmax.Options(dim % ndim, _get_result_dtype(input)))[0]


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
    return_log_probs: bool = False,
) -> Any:
    """PyTorch's cross entropy, with a z-loss and a soft cap. Returns `(loss, log_probs)` on request."""
    check_tensor("input", input)
    if input.ndim == 0:
        raise ValueError("input must have shape (C), (N, C) or (N, C, d1, ...), not ()")
    dim = min(1, input.ndim - 1)
    loss_options = check_loss_options(ignore_index, reduction, label_smoothing, z_loss, softcap)
    if isinstance(target, Tensor) and target.is_floating_point():
        check_tensor("target", target, shape=input.shape, same_device_as=input)
        if ignore_index >= 0:
            raise ValueError(f"ignore_index is {ignore_index}, but probability targets have no index to ignore")
    else:
        check_tensor(
            "target", target, INDEX_DTYPES, shape=(*input.shape[:dim], *input.shape[dim + 1 :]), same_device_as=input
        )
    check_classes("input", input.shape[dim], weight, input)
    options = _cross_entropy.Options(*loss_options, bool(return_log_probs), _get_result_dtype(input))
    outputs = _cross_entropy.cross_entropy((input, target, weight), options)
    return (outputs[0], outputs[1]) if return_log_probs else outputs[0]


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    workspace: int | None = None,
    options: object = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)` without the full logits.

    `workspace` is the memory for logits in bytes: by default an eighth of their size, and at least 32 MiB. If all of
    them fit, none is computed twice. Probability targets and a `linear_weight` of shape (C, d1, ..., H) do allocate
    the full logits. `ignore_index=None` means -100. PyTorch's chunking `options` are accepted and have no effect.
    """
    check_tensor("input", input)
    autocast = _get_autocast_dtype(input)
    dtypes = FLOAT_DTYPES if autocast else (input.dtype,)
    check_tensor("linear_weight", linear_weight, dtypes, same_device_as=input)
    if linear_weight.ndim < 2:
        raise ValueError(f"linear_weight must have shape (C, H) or (C, d1, ..., H), not {tuple(linear_weight.shape)}")
    class_count, *out_features, hidden_size = linear_weight.shape
    if input.ndim == 0 or input.shape[-1] != hidden_size:
        raise ValueError(f"input must have shape (..., {hidden_size}) to fit linear_weight, not {tuple(input.shape)}")
    leading_shape = tuple(input.shape[:-1])
    has_probabilities = (
        isinstance(target, Tensor)
        and target.is_floating_point()
        and target.ndim > len(leading_shape) + len(out_features)
    )
    if has_probabilities:
        check_tensor("target", target, shape=(*leading_shape, class_count, *out_features), same_device_as=input)
        if ignore_index is not None:
            raise ValueError(f"ignore_index is {ignore_index}, but probability targets have no index to ignore")
    else:
        check_tensor("target", target, INDEX_DTYPES, shape=(*leading_shape, *out_features), same_device_as=input)
    if linear_bias is not None:
        check_tensor("linear_bias", linear_bias, dtypes, shape=(class_count, *out_features), same_device_as=input)
    check_classes("linear_weight", class_count, weight, input)
    if workspace is not None:
        check_number("workspace", check_integer("workspace", workspace), positive=True)
    if options is not None:
        check_chunking_options(options)
    loss_options = check_loss_options(
        -100 if ignore_index is None else ignore_index, reduction, label_smoothing, z_loss, softcap
    )
    dtype, is_chunked = _get_result_dtype(input), not (has_probabilities or out_features)

    if autocast:  # float32 weights are cast a chunk at a time, so that no full copy of them is held.
        input, linear_bias = input.to(autocast), None if linear_bias is None else linear_bias.to(autocast)
        if not is_chunked or linear_weight.dtype != torch.float32:
            linear_weight = linear_weight.to(autocast)
    if len(leading_shape) != 1:
        row_count = math.prod(leading_shape)
        input = input.reshape(row_count, hidden_size)
        target = target.reshape(row_count, *target.shape[len(leading_shape) :])
    if is_chunked:
        tensors = (input, linear_weight, target, linear_bias, weight)
        [result] = _linear_cross_entropy.linear_cross_entropy(
            tensors, _linear_cross_entropy.Options(*loss_options, workspace or 0, dtype)
        )
    else:
        layer = (linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
        logits = _linear.linear((input, *layer), _silu_mul.NoOptions())[0].unflatten(1, (class_count, *out_features))
        [result] = _cross_entropy.cross_entropy(
            (logits, target, weight), _cross_entropy.Options(*loss_options, False, dtype)
        )
    return result.view((*leading_shape, *out_features)) if reduction == "none" and len(leading_shape) != 1 else result


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. The two may be the halves of one tensor."""
    check_tensor("gate", gate)
    check_tensor(
        "up", up, FLOAT_DTYPES if _get_autocast_dtype(gate) else (gate.dtype,), shape=gate.shape, same_device_as=gate
    )
    if gate.dtype != up.dtype:
        gate, up = gate.float(), up.float()
    return _silu_mul.silu_mul((gate, up), _silu_mul.NoOptions())[0]


def swiglu(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    w3: Tensor,
    b3: Tensor | None,
    *,
    keep_hidden: bool = False,
) -> Tensor:
    """`linear(silu(linear(x, w1, b1)) * linear(x, w2, b2), w3, b3)`.

    `keep_hidden` holds a third hidden-sized tensor for backward, which then need not write it again.
    """
    check_tensor("x", x)
    autocast = _get_autocast_dtype(x)
    dtypes = FLOAT_DTYPES if autocast else (x.dtype,)
    check_tensor("w1", w1, dtypes, ndim=2, same_device_as=x)
    check_tensor("w3", w3, dtypes, ndim=2, same_device_as=x)
    hidden_size, feature_count = w1.shape
    if x.ndim == 0 or x.shape[-1] != feature_count:
        raise ValueError(f"x must have shape (..., {feature_count}) to fit w1, not {tuple(x.shape)}")
    check_tensor("w2", w2, dtypes, shape=w1.shape, same_device_as=x)
    if w3.shape[1] != hidden_size:
        raise ValueError(f"w3 must have shape (out, {hidden_size}) to fit w1, not {tuple(w3.shape)}")
    for name, bias, matrix in (("b1", b1, w1), ("b2", b2, w2), ("b3", b3, w3)):
        if bias is not None:
            check_tensor(name, bias, dtypes, shape=matrix.shape[:1], same_device_as=x)

    tensors = [x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), feature_count), w1, b1, w2, b2, w3, b3]
    if autocast:
        tensors = [None if tensor is None else tensor.to(autocast) for tensor in tensors]
    output = _swiglu.swiglu(tensors, _swiglu.Options(bool(keep_hidden)))[0]
    return output if x.ndim == 2 else output.view(*x.shape[:-1], w3.shape[0])


def _compute_pointwise_loss(
    input: Tensor, target: Tensor, reduction: str, threshold: float, curvature: float, slope: float
) -> Tensor:
    check_tensor("input", input)
    check_tensor("target", target, same_device_as=input)
    if input.shape != target.shape:
        if any(a != b and a != 1 and b != 1 for a, b in zip(input.shape[::-1], target.shape[::-1], strict=False)):
            raise ValueError(
                f"target's shape {tuple(target.shape)} does not broadcast with input's {tuple(input.shape)}"
            )
        input, target = torch.broadcast_tensors(input, target)
    dtype = _get_result_dtype(input) if input.dtype == target.dtype else torch.float32
    options = _pointwise_loss.Options(threshold, curvature, slope, check_reduction(reduction), dtype)
    return _pointwise_loss.pointwise_loss((input, target), options)[0]


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    beta = check_number("beta", beta)
    if beta < torch.finfo(torch.float32).tiny:  # float32 holds neither 1 / beta nor a difference below beta.
        return l1_loss(input, target, reduction=reduction)
    return _compute_pointwise_loss(input, target, reduction, beta, 1 / beta, 1.0)


def huber_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    delta = check_number("delta", delta, positive=True)
    return _compute_pointwise_loss(input, target, reduction, delta, 1.0, delta)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _compute_pointwise_loss(input, target, reduction, 0.0, 0.0, 1.0)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _compute_pointwise_loss(input, target, reduction, math.inf, 2.0, math.inf)
