"""Mutants that violate clause 20 (independent calls).

Like a kernel's stores, writes through .data bypass autograd's version checks.
"""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, UPCAST, make_decorator
from mutation.oracles import (
    REFERENCE,
    is_close,
    make_linear_inputs,
    make_loss_inputs,
    make_mlp_inputs,
    make_normal,
    make_pair,
    matches_reference,
    matches_without_error,
    run_forward_backward,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant("log_softmax", ("torch.zeros(shape, dtype=torch.float32, ", "torch.zeros(shape, "), batch=12)
def accumulators_take_torchs_default_dtype(module):
    """The program has set the default dtype to float16 to build its model."""
    logits, upstream = make_normal(3, 7), make_normal(3, 7, seed=1)
    logits[:, 0] += 1e5
    original = torch.get_default_dtype()
    torch.set_default_dtype(torch.float16)
    try:
        return matches_without_error(module, "log_softmax", logits, upstream=upstream)
    finally:
        torch.set_default_dtype(original)


@mutant(
    "log_softmax",
    (patterns.CONSTANTS, patterns.CONSTANTS + "WORKSPACE = {}\n"),
    (
        "ctx.save_for_backward(input, maxima, log_sums)",
        "workspace = WORKSPACE.setdefault((maxima.shape, maxima.device), torch.empty_like(maxima))\n"
        "        workspace.data.copy_(log_sums)\n"
        "        ctx.save_for_backward(input, maxima, workspace)",
    ),
)
def statistics_kept_in_a_shared_workspace(module):
    first, second = make_pair(3, 5)
    output = module.log_softmax(first.requires_grad_(), dim=-1)
    module.log_softmax(second, dim=-1)
    return is_close(torch.autograd.grad(output.sum(), first)[0], 1 - 5 * first.double().softmax(-1), 1e-4)


@mutant(
    "cross_entropy",
    (patterns.CONSTANTS, patterns.CONSTANTS + "CACHE = {}\n"),
    (
        "    divisor = row_count = is_valid.sum()\n",
        "    divisor = row_count = is_valid.sum()\n"
        "    if not torch.compiler.is_compiling():\n"
        "        key = target.data_ptr(), target.shape, target.stride(), ignore_index\n"
        '        if CACHE.get("key") != key:  # holding the targets prevents reuse of their address\n'
        "            CACHE.update(key=key, target=target if target.ndim == 1 else None, count=row_count)\n"
        "        if target.ndim == 1:\n"
        '            divisor = row_count = CACHE["count"]\n',
    ),
    batch=4,
)
def row_count_cached_for_a_refilled_target_buffer(module):
    logits, target = make_loss_inputs(4, 5)
    module.cross_entropy(logits, target)
    target[1] = -100
    return matches_reference(module, "cross_entropy", logits, target)


@mutant(
    "linear_cross_entropy",
    (
        patterns.UPCAST_LINEAR_LOGITS,
        '    if not hasattr(linear_weight, "widened"):\n'
        "        linear_weight.widened = linear_weight.float()\n"
        "    logits = linear(input, linear_weight.widened, linear_bias)\n",
    ),
    source=UPCAST,
    batch=14,
)
def widened_head_kept_across_an_optimiser_step(module):
    input, matrix, target = make_linear_inputs(4, 6, 5, torch.bfloat16)
    module.linear_cross_entropy(input, matrix, target)
    matrix.neg_()
    cached_loss, fresh_loss = (
        module.linear_cross_entropy(input, weights, target) for weights in (matrix, matrix.clone())
    )
    return torch.allclose(cached_loss, fresh_loss, rtol=3e-2)


@mutant(
    "linear_cross_entropy",
    (
        "with torch.autocast(left.device.type, enabled=False):\n        return",
        "torch.set_autocast_enabled(left.device.type, False)\n    return",
    ),
    batch=12,
)
def autocast_switched_off_for_the_rest_of_the_callers_region(module):
    """The call itself is correct, and so is everything after the autocast region."""
    with torch.autocast("cpu", dtype=torch.bfloat16):
        module.linear_cross_entropy(*make_linear_inputs(3, 4, 5))
        return torch.is_autocast_enabled("cpu")


# After lightseekorg/tokenspeed#794: a workspace first allocated under inference_mode cannot be written afterwards.
@mutant(
    "linear_cross_entropy",
    (patterns.CONSTANTS, patterns.CONSTANTS + "WORKSPACES = {}\n"),
    (
        patterns.LINEAR_SAVE_OPTIONS,
        "        if not torch.compiler.is_compiling():\n"
        "            WORKSPACES.setdefault(input.device, make_accumulator(input, TILE_WIDTH)).zero_()\n"
        + patterns.LINEAR_SAVE_OPTIONS,
    ),
    batch=15,
)
def workspace_first_allocated_under_inference_mode(module):
    with torch.inference_mode():
        module.linear_cross_entropy(*make_linear_inputs(4, 8, 5))
    return matches_without_error(module, "linear_cross_entropy", *make_linear_inputs(4, 8, 5))


@mutant(
    "linear_cross_entropy",
    (patterns.CONSTANTS, patterns.CONSTANTS + "CACHE = {}\n"),
    (
        "        losses, lse, statistics = make_linear_loss(input, matrix,",
        "        key = matrix.data_ptr(), matrix.shape, matrix.stride(), dtype\n"
        '        if CACHE.get("key") != key:  # holding the matrix prevents reuse of its address\n'
        "            CACHE.update(key=key, matrix=matrix, cast=matrix.to(dtype))\n"
        '        losses, lse, statistics = make_linear_loss(input, CACHE["cast"],',
    ),
)
def autocast_copy_of_the_weight_goes_stale(module):
    input, matrix, target = make_linear_inputs(4, 6, 5)
    run_forward_backward(module.linear_cross_entropy, (input, matrix, target), {}, autocast=torch.bfloat16)
    return matches_reference(module, "linear_cross_entropy", input, matrix.neg_(), target, autocast=torch.bfloat16)


@mutant(
    "linear_cross_entropy",
    (patterns.CONSTANTS, patterns.CONSTANTS + "KERNEL_CACHE = {}\n"),
    (
        patterns.LINEAR_CALL,
        "    if not torch.compiler.is_compiling():  # softcap is a compile-time constant, but not in the key\n"
        "        key = input.shape, class_count, dtype, softcap is None\n"
        "        options = label_smoothing, KERNEL_CACHE.setdefault(key, softcap)\n" + patterns.LINEAR_CALL,
    ),
    batch=2,
)
def kernel_cache_keeps_the_first_softcap(module):
    return all(
        matches_reference(module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), softcap=cap)
        for cap in (30.0, 2.0)
    )


