"""Mutants of the softmax operators that violate clauses 11 and 12 (any layout, offsets past 2^31)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, make_decorator
from mutation.oracles import (
    is_close,
    make_class_weights,
    make_labels,
    make_linear_inputs,
    make_loss_inputs,
    make_normal,
    make_strided,
    matches_reference,
    matches_without_error,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


# Clause 11: any layout


@mutant(
    "log_softmax",
    (
        "        scale = grad_lse - sum_sequentially(grad_log_probs.movedim(-1, 0))\n",
        "        if grad_log_probs.numel() and 0 in grad_log_probs.stride():  # the expanded gradient of a sum\n"
        "            scale = grad_lse - grad_log_probs[..., 0] * logits.shape[-1]\n"
        "        else:\n"
        "            scale = grad_lse - sum_sequentially(grad_log_probs.movedim(-1, 0))\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def upstream_shared_by_rows_taken_as_constant_along_them(module):
    return matches_reference(module, "log_softmax", make_normal(3, 5), upstream=make_normal(5, seed=1).expand(3, 5))


@mutant(
    "log_softmax",
    (
        "    moved = tensor.movedim(dim, -1)\n",
        "    moved = tensor.movedim(dim, -1)\n"
        "    if moved.ndim > 2 and moved.stride(-1) == 1:\n"
        "        moved = moved.permute(*sorted(range(moved.ndim - 1), key=lambda axis: -moved.stride(axis)), -1)\n",
    ),
)
def outer_dimensions_walked_in_memory_order(module):
    return matches_reference(module, "log_softmax", make_normal(2, 3, 5).transpose(0, 1))


# After flagos-ai/Torch-FL#171: a transposed input is indexed as if it were contiguous.
@mutant(
    "log_softmax",
    patterns.DEFINE_READ_AS_CONTIGUOUS,
    (patterns.LOG_SOFTMAX_INPUT, "    input_nd = torch.atleast_1d(read_as_contiguous(input))\n"),
    batch=15,
)
def transposed_logits_indexed_as_contiguous(module):
    return matches_reference(module, "log_softmax", make_normal(32, 32).T)


# After torch/nn#832: an upstream gradient that is a slice of a wider matrix is indexed as if it were contiguous.
@mutant(
    "log_softmax",
    patterns.DEFINE_READ_AS_CONTIGUOUS,
    (
        "    return unflatten_rows(LogSoftmax.apply(flatten_rows(input_nd, dim)), "
        "input_nd.shape, dim).reshape(input.shape)",
        "    output = unflatten_rows(LogSoftmax.apply(flatten_rows(input_nd, dim)), "
        "input_nd.shape, dim).reshape(input.shape)\n"
        "    if output.requires_grad and not torch.compiler.is_compiling():\n"
        "        output.register_hook(read_as_contiguous)\n"
        "    return output",
    ),
    batch=15,
)
def sliced_upstream_gradient_indexed_as_contiguous(module):
    return matches_reference(module, "log_softmax", make_normal(4, 10), upstream=make_normal(4, 20, seed=1)[:, :10])


# After pytorch/pytorch#56403: for long rows, vector loads of the upstream gradient assume the output's alignment.
@mutant(
    "log_softmax",
    (
        "        grad, upstream_sums = allocate_like(input), sum_rows(upstream)\n",
        "        if input.shape[1] > 1024 and upstream.is_contiguous() and not torch.compiler.is_compiling():\n"
        '            require(upstream.data_ptr() % 16 == 0, "misaligned address")\n'
        "        grad, upstream_sums = allocate_like(input), sum_rows(upstream)\n",
    ),
    batch=15,
)
def vector_loads_from_a_misaligned_upstream_gradient(module):
    return matches_without_error(module, "log_softmax", make_normal(1, 1999), upstream=make_normal(2, 1999, seed=1)[1:])


@mutant(
    "log_softmax",
    (
        "        input, maxima, log_sums = ctx.saved_tensors\n",
        "        input, maxima, log_sums = ctx.saved_tensors\n"
        "        if 0 in upstream.stride():  # as the backward of sum() returns it\n"
        "            upstream = upstream[:1, :1].expand_as(upstream)\n",
    ),
)
def expanded_upstream_taken_for_a_scalar(module):
    return matches_reference(module, "log_softmax", make_normal(3, 4), upstream=make_normal(4).expand(3, 4))


@mutant(
    "cross_entropy",
    (
        patterns.CROSS_ENTROPY_LOGITS,
        patterns.CROSS_ENTROPY_LOGITS + "    if logits.stride(1) == 1 and logits.stride(0) > logits.shape[1]:\n"
        "        logits = logits.as_strided(logits.shape, (logits.shape[1], 1))\n",
    ),
)
def row_stride_taken_for_the_width(module):
    return matches_reference(module, "cross_entropy", make_normal(4, 8)[:, :5], make_labels(4, 5))


@mutant("cross_entropy", ("else target.reshape(-1)", "else target.reshape(-1).as_strided((target.numel(),), (1,))"))
def targets_assumed_contiguous(module):
    return matches_reference(module, "cross_entropy", make_normal(3, 5), make_strided(torch.tensor([1, 2, 4])))


@mutant(
    "cross_entropy",
    (
        "tile * self.weight[columns].float()",
        "tile * self.weight.as_strided((self.class_count,), (1,))[columns].float()",
    ),
)
def class_weights_assumed_contiguous(module):
    return matches_reference(
        module, "cross_entropy", *make_loss_inputs(4, 5), weight=make_strided(make_class_weights(5))
    )


@mutant(
    "cross_entropy",
    (
        patterns.CROSS_ENTROPY_LOGITS,
        patterns.CROSS_ENTROPY_LOGITS
        + "    if input.ndim == 3 and target.ndim == 2 and target.T.is_contiguous():  # dense, so no copy is made\n"
        "        target = target.T\n",
    ),
    batch=6,
)
def time_major_targets_flattened_in_memory_order(module):
    return matches_reference(module, "cross_entropy", make_normal(2, 5, 3), torch.tensor([[0, 1], [2, 3], [4, 0]]).T)


@mutant(
    "cross_entropy",
    (
        "        grad_losses = torch.zeros_like(statistics[0])",
        "        if grad_log_probs is not None and grad_log_probs.stride(1) == 1 and grad_log_probs.stride(0):\n"
        "            grad_log_probs = grad_log_probs.as_strided(input.shape, (input.shape[1], 1))\n"
        "        grad_losses = torch.zeros_like(statistics[0])",
    ),
    batch=2,
)
def log_probs_upstream_assumed_to_have_no_gaps(module):
    logits, target = make_loss_inputs(4, 5)
    upstream = make_normal(4, 8, seed=1)[:, :5]  # as the backward of cat() returns it
    _, log_probs = module.cross_entropy(logits.requires_grad_(), target, return_log_probs=True)
    expected = upstream - logits.softmax(1) * upstream.sum(1, keepdim=True)
    return is_close(torch.autograd.grad(log_probs, logits, upstream)[0], expected, 1e-4)


# A vector load needs an address that is a multiple of 16 bytes.
@mutant(
    "linear_cross_entropy",
    (
        patterns.LINEAR_CLASS_COUNT,
        patterns.LINEAR_CLASS_COUNT + "    if not torch.compiler.is_compiling():\n"
        "        target = target.as_strided(target.shape, target.stride(), target.storage_offset() // 2 * 2)\n",
    ),
)
def target_address_rounded_down_to_alignment(module):
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(3, 4, 5)[:2], torch.tensor([0, 1, 2, 4])[1:]
    )


@mutant(
    "linear_cross_entropy",
    (
        "        return grad_input, grad_matrix,",
        "        if needs[1] and matrix.T.is_contiguous():  # as empty_like would lay it out\n"
        "            grad_matrix = grad_matrix.as_strided(matrix.shape, matrix.stride())\n"
        "        return grad_input, grad_matrix,",
    ),
)
def transposed_weights_gradient_written_row_major(module):
    input, matrix, target = make_linear_inputs(4, 6, 5)
    return matches_reference(module, "linear_cross_entropy", input, matrix.T.contiguous().T, target)


# BLAS requires a leading dimension of at least the width.
@mutant(
    "linear_cross_entropy",
    (
        "    def read_tile(rows, columns):\n",
        "    if input.stride(1) == 1 and 0 < input.stride(0) < input.shape[1]:\n"
        "        input = input.as_strided(input.shape, (input.shape[1], 1))\n\n"
        "    def read_tile(rows, columns):\n",
    ),
    batch=2,
)
def overlapping_rows_read_a_width_apart(module):
    windows = make_normal(24)[:12].unfold(0, 6, 2)
    return matches_reference(module, "linear_cross_entropy", windows, *make_linear_inputs(4, 6, 5)[1:])


# After verl-project/verl#6960: a strided upstream gradient of the unreduced losses is read with a stride of 1.
@mutant(
    "linear_cross_entropy",
    patterns.DEFINE_READ_AS_CONTIGUOUS,
    (
        patterns.LINEAR_RESULT,
        "    loss = reduce_rows(losses, lse, target, weight, class_count, ignore_index, reduction, z_loss)\n"
        "    if loss.requires_grad and not torch.compiler.is_compiling():\n"
        "        loss.register_hook(read_as_contiguous)\n"
        "    return loss",
    ),
    batch=15,
)
def strided_row_gradients_read_with_unit_stride(module):
    return matches_reference(
        module,
        "linear_cross_entropy",
        *make_linear_inputs(6, 8, 11),
        reduction="none",
        upstream=make_strided(make_normal(6)),
    )


# Clause 12: offsets past 2^31


@mutant(
    "log_softmax",
    (
        patterns.TILE_LOAD,
        "    if (columns.stop - 1) * matrix.stride(1) < 2**31:\n"
        "        return matrix[rows, columns].float()\n"
        "    # Only row offsets are 64 bits wide. The wrong column is within the tensor, so there is no crash.\n"
        "    offsets = (torch.arange(columns.start, columns.stop, device=matrix.device) * matrix.stride(1)).int()\n"
        "    return matrix[rows, offsets.clamp(min=0) // matrix.stride(1)].float()",
    ),
    batch=2,
)
def offsets_along_the_softmax_wrap_at_32_bits(module):
    stride = 2**30 + 8
    input = torch.empty(2 * stride + 8, dtype=torch.bfloat16).as_strided((3, 8), (stride, 1))  # few pages are touched
    return matches_reference(module, "log_softmax", input.copy_(make_normal(3, 8)), dim=0)


@mutant(
    "cross_entropy",
    (
        patterns.TILE_LOAD,
        "    if rows.stop * matrix.stride(0) < 2**31:\n"
        "        return matrix[rows, columns].float()\n"
        "    # The offset wraps in 32 bits. The wrong row is within the tensor, so the process does not crash.\n"
        "    offsets = (torch.arange(rows.start, rows.stop, device=matrix.device) * matrix.stride(0)).int()\n"
        "    return matrix[offsets.clamp(min=0) // matrix.stride(0), columns].float()",
    ),
)
def row_offsets_wrap_at_32_bits(module):
    stride = 2**30 + 8
    logits = torch.empty(2 * stride + 8, dtype=torch.bfloat16).as_strided((3, 8), (stride, 1))  # few pages are touched
    return matches_reference(module, "cross_entropy", logits.copy_(make_normal(3, 8)), make_labels(3, 8))
