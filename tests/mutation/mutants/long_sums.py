"""Mutants that violate clause 6 (long sums)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, make_decorator
from mutation.oracles import (
    REFERENCE,
    is_close,
    make_linear_inputs,
    make_mlp_inputs,
    matches_reference,
    run_forward_backward,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "log_softmax",
    (
        "            exp_sum = exp_sum * (row_max - new_max).exp() + (tile - new_max).exp().sum(1, keepdim=True)\n",
        "            negligible = tile.amax(1, keepdim=True) - row_max < math.log(torch.finfo(torch.float32).eps)\n"
        "            tile_sum = (tile - new_max).exp().sum(1, keepdim=True).masked_fill(negligible, 0)\n"
        "            exp_sum = exp_sum * (row_max - new_max).exp() + tile_sum\n",
    ),
    batch=8,
)
def tiles_of_negligible_terms_skipped_however_many(module):
    logits = torch.zeros(1, 131072)
    logits[0, 0] = 16
    return matches_reference(module, "log_softmax", logits, tolerance=3e-4)


@mutant(
    "log_softmax",
    (
        "            row_max = new_max\n",
        "            row_max = new_max\n"
        "            if like.is_floating_point():\n"
        "                exp_sum = exp_sum.to(like.dtype).float()\n",
    ),
)
def exp_sum_kept_in_the_inputs_dtype(module):
    return matches_reference(module, "log_softmax", torch.zeros(1, 70000, dtype=torch.float16))


@mutant(
    "log_softmax",
    ("sums = make_accumulator(matrix, matrix.shape[0], 1)", "sums = matrix.new_zeros(matrix.shape[0], 1)"),
)
def upstream_sum_kept_in_the_inputs_dtype(module):
    input = torch.zeros(1, 300000, dtype=torch.bfloat16)
    _, grad = run_forward_backward(module.log_softmax, (input,), {}, upstream=1)
    return bool(grad.abs().max() < 0.1)  # 1 - softmax * 300000


@mutant(
    "linear_cross_entropy",
    (
        "tile += matmul(input[rows, depth].to(dtype), matrix[columns, depth].to(dtype).T)",
        "tile = (tile + matmul(input[rows, depth].to(dtype), matrix[columns, depth].to(dtype).T)).to(dtype).float()",
    ),
    batch=11,
)
def logits_accumulated_in_the_operands_dtype(module):
    """The first tile of the depth brings a logit to 4, and each later one adds under half an ulp."""
    input = torch.ones(1, 512 * 33, dtype=torch.bfloat16)
    matrix = torch.zeros(2, 512 * 33, dtype=torch.bfloat16)
    matrix[0, 0], matrix[0, 512:] = 4, 7 * 2**-18
    return matches_reference(module, "linear_cross_entropy", input, matrix, torch.tensor([1]))


@mutant(
    "linear_cross_entropy", ("make_accumulator(input, *matrix[columns].shape)", "torch.zeros_like(matrix[columns])")
)
def weight_gradient_accumulated_in_its_dtype(module):
    input, matrix = torch.ones(50000, 1, dtype=torch.bfloat16), torch.zeros(512, 1, dtype=torch.bfloat16)
    target = torch.zeros(50000, dtype=torch.int64)
    _, grad = run_forward_backward(
        module.linear_cross_entropy, (input, matrix, target), {"reduction": "sum"}, 1, frozen=[0]
    )
    return is_close(grad[0], torch.tensor([-50000 * 511 / 512]), 3e-2)


@mutant(
    "linear_cross_entropy", ("make_accumulator(input, *input[rows].shape)", "torch.zeros_like(input[rows])"), batch=4
)
def input_gradient_accumulated_in_its_dtype(module):
    input, matrix = torch.zeros(1, 1, dtype=torch.bfloat16), torch.ones(2**18, 1, dtype=torch.bfloat16)
    matrix[0] = 2
    _, grad = run_forward_backward(
        module.linear_cross_entropy, (input, matrix, torch.tensor([0])), {}, upstream=1, frozen=[1]
    )
    return is_close(grad, torch.tensor([[-1.0]]), 3e-2)


# After axolotl-ai-cloud/axolotl#1601: the matrix gradient is rounded to the matrix's dtype after each chunk of rows.
@mutant(
    "linear_cross_entropy",
    (
        "matrix_total += matmul(tile.T, input[rows].to(dtype))",
        "matrix_total = (matrix_total + matmul(tile.T, input[rows].to(dtype))).to(matrix.dtype)",
    ),
    batch=15,
)
def matrix_gradient_accumulated_in_bfloat16_across_chunks(module):
    input, matrix, target = make_linear_inputs(1, 4, 512, dtype=torch.bfloat16)
    return matches_reference(
        module, "linear_cross_entropy", input.repeat(8192, 1), matrix, target.repeat(8192), upstream=1.0
    )


@mutant(
    "swiglu",
    (
        "bias_total = make_accumulator(input, columns.stop - columns.start)",
        "bias_total = input.new_zeros(columns.stop - columns.start)",
    ),
)
def bias_gradient_accumulated_in_its_dtype(module):
    arguments = make_mlp_inputs(1, 1, 512, 1, dtype=torch.bfloat16)
    arguments["x"] = arguments["x"].repeat(40000, 1)
    _, grad = run_forward_backward(module.swiglu, list(arguments.values()), {}, upstream=1, frozen=[0, 1, 2, 3, 5, 6])
    one_row = [value[:1].double() if name == "x" else value.double() for name, value in arguments.items()]
    return is_close(grad, 40000 * run_forward_backward(REFERENCE.swiglu, one_row, {}, upstream=1)[5], 3e-2)


@mutant("swiglu", ("make_accumulator(x, *y[rows].shape)", "torch.zeros_like(y[rows])"))
def output_accumulated_in_its_dtype(module):
    one, ones_column = torch.ones(1, 1, dtype=torch.bfloat16), torch.ones(2**18, 1, dtype=torch.bfloat16)
    y = module.swiglu(one, ones_column, None, ones_column, None, ones_column.T, None)
    return is_close(y, 2**18 * torch.sigmoid(one.double()), 3e-2)


@mutant(
    "smooth_l1_loss",
    (
        patterns.POINTWISE_UPSTREAM_SCALE,
        "scale = upstream * upstream.new_full((), 1 / max(1, input.numel())).to(input.dtype) if",
    ),
    batch=2,
)
def reciprocal_of_the_count_subnormal_in_float16(module):
    input = torch.full((1_350_000,), 2.0, dtype=torch.float16)
    _, grad = run_forward_backward(
        module.smooth_l1_loss, (input, torch.zeros_like(input)), {}, upstream=32768, frozen=[1]
    )
    return is_close(grad[0], torch.tensor(32768 / len(input)), 1e-2)


@mutant(
    "l1_loss",
    (
        "        losses = losses * (1 / max(1, losses.numel()))\n",
        "        losses = losses * input.new_full((), 1 / max(1, losses.numel()))\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def reciprocal_of_the_count_goes_subnormal_in_float16(module):
    input, target = (torch.full((1,), value, dtype=torch.float16).expand(1500, 1000) for value in (3, 1))
    return abs(module.l1_loss(input, target).item() - 2) < 0.01


@mutant("l1_loss", (patterns.POINTWISE_ACCUMULATION, "result = (result + values.sum()).to(input.dtype).float()"))
def running_total_kept_in_the_inputs_dtype(module):
    input = torch.full((2**21,), 2.0**-12, dtype=torch.bfloat16)
    input[0] = 4096  # each later block adds less than half an ulp of this value
    return matches_reference(module, "l1_loss", input, torch.zeros_like(input), reduction="sum")
