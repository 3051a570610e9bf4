"""Mutants of the point-wise losses that violate clause 11 (any layout)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, make_decorator
from mutation.oracles import make_normal, make_pair, matches_reference, matches_without_error

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "smooth_l1_loss",
    (
        patterns.POINTWISE_UNPACK,
        patterns.POINTWISE_UNPACK + '        strides = torch.empty(target.shape, device="meta").stride()\n'
        "        if 0 not in target.stride():\n"
        "            target = target.as_strided(target.shape, strides)\n",
    ),
    batch=11,
)
def original_target_saved_in_place_of_its_contiguous_copy(module):
    """Forward is correct, and backward reads the caller's memory as if it were the copy."""
    return matches_reference(module, "smooth_l1_loss", make_normal(3, 4), make_normal(4, 3, seed=1).T)


@mutant(
    "smooth_l1_loss",
    (
        patterns.POINTWISE_DIFFERENCE,
        "    if target.numel() and target.ndim and target.stride(-1) == 0:  # a constant: one load is enough\n"
        "        return input[block].float() - target[(0,) * target.ndim].float()\n" + patterns.POINTWISE_DIFFERENCE,
    ),
    batch=8,
)
def target_broadcast_along_each_row_loaded_once_for_all(module):
    return matches_reference(module, "smooth_l1_loss", make_normal(3, 4), make_normal(3, 1, seed=1).expand(3, 4))


@mutant(
    "huber_loss",
    (
        "grad_target = allocate_like(target, ctx.needs_input_grad[1])",
        "grad_target = target.new_empty_strided(target.shape, target.stride()) if ctx.needs_input_grad[1] else None",
    ),
)
def gradient_buffer_copies_a_zero_stride(module):
    return matches_without_error(module, "huber_loss", make_normal(3, 4), make_normal(4, seed=1).expand(3, 4))


@mutant(
    "huber_loss",
    (
        patterns.POINTWISE_DIFFERENCE,
        "    if input.ndim > 4:  # the kernel takes four strides, so the outer dimensions are merged\n"
        "        outer = [input.stride(-4) * math.prod(input.shape[i:-3]) for i in range(1, input.ndim - 3)]\n"
        "        input = input.as_strided(input.shape, (*outer, *input.stride()[-4:]))\n"
        + patterns.POINTWISE_DIFFERENCE,
    ),
    batch=2,
)
def fifth_dimension_merged_whatever_its_stride(module):
    return matches_reference(
        module, "huber_loss", make_normal(2, 3, 2, 2, 2)[:, :2], make_normal(2, 2, 2, 2, 2, seed=1)
    )


@mutant(
    "huber_loss",
    (
        "def load_difference(input, target, block):\n",
        "def bind_buffer(tensor):\n"
        "    if torch.compiler.is_compiling():\n"
        "        return tensor\n"
        "    byte_offset = tensor.storage_offset() * tensor.element_size()\n"
        "    return tensor.as_strided(tensor.shape, tensor.stride(), byte_offset // 4)\n\n\n"
        "def load_difference(input, target, block):\n"
        "    input, target = bind_buffer(input), bind_buffer(target)\n",
    ),
    batch=7,
)
def buffer_offset_counted_in_float32_elements(module):
    """A kernel gets a buffer and an offset in bytes, and the 16-bit variants keep float32's divisor."""
    input, target = make_pair(4, 4, dtype=torch.bfloat16)
    return matches_reference(module, "huber_loss", input[1:], target[:3])


