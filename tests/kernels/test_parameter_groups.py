"""The fields of a parameter group are typed and cached exactly as separate parameters are."""

from typing import NamedTuple
from unittest.mock import MagicMock

import pytest
import torch
import triton.language as tl

from kernelproof.kernels.launch.kernel import Flag, Kernel, Size, Value

GRID = (1, 1, 1)


class Addend(NamedTuple):
    data: Value
    offset: Size


class Operands(NamedTuple):
    output: Value
    addend: Addend
    is_enabled: Flag


class Constants(NamedTuple):
    LENGTH: tl.constexpr


def make_kernel():
    @Kernel
    def fill_kernel(operands: Operands, constants: Constants):
        tl.static_assert(operands.addend.offset.dtype == tl.int64)
        value = operands.addend.offset << 32
        if operands.addend.data is not None:
            value += tl.load(operands.addend.data)
        tl.store(operands.output + tl.arange(0, constants.LENGTH), value, operands.is_enabled)

    return fill_kernel


def test_fields_keep_their_annotations_and_are_not_specialized(device):
    kernel, output = make_kernel(), torch.zeros(4, dtype=torch.int64, device=device)
    for offset in (1, 16, 3):
        kernel(GRID, 1, Operands(output, Addend(None, offset), True), Constants(2))
        assert output.tolist() == [offset << 32, offset << 32, 0, 0]


def test_a_variant_depends_only_on_dtypes_constants_and_warps():
    kernel, output = make_kernel(), torch.zeros(4, dtype=torch.int64)
    kernel._jit_function = MagicMock()
    compile_variant = kernel._jit_function[GRID]
    kernel(GRID, 1, (output, (None, 1), True), (2,))
    kernel(GRID, 1, (output, (None, 2**40), False), (2,))
    assert compile_variant.call_count == 1
    compile_variant.return_value[GRID].assert_called_once_with(output, None, 2**40, False, 2)
    for warp_count, addend, length in ((2, None, 2), (1, output, 2), (1, output.int(), 2), (1, None, 4)):
        kernel(GRID, warp_count, (output, (addend, 1), True), (length,))
    assert compile_variant.call_count == 5


def test_a_group_with_a_missing_field_raises():
    with pytest.raises(ValueError, match="not enough values"):
        make_kernel()(GRID, 1, (torch.zeros(4), (None,), True), (2,))
