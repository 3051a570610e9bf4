"""A correct implementation that rounds as often as the `standard` profile allows, forward and backward.

Intermediates are stored in float32 and rounded between operators, so every sum accumulates in float32.
"""

import math

import torch
from torch.nn import functional

if __spec__.parent:
    from ._shared import cast_loss, check_classification, check_layer, check_reduction, get_operand_dtype, require
else:  # loaded by path, with this directory on sys.path
    from _shared import cast_loss, check_classification, check_layer, check_reduction, get_operand_dtype, require


def round_to(values, dtype):
    """Rounds `values` to nearest in `dtype`. A value that would overflow `dtype` is returned unchanged."""
    rounded = values.to(dtype).float()
    return torch.where(rounded.isinf(), values, rounded)


class RoundTrip(torch.autograd.Function):
    """Rounds an intermediate tensor and its gradient to `dtype`, as storing them would."""

    @staticmethod
    def forward(ctx, values, dtype):
        ctx.dtype = dtype
        return round_to(values, dtype)

    @staticmethod
    def backward(ctx, upstream):
        return round_to(upstream, ctx.dtype), None


def round_trip(values, dtype):
    return values.float() if dtype == torch.float32 else RoundTrip.apply(values.float(), dtype)


class LogSoftmax(torch.autograd.Function):
    """Like PyTorch's, it recovers the probabilities from its rounded output."""

    @staticmethod
    def forward(ctx, logits, dim, dtype):
        log_probs = round_to(logits.log_softmax(dim), dtype)
        ctx.save_for_backward(log_probs)
        ctx.dim, ctx.dtype = dim, dtype
        return log_probs

    @staticmethod
    def backward(ctx, upstream):
        (log_probs,) = ctx.saved_tensors
        upstream = round_to(upstream, ctx.dtype)
        return round_to(upstream - log_probs.exp() * upstream.sum(ctx.dim, keepdim=True), ctx.dtype), None, None


def compute_mean(values, divisor, dtype):
    return values.sum() / round_to(divisor.float(), dtype)


def linear(input, matrix, bias, dtype):
    check_layer(input.shape[-1], matrix, bias)
    bias = None if bias is None else round_trip(bias, dtype)
    with torch.autocast(input.device.type, enabled=False):
        # Contiguous, since on a GPU linear drops the bias if the strides span 2^31 elements.
        input, matrix = input.contiguous(), matrix.contiguous()
        return round_trip(functional.linear(round_trip(input, dtype), round_trip(matrix, dtype), bias), dtype)


def log_softmax(input, dim=-1):
    return LogSoftmax.apply(input.float(), dim, input.dtype).to(input.dtype)


def get_loss(logits, dtype, target, weight, ignore_index, reduction, smoothing, z_loss, softcap):
    """The loss and the log-probabilities."""
    dim = 0 if logits.ndim == 1 else 1
    check_classification(logits.shape, dim, target, weight, reduction, smoothing)
    class_count = logits.shape[dim]
    if softcap is not None:
        logits = round_trip(softcap * torch.tanh(logits / softcap), dtype)
    log_probs = LogSoftmax.apply(logits, dim, dtype)
    weight = logits.new_ones(class_count) if weight is None else weight.float()
    neg_log_probs = -log_probs.movedim(dim, -1)
    if target.is_floating_point():
        losses = (neg_log_probs * weight * target.float().movedim(dim, -1)).sum(-1)
        is_valid = torch.ones_like(losses, dtype=torch.bool)
        row_weights = is_valid
    else:
        is_valid, index = target != ignore_index, target.clamp(0, class_count - 1)
        row_weights = weight[index[..., None]][..., 0] * is_valid
        losses = row_weights * neg_log_probs.gather(-1, index[..., None])[..., 0].masked_fill(index != target, math.nan)
    if smoothing:
        losses = (1 - smoothing) * losses + (neg_log_probs * (weight * (smoothing / class_count))).sum(-1)
    losses = round_trip(torch.where(is_valid, losses, 0), dtype)
    penalties = torch.zeros_like(losses)
    if z_loss:
        penalties = round_trip(torch.where(is_valid, z_loss * logits.logsumexp(dim).square(), 0), dtype)
    if reduction == "mean":
        return compute_mean(losses, row_weights.sum(), dtype) + compute_mean(
            penalties, is_valid.sum(), dtype
        ), log_probs
    losses = losses + penalties
    return losses.sum() if reduction == "sum" else losses, log_probs


def cross_entropy(
    input,
    target,
    weight=None,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
    return_log_probs=False,
):
    options = ignore_index, reduction, label_smoothing, z_loss, softcap
    loss, log_probs = get_loss(input.float(), input.dtype, target, weight, *options)
    return (cast_loss(loss, input), log_probs.to(input.dtype)) if return_log_probs else cast_loss(loss, input)


def linear_cross_entropy(
    input,
    linear_weight,
    target,
    *,
    linear_bias=None,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
):
    dtype = get_operand_dtype(input)
    logits = linear(input, linear_weight, linear_bias, dtype)
    loss, _ = get_loss(logits, dtype, target, weight, ignore_index, reduction, label_smoothing, z_loss, softcap)
    return cast_loss(loss, input)


def apply_gate(gate, up, dtype):
    require(gate.shape == up.shape, "gate and up must have the same shape")
    return round_trip(functional.silu(gate.float()), dtype) * up.float()


def silu_mul(gate, up):
    return apply_gate(gate, up, gate.dtype).to(gate.dtype)


def swiglu(x, w1, b1, w2, b2, w3, b3):
    dtype, x_float32 = get_operand_dtype(x), x.float()
    activation = apply_gate(linear(x_float32, w1, b1, dtype), linear(x_float32, w2, b2, dtype), dtype)
    return linear(activation, w3, b3, dtype).to(dtype)


def compute_pointwise(function, input, target, reduction, **options):
    check_reduction(reduction)
    require(input.shape == target.shape, "input and target must have the same shape")
    difference = round_trip(input.float() - target.float(), input.dtype)
    losses = round_trip(function(difference, torch.zeros_like(difference), reduction="none", **options), input.dtype)
    if reduction == "mean":
        return cast_loss(compute_mean(losses, losses.new_full((), losses.numel()), input.dtype), input)
    return cast_loss(losses.sum() if reduction == "sum" else losses, input)


def smooth_l1_loss(input, target, *, reduction="mean", beta=1.0):
    require(beta >= 0, "beta must not be negative")
    return compute_pointwise(functional.smooth_l1_loss, input, target, reduction, beta=beta)


def huber_loss(input, target, *, reduction="mean", delta=1.0):
    require(delta > 0, "delta must be positive")
    return compute_pointwise(functional.huber_loss, input, target, reduction, delta=delta)


def l1_loss(input, target, *, reduction="mean"):
    return compute_pointwise(functional.l1_loss, input, target, reduction)


def mse_loss(input, target, *, reduction="mean"):
    return compute_pointwise(functional.mse_loss, input, target, reduction)
