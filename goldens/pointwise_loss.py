"""The point-wise losses. Each is quadratic in the difference below a threshold, and linear above it."""

import math

from array_api_compat import array_namespace

from .precision import EXACT, Array, Batch, BoundedValue, Precision, Upstream, get_total_count


def _compute_loss(
    input: Array,
    target: Array,
    threshold: float,
    curvature: float,
    slope: float,
    *,
    reduction: str = "mean",
    upstream: Upstream = None,
    precision: Precision = EXACT,
    batch: Batch | None = None,
) -> dict[str, BoundedValue]:
    xp, rounding, rtol = array_namespace(input), precision.intermediate, precision.intermediate.rtol
    element_count = get_total_count(math.prod(input.shape), input, batch)
    mean_factor = 1 / element_count if reduction == "mean" and element_count else 1.0
    difference = input - target
    distance = abs(difference)
    distance_error = (rtol + precision.arithmetic) * distance + precision.underflow
    clipped = distance.clip(max=threshold)  # the part of the distance below the threshold
    losses = 0.5 * curvature * clipped**2 + xp.where(distance > clipped, slope * (distance - clipped), 0.0)
    derivative = xp.sign(difference) * xp.where(distance < threshold, curvature * clipped, slope)
    maybe_quadratic = distance - distance_error < threshold  # rounding can move a distance across the threshold

    square_error = rounding(clipped**2) if threshold < math.inf else 0.0  # in mse, the square is the loss itself
    error = abs(derivative) * distance_error + maybe_quadratic * curvature * (square_error + precision.underflow)
    error = error + rounding(losses) + precision.arithmetic * losses + precision.underflow
    if reduction == "none":
        results = {"loss": BoundedValue(losses, error)}
    elif reduction == "mean" and not element_count:
        results = {"loss": BoundedValue(xp.sum(losses) * xp.nan, xp.sum(error), allow_zero=True)}
    else:
        total = mean_factor * xp.sum(losses)
        total_rtol = precision.get_sum_rtol(element_count) + (reduction == "mean") * rtol
        results = {"loss": BoundedValue(total, mean_factor * xp.sum(error) + total_rtol * total)}

    if upstream:
        # Only scaled values may underflow: a gradient must not be rounded before the loss scale is applied.
        scale = mean_factor * upstream["loss"]
        gradient = scale * derivative
        error = rounding(scale) * abs(derivative) + rounding(gradient) + (rtol + precision.arithmetic) * abs(gradient)
        error = error + maybe_quadratic * curvature * (
            abs(scale) * distance_error + rounding(scale * clipped) + precision.underflow
        )
        error = error + precision.underflow * (1 + abs(upstream["loss"]))
        results |= {"grad_input": BoundedValue(gradient, error), "grad_target": BoundedValue(-gradient, error)}
    return results


def smooth_l1_loss(input: Array, target: Array, *, beta: float = 1.0, **keywords: Array) -> dict[str, BoundedValue]:
    return _compute_loss(input, target, beta, 1 / beta if beta else 0.0, 1.0, **keywords)


def huber_loss(input: Array, target: Array, *, delta: float = 1.0, **keywords: Array) -> dict[str, BoundedValue]:
    return _compute_loss(input, target, delta, 1.0, delta, **keywords)


def l1_loss(input: Array, target: Array, **keywords: Array) -> dict[str, BoundedValue]:
    return _compute_loss(input, target, 0.0, 0.0, 1.0, **keywords)


def mse_loss(input: Array, target: Array, **keywords: Array) -> dict[str, BoundedValue]:
    return _compute_loss(input, target, math.inf, 2.0, 0.0, **keywords)
