"""Mutants that violate clauses 26, 27, 28, 29 and 31 (memory)."""

import gc

import torch

from mutation import patterns
from mutation.mutator import make_decorator
from mutation.oracles import (
    make_class_weights,
    make_linear_inputs,
    make_loss_inputs,
    make_mlp_inputs,
    make_pair,
    measure_memory,
    run_forward_backward,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


# Clause 26: peak of forward


@mutant(
    "cross_entropy",
    (patterns.CROSS_ENTROPY_LOGITS, "    logits = flatten_rows(input, dim).float()\n"),
    ("unflatten_rows(outputs[2], input.shape, dim))", "unflatten_rows(outputs[2], input.shape, dim).to(input.dtype))"),
    marker="memory",
)
def logits_widened_whole(module):
    logits, target = make_loss_inputs(1024, 4096, dtype=torch.bfloat16)
    return measure_memory(lambda: module.cross_entropy(logits, target)).peak_bytes < logits.nbytes / 2


@mutant(
    "cross_entropy",
    (
        "    outputs = CrossEntropy.apply(logits, targets,",
        "    dense_targets = targets\n"
        "    if label_smoothing and weight is not None and not target.is_floating_point():  # the general path\n"
        "        dense_targets = (targets[:, None] == torch.arange(logits.shape[1], "
        "device=targets.device)).float()\n"
        "    outputs = CrossEntropy.apply(logits, dense_targets,",
    ),
    marker="memory",
    batch=2,
)
def weighted_smoothing_builds_one_hot_targets(module):
    logits, target = make_loss_inputs(512, 4096)
    peak = measure_memory(
        lambda: module.cross_entropy(logits, target, make_class_weights(4096), label_smoothing=0.1)
    ).peak_bytes
    return peak < logits.nbytes / 2


@mutant(
    "linear_cross_entropy",
    (
        "    def read_tile(rows, columns):\n        return project_tile(input, matrix, bias, dtype, rows, columns)",
        "    logits = project_tile(input, matrix, bias, dtype, slice(0, input.shape[0]), "
        "slice(0, matrix.shape[0]))\n\n"
        "    def read_tile(rows, columns):\n"
        "        return logits[rows, columns]",
    ),
    marker="memory",
)
def all_logits_materialised(module):
    arguments = make_linear_inputs(1024, 8, 4096)
    return measure_memory(lambda: module.linear_cross_entropy(*arguments)).peak_bytes < 4 * 2**20


# Clause 27: peak of forward and backward


@mutant(
    "log_softmax",
    (
        "        grad, upstream_sums = allocate_like(input),",
        "        upstream = upstream.float()\n        grad, upstream_sums = allocate_like(input),",
    ),
    marker="memory",
    batch=2,
)
def upstream_widened_whole(module):
    input, upstream = make_pair(512, 4096, dtype=torch.bfloat16)
    output = module.log_softmax(input.requires_grad_(), dim=-1)
    return measure_memory(lambda: torch.autograd.grad(output, input, upstream)).peak_bytes < 2 * input.nbytes


# After PrimeIntellect-ai/prime-rl#3011: backward allocates and computes the gradient of a frozen matrix.
@mutant("linear_cross_entropy", ("ctx.dtype, needs[1:3])", "ctx.dtype, (True, needs[2]))"), marker="memory", batch=15)
def gradient_buffer_for_a_frozen_output_matrix(module):
    input, matrix, target = make_linear_inputs(4, 128, 8192)
    loss = module.linear_cross_entropy(input.requires_grad_(), matrix, target)
    return measure_memory(loss.backward).peak_bytes < matrix.nbytes // 2


@mutant("linear_cross_entropy", ("ctx.dtype, needs[1:3])", "ctx.dtype, (True, needs[2]))"), marker="memory")
def gradient_made_for_a_frozen_weight(module):
    input, matrix, target = make_linear_inputs(4, 512, 8192)
    peak = measure_memory(
        lambda: run_forward_backward(module.linear_cross_entropy, (input, matrix, target), {}, frozen=[1])
    ).peak_bytes
    return peak < matrix.nbytes / 2


@mutant(
    "l1_loss", ("allocate_like(target, ctx.needs_input_grad[1])", "allocate_like(target)"), marker="memory", batch=9
)
def dropped_flag_gives_a_frozen_target_a_buffer(module):
    input, target = make_pair(2048, 1024)
    input.requires_grad_()
    return (
        measure_memory(lambda: torch.autograd.grad(module.l1_loss(input, target), input)).peak_bytes
        < 1.5 * input.nbytes
    )


# Clause 28: held until backward


@mutant(
    "swiglu",
    (
        "        ctx.save_for_backward(x, w1,",
        "        ctx.activations = (silu(gate), silu(gate) * up) if training else None\n"
        "        ctx.save_for_backward(x, w1,",
    ),
    marker="memory",
)
def swiglu_keeps_four_hidden_tensors(module):
    arguments = [value.requires_grad_() for value in make_mlp_inputs(256, 4, 1024, 4).values()]
    return measure_memory(lambda: module.swiglu(*arguments)).retained_bytes < 2.5 * 2**20  # a hidden tensor takes 1 MiB


# Clause 29: held after backward


# Autograd frees what save_for_backward holds, but not an attribute.
@mutant(
    "silu_mul",
    (patterns.SILU_MUL_SAVE, patterns.SILU_MUL_SAVE + "        ctx.gate = gate.to(torch.float32, copy=True)\n"),
    ("gates, grad_output = gate[block].float(),", "gates, grad_output = ctx.gate[block],"),
    marker="memory",
)
def copy_of_the_gate_outlives_backward(module):
    gate, up = make_pair(512, 512)

    def run_step():
        product = module.silu_mul(gate.requires_grad_(), up)
        torch.autograd.grad(product, gate, up)
        return product

    return measure_memory(run_step).retained_bytes < 1.5 * gate.nbytes


# After asappresearch/sru#171: intermediates are attributes of ctx, so backward does not release them.
@mutant(
    "swiglu",
    (
        "ctx.save_for_backward(x, w1, b1, w2, b2, w3, b3, gate, up)",
        "ctx.save_for_backward(x, w1, b1, w2, b2, w3, b3)\n        ctx.intermediates = gate, up",
    ),
    (
        "gate, up = ctx.saved_tensors\n        needs,",
        "gate, up = *ctx.saved_tensors, *ctx.intermediates\n        needs,",
    ),
    marker="memory",
    batch=15,
)
def intermediates_on_ctx_outliving_backward(module):
    x, *parameters = make_mlp_inputs(64, 4, 256, 4).values()

    def run_step():
        loss = module.swiglu(x.requires_grad_(), *parameters).sum()
        loss.backward()
        return loss

    return measure_memory(run_step).retained_bytes < 64 * 256 * 4


@mutant(
    "mse_loss",
    (
        '        return result / input.numel() if reduction == "mean" else result',
        '        if reduction == "none":\n'
        "            return result\n"
        "        scratch = make_accumulator(input, input.numel() + 1)  # capacity for every element's loss\n"
        '        return scratch[0].copy_(result / input.numel() if reduction == "mean" else result)',
    ),
    marker="memory",
)
def scalar_loss_is_a_view_of_its_scratch(module):
    input, target = make_pair(3, 256, 256)
    return measure_memory(lambda: module.mse_loss(input, target)).retained_bytes < 1024


# Clause 31: no leak


# After pytorch/pytorch#195153: backward caches a one-hot matrix for each shape, so varying lengths exhaust memory.
@mutant(
    "cross_entropy",
    (patterns.CONSTANTS, patterns.CONSTANTS + "ONE_HOT_BUFFERS = {}\n"),
    (
        patterns.CROSS_ENTROPY_UNPACK,
        patterns.CROSS_ENTROPY_UNPACK
        + "        if not torch.compiler.is_compiling() and input.shape not in ONE_HOT_BUFFERS:\n"
        "            ONE_HOT_BUFFERS[input.shape] = torch.zeros_like(input)\n",
    ),
    marker="memory",
    batch=15,
)
def one_hot_buffer_cached_for_each_shape(module):
    def run_steps():
        for row_count in range(16, 24):
            logits, target = make_loss_inputs(row_count, 256)
            module.cross_entropy(logits.requires_grad_(), target).backward()

    return measure_memory(run_steps).retained_bytes < 16 * 256 * 4


# After pytorch/pytorch#185987: outputs kept on ctx form a reference cycle, which keeps the gradients on ctx alive.
@mutant(
    "linear_cross_entropy",
    (patterns.LINEAR_SAVE_OPTIONS, patterns.LINEAR_SAVE_OPTIONS + "        ctx.outputs = losses, lse\n"),
    (patterns.LINEAR_GRADIENTS, "        ctx.gradients = grad_input, grad_matrix\n" + patterns.LINEAR_GRADIENTS),
    marker="memory",
    batch=15,
)
def gradients_kept_alive_by_a_cycle_through_ctx(module):
    input, matrix, target = make_linear_inputs(16, 64, 256)

    def run_step():
        torch.autograd.grad(module.linear_cross_entropy(input, matrix.requires_grad_(), target), matrix)

    gc.disable()
    try:
        return measure_memory(run_step).retained_bytes < matrix.nbytes // 2
    finally:
        gc.enable()


@mutant(
    "huber_loss",
    (patterns.CONSTANTS, patterns.CONSTANTS + "SCRATCH = {}\n"),
    (
        patterns.POINTWISE_CALL,
        "    key = input.shape, input.device\n"
        '    if not torch.compiler.is_compiling() and kind == "huber" and key not in SCRATCH:\n'
        "        SCRATCH[key] = make_accumulator(input, *input.shape)\n" + patterns.POINTWISE_CALL,
    ),
    marker="memory",
    batch=2,
)
def scratch_kept_for_every_shape_seen(module):
    input, target = make_pair(256, 256)
    return measure_memory(lambda: module.huber_loss(input, target)).retained_bytes < 1024