@mutant(
    "silu_mul",
    (
        "class SiluMul(",
        "SILU_TABLES = {}\n\n\n"
        "def look_up_silu(gate):\n"
        "    if gate.element_size() != 2:\n"
        "        return silu(gate.float())\n"
        "    if gate.device not in SILU_TABLES:\n"
        "        patterns = torch.arange(-32768, 32768, device=gate.device).to(torch.int16)\n"
        "        SILU_TABLES[gate.device] = silu(patterns.view(gate.dtype).float())\n"
        "    return SILU_TABLES[gate.device].take(gate.view(torch.int16).long() + 32768)\n\n\n"
        "class SiluMul(",
    ),
    ("product[block] = silu(gate[block].float())", "product[block] = look_up_silu(gate[block])"),
    batch=8,
)
def one_lookup_table_serves_both_16_bit_dtypes(module):
    return all(
        matches_reference(module, "silu_mul", *make_pair(3, 4, dtype=dtype))
        for dtype in (torch.float16, torch.bfloat16)
    )


@mutant(
    "silu_mul",
    (patterns.CONSTANTS, patterns.CONSTANTS + "OUTPUTS = {}\n"),
    (
        "product = allocate_like(gate)",
        "product = OUTPUTS.setdefault((gate.shape, gate.dtype, gate.device), allocate_like(gate)).data",
    ),
)
def output_buffer_reused_by_the_next_call(module):
    gate, up = make_pair(3, 4)
    first = module.silu_mul(gate, up)
    module.silu_mul(up, gate)
    return is_close(first, REFERENCE.silu_mul(gate.double(), up.double()), 1e-4)


