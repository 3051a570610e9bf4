"""Mutants that violate clause 15 (autocast)."""

import torch

from mutation import patterns
from mutation.mutator import UPCAST, make_decorator
from mutation.oracles import (
    make_linear_inputs,
    make_mlp_inputs,
    make_normal,
    make_pair,
    matches_reference,
    matches_without_error,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


# Backward runs outside the autocast region, where nothing casts the operands for it.
@mutant("linear_cross_entropy", ("matmul(tile.T, input[rows].to(dtype))", "tile.T.to(dtype) @ input[rows]"))
def backward_relies_on_autocast(module):
    return matches_without_error(module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), autocast=torch.bfloat16)


# After linkedin/Liger-Kernel#501: under autocast without a bias, addmm with out= gets operands of two dtypes.
@mutant(
    "linear_cross_entropy",
    (
        "        grad_matrix, grad_bias = compute_layer_grads(",
        "        if needs[1] and bias is None:\n"
        '            require(ctx.dtype == input.dtype, "the operands of addmm must have the same dtype")\n'
        "        grad_matrix, grad_bias = compute_layer_grads(",
    ),
    batch=15,
)
def uncast_addmm_operand_under_autocast_without_bias(module):
    return matches_without_error(module, "linear_cross_entropy", *make_linear_inputs(6, 8, 11), autocast=torch.bfloat16)


@mutant(
    "linear_cross_entropy",
    (
        "dtype, options = get_operand_dtype(input), (label_smoothing, softcap)",
        "dtype, options = get_operand_dtype(input), (label_smoothing, softcap)\n"
        "    if dtype != input.dtype:\n"
        "        dtype = torch.bfloat16",
    ),
    batch=2,
)
def float16_autocast_computes_in_bfloat16(module):
    input = torch.tensor([[1 + 2**-9, 1.0]])  # float16 holds it, and bfloat16 rounds it to 1
    matrix = torch.tensor([[256.0, -256.0], [0.0, 0.0]])
    return matches_reference(module, "linear_cross_entropy", input, matrix, torch.tensor([1]), autocast=torch.float16)


@mutant(
    "swiglu",
    ("w3, b3).to(get_operand_dtype(x))", "w3, b3).to(x.dtype).to(get_operand_dtype(x))"),
    source=UPCAST,
    batch=14,
)
def autocast_result_passes_through_the_inputs_dtype(module):
    arguments = make_mlp_inputs(3, 4, 5, 6)
    arguments |= {"x": arguments["x"].half(), "w3": arguments["w3"] * 1e6}
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return bool(module.swiglu(*arguments.values()).isfinite().all())


@mutant(
    "swiglu",
    (
        "if torch.is_autocast_enabled(device) else input.dtype",
        "if torch.is_autocast_enabled(device) and input.dtype == torch.float32 else input.dtype",
    ),
    batch=10,
)
def autocast_taken_to_cast_float32_alone(module):
    """Products take the autocast dtype, also from an input of the other 16-bit dtype."""
    arguments = make_mlp_inputs(3, 4, 5, 6) | {"x": make_normal(3, 4, dtype=torch.float16, scale=1000.0)}
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return bool(module.swiglu(*arguments.values()).isfinite().all())


@mutant("swiglu", ("ctx.needs_input_grad, gate.dtype", "ctx.needs_input_grad, x.dtype"), batch=12)
def backward_casts_the_matrices_to_the_inputs_dtype(module):
    """Under bfloat16 autocast, a float16 input limits the matrices to float16's range."""
    arguments = make_mlp_inputs(3, 4, 5, 6)
    arguments["x"] = arguments["x"].half()
    arguments["w3"] *= 2.0**-30
    return matches_reference(module, "swiglu", *arguments.values(), frozen=[0], autocast=torch.bfloat16)


@mutant(
    "swiglu", ("y_total + b3.to(dtype).float()", "y_total + b3.contiguous().view(dtype)[: len(b3)].float()"), batch=7
)
def float32_output_bias_read_as_the_autocast_dtype(module):
    """The epilogue takes a pointer, and assumes that the bias has the result's dtype."""
    return matches_reference(module, "swiglu", *make_mlp_inputs(3, 4, 5, 6).values(), autocast=torch.bfloat16)


@mutant("swiglu", ("x.new_empty((height, w3.shape[0]), dtype=dtype)", "x.new_empty((height, w3.shape[0]))"), batch=9)
def output_allocated_without_the_autocast_dtype(module):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return module.swiglu(*make_mlp_inputs(3, 4, 5, 6).values()).dtype == torch.bfloat16


# After pytorch/pytorch#76646: huber_loss promotes operands of two dtypes in forward but not in backward.
@mutant(
    "huber_loss",
    (
        patterns.POINTWISE_UNPACK,
        patterns.POINTWISE_UNPACK
        + '        require(ctx.kind != "huber" or input.dtype == target.dtype, "dtypes differ")\n',
    ),
    batch=15,
)
def huber_backward_without_type_promotion(module):
    input, target = make_pair(67, 1)
    return matches_without_error(module, "huber_loss", input.double(), target, tolerance=1e-4)


# After pytorch/pytorch#121025: mse_loss does not promote a float16 operand to the other operand's float32.
@mutant(
    "mse_loss",
    (
        patterns.POINTWISE_CALL,
        '    require(kind != "mse" or input.dtype == target.dtype, "dtypes differ")\n' + patterns.POINTWISE_CALL,
    ),
    batch=15,
)
def mse_operands_without_type_promotion(module):
    input, target = make_pair(6, 24)
    return matches_without_error(module, "mse_loss", input, target.half(), autocast=torch.float16)
