"""A correct implementation in another float32 arithmetic.

Sums run backwards, one term at a time. Exponentials and logarithms are base 2, the maximum and the log-sum are
saved as one number, and tanh goes through the sigmoid.
"""

import math

import torch

if __spec__.parent:
    from ._shared import check_classification, check_layer, check_reduction, get_operand_dtype, require
else:  # loaded by path, with this directory on sys.path
    from _shared import check_classification, check_layer, check_reduction, get_operand_dtype, require

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)
MAX_SEQUENTIAL_TERMS = 1024  # a longer sum is split into lanes, as among a device's threads
PRODUCT_STEP = 32


def sum_sequentially(terms):
    """Sums the first dimension from its end. cumsum is unsuitable: on the CPU it accumulates in float64."""
    if terms.shape[0] == 0 or torch.compiler.is_compiling():  # a compiler would unroll every addition
        return terms.sum(0)
    lane_count = math.ceil(terms.shape[0] / MAX_SEQUENTIAL_TERMS)
    totals = terms.new_zeros((lane_count, *terms.shape[1:]))
    last, *others = reversed(terms.contiguous().split(lane_count))
    totals[: len(last)] = last
    for step in others:
        totals += step
    return totals[0].clone() if lane_count == 1 else sum_sequentially(totals)


class LastDimSum(torch.autograd.Function):
    """The sum over the last dimension."""

    @staticmethod
    def forward(ctx, terms):
        ctx.shape = terms.shape
        return sum_sequentially(terms.movedim(-1, 0))

    @staticmethod
    def backward(ctx, upstream):
        return upstream[..., None].expand(ctx.shape)


def sum_all(terms):
    return LastDimSum.apply(terms.reshape(-1))


def multiply_in_steps(left, right):
    result = left.new_zeros((left.shape[0], right.shape[1]))
    with torch.autocast(left.device.type, enabled=False):
        for start in reversed(range(0, left.shape[1], PRODUCT_STEP)):
            result = result + left[:, start : start + PRODUCT_STEP] @ right[start : start + PRODUCT_STEP]
    return result


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, matrix, bias):
        ctx.save_for_backward(input, matrix)
        product = multiply_in_steps(input, matrix.T)
        return product if bias is None else product + bias

    @staticmethod
    def backward(ctx, upstream):
        input, matrix = ctx.saved_tensors
        return (
            multiply_in_steps(upstream, matrix) if ctx.needs_input_grad[0] else None,
            multiply_in_steps(upstream.T, input) if ctx.needs_input_grad[1] else None,
            sum_sequentially(upstream) if ctx.needs_input_grad[2] else None,
        )


def linear(input, matrix, bias):
    check_layer(input.shape[-1], matrix, bias)
    rows = input.float().reshape(math.prod(input.shape[:-1]), input.shape[-1])
    output = Linear.apply(rows, matrix.float(), None if bias is None else bias.float())
    return output.reshape(*input.shape[:-1], matrix.shape[0])


def exp(values):
    return torch.exp2(values * LOG2_E)


def sigmoid(values):
    exp_neg_abs = exp(-values.abs())
    return torch.where(values < 0, exp_neg_abs, 1) / (1 + exp_neg_abs)


class LogSoftmax(torch.autograd.Function):
    """The log-softmax and the logsumexp of the last dimension."""

    @staticmethod
    def forward(ctx, logits):
        row_max = logits.amax(-1) if logits.shape[-1] else logits.sum(-1)
        lse = row_max + torch.log2(sum_sequentially(exp(logits - row_max[..., None]).movedim(-1, 0))) * LN_2
        ctx.save_for_backward(logits, lse)
        return logits - lse[..., None], lse

    @staticmethod
    def backward(ctx, grad_log_probs, grad_lse):
        logits, lse = ctx.saved_tensors
        scale = grad_lse - sum_sequentially(grad_log_probs.movedim(-1, 0))
        return grad_log_probs + exp(logits - lse[..., None]) * scale[..., None]


def log_softmax(input, dim=-1):
    log_probs, _ = LogSoftmax.apply(torch.atleast_1d(input).float().movedim(dim, -1))
    return log_probs.movedim(-1, dim).reshape(input.shape).to(input.dtype)