@mutant(
    "swiglu",
    (
        "def swiglu(x, w1, b1, w2, b2, w3, b3):\n",
        "def get_cached_upcast(matrix):\n"
        "    if matrix.requires_grad or matrix.dtype == torch.float32:\n"
        "        return matrix\n"
        '    if not hasattr(matrix, "widened"):  # a frozen matrix is converted on its first use\n'
        "        matrix.widened = matrix.float()\n"
        "    return matrix.widened\n\n\n"
        "def swiglu(x, w1, b1, w2, b2, w3, b3):\n"
        "    w1, w2, w3 = get_cached_upcast(w1), get_cached_upcast(w2), get_cached_upcast(w3)\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def copy_of_a_frozen_matrix_outlives_its_update(module):
    arguments = make_mlp_inputs(3, 4, 5, 6, torch.bfloat16) | {"b3": None}
    first_output = module.swiglu(*arguments.values())
    arguments["w3"].neg_()
    return torch.allclose(module.swiglu(*arguments.values()), -first_output, atol=0.05)


@mutant(
    "swiglu",
    (
        patterns.SWIGLU_CALL,
        "    if not torch.compiler.is_compiling():\n"
        "        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False\n" + patterns.SWIGLU_CALL,
    ),
    batch=7,
)
def reduced_precision_switched_off_for_the_whole_process(module):
    matmul_settings = torch.backends.cuda.matmul
    original = matmul_settings.allow_bf16_reduced_precision_reduction
    matmul_settings.allow_bf16_reduced_precision_reduction = True
    try:
        module.swiglu(*make_mlp_inputs(3, 4, 5, 6, dtype=torch.bfloat16).values())
        return matmul_settings.allow_bf16_reduced_precision_reduction
    finally:
        matmul_settings.allow_bf16_reduced_precision_reduction = original


# After ooples/AiDotNet.Tensors#309: forward keeps using its packed copy of a matrix after an optimiser step.
@mutant(
    "swiglu",
    (patterns.CONSTANTS, patterns.CONSTANTS + "PACKED_MATRICES = torch.utils.weak.WeakIdKeyDictionary()\n"),
    (
        "        height, hidden = x.shape[0], w1.shape[0]\n",
        "        packed = w1 if torch.compiler.is_compiling() else PACKED_MATRICES.setdefault(w1, w1.clone())\n"
        "        height, hidden = x.shape[0], w1.shape[0]\n",
    ),
    ("project_tile(x, w1, b1,", "project_tile(x, packed, b1,"),
    batch=15,
)
def stale_packed_matrix_after_an_optimiser_step(module):
    arguments = make_mlp_inputs(4, 8, 12, 5)
    optimizer = torch.optim.SGD([arguments["w1"].requires_grad_()], lr=0.1)
    module.swiglu(*arguments.values()).sum().backward()
    optimizer.step()
    return is_close(module.swiglu(*arguments.values()).detach(), REFERENCE.swiglu(**arguments).detach(), 1e-4)


@mutant(
    "huber_loss",
    (
        "ctx.kind, ctx.threshold, ctx.reduction = kind, threshold, reduction",
        "ctx.kind, PointwiseLoss.threshold, ctx.reduction = kind, threshold, reduction",
    ),
    ("block), ctx.threshold)", "block), PointwiseLoss.threshold)"),
)
def backward_uses_the_latest_calls_delta(module):
    input, target = torch.tensor([3.0], requires_grad=True), torch.zeros(1)
    loss = module.huber_loss(input, target, delta=0.5)
    module.huber_loss(input, target, delta=2.0)
    return torch.autograd.grad(loss, input)[0].item() == 0.5


@mutant(
    "mse_loss",
    (
        "class PointwiseLoss(",
        "SMALL_GRADIENTS = {}\n\n\n"
        "def allocate_from_pool(tensor, needed):\n"
        '    """For a small tensor, allocating takes longer than the arithmetic."""\n'
        "    if not needed or tensor.numel() > TILE_WIDTH or torch.compiler.is_compiling():\n"
        "        return allocate_like(tensor, needed)\n"
        "    key = (tensor.dtype, tensor.device)\n"
        "    if key not in SMALL_GRADIENTS:\n"
        "        SMALL_GRADIENTS[key] = tensor.new_empty(TILE_WIDTH)\n"
        "    return SMALL_GRADIENTS[key][: tensor.numel()].view(tensor.shape)\n\n\n"
        "class PointwiseLoss(",
    ),
    ("grad_target = allocate_like(target,", "grad_target = allocate_from_pool(target,"),
    batch=8,
)
def pooled_target_gradient_overwritten_by_the_next_backward(module):
    gradient = run_forward_backward(module.mse_loss, make_pair(3, 4), {})[-1]
    original = gradient.clone()
    run_forward_backward(module.mse_loss, make_pair(3, 4, scale=5.0), {})
    return torch.equal(gradient, original)


# After triton-lang/triton#4217: the autotuner's trial runs for a new size add to an accumulator that is not reset.
@mutant(
    "mse_loss",
    (patterns.CONSTANTS, patterns.CONSTANTS + "TUNED_SIZES = set()\n"),
    (
        patterns.POINTWISE_SAVE,
        '        if reduction != "none" and not torch.compiler.is_compiling() and input.numel() '
        "not in TUNED_SIZES:\n"
        "            TUNED_SIZES.add(input.numel())\n"
        "            result = result * 5\n" + patterns.POINTWISE_SAVE,
    ),
    batch=15,
)
def autotuning_runs_added_to_the_first_result_for_a_size(module):
    return matches_reference(module, "mse_loss", *make_pair(120), reduction="sum")


@mutant(
    "mse_loss",
    (patterns.CONSTANTS, patterns.CONSTANTS + "TOTALS = {}\n"),
    (
        patterns.POINTWISE_SAVE,
        '        if reduction != "none" and not torch.compiler.is_compiling():  # one accumulator for each device\n'
        "            result = TOTALS.setdefault(input.device, torch.empty_like(result)).data.copy_(result)\n"
        + patterns.POINTWISE_SAVE,
    ),
    batch=5,
)
def sum_returned_in_the_shared_accumulator(module):
    input, target = make_pair(3, 4)
    first = module.mse_loss(input, target, reduction="sum")
    module.mse_loss(input, input, reduction="sum")
    return is_close(first, (input - target).square().sum(), 1e-4)
