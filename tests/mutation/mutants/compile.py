"""Mutants that violate clauses 33, 34 and 36 (compilation, host synchronization)."""

import torch
from torch._subclasses import FakeTensorMode

from mutation import patterns
from mutation.mutator import make_decorator
from mutation.oracles import (
    compile_operator,
    make_class_weights,
    make_linear_inputs,
    make_loss_inputs,
    make_normal,
    make_pair,
    matches_reference,
    matches_without_error,
    runs_without_host_sync,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


# Clause 33: compiled, static shapes


@mutant(
    "cross_entropy",
    (
        patterns.CROSS_ENTROPY_LOGITS,
        "    if torch.compiler.is_compiling() and not (z_loss or return_log_probs):  # the compiler fuses this\n"
        "        return torch.nn.functional.cross_entropy(\n"
        "            input, target, weight, ignore_index=ignore_index, reduction=reduction, "
        "label_smoothing=label_smoothing\n"
        "        )\n" + patterns.CROSS_ENTROPY_LOGITS,
    ),
    marker="compile",
)
def compiled_path_forgets_softcap(module):
    return matches_reference(
        compile_operator(module, "cross_entropy"), "cross_entropy", *make_loss_inputs(4, 5), softcap=2.0
    )


# After KellerJordan/modded-nanogpt#83: the matrix gradient is column-major, but its fake implementation is row-major.
@mutant(
    "linear_cross_entropy",
    (
        "class LinearCrossEntropy(",
        '@torch.library.custom_op("wrong_strides::store_gradient", mutates_args=())\n'
        "def store_gradient(gradient: torch.Tensor) -> torch.Tensor:\n"
        "    return gradient.new_empty(gradient.shape[::-1]).T.copy_(gradient)\n\n\n"
        "store_gradient.register_fake(lambda gradient: gradient.new_empty(gradient.shape))\n\n\n"
        "class LinearCrossEntropy(",
    ),
    (
        patterns.LINEAR_GRADIENTS,
        "        grad_matrix = store_gradient(grad_matrix) if needs[1] else None\n" + patterns.LINEAR_GRADIENTS,
    ),
    marker="compile",
    batch=15,
)
def fake_matrix_gradient_with_other_strides_than_the_real_one(module):
    def get_gradient_strides(input, matrix, target):
        loss = module.linear_cross_entropy(input, matrix.requires_grad_(), target)
        return torch.autograd.grad(loss, matrix)[0].stride()

    arguments = make_linear_inputs(4, 8, 5)
    real_strides = get_gradient_strides(*arguments)
    with FakeTensorMode() as mode:
        return get_gradient_strides(*map(mode.from_tensor, arguments)) == real_strides


@mutant(
    "linear_cross_entropy",
    (
        patterns.LINEAR_CLASS_COUNT,
        patterns.LINEAR_CLASS_COUNT
        + "    if linear_bias is not None and not linear_bias.requires_grad and not linear_bias.any():\n"
        "        linear_bias = None  # nothing to add\n",
    ),
    marker="compile",
    batch=2,
)
def frozen_bias_tested_for_zeros_on_the_host(module):
    options = {"linear_bias": make_normal(5), "frozen": ["linear_bias"]}
    traced = compile_operator(module, "linear_cross_entropy")
    return matches_without_error(traced, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), **options)


# The traced result has the strides of gate, while the kernel writes it in row-major order.
@mutant(
    "silu_mul",
    (
        patterns.SILU_MUL_CALL,
        "    product = SiluMul.apply(gate, up)\n"
        "    if torch.compiler.is_compiling() and gate.ndim == 2 and gate.T.is_contiguous():\n"
        "        return product.reshape(gate.T.shape).T\n"
        "    return product",
    ),
    marker="compile",
    batch=2,
)
def traced_result_claims_the_strides_of_the_gate(module):
    gate, up = make_pair(3, 4)
    return matches_reference(compile_operator(module, "silu_mul"), "silu_mul", gate.T, up.T)


@mutant(
    "smooth_l1_loss", ("def compute_pointwise(", "@torch.compiler.disable\ndef compute_pointwise("), marker="compile"
)
def loss_hidden_from_the_compiler(module):
    return matches_without_error(
        compile_operator(module, "smooth_l1_loss"), "smooth_l1_loss", *make_pair(4, 5), beta=0.0
    )


# After sgl-project/sglang#19725: the fake implementation lacks a default, and the dispatcher omits default arguments.
@mutant(
    "huber_loss",
    (
        "def compute_losses(",
        '@torch.library.custom_op("missing_default::huber", mutates_args=())\n'
        "def compute_huber(distance: torch.Tensor, delta: float = 1.0) -> torch.Tensor:\n"
        "    return torch.where(distance < delta, 0.5 * distance * distance, delta * (distance - 0.5 * delta))\n\n\n"
        "compute_huber.register_fake(lambda distance, delta: torch.empty_like(distance))\n\n\n"
        "def compute_losses(",
    ),
    (patterns.HUBER_VALUE, "compute_huber(distance, threshold)"),
    marker="compile",
    batch=15,
)
def fake_implementation_without_the_default_delta(module):
    return matches_without_error(compile_operator(module, "huber_loss"), "huber_loss", *make_pair(3, 4))


# Clause 34: compiled, dynamic shapes


@mutant(
    "mse_loss",
    (patterns.CONSTANTS, patterns.CONSTANTS + "TRACED_COUNTS = {}\n"),
    (
        '    return compute_pointwise(input, target, "mse", None, reduction)',
        '    if torch.compiler.is_compiling() and reduction == "mean":  # the first trace fixes the count\n'
        "        key = input.dtype, *map(int, input.shape[1:])\n"
        "        if key not in TRACED_COUNTS:\n"
        "            TRACED_COUNTS[key] = int(input.numel())\n"
        '        return compute_pointwise(input, target, "mse", None, "sum") / TRACED_COUNTS[key]\n'
        '    return compute_pointwise(input, target, "mse", None, reduction)',
    ),
    marker="compile",
    batch=2,
)
def compiled_mean_keeps_the_first_batch_size(module):
    traced = compile_operator(module, "mse_loss")
    return all(matches_reference(traced, "mse_loss", *make_pair(row_count, 5)) for row_count in (4, 6))


# Clause 36: no host synchronisation


@mutant(
    "cross_entropy",
    (
        "(weight[target.clamp(0, class_count - 1)].float() * is_valid).sum()",
        "weight[target.clamp(0, class_count - 1)].float()[is_valid].sum()",
    ),
    marker="compile",
    batch=12,
)
def counted_class_weights_picked_by_a_boolean_index(module):
    """The size of the selection depends on the targets."""
    return runs_without_host_sync(module.cross_entropy, *make_loss_inputs(4, 5), weight=make_class_weights(5))


@mutant(
    "cross_entropy",
    ("divisor = row_count = is_valid.sum()", "divisor = row_count = is_valid.sum().item()"),
    marker="compile",
)
def row_count_read_on_the_host(module):
    return runs_without_host_sync(module.cross_entropy, *make_loss_inputs(4, 5))


@mutant(
    "huber_loss",
    ('if ctx.reduction == "none" else scale)', 'if ctx.reduction == "none" else scale.item())'),
    marker="compile",
    batch=7,
)
def scalar_upstream_passed_to_the_kernel_by_value(module):
    """Only backward synchronizes."""
    return runs_without_host_sync(module.huber_loss, *make_pair(3, 4))
