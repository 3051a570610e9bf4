"""One kernel that applies any element-wise formula of up to three inputs and three outputs, with any strides."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .kernel import (
    SINGLE_PROGRAM_GRID,
    SUM_WARPS,
    VECTOR_BYTES,
    VECTOR_LENGTH,
    Flag,
    Kernel,
    Size,
    Value,
    ceil_div,
    reduce_partial_sums,
)
from .speculation import NO_SPECULATION, Speculation, verify_prediction

TILE_SIZE = tl.constexpr(4096)
SCALAR_BLOCK_SIZE = tl.constexpr(1024)  # Each scalar access needs its own address, so fewer fit in registers.
TRANSPOSED_TILE_WIDTH = 16  # columns of a tile when an operand is transposed relative to the others
WARP_COUNT = 8
MAX_VERIFYING_PROGRAMS = 2048  # A launch that verifies a prediction usually exits at once, and sooner if it is small.


class Operands(NamedTuple):
    """Three tensors. An absent one is None."""

    first: Value
    second: Value
    third: Value


class Strides(NamedTuple):
    row: Size
    column: Size


class Layout(NamedTuple):
    """The operands' common shape as a matrix, and its division into tiles."""

    row_count: Size
    column_count: Size
    tile_count: tl.int32
    tiles_per_row: tl.int32
    log2_tile_width: tl.int32
    is_vectorized: Flag


class Coefficients(NamedTuple):
    """Three scalars whose meaning the formula defines."""

    first: float
    second: float
    third: float


class Scalars(NamedTuple):
    """The last argument of a formula."""

    scale: Value
    upstream: Value
    coefficients: Coefficients


@triton.jit
def _get_pointers(data: Value, strides: Strides, rows: Value, columns: Value, VECTORIZED: tl.constexpr) -> Value:
    if VECTORIZED:
        starts = data + (rows * strides.row + columns)[:, None]
        pointers = tl.multiple_of(starts + tl.arange(0, VECTOR_LENGTH)[None, :], [1, VECTOR_BYTES])
    else:
        pointers = data + rows * strides.row + columns * strides.column
    return pointers


@triton.jit
def _apply_formula(
    FORMULA: tl.constexpr, context: Value, rows: Value, columns: Value, mask: Value, VECTORIZED: tl.constexpr
) -> Value:
    """Writes the formula's results for one block, and returns the first result."""
    inputs, input_strides, outputs, output_strides, scalars, writes_outputs = context
    first = tl.load(_get_pointers(inputs.first, input_strides[0], rows, columns, VECTORIZED), mask).to(tl.float32)
    second = tl.load(_get_pointers(inputs.second, input_strides[1], rows, columns, VECTORIZED), mask).to(tl.float32)
    third = 1.0
    if inputs.third is not None:
        third = tl.load(_get_pointers(inputs.third, input_strides[2], rows, columns, VECTORIZED), mask).to(tl.float32)
    results = FORMULA(first, second, third, scalars)
    for index in tl.static_range(len(results)):
        if outputs[index] is not None:
            pointers = _get_pointers(outputs[index], output_strides, rows, columns, VECTORIZED)
            tl.store(pointers, results[index], mask & writes_outputs)
    return results[0]


