"""Stores and merges summary statistics: four floats that describe a row, or some of its classes."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch.kernel import Kernel, Size, Value
from .terms import compute_exp
from .tiles import broadcast_from_lanes, reduce_to_lanes

FIELD_COUNT = tl.constexpr(4)
# A running maximum starts at this value, not at -inf, so that a tile of masked logits gives exp(-inf), not exp(NaN).
MIN_FLOAT32 = tl.constexpr(-3.4028234663852886e38)
MERGE_TILE_ROWS, MERGE_TILE_SLOTS = tl.constexpr(32), tl.constexpr(16)


class Statistics(NamedTuple):
    """The statistics of logits z and weighted targets q. The sums use z - max z, so an offset costs no precision."""

    row_max: Value  # max z
    sum_exp: Value  # sum exp(z - row_max)
    target_sum: Value  # sum q
    weighted_distance: Value  # sum q (row_max - z)


@triton.jit
def make_empty_statistics(TILE_ROWS: tl.constexpr, LANE_COUNT: tl.constexpr) -> Statistics:
    zeros = tl.full([TILE_ROWS, LANE_COUNT], 0.0, tl.float32)
    return Statistics(zeros + MIN_FLOAT32, zeros, zeros, zeros)


@triton.jit
def merge_statistics(total: Statistics, block: Statistics, has_targets: Value) -> Statistics:
    """Merges the columns of `block` into `total`. A single logit z has the statistics (z, 1, q, 0).

    Unless `has_targets` is true, the two target fields of `total` are returned unchanged.
    """
    LANE_COUNT: tl.constexpr = total.row_max.shape[1]
    row_max = tl.maximum(total.row_max, reduce_to_lanes(tl.max, block.row_max, LANE_COUNT))
    shifts = block.row_max - broadcast_from_lanes(row_max, block.row_max)
    terms = block.sum_exp * compute_exp(shifts)
    sum_exp = total.sum_exp * compute_exp(total.row_max - row_max) + reduce_to_lanes(tl.sum, terms, LANE_COUNT)
    target_sum, distance = total.target_sum, total.weighted_distance
    if has_targets:
        distances = tl.fma(-block.target_sum, tl.where(block.target_sum != 0, shifts, 0.0), block.weighted_distance)
        correction = tl.where(target_sum != 0, target_sum * (row_max - total.row_max), 0.0)
        distance += correction + reduce_to_lanes(tl.sum, distances, LANE_COUNT)
        # The product with zero gives the targets the register layout of `terms`.
        target_sum += reduce_to_lanes(tl.sum, tl.fma(0.0, terms, block.target_sum), LANE_COUNT)
    return Statistics(row_max, sum_exp, target_sum, distance)


@triton.jit
def get_slot(buffer: Value, index: Value, rows: Value, row_count: Value) -> Value:
    """Returns the pointers to the first field, and the field stride, in a `buffer` of shape (slots, fields, rows)."""
    return buffer + index * (row_count.to(tl.int64) * FIELD_COUNT) + rows, row_count.to(tl.int64)


@triton.jit
def store_statistics(slot: Value, statistics: Statistics, mask: Value) -> None:
    pointers, field_stride = slot
    for field in tl.static_range(FIELD_COUNT):
        tl.store(pointers + field * field_stride, statistics[field], mask)


@triton.jit
def load_statistics(slot: Value, mask: Value) -> Statistics:
    pointers, field_stride = slot
    return Statistics(
        tl.load(pointers, mask, MIN_FLOAT32),
        tl.load(pointers + field_stride, mask, 0.0),
        tl.load(pointers + 2 * field_stride, mask, 0.0),
        tl.load(pointers + 3 * field_stride, mask, 0.0),
    )


@Kernel
def merge_kernel(partial_statistics: Value, slot_count: tl.int32, row_count: Size, statistics: Value) -> None:
    rows = tl.program_id(0).to(tl.int64) * MERGE_TILE_ROWS + tl.arange(0, MERGE_TILE_ROWS)[:, None]
    total = make_empty_statistics(MERGE_TILE_ROWS, 1)
    for start in range(0, slot_count, MERGE_TILE_SLOTS):
        indices = start + tl.arange(0, MERGE_TILE_SLOTS)[None, :]
        slots = get_slot(partial_statistics, indices, rows, row_count)
        block = load_statistics(slots, (rows < row_count) & (indices < slot_count))
        total = merge_statistics(total, block, True)
    store_statistics(get_slot(statistics, 0, rows, row_count), total, rows < row_count)
