"""A correct implementation that upcasts to float32, uses PyTorch's operators and autograd, and rounds once."""

import math

import torch
from torch.nn import functional

if __spec__.parent:
    from ._shared import cast_loss, check_classification, check_layer, check_reduction, get_operand_dtype, require
else:  # loaded by path, with this directory on sys.path
    from _shared import cast_loss, check_classification, check_layer, check_reduction, get_operand_dtype, require


def linear(input, matrix, bias):
    check_layer(input.shape[-1], matrix, bias)
    with torch.autocast(input.device.type, enabled=False):
        # Contiguous, since on a GPU linear drops the bias if the strides span 2^31 elements.
        input, matrix = input.contiguous(), matrix.contiguous()
        return functional.linear(input.float(), matrix.float(), None if bias is None else bias.float())


def log_softmax(input, dim=-1):
    return functional.log_softmax(input.float(), dim=dim).to(input.dtype)


def get_loss(logits, target, weight, ignore_index, reduction, smoothing, z_loss, softcap):
    """The float32 loss, and the logits after softcap."""
    dim = 0 if logits.ndim == 1 else 1
    check_classification(logits.shape, dim, target, weight, reduction, smoothing)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    weight = None if weight is None else weight.float()
    if target.is_floating_point():
        losses = functional.cross_entropy(logits, target.float(), weight, reduction="none", label_smoothing=smoothing)
        is_valid = torch.ones_like(losses, dtype=torch.bool)
        row_weights = is_valid
    else:
        # Compiled PyTorch wraps a negative target around, so an invalid target is clamped and its loss set to NaN.
        is_valid, index = target != ignore_index, target.clamp(0, logits.shape[dim] - 1)
        losses = functional.cross_entropy(logits, index, weight, reduction="none", label_smoothing=smoothing)
        losses = torch.where(is_valid, losses.masked_fill(index != target, math.nan), 0)
        row_weights = is_valid if weight is None else is_valid * weight[index.reshape(-1)].reshape(index.shape)
    penalties = (
        torch.where(is_valid, z_loss * logits.logsumexp(dim).square(), 0) if z_loss else torch.zeros_like(losses)
    )
    if reduction == "mean":
        return losses.sum() / row_weights.sum() + penalties.sum() / is_valid.sum(), logits
    losses = losses + penalties
    return losses.sum() if reduction == "sum" else losses, logits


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
    loss, logits = get_loss(input.float(), target, weight, ignore_index, reduction, label_smoothing, z_loss, softcap)
    if return_log_probs:
        return cast_loss(loss, input), logits.log_softmax(0 if input.ndim == 1 else 1).to(input.dtype)
    return cast_loss(loss, input)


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
    logits = linear(input, linear_weight, linear_bias)
    loss, _ = get_loss(logits, target, weight, ignore_index, reduction, label_smoothing, z_loss, softcap)
    return cast_loss(loss, input)


def silu_mul(gate, up):
    require(gate.shape == up.shape, "gate and up must have the same shape")
    return (functional.silu(gate.float()) * up.float()).to(gate.dtype)


def swiglu(x, w1, b1, w2, b2, w3, b3):
    upcast = x.float()  # upcast once, so that its two gradients are added before they are rounded
    return linear(silu_mul(linear(upcast, w1, b1), linear(upcast, w2, b2)), w3, b3).to(get_operand_dtype(x))


def compute_pointwise(function, input, target, reduction, **options):
    check_reduction(reduction)
    require(input.shape == target.shape, "input and target must have the same shape")
    # PyTorch's own reduction can return a scalar that keeps the storage of every element alive.
    losses = function(input.float(), target.float(), reduction="none", **options)
    if reduction != "none":
        losses = losses.mean() if reduction == "mean" else losses.sum()
    return cast_loss(losses, input)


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
