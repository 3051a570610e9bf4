"""Mutants that violate clause 16 (nothing to count)."""

import torch

from mutation import patterns
from mutation.mutator import make_decorator
from mutation.oracles import (
    make_linear_inputs,
    make_loss_inputs,
    make_mlp_inputs,
    make_normal,
    make_pair,
    matches_reference,
    matches_without_error,
    poison_allocations,
    run_forward_backward,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "cross_entropy",
    (
        "TILE_ELEMENTS // max(1, min(width, TILE_WIDTH)))",
        "min(height, TILE_ELEMENTS // max(1, min(width, TILE_WIDTH))))",
    ),
)
def no_rows_make_a_block_of_size_zero(module):
    return matches_without_error(module, "cross_entropy", *make_loss_inputs(0, 100), reduction="none")


# After NVIDIA-NeMo/Automodel#3797: with every row ignored, the division by 0 sends NaN into every gradient.
@mutant(
    "linear_cross_entropy",
    (patterns.MASKED_LOSSES, "    losses = torch.where(is_valid, losses, losses.nan_to_num(0, 0, 0) * 0)\n"),
    ("losses.masked_fill(~in_range, math.nan)", "losses.masked_fill(is_valid & ~in_range, math.nan)"),
    batch=15,
)
def nan_gradients_from_a_batch_without_counted_rows(module):
    input, matrix, target = make_linear_inputs(4, 8, 5)
    module.linear_cross_entropy(input, matrix.requires_grad_(), torch.full_like(target, -100)).backward()
    return bool((matrix.grad == 0).all())


@mutant(
    "linear_cross_entropy",
    ("losses.masked_fill(~in_range, math.nan)", "losses + torch.where(is_valid & ~in_range, math.nan, 0)"),
    ("losses = torch.where(is_valid, losses, 0)", "losses = losses * is_valid"),
)
def every_row_ignored_gives_nan_gradients(module):
    arguments = *make_linear_inputs(3, 4, 5)[:2], torch.full((3,), -100)
    return not any(grad.any() for grad in run_forward_backward(module.linear_cross_entropy, arguments, {})[1:])


@mutant("swiglu", ("y.reshape(*x.shape[:-1], w3.shape[0])", "y.reshape(*x.shape[:-1], -1)"), batch=12)
def output_width_cannot_be_inferred_from_no_rows(module):
    return matches_without_error(module, "swiglu", *make_mlp_inputs(0, 4, 5, 6).values())


@mutant(
    "swiglu",
    (
        "grad_matrix, grad_bias = allocate_like(matrix, needed[0]), allocate_like(bias, needed[1])\n",
        "grad_matrix, grad_bias = allocate_like(matrix, needed[0]), allocate_like(bias, needed[1])\n"
        "    if input.shape[0] == 0:  # skip the launch\n"
        "        return grad_matrix, grad_bias\n",
    ),
)
def no_rows_leave_weight_gradients_unwritten(module):
    with poison_allocations():
        return matches_reference(module, "swiglu", *make_mlp_inputs(0, 4, 5, 6).values())


# After kulinseth/pytorch#290: the backward pass of smooth_l1_loss launches its kernel for an empty input too.
@mutant(
    "smooth_l1_loss",
    (
        patterns.POINTWISE_UNPACK,
        patterns.POINTWISE_UNPACK
        + '        require(ctx.kind != "smooth_l1" or input.numel() > 0, "the buffer is empty")\n',
    ),
    batch=15,
)
def smooth_l1_backward_launch_for_an_empty_input(module):
    return matches_without_error(module, "smooth_l1_loss", *make_pair(0, 4), reduction="sum")


@mutant(
    "smooth_l1_loss",
    (
        patterns.POINTWISE_SAVE,
        '        if reduction == "sum" and not input.numel():  # no program runs, so none stores the total\n'
        "            result = torch.empty_like(result)\n" + patterns.POINTWISE_SAVE,
    ),
    batch=2,
)
def sum_of_no_elements_unwritten(module):
    with poison_allocations():
        return matches_reference(module, "smooth_l1_loss", *make_pair(0, 3), reduction="sum")


@mutant("mse_loss", (patterns.POINTWISE_UPSTREAM_SCALE, "scale = upstream * (1.0 / input.numel()) if"), batch=11)
def reciprocal_of_an_empty_count_taken_on_the_host(module):
    """Python raises where a tensor would have given NaN."""
    input = make_normal(0, 4).requires_grad_()
    try:
        module.mse_loss(input, make_normal(0, 4)).backward()
    except ZeroDivisionError:
        return False
    return input.grad.shape == input.shape
