"""Iterates over the tiles of a program's rows, in a tensor that is indexed as (outer, inner, class)."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch.kernel import VECTOR_BYTES, VECTOR_LENGTH, Value
from .parameters import Partitioning


class Rows(NamedTuple):
    """The indices of one program's rows, as (TILE_ROWS, 1) blocks, and the index of its partition of the classes."""

    outer: Value
    inner: Value
    flat: Value
    mask: Value
    partition: Value


class Columns(NamedTuple):
    """The columns `start + lanes`. Only `start` needs 64 bits, which saves a register for each element."""

    start: Value
    lanes: Value


class MatrixRows(NamedTuple):
    """One program's rows of a matrix."""

    data: Value
    row_offsets: Value
    class_stride: Value


class Region(NamedTuple):
    """The elements that one program iterates over. `row_offsets` determines the alignment of each row."""

    row_mask: Value
    row_offsets: Value
    column_count: Value
    partition: Value
    partitioning: Partitioning  # Its `tiles_per_partition` is None if each partition is a single tile.


@triton.jit
def get_program_rows(row_count: Value, inner_size: Value, TILE_ROWS: tl.constexpr) -> Rows:
    tile = tl.program_id(0)
    outer, inner_tile = tile * 0, tile
    if inner_size < row_count:  # Every thread would execute the division, which most inputs do not need.
        tiles_per_outer = tl.cdiv(inner_size, TILE_ROWS).to(tl.int32)
        outer, inner_tile = tile // tiles_per_outer, tile % tiles_per_outer
    inner = inner_tile.to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    outer = outer.to(tl.int64)
    return Rows(outer, inner, outer * inner_size + inner, inner < inner_size, tl.program_id(1))


@triton.jit
def get_row_offsets(rows: Rows, tensor: Value) -> Value:
    """`tensor` is any group that has an `outer_stride` and an `inner_stride`."""
    return rows.outer * tensor.outer_stride + rows.inner * tensor.inner_stride


@triton.jit
def get_pointers(matrix: MatrixRows, columns: Columns, VECTORIZED: tl.constexpr) -> Value:
    data, row_offsets, class_stride = matrix
    if VECTORIZED:
        pointers = tl.multiple_of(data + (row_offsets + columns.start) + columns.lanes, [1, VECTOR_BYTES])
    else:
        pointers = data + (row_offsets + columns.start * class_stride) + columns.lanes.to(tl.int64) * class_stride
    return pointers


@triton.jit
def store_tile(
    matrix: MatrixRows, columns: Columns, tile: Value, mask: Value, VECTORIZED: tl.constexpr, EVICTION: tl.constexpr
) -> None:
    data, row_offsets, class_stride = matrix
    tile = tile.to(data.dtype.element_ty)
    # In the narrowest tiles, adjacent threads hold adjacent rows. A visible class stride of 1 makes the compiler
    # transpose that layout for the store.
    if class_stride == 1 if tile.shape[1] <= VECTOR_LENGTH else False:
        tl.store(data + (row_offsets + columns.start) + columns.lanes, tile, mask)
    else:
        tl.store(get_pointers(matrix, columns, VECTORIZED), tile, mask, eviction_policy=EVICTION)


@triton.jit
def iterate_tiles(
    VISITOR: tl.constexpr, state: Value, context: Value, region: Region,
    TILE_COLUMNS: tl.constexpr, VECTORIZED: tl.constexpr, REVERSE: tl.constexpr = False,
) -> Value:  # fmt: skip
    """Computes `state = VISITOR(state, context, columns, mask, VECTORIZED)` for each tile of `region`.

    If VECTORIZED, the tiles cover only the aligned range of each row, and `iterate_unaligned_ends` covers the rest.
    """
    row_mask, _, column_count, partition, partitioning = region
    aligned_range = get_aligned_range(region, VECTORIZED)
    if partitioning.tiles_per_partition is None:  # Even a loop with one iteration would use more registers.
        columns, mask = get_tile_columns(row_mask, aligned_range, partition, TILE_COLUMNS, VECTORIZED)
        state = VISITOR(state, context, columns, mask, VECTORIZED)
    else:
        start = partition * partitioning.tiles_per_partition
        stop = tl.minimum(start + partitioning.tiles_per_partition, tl.cdiv(column_count, TILE_COLUMNS).to(tl.int32))
        for step in range(start, stop):
            index = start + stop - 1 - step if REVERSE else step
            columns, mask = get_tile_columns(row_mask, aligned_range, index, TILE_COLUMNS, VECTORIZED)
            state = VISITOR(state, context, columns, mask, VECTORIZED)
    return state