@Kernel
def elementwise_kernel(
    inputs: Operands, outputs: Operands,
    first_strides: Strides, second_strides: Strides, third_strides: Strides, output_strides: Strides, layout: Layout,
    partial_sums: Value, scale: float, upstream: Value, speculation: Speculation, coefficients: Coefficients,
    FORMULA: tl.constexpr,
) -> None:  # fmt: skip
    row_count, column_count, tile_count, tiles_per_row, log2_width, is_vectorized = layout
    upstream_value, writes_outputs = 1.0, True
    if upstream is not None:
        upstream_value = tl.load(upstream).to(tl.float32)
        if speculation.predicted_upstream is not None:  # noqa: SIM102 (only this test is evaluated at compile time)
            if verify_prediction(speculation, upstream_value):
                return
    elif speculation.predicted_upstream is not None:
        upstream_value = tl.load(speculation.predicted_upstream)
        writes_outputs = upstream_value == upstream_value  # NaN means that there is no prediction.
    input_strides = (first_strides, second_strides, third_strides)
    scalars = Scalars(scale, upstream_value, coefficients)
    context = (inputs, input_strides, outputs, output_strides, scalars, writes_outputs)
    element_count = row_count.to(tl.int64) * column_count
    for step in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        tile = tile_count - 1 - step  # The tiles that the previous kernel wrote last are still in cache.
        start = tl.cast(tile, tl.int64) * TILE_SIZE
        total = 0.0
        if is_vectorized & ((start + TILE_SIZE <= element_count) | (element_count % VECTOR_LENGTH == 0)):
            starts = start + tl.arange(0, TILE_SIZE // VECTOR_LENGTH) * VECTOR_LENGTH
            rows, vector_mask = starts // column_count, (starts < element_count)[:, None]
            values = _apply_formula(FORMULA, context, rows, starts - rows * column_count, vector_mask, True)
            if partial_sums is not None:
                total = tl.sum(tl.sum(tl.where(vector_mask, values, 0.0), 1))
        else:
            # The tile is a rectangle whose width is a power of two, which avoids a division for each element.
            width, height = tl.full([], 1, tl.int32) << log2_width, tl.full([], TILE_SIZE, tl.int32) >> log2_width
            first_row = (tile // tiles_per_row).to(tl.int64) * height
            first_column = (tile % tiles_per_row).to(tl.int64) * width
            used_rows = tl.minimum(row_count - first_row, height)
            used_columns = tl.minimum(column_count - first_column, width)
            for offset in range(0, ((used_rows - 1) * width + used_columns).to(tl.int32), SCALAR_BLOCK_SIZE):
                lanes = tl.arange(0, SCALAR_BLOCK_SIZE) + offset
                tile_rows, tile_columns = lanes >> log2_width, lanes & (width - 1)
                mask = (tile_rows < used_rows) & (tile_columns < used_columns)
                terms = _apply_formula(
                    FORMULA, context, first_row + tile_rows, first_column + tile_columns, mask, False
                )
                if partial_sums is not None:
                    total += tl.sum(tl.where(mask, terms, 0.0))
        if partial_sums is not None:
            tl.store(partial_sums + tile, total)


@Kernel
def sum_kernel(partial_sums: Value, count: Size, total: Value) -> None:
    tl.store(total, tl.sum(reduce_partial_sums(partial_sums, count, 1)))


def _collapse_to_matrices(tensors: Sequence[Tensor]) -> tuple[int, list[tuple[int, int]]] | None:
    """Merges dimensions in the last tensor's memory order, and returns the column count and each tensor's two strides.

    The result is None if more than two dimensions remain.
    """
    shape, strides = tensors[0].shape, [tensor.stride() for tensor in tensors]
    merged: list[tuple[int, list[int]]] = []
    for dim in sorted((dim for dim, size in enumerate(shape) if size != 1), key=strides[-1].__getitem__):
        dim_strides = [stride[dim] for stride in strides]
        if merged and dim_strides == [merged[-1][0] * stride for stride in merged[-1][1]]:
            merged[-1] = merged[-1][0] * shape[dim], merged[-1][1]
        else:
            merged.append((shape[dim], dim_strides))
    if len(merged) > 2:
        return None
    column_count, column_strides = merged[0]
    row_strides = merged[1][1] if len(merged) == 2 else [0] * len(tensors)
    return column_count, list(zip(row_strides, column_strides, strict=True))


def launch_elementwise(
    formula: Any,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor | None] = (),
    *,
    total: Tensor | None = None,
    scale: float = 1.0,
    upstream: Tensor | None = None,
    speculation: Speculation = NO_SPECULATION,
    coefficients: tuple[float, float, float] = (0.0, 0.0, 0.0),
) -> None:
    """Writes `formula(*inputs, Scalars(scale, upstream, coefficients))` to those `outputs` that are not None.

    All tensors have the same shape, and the outputs have the same strides. `total` receives the sum of the formula's
    first result. If `upstream` is None, the prediction in `speculation` replaces it. If both are present and equal,
    the kernel writes no output.
    """
    count, vector_length = inputs[0].numel(), VECTOR_LENGTH.value
    present_outputs = [output for output in outputs if output is not None]
    operands = [*inputs, *present_outputs[:1]]
    if count == 0 or all(operand.is_contiguous() for operand in operands):
        column_count, strides, is_vectorized = max(count, 1), [(0, 1)] * len(operands), True
    elif matrices := _collapse_to_matrices(operands):
        column_count, strides = matrices
        is_vectorized = all(column == 1 and row % vector_length == 0 for row, column in strides)
        is_vectorized &= column_count == count or column_count % vector_length == 0
    else:  # Inputs with three or more dimensions that do not merge are rare, so they are copied.
        inputs = [torch.empty_like(operands[-1], dtype=input.dtype).copy_(input) for input in inputs]
        column_count, strides, is_vectorized = count, [(0, 1)] * len(operands), True
    for operand in (*inputs, *present_outputs):
        is_vectorized &= operand.data_ptr() % VECTOR_BYTES.value == 0

    row_count, is_transposed = count // column_count, any(0 < row < column for row, column in strides)
    log2_width = (min(column_count, TRANSPOSED_TILE_WIDTH if is_transposed else TILE_SIZE.value) - 1).bit_length()
    tiles_per_row = ceil_div(column_count, 1 << log2_width)
    if is_vectorized:
        tile_count = ceil_div(count, TILE_SIZE.value) or 1
    else:
        tile_count = tiles_per_row * ceil_div(row_count, TILE_SIZE.value >> log2_width) or 1
    partial_sums = total if total is None or tile_count == 1 else total.new_empty(tile_count, dtype=torch.float32)
    program_count = tile_count if speculation.history is None else min(tile_count, MAX_VERIFYING_PROGRAMS)
    # The groups are plain tuples here, because constructing NamedTuples would add host time.
    layout = (row_count, column_count, tile_count, tiles_per_row, log2_width, is_vectorized)
    elementwise_kernel(
        (program_count, 1, 1), WARP_COUNT, (*inputs, None)[:3], (*outputs, None, None, None)[:3],
        strides[0], strides[1], strides[len(inputs) - 1], strides[-1], layout,
        partial_sums, scale, upstream, speculation, coefficients, formula,
    )  # fmt: skip
    if partial_sums is not total:
        sum_kernel(SINGLE_PROGRAM_GRID, SUM_WARPS, partial_sums, tile_count, total)
