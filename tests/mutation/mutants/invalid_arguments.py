"""Mutants that violate clauses 23 and 24 (invalid arguments, targets out of range)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, UPCAST, make_decorator
from mutation.oracles import (
    make_class_weights,
    make_labels,
    make_linear_inputs,
    make_loss_inputs,
    make_normal,
    make_pair,
    raises_error,
    raises_or_returns_nan,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


# Clause 23: bad arguments refused


@mutant("cross_entropy", ("weight.shape == (shape[dim],)", "weight.numel() >= shape[dim]"))
def surplus_class_weights_accepted(module):
    return raises_error(module.cross_entropy, *make_loss_inputs(2, 5), weight=make_class_weights(6))


@mutant(
    "cross_entropy", ("require(target.shape == expected,", "require(target.numel() == math.prod(expected),"), batch=4
)
def targets_checked_by_their_count_alone(module):
    return raises_error(module.cross_entropy, make_normal(2, 5, 3), make_labels(6, 5).reshape(3, 2))


@mutant(
    "linear_cross_entropy",
    ("1, target, weight, reduction, label_smoothing)", "1, target, weight, reduction, z_loss)"),
    batch=9,
)
def z_loss_checked_in_place_of_the_smoothing(module):
    return raises_error(module.linear_cross_entropy, *make_linear_inputs(4, 6, 5), label_smoothing=1.5)


@mutant("linear_cross_entropy", ("matrix.shape[1] == width", "matrix.shape[1] >= width"))
def matrix_wider_than_its_input_accepted(module):
    return raises_error(module.linear_cross_entropy, make_normal(2, 4), make_normal(5, 6), make_labels(2, 5))


@mutant(
    "linear_cross_entropy",
    (
        patterns.LINEAR_CLASS_COUNT,
        patterns.LINEAR_CLASS_COUNT + "    target = target[: len(input)]  # each chunk slices its own\n",
    ),
    batch=6,
)
def surplus_targets_accepted(module):
    return raises_error(module.linear_cross_entropy, *make_linear_inputs(3, 4, 5)[:2], make_labels(4, 5))


@mutant("silu_mul", ("require(gate.shape == up.shape,", "require(gate.shape[-1:] == up.shape[-1:],"), batch=12)
def gate_and_up_compared_by_their_width_alone(module):
    """Once the work is split into blocks, the extra rows of up are never read."""
    return raises_error(module.silu_mul, make_normal(130, 512), make_normal(140, 512))


@mutant("swiglu", ("require(w1.shape == w2.shape,", "require(w1.shape[0] <= w2.shape[0],"), batch=4)
def up_matrix_taller_than_the_gates_accepted(module):
    return raises_error(
        module.swiglu, make_normal(3, 4), make_normal(5, 4), None, make_normal(7, 4), None, make_normal(6, 5), None
    )


@mutant(
    "swiglu",
    ("    check_layer(w1.shape[0], w3, b3)\n", "    require(w3.shape[1] >= w1.shape[0], 'w3 has too few columns')\n"),
    batch=5,
)
def output_matrix_wider_than_the_hidden_layer_accepted(module):
    return raises_error(module.swiglu, *make_pair(5, 4), None, make_normal(5, 4), None, make_normal(6, 7), None)


@mutant(
    "smooth_l1_loss",
    (
        '    require(input.shape == target.shape, "input and target must have the same shape")\n',
        '    require(input.numel() == target.numel(), "input and target must have the same numel")\n'
        "    target = target.reshape(input.shape)\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def target_of_another_shape_reshaped_to_fit(module):
    return raises_error(module.smooth_l1_loss, make_normal(3, 4), make_normal(4, 3))


@mutant(
    "smooth_l1_loss",
    (
        'require(input.shape == target.shape, "input and target must have the same shape")',
        'require(input.numel() == target.numel(), "input and target must have the same shape")\n'
        "    target = target.reshape(input.shape)",
    ),
    source=UPCAST,
    batch=14,
)
def target_of_another_shape_is_reshaped_to_fit(module):
    return raises_error(module.smooth_l1_loss, make_normal(3, 4), make_normal(4, 3))


@mutant(
    "smooth_l1_loss",
    (patterns.CONSTANTS, patterns.CONSTANTS + "BUILT_KEYS = set()\n"),
    (
        '    require(beta >= 0, "beta must not be negative")\n',
        "    if torch.compiler.is_compiling() or (input.dtype, reduction) not in BUILT_KEYS:\n"
        '        require(beta >= 0, "beta must not be negative")\n'
        "    if not torch.compiler.is_compiling():\n"
        "        BUILT_KEYS.add((input.dtype, reduction))\n",
    ),
    batch=2,
)
def beta_checked_only_when_a_kernel_is_first_built(module):
    module.smooth_l1_loss(*make_pair(3))
    return raises_error(module.smooth_l1_loss, *make_pair(3), beta=-1.0)


@mutant("huber_loss", ("require(delta > 0,", "require(delta != 0,"), batch=12)
def delta_refused_only_at_zero(module):
    return raises_error(module.huber_loss, *make_pair(3, 4), delta=-1.0)


@mutant("huber_loss", ("require(reduction in (", "require(reduction.lower() in ("), batch=12)
def reduction_lowercased_for_the_check_alone(module):
    """ "Mean" passes the check and then gives the sum."""
    return raises_error(module.huber_loss, *make_pair(3, 4), reduction="Mean")


@mutant("huber_loss", ("require(delta > 0,", "require(delta >= 0,"))
def zero_delta_accepted(module):
    return raises_error(module.huber_loss, *make_pair(3), delta=0.0)


@mutant("huber_loss", ("require(delta > 0,", 'require(reduction == "none" or delta > 0,'), batch=6)
def delta_checked_only_on_the_reducing_path(module):
    return raises_error(module.huber_loss, *make_pair(3), reduction="none", delta=-1.0)


@mutant(
    "l1_loss",
    (
        '    require(input.shape == target.shape, "input and target must have the same shape")\n',
        '    require(input.numel() == target.numel(), "input and target must have the same numel")\n'
        "    target = target.reshape(input.shape)\n",
    ),
    batch=10,
)
def target_reshaped_like_the_input(module):
    """These shapes neither match nor broadcast."""
    return raises_error(module.l1_loss, make_normal(3, 4), make_normal(4, 3))


@mutant("l1_loss", ("    check_reduction(reduction)\n    require(input.shape", "    require(input.shape"))
def unknown_reduction_taken_for_sum(module):
    return raises_error(module.l1_loss, *make_pair(3), reduction="average")


# Clause 24: target out of range


@mutant(
    "cross_entropy",
    (
        "in_range = (target >= 0) & (target < class_count)",
        "is_valid = is_valid & (target != -100)\n        in_range = (target >= 0) & (target < class_count)",
    ),
    batch=11,
)
def default_ignore_index_still_masked_beside_the_callers(module):
    """With another ignore_index, -100 is a target out of range."""
    target = torch.tensor([1, -100, 0])
    return raises_or_returns_nan(module.cross_entropy, make_normal(3, 5), target, ignore_index=-1)


@mutant(
    "cross_entropy",
    (
        "        is_valid, index = target != ignore_index, target.clamp(0, class_count - 1)\n",
        "        target = target.int().long()  # the kernel indexes in 32 bits\n"
        "        is_valid, index = target != ignore_index, target.clamp(0, class_count - 1)\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def target_narrowed_before_its_range_is_checked(module):
    return raises_or_returns_nan(module.cross_entropy, make_normal(3, 5), torch.tensor([1, 2**32 + 2, 0]))


@mutant(
    "cross_entropy",
    ("losses.masked_fill(index != target, math.nan)", "losses.masked_fill(index < target, math.nan)"),
    source=UPCAST,
    batch=14,
)
def stray_target_below_zero_counts_as_the_first_class(module):
    return raises_or_returns_nan(module.cross_entropy, make_normal(3, 5), torch.tensor([2, -1, 4]))


@mutant("cross_entropy", ("(target >= 0) & (target < class_count)", "(target >= 0) & (target <= class_count)"))
def target_equal_to_class_count_accepted(module):
    return raises_or_returns_nan(module.cross_entropy, make_normal(2, 5), torch.tensor([1, 5]))


@mutant("cross_entropy", ("else target.reshape(-1)", "else target.reshape(-1).int()"))
def targets_narrowed_before_the_range_check(module):
    return raises_or_returns_nan(module.cross_entropy, make_normal(2, 5), torch.tensor([1, 2**32 + 1]))


@mutant(
    "cross_entropy",
    (
        "        in_range = (target >= 0)",
        "        if weight is not None:\n"
        "            target = target.clamp(0, class_count - 1)  # safe to gather with\n"
        "        in_range = (target >= 0)",
    ),
    batch=5,
)
def targets_clamped_for_class_weights_before_the_range_check(module):
    return raises_or_returns_nan(module.cross_entropy, make_normal(2, 5), torch.tensor([1, 7]), make_class_weights(5))


@mutant("linear_cross_entropy", ("masked_fill(~in_range, math.nan)", "masked_fill(~in_range, math.inf)"), batch=12)
def target_out_of_range_gives_an_infinite_loss(module):
    """The contract requires an error or NaN."""
    input, matrix, _ = make_linear_inputs(3, 4, 5)
    return raises_or_returns_nan(module.linear_cross_entropy, input, matrix, torch.tensor([0, 7, 2]))


@mutant(
    "linear_cross_entropy", ("class_count = linear_weight.shape[0]", "class_count = max(linear_weight.shape)"), batch=12
)
def range_of_targets_taken_from_the_longer_side_of_the_matrix(module):
    """It needs fewer classes than hidden features."""
    input, matrix, _ = make_linear_inputs(3, 8, 5)
    return raises_or_returns_nan(module.linear_cross_entropy, input, matrix, torch.tensor([0, 6, 2]))


@mutant("linear_cross_entropy", (patterns.VALID_ROWS, "is_valid = (target != ignore_index) & (target >= 0)"))
def every_negative_target_ignored(module):
    return raises_or_returns_nan(module.linear_cross_entropy, *make_linear_inputs(2, 4, 5)[:2], torch.tensor([1, -1]))