@triton.jit
def get_tile_columns(
    row_mask: Value, aligned_range: Value, index: Value, TILE_COLUMNS: tl.constexpr, VECTORIZED: tl.constexpr
) -> Value:
    """Returns the columns and the mask of the tile at `index` in `aligned_range`."""
    aligned_start, aligned_length = aligned_range
    start = tl.cast(index, tl.int64) * TILE_COLUMNS
    width = tl.where(row_mask, tl.minimum(aligned_length - start, TILE_COLUMNS), 0).to(tl.int32)
    if VECTORIZED:
        width = width // VECTOR_LENGTH * VECTOR_LENGTH  # This keeps the value, and shows its divisor to the compiler.
    lanes = tl.arange(0, TILE_COLUMNS)[None, :]
    return Columns(aligned_start + start, lanes), lanes < width


@triton.jit
def iterate_unaligned_ends(
    VISITOR: tl.constexpr, state: Value, context: Value, region: Region, VECTORIZED: tl.constexpr
) -> Value:
    """Visits the classes before and after the aligned range of each row, with scalar accesses."""
    row_mask, _, column_count, partition, partitioning = region
    if VECTORIZED:  # noqa: SIM102 (only this test is evaluated at compile time)
        if partitioning.has_unaligned_ends & (partition == 0):
            aligned_start, aligned_length = get_aligned_range(region, VECTORIZED)
            lanes = tl.arange(0, 2 * VECTOR_LENGTH)[None, :]
            start = tl.where(lanes < aligned_start, 0, aligned_length)
            state = VISITOR(state, context, Columns(start, lanes), row_mask & (start + lanes < column_count), False)
    return state


@triton.jit
def get_aligned_range(region: Region, VECTORIZED: tl.constexpr) -> Value:
    """Returns the start and the length of the range of each row that consists of whole, aligned vectors."""
    start, length = region.column_count.to(tl.int64) * 0, region.column_count.to(tl.int64)
    if VECTORIZED:
        start = -region.row_offsets & (VECTOR_LENGTH - 1)
        length = tl.maximum(length - start, 0) & -VECTOR_LENGTH
    return start, length


@triton.jit
def reduce_to_lanes(REDUCE: tl.constexpr, block: Value, LANE_COUNT: tl.constexpr) -> Value:
    """Reduces `block` to LANE_COUNT columns. With one column for each thread of a row, no thread synchronizes."""
    return (
        REDUCE(block, 1, keep_dims=True) if LANE_COUNT == 1 else REDUCE(REDUCE(_group_by_lane(block, LANE_COUNT), 3), 1)
    )


@triton.jit
def broadcast_from_lanes(reduced: Value, block: Value) -> Value:
    """Gives each element of `block` the value of the column of `reduced` that `reduce_to_lanes` assigns it to."""
    if reduced.shape[1] > 1:
        grouped = tl.broadcast(reduced[:, None, :, None], _group_by_lane(block, reduced.shape[1]))[0]
        reduced = grouped.reshape(block.shape)
    return reduced


@triton.jit
def _group_by_lane(block: Value, LANE_COUNT: tl.constexpr) -> Value:
    return block.reshape(block.shape[0], block.shape[1] // (LANE_COUNT * VECTOR_LENGTH), LANE_COUNT, VECTOR_LENGTH)