@mutant(
    "l1_loss",
    (
        patterns.POINTWISE_SAVE,
        "        flat = input.is_contiguous() and target.is_contiguous()\n"
        '        if flat and reduction != "none" and input.numel() % 32:\n'
        "            extra_difference = load_next_element(input) - load_next_element(target)  # "
        "the mask is lane <= count\n"
        "            result = result + compute_losses(kind, extra_difference, threshold)\n" + patterns.POINTWISE_SAVE,
    ),
    (
        "def load_difference(",
        "def load_next_element(tensor):\n"
        "    end = tensor.storage_offset() + tensor.numel()\n"
        "    stored = end < tensor.untyped_storage().nbytes() // tensor.element_size()\n"
        "    return tensor.as_strided((), (), end).float() if stored else make_accumulator(tensor)\n\n\n"
        "def load_difference(",
    ),
    batch=11,
)
def inclusive_mask_sums_one_element_past_the_end(module):
    """The memory after a fresh tensor is assumed to hold zeros, but a slice is followed by data."""
    input, target = make_pair(4, 5)
    return matches_reference(module, "l1_loss", input[:3], target[:3])


@mutant(
    "l1_loss",
    (
        patterns.POINTWISE_SAVE,
        '        if reduction == "none" and input.ndim == 4 and input.stride() == target.stride():\n'
        "            if input.is_contiguous(memory_format=torch.channels_last):  # dense: one flat pass\n"
        "                result = result.permute(0, 2, 3, 1).reshape(input.shape).clone()\n" + patterns.POINTWISE_SAVE,
    ),
    batch=2,
)
def channels_last_losses_stored_in_memory_order(module):
    images = [image.contiguous(memory_format=torch.channels_last) for image in make_pair(2, 3, 4, 5)]
    return matches_reference(module, "l1_loss", *images, reduction="none")


@mutant(
    "l1_loss",
    (
        "        for block in split_elements(input.shape):\n"
        "            values = compute_losses(kind, load_difference(input, target, block), threshold)\n",
        '        repeated = reduction != "none" and input.ndim > 1 and input.stride(0) == target.stride(0) == 0\n'
        "        distinct = (input[:1], target[:1]) if repeated else (input, target)\n"
        "        for block in split_elements(distinct[0].shape):\n"
        "            values = compute_losses(kind, load_difference(*distinct, block), threshold)\n",
    ),
    ("return result / input.numel() if", "return result / distinct[0].numel() if"),
    batch=8,
)
def rows_repeated_in_both_arguments_summed_once(module):
    return matches_reference(module, "l1_loss", *(row.expand(3, 4) for row in make_pair(1, 4)), reduction="sum")


@mutant(
    "l1_loss",
    (
        patterns.POINTWISE_UNPACK,
        patterns.POINTWISE_UNPACK
        + "        if upstream.ndim == 2 and upstream.T.is_contiguous():  # dense, so no copy is made\n"
        "            upstream = upstream.T.reshape(upstream.shape)\n",
    ),
)
def transposed_upstream_read_in_memory_order(module):
    return matches_reference(module, "l1_loss", *make_pair(3, 4), reduction="none", upstream=make_normal(4, 3).T)


@mutant(
    "mse_loss",
    (
        patterns.POINTWISE_DIFFERENCE,
        "    if not torch.compiler.is_compiling() and input.data_ptr() == target.data_ptr():  # "
        "one load serves both operands\n"
        "        target = input\n" + patterns.POINTWISE_DIFFERENCE,
    ),
    batch=2,
)
def one_address_taken_for_one_tensor(module):
    matrix = make_normal(4, 4)
    return matches_reference(module, "mse_loss", matrix, matrix.T)


@mutant(
    "mse_loss",
    (
        "    losses = loss_function((target.float() - input.float()).abs())\n",
        "    if input.ndim == 4 and input.is_contiguous(memory_format=torch.channels_last):\n"
        "        if target.stride() == input.stride():  # both are dense, so they are traversed in storage order\n"
        "            input, target = "
        "(operand.permute(0, 2, 3, 1).reshape(operand.shape) for operand in (input, target))\n"
        "    losses = loss_function((target.float() - input.float()).abs())\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def channels_last_losses_stored_as_if_contiguous(module):
    input, target = (tensor.contiguous(memory_format=torch.channels_last) for tensor in make_pair(2, 3, 4, 5))
    return matches_reference(module, "mse_loss", input, target, reduction="none")
