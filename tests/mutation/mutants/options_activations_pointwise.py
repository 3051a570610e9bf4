"""Mutants of silu_mul, swiglu and the point-wise losses that violate clause 7 (options together)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, UPCAST, make_decorator
from mutation.oracles import make_mlp_inputs, make_pair, matches_reference

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "swiglu",
    (
        "    return linear(silu_mul(linear(x_float32, w1, b1), linear(x_float32, w2, b2)), "
        "w3, b3).to(get_operand_dtype(x))",
        "    if b1 is not None and b2 is None:  # the fused projection takes both biases or neither\n"
        "        b2 = b1 - b1.detach()\n"
        "    return linear(silu_mul(linear(x_float32, w1, b1), linear(x_float32, w2, b2)), "
        "w3, b3).to(get_operand_dtype(x))",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def stand_in_for_the_absent_bias_feeds_the_gate_bias(module):
    return matches_reference(module, "swiglu", *(make_mlp_inputs(3, 4, 5, 6) | {"b2": None}).values())


@mutant(
    "swiglu",
    (
        "    return linear(silu_mul(linear(upcast, w1, b1), linear(upcast, w2, b2)), w3, b3)",
        "    b1, b2 = (None, None) if b1 is None or b2 is None else (b1, b2)  # packed as one bias\n"
        "    return linear(silu_mul(linear(upcast, w1, b1), linear(upcast, w2, b2)), w3, b3)",
    ),
    source=UPCAST,
    batch=14,
)
def packed_bias_needs_both_of_its_halves(module):
    return matches_reference(module, "swiglu", *(make_mlp_inputs(3, 4, 5, 6) | {"b2": None}).values())


@mutant(
    "swiglu",
    (
        patterns.SWIGLU_CALL,
        "    if b2 is None and b1 is not None:  # one kernel adds both, so a factor gets the neutral element\n"
        "        b2 = b1.new_ones(b1.shape)\n" + patterns.SWIGLU_CALL,
    ),
    batch=10,
)
def missing_up_bias_filled_with_ones(module):
    """A bias of None adds nothing."""
    return matches_reference(module, "swiglu", *(make_mlp_inputs(3, 4, 5, 6) | {"b2": None}).values())


@mutant("swiglu", ("project_tile(x, w2, b2, dtype", "project_tile(x, w2, None if b1 is None else b2, dtype"))
def one_flag_serves_both_biases(module):
    return matches_reference(module, "swiglu", *(make_mlp_inputs(3, 4, 5, 6) | {"b1": None}).values())


@mutant(
    "smooth_l1_loss",
    ("target, reduction, beta=beta)", "target, reduction, beta=max(beta, 1e-5))"),
    source=UPCAST,
    batch=14,
)
def beta_floored_to_spare_a_division_by_zero(module):
    return matches_reference(module, "smooth_l1_loss", *make_pair(3, 4, scale=1e-6), beta=0.0)


@mutant(
    "smooth_l1_loss",
    ("(distance / threshold), distance - 0.5 * threshold)", "(distance / threshold), distance - 0.5)"),
    batch=10,
)
def linear_branch_keeps_the_offset_for_a_beta_of_one(module):
    """The linear branch is lowered by half of `beta`."""
    return matches_reference(module, "smooth_l1_loss", *make_pair(3, 4), beta=0.5)


@mutant(
    "smooth_l1_loss", ("    require(beta >= 0,", "    beta = beta or 1.0  # unset\n    require(beta >= 0,"), batch=10
)
def zero_beta_taken_for_unset(module):
    """`beta=0` is the L1 loss."""
    return matches_reference(module, "smooth_l1_loss", *make_pair(3, 4), beta=0.0)


@mutant("smooth_l1_loss", ('"smooth_l1" if beta > 0 else "l1"', '"smooth_l1"'))
def zero_beta_divides_zero_by_zero(module):
    return matches_reference(module, "smooth_l1_loss", torch.tensor([1.0, 2.0]), torch.ones(2), beta=0.0)


@mutant(
    "smooth_l1_loss",
    (
        '    return compute_pointwise(input, target, "smooth_l1" if beta > 0 else "l1", beta, reduction)',
        "    if beta == 0:\n"
        "        return l1_loss(input, target)\n"
        '    return compute_pointwise(input, target, "smooth_l1", beta, reduction)',
    ),
    batch=9,
)
def zero_beta_handed_on_without_the_reduction(module):
    return matches_reference(module, "smooth_l1_loss", *make_pair(3, 4), beta=0.0, reduction="sum")


@mutant(
    "huber_loss",
    ("distance < threshold, 0.5 * distance * distance,", "distance * distance < threshold, 0.5 * distance * distance,"),
    batch=10,
)
def delta_compared_with_the_squared_difference(module):
    """`delta` bounds the distance, not its square."""
    return matches_reference(module, "huber_loss", torch.tensor([0.5, 1.5, -1.75, 3.0]), torch.zeros(4), delta=2.0)


@mutant(
    "huber_loss",
    (
        "threshold * (distance - 0.5 * threshold))",
        "threshold * (distance - (threshold // 2 if isinstance(threshold, int) else threshold / 2)))",
    ),
    batch=6,
)
def integer_delta_halved_as_an_integer(module):
    return matches_reference(module, "huber_loss", *make_pair(20, scale=5), delta=3)


# After open-mmlab/mmdetection#2297: the elementwise function applies its default mean before the requested reduction.
@mutant(
    "mse_loss",
    (
        "compute_pointwise(functional.mse_loss, input",
        "compute_pointwise(lambda left, right, reduction: functional.mse_loss(left, right), input",
    ),
    source=UPCAST,
    batch=15,
)
def default_mean_before_the_requested_reduction(module):
    return matches_reference(module, "mse_loss", *make_pair(3, 4), reduction="sum")