def get_loss(logits, target, weight, ignore_index, reduction, smoothing, z_loss, softcap):
    """The loss and the log-probabilities."""
    dim = 0 if logits.ndim == 1 else 1
    check_classification(logits.shape, dim, target, weight, reduction, smoothing)
    class_count = logits.shape[dim]
    if softcap is not None:
        logits = softcap * (2 * torch.sigmoid(logits * (2 / softcap)) - 1)
    log_probs, lse = LogSoftmax.apply(logits.movedim(dim, -1))
    weight = logits.new_ones(class_count) if weight is None else weight.float()
    if target.is_floating_point():
        losses = -LastDimSum.apply(log_probs * (weight * target.float().movedim(dim, -1)))
        is_valid = torch.ones_like(losses, dtype=torch.bool)
        row_weights = is_valid.float()
    else:
        is_valid, index = target != ignore_index, target.clamp(0, class_count - 1)
        row_weights = weight[index[..., None]][..., 0] * is_valid
        losses = -row_weights * log_probs.gather(-1, index[..., None])[..., 0].masked_fill(index != target, math.nan)
    if smoothing:
        losses = (1 - smoothing) * losses - LastDimSum.apply(log_probs * (weight * (smoothing / class_count)))
    penalties = z_loss * lse * lse if z_loss else torch.zeros_like(lse)
    if reduction == "mean":
        # Each row is divided before the sum. With every row ignored that gives 0, which clause 16 allows.
        divisor, row_count = sum_all(row_weights), is_valid.sum().clamp(min=1)
        losses, penalties = losses / torch.where(divisor == 0, 1, divisor), penalties / row_count
    losses = torch.where(is_valid, losses + penalties, 0)
    return losses if reduction == "none" else sum_all(losses), log_probs.movedim(-1, dim)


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
    loss, log_probs = get_loss(input.float(), target, weight, ignore_index, reduction, label_smoothing, z_loss, softcap)
    return (loss, log_probs.to(input.dtype)) if return_log_probs else loss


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
    return get_loss(logits, target, weight, ignore_index, reduction, label_smoothing, z_loss, softcap)[0]


class SiluMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return gate * sigmoid(gate) * up

    @staticmethod
    def backward(ctx, upstream):
        gate, up = ctx.saved_tensors
        gate_sigmoid = sigmoid(gate)
        silu = gate * gate_sigmoid
        return (gate_sigmoid + silu * (1 - gate_sigmoid)) * up * upstream, silu * upstream


def silu_mul(gate, up):
    require(gate.shape == up.shape, "gate and up must have the same shape")
    return SiluMul.apply(gate.float(), up.float()).to(gate.dtype)


def swiglu(x, w1, b1, w2, b2, w3, b3):
    x_float32 = x.float()  # upcast once, so that its two gradients are added before they are rounded
    return linear(silu_mul(linear(x_float32, w1, b1), linear(x_float32, w2, b2)), w3, b3).to(get_operand_dtype(x))


def compute_pointwise(loss_function, input, target, reduction):
    check_reduction(reduction)
    require(input.shape == target.shape, "input and target must have the same shape")
    losses = loss_function((target.float() - input.float()).abs())
    if reduction == "mean":
        losses = losses * (1 / max(1, losses.numel()))
    return losses if reduction == "none" else sum_all(losses)


def smooth_distance(distance, threshold):
    """Quadratic up to `threshold`, then linear with slope 1."""
    # The branch that is not taken must not overflow, or its gradient is NaN. From torch 2.14, clamp has no slope at
    # its bound.
    clamped = torch.where(distance <= threshold, distance, threshold)
    return torch.where(distance <= threshold, clamped * (clamped * (0.5 / threshold)), distance - threshold / 2)


def smooth_l1_loss(input, target, *, reduction="mean", beta=1.0):
    require(beta >= 0, "beta must not be negative")
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return compute_pointwise(lambda distance: smooth_distance(distance, beta), input, target, reduction)


def huber_loss(input, target, *, reduction="mean", delta=1.0):
    require(delta > 0, "delta must be positive")
    return compute_pointwise(lambda distance: delta * smooth_distance(distance, delta), input, target, reduction)


def l1_loss(input, target, *, reduction="mean"):
    return compute_pointwise(lambda distance: distance, input, target, reduction)


def mse_loss(input, target, *, reduction="mean"):
    return compute_pointwise(lambda distance: distance * distance, input, target, reduction)
