"""Mutants of the built-in Triton kernels: the element-wise kernel, its operators, and their link to autograd."""

import torch

from mutation.mutator import make_decorator
from mutation.oracles import (
    compile_operator,
    is_backward_repeatable,
    make_linear_inputs,
    make_mlp_inputs,
    make_normal,
    make_pair,
    matches_reference,
    matches_without_error,
    measure_memory,
)

MUTANTS = []
in_elementwise = make_decorator(MUTANTS, "kernels/launch/elementwise.py")
in_operation = make_decorator(MUTANTS, "kernels/launch/operation.py")
in_swiglu = make_decorator(MUTANTS, "kernels/swiglu.py")


def matches_within_bounds(module, operator, *arguments, **options):
    """The interpreter stops an out-of-bounds access with an IndexError, which Triton wraps in errors of its own."""
    try:
        return matches_reference(module, operator, *arguments, **options)
    except Exception as error:
        cause = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if not isinstance(cause, IndexError):
            raise
        return False


@in_elementwise("silu_mul", ("all(column == 1 and row", "all(column <= 1 and row"), batch=3)
def column_stride_of_zero_passes_for_vector_loads(module):
    up = make_normal(65, 8, seed=1)[:64, :1].expand(64, 64)
    return matches_within_bounds(module, "silu_mul", make_normal(64, 64), up)


@in_elementwise(
    "silu_mul", ("(start + TILE_SIZE <= element_count)", "(start + TILE_SIZE - VECTOR_LENGTH < element_count)"), batch=3
)
def tile_taken_for_full_once_its_last_vector_starts(module):
    return matches_within_bounds(module, "silu_mul", *make_pair(4093))


@in_elementwise(
    "mse_loss", ("        is_vectorized &= column_count == count or column_count % vector_length == 0\n", ""), batch=3
)
def vectors_run_past_the_ends_of_padded_rows(module):
    input, target = make_pair(350, 16)
    input[:, 12:] = 10
    return matches_reference(module, "mse_loss", input[:, :12], target[:, :12])


@in_elementwise(
    "l1_loss",
    ("(rows * strides.row + columns)[:, None]", "(rows * strides.row + columns).to(tl.int32)[:, None]"),
    batch=3,
)
def offsets_of_vector_loads_narrowed_to_32_bits(module):
    input, target = make_pair(3, 4096, dtype=torch.bfloat16)
    large_stride_input = torch.empty_strided(input.shape, (2**30 + 8, 1), dtype=input.dtype).copy_(input)
    return matches_within_bounds(module, "l1_loss", large_stride_input, target)


@in_elementwise(
    "huber_loss",
    (
        "column_count, strides, is_vectorized = count, ",
        "upstream, column_count, strides, is_vectorized = None, count, ",
    ),
    batch=3,
)
def copying_path_forgets_the_upstream(module):
    input, target = make_pair(3, 5, 7)
    return matches_reference(module, "huber_loss", input[:, :4, :6], target[:, :4, :6], upstream=3.0)


@in_elementwise(
    "smooth_l1_loss",
    ("[*inputs, *present_outputs[:1]]", "[*inputs, *(output for output in outputs[:1] if output is not None)]"),
    batch=3,
)
def output_layout_unknown_when_the_first_input_is_frozen(module):
    return matches_reference(module, "smooth_l1_loss", make_normal(4, 5), make_normal(5, 4, seed=1).T, frozen=[0])


@in_elementwise("smooth_l1_loss", ("total.new_empty(tile_count,", "total.new_empty(count,"), marker="memory", batch=3)
def partial_sums_sized_by_elements(module):
    input, target = make_pair(128, 256)
    return measure_memory(lambda: module.smooth_l1_loss(input, target)).peak_bytes < input.nbytes / 2


@in_swiglu(
    "swiglu",
    (
        "is not None:\n            launch_elementwise(compute_silu_mul, (gate, up),",
        "is not None:\n            launch_elementwise(compute_silu_mul, (up, gate),",
    ),
    batch=3,
)
def gate_and_up_swapped_when_only_the_last_layer_trains(module):
    return matches_reference(module, "swiglu", *make_mlp_inputs(3, 4, 6, 5).values(), frozen=range(5))


@in_swiglu("swiglu", ("(torch.empty_like(up) if needs_gate", "(up if needs_gate"), batch=3)
def gradient_takes_the_place_of_the_saved_projection(module):
    x, *parameters = make_mlp_inputs(3, 4, 6, 5).values()
    return is_backward_repeatable(module.swiglu(x.requires_grad_(), *parameters), x)


@in_operation("linear_cross_entropy", ("            ctx.is_cache_consumed = True\n", ""), batch=3)
def overwritten_logits_handed_to_the_second_backward(module):
    input, matrix, target = make_linear_inputs(4, 6, 5)
    return is_backward_repeatable(module.linear_cross_entropy(input.requires_grad_(), matrix, target), input)


@in_operation(
    "silu_mul",
    (
        "(next(gradients) if is_needed else None for is_needed in needs_input_grad)",
        "(next(gradients, None) for _ in needs_input_grad)",
    ),
    marker="compile",
    batch=3,
)
def traced_gradients_move_up_past_a_frozen_input(module):
    return matches_without_error(compile_operator(module, "silu_mul"), "silu_mul", *make_pair(3, 4), frozen=[0])
