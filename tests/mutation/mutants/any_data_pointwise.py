"""Mutants of the point-wise losses that violate clause 5 (any data)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, UPCAST, make_decorator
from mutation.oracles import make_normal, make_pair, matches_reference

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "smooth_l1_loss",
    ("    if beta == 0:\n", "    if beta < 1e-5:  # too small to divide by\n"),
    source=SEQUENTIAL,
    batch=13,
)
def narrow_corner_taken_for_none(module):
    return matches_reference(module, "smooth_l1_loss", *make_pair(3, 4, scale=1e-6), beta=5e-6)


@mutant(
    "smooth_l1_loss",
    (
        "            slope = compute_slopes(ctx.kind, load_difference(input, target, block), ctx.threshold)\n",
        '            if ctx.kind == "smooth_l1":  # multiply-adds in place of a division\n'
        "                inverse = 1 / ctx.threshold\n"
        "                slope = (input[block].float() * inverse - target[block].float() * inverse).clamp(-1, 1)\n"
        "            else:\n"
        "                slope = compute_slopes(ctx.kind, load_difference(input, target, block), ctx.threshold)\n",
    ),
    batch=8,
)
def operands_scaled_by_beta_before_they_cancel(module):
    return matches_reference(module, "smooth_l1_loss", *make_pair(8, 8, scale=0.2, shift=30000.0), beta=0.3)


@mutant(
    "smooth_l1_loss",
    ("return input[block].float() - target[block].float()", "return (input[block] - target[block]).float()"),
    batch=7,
)
def packed_float16_subtraction_overflows_before_widening(module):
    """One difference overflows float16, and the mean does not."""
    input, target = make_pair(4, 8, dtype=torch.float16)
    input[1, 2], target[1, 2] = 40000, -40000
    return matches_reference(module, "smooth_l1_loss", input, target)


@mutant("smooth_l1_loss", (patterns.SMOOTH_L1_SLOPE, "(difference / (threshold + 1e-6)).clamp(-1, 1)"))
def epsilon_added_to_beta(module):
    return matches_reference(module, "smooth_l1_loss", *make_pair(20, scale=1e-4), beta=1e-4)


@mutant(
    "smooth_l1_loss",
    (
        "torch.where(distance < threshold, 0.5 * distance * (distance / threshold), distance - 0.5 * threshold)",
        "(distance < threshold) * (0.5 * distance.square() / threshold) + (distance >= threshold) * "
        "(distance - 0.5 * threshold)",
    ),
)
def branch_not_taken_overflows(module):
    return matches_reference(module, "smooth_l1_loss", torch.tensor([1e25, 0.5]), torch.zeros(2))


@mutant("smooth_l1_loss", ('"smooth_l1" if beta > 0 else', '"smooth_l1" if beta >= 1e-5 else'), batch=5)
def small_beta_taken_for_zero(module):
    return matches_reference(module, "smooth_l1_loss", *make_pair(20, scale=1e-6), beta=1e-6)


@mutant(
    "huber_loss",
    (
        "lambda distance: delta * smooth_distance(distance, delta)",
        "lambda distance: 0.5 * (distance.square() - (distance - delta).relu().square())",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def outliers_taken_as_a_difference_of_squares(module):
    return matches_reference(module, "huber_loss", *make_pair(3, 4, scale=1e4), delta=0.1, reduction="none")


@mutant(
    "huber_loss",
    (
        patterns.UPCAST_HUBER_RESULT,
        "return delta * compute_pointwise(functional.smooth_l1_loss, input, target, reduction, beta=delta)",
    ),
    source=UPCAST,
    batch=14,
)
def delta_multiplies_a_loss_already_narrowed(module):
    return matches_reference(
        module, "huber_loss", *make_pair(16, 16, dtype=torch.float16, scale=500), delta=0.125, reduction="sum"
    )


@mutant(
    "huber_loss",
    (
        "        return torch.where(distance < threshold, 0.5 * distance * distance, threshold",
        "        inliers = distance < threshold\n"
        "        if difference.numel():  # a block without outliers uses only the quadratic branch\n"
        "            inliers = inliers | (difference.max() < threshold)\n"
        "        return torch.where(inliers, 0.5 * distance * distance, threshold",
    ),
    batch=8,
)
def search_for_outliers_in_a_block_looks_only_upwards(module):
    return matches_reference(module, "huber_loss", make_normal(3, 4), make_normal(3, 4, seed=1, shift=8.0))


@mutant(
    "huber_loss",
    (patterns.HUBER_VALUE, "0.5 * (distance.square() - (distance - threshold).clamp(min=0).square())"),
    batch=2,
)
def huber_as_a_difference_of_squares_cancels(module):
    return matches_reference(module, "huber_loss", *make_pair(20, scale=1e5), reduction="none")


@mutant(
    "l1_loss",
    (
        "            grad = slope * (",
        '            if ctx.kind == "l1":\n'
        "                slope = slope * ~torch.isclose(input[block].float(), target[block].float(), atol=0)\n"
        "            grad = slope * (",
    ),
    batch=5,
)
def nearly_equal_values_taken_for_a_tie(module):
    return matches_reference(module, "l1_loss", torch.tensor([1000.004, 2.0]), torch.tensor([1000.0, 1.0]))


@mutant("l1_loss", ("difference.sign()", "difference / difference.abs().clamp(min=1e-12)"), batch=2)
def sign_by_division_fades_for_tiny_differences(module):
    return matches_reference(module, "l1_loss", *make_pair(20, scale=1e-15))


@mutant("l1_loss", ("distance = difference.abs()", "distance = difference.square().sqrt()"), batch=4)
def distance_as_the_root_of_a_square_overflows(module):
    return matches_reference(module, "l1_loss", *make_pair(20, scale=1e25))


@mutant(
    "mse_loss",
    (
        patterns.POINTWISE_ACCUMULATION,
        "result = result + (values.sum() * 2**24).round() / 2**24  # atomics add integers only",
    ),
    batch=7,
)
def fixed_point_atomics_lose_a_small_total(module):
    return matches_reference(module, "mse_loss", *make_pair(3, 4, scale=1e-5))


@mutant(
    "mse_loss",
    (
        '            if reduction == "none":\n                result[block]',
        '            if kind == "mse":\n'
        "                left, right = input[block].float(), target[block].float()\n"
        "                values = left * left - 2 * left * right + right * right\n"
        '            if reduction == "none":\n'
        "                result[block]",
    ),
)
def expanded_square_cancels(module):
    return matches_reference(module, "mse_loss", *make_pair(20, shift=1000))


@mutant(
    "mse_loss",
    (
        "load_difference(input, target, block), threshold)\n",
        "load_difference(input, target, block), threshold).to(input.dtype)\n",
    ),
    ("result + values.sum()", "result + values.sum(dtype=torch.float32)"),
    batch=9,
)
def cast_for_the_store_hoisted_above_the_reduction(module):
    """One square overflows float16, and the mean does not."""
    input, target = make_pair(8, 8, dtype=torch.float16)
    input[0, 0] = 300
    return matches_reference(module, "mse_loss", input, target)
