"""Each operator's textbook definition, on object arrays of mpmath numbers. They are not stabilized."""

import mpmath
import numpy as np

exp, log, tanh = (np.frompyfunc(function, 1, 1) for function in (mpmath.exp, mpmath.log, mpmath.tanh))


def reduce_losses(losses, reduction, count):
    return {"none": losses, "sum": np.sum(losses), "mean": np.sum(losses) / count}[reduction]


def linear(input, weight, bias):
    return input @ weight.T + (0 if bias is None else bias)


def log_softmax(input, dim):
    powers = np.atleast_1d(exp(input))
    return {"output": log(powers / powers.sum(dim, keepdims=True)).reshape(input.shape)}


def cross_entropy(
    input, target, weight, reduction, label_smoothing, z_loss, softcap, ignore_index=-100, return_log_probs=False
):
    dim, is_dense = min(1, input.ndim - 1), target.dtype == object
    logits = np.moveaxis(input if softcap is None else softcap * tanh(input / softcap), dim, -1)
    row_shape, class_count = logits.shape[:-1], logits.shape[-1]
    weight, smoothing = np.ones(class_count, object) if weight is None else weight, mpmath.mpf(label_smoothing)
    losses, penalties, log_probs = np.zeros(row_shape, object), np.zeros(row_shape, object), np.zeros_like(logits)
    count = total_weight = 0
    for row in np.ndindex(row_shape):
        log_sum = log(exp(logits[row]).sum())
        log_probs[row] = logits[row] - log_sum
        if not is_dense and target[row] == ignore_index:
            continue
        distribution = np.moveaxis(target, dim, -1)[row] if is_dense else np.eye(class_count, dtype=object)[target[row]]
        losses[row] = -(weight * (distribution * (1 - smoothing) + smoothing / class_count) * log_probs[row]).sum()
        penalties[row] = z_loss * log_sum**2
        count, total_weight = count + 1, total_weight + (1 if is_dense else weight[target[row]])
    loss = reduce_losses(losses, reduction, total_weight) + reduce_losses(penalties, reduction, count)
    return {"loss": loss} | ({"log_probs": np.moveaxis(log_probs, -1, dim)} if return_log_probs else {})


def linear_cross_entropy(input, linear_weight, linear_bias, **keywords):
    return cross_entropy(linear(input, linear_weight, linear_bias), **keywords)


def silu_mul(gate, up):
    return {"output": gate / (1 + exp(-gate)) * up}


def swiglu(x, w1, b1, w2, b2, w3, b3):
    return {"output": linear(silu_mul(linear(x, w1, b1), linear(x, w2, b2))["output"], w3, b3)}


def make_pointwise_loss(formula):
    def compute_loss(input, target, reduction, **options):
        losses = np.frompyfunc(lambda distance: formula(distance, **options), 1, 1)(abs(input - target))
        return {"loss": reduce_losses(losses, reduction, input.size)}

    return compute_loss


smooth_l1_loss = make_pointwise_loss(lambda d, beta: d**2 / (2 * beta) if d < beta else d - beta / 2)
huber_loss = make_pointwise_loss(lambda d, delta: d**2 / 2 if d < delta else delta * (d - delta / 2))
l1_loss = make_pointwise_loss(lambda d: d)
mse_loss = make_pointwise_loss(lambda d: d**2)
