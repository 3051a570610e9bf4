"""A speculative forward for rows that are too wide for each program to keep a whole row in cache.

Many programs share a row, with one tile each. A program scans its tile of one row, then writes the gradient of the same
tile `lag` rows earlier. The lag is large enough for that row's scan to be complete, and small enough for the row to be
in cache.

Devices start programs in order, but none guarantees it. A program that times out therefore only invalidates the
prediction, and a second kernel collects the statistics. Each program is one warp, whose threads all read the same
values and never diverge.

Programs communicate only through `packed_statistics`. They write it with atomics and read it with volatile loads, which
are relaxed atomic loads in PTX's memory model.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch.kernel import Flag, Kernel, Value
from .backward import GradientRows, compute_row_terms, write_gradients
from .forward import load_label_logit, merge_label, scan_tile
from .loss import load_divisors
from .parameters import LabelVector, Partitioning
from .summaries import Statistics, get_slot, make_empty_statistics, merge_statistics, store_statistics
from .terms import DenseTargets, Logits, RowLabels, load_vector_labels
from .tiles import (
    Columns,
    MatrixRows,
    Region,
    get_aligned_range,
    get_pointers,
    get_tile_columns,
    iterate_tiles,
    iterate_unaligned_ends,
)
from .tiling import MAX_PIPELINE_PARTITIONS

MAX_PARTITIONS, WARP_SIZE = tl.constexpr(MAX_PIPELINE_PARTITIONS), tl.constexpr(32)
MAX_POLLS = tl.constexpr(1000)


class PackedStatistics(NamedTuple):
    data: Value  # one int64 for each partition of each row, then the timeout flag
    partition_count: tl.int32


@triton.jit
def _prefetch_tile(logits: Value, region: Region, TILE_COLUMNS: tl.constexpr, EVICTION: tl.constexpr) -> Logits:
    """Issues the load of a tile without using its result, so that a program's two loads overlap with its other work."""
    aligned_range = get_aligned_range(region, True)
    columns, mask = get_tile_columns(region.row_mask, aligned_range, region.partition, TILE_COLUMNS, True)
    matrix = MatrixRows(logits, region.row_offsets, 1)
    tile = tl.load(get_pointers(matrix, columns, True), mask, float("-inf"), eviction_policy=EVICTION)
    return Logits(matrix, 0.0, tile)


@triton.jit
def _pack_statistics(statistics: Statistics) -> Value:
    """Packs `row_max` and `sum_exp` into one int64. They are never both zero, so zero marks an unwritten entry."""
    row_max = tl.sum(statistics.row_max).to(tl.uint32, bitcast=True)
    sum_exp = tl.sum(statistics.sum_exp).to(tl.uint32, bitcast=True)
    return (row_max.to(tl.int64) << 32) | sum_exp.to(tl.int64)


@triton.jit
def _load_entries(packed_statistics: PackedStatistics, row: Value) -> Value:
    data, partition_count = packed_statistics
    row_start = data + row * partition_count
    return tl.load(row_start + tl.minimum(tl.arange(0, MAX_PARTITIONS)[None, :], partition_count - 1), volatile=True)


@triton.jit
def _merge_entries(entries: Value, partition_count: Value) -> Value:
    maxima = (entries >> 32).to(tl.int32)
    sums = tl.where(tl.arange(0, MAX_PARTITIONS)[None, :] < partition_count, entries, 0)
    block = Statistics(maxima.to(tl.float32, bitcast=True), sums.to(tl.int32).to(tl.float32, bitcast=True), 0.0, 0.0)
    return merge_statistics(make_empty_statistics(1, 1), block, False)


@triton.jit
def _get_timeout_flag(packed_statistics: PackedStatistics, row_count: Value) -> Value:
    return packed_statistics.data + row_count.to(tl.int64) * packed_statistics.partition_count


@triton.jit
def _wait_for_row(packed_statistics: PackedStatistics, row: Value, timeout_flag: Value) -> Value:
    entries, poll_count = _load_entries(packed_statistics, row), 0
    while (tl.max(entries == 0) != 0) & (poll_count < MAX_POLLS):
        entries = _load_entries(packed_statistics, row)
        # After any program's timeout the gradient is discarded, so the other programs stop waiting.
        poll_count = tl.where(tl.load(timeout_flag, volatile=True) != 0, MAX_POLLS, poll_count + 1)
    if poll_count == MAX_POLLS:
        tl.atomic_xchg(timeout_flag, 1, sem="relaxed")
    return _merge_entries(entries, packed_statistics.partition_count)


@triton.jit
def _write_zeros(state: Value, matrix: MatrixRows, columns: Columns, mask: Value, VECTORIZED: tl.constexpr) -> Value:
    tl.store(get_pointers(matrix, columns, VECTORIZED), 0.0, mask, eviction_policy="evict_first")
    return state


@Kernel
def pipelined_kernel(
    logits: Value, labels: LabelVector, statistics: Value, packed_statistics: PackedStatistics, lag: tl.int32,
    has_unaligned_ends: Flag, z_loss: float, predicted_upstream: Value, grad_logits: Value, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row_count, class_count, partition_count = labels.row_count, labels.class_count, packed_statistics.partition_count
    scan_row, partition = (tl.program_id(0) // partition_count).to(tl.int64), tl.program_id(0) % partition_count
    write_row, partitioning = scan_row - lag, Partitioning(None, has_unaligned_ends)
    upstream = tl.load(predicted_upstream, eviction_policy="evict_last")
    divisors = load_divisors(statistics, row_count, True)
    writes_gradient = (write_row >= 0) & (upstream == upstream)  # NaN means that there is no prediction.
    # Ignored rows are read too, because loads that depended on the label would slow every row by 5%.
    scan_region = Region(scan_row < row_count, scan_row * class_count, class_count, partition, partitioning)
    scan_logits = _prefetch_tile(logits, scan_region, TILE_COLUMNS, "evict_last")
    reread_region = Region(write_row >= 0, write_row * class_count, class_count, partition, partitioning)
    reread_logits = _prefetch_tile(logits, reread_region, TILE_COLUMNS, "evict_first")
    label, is_valid, label_weight = load_vector_labels(labels, write_row, write_row >= 0)

    absent = MatrixRows(None, 0, 0)
    targets = DenseTargets(absent, labels.weights, 0, 1.0, 0.0)
    if scan_row < row_count:
        context = (scan_logits, targets, False, None, None)
        lanes = iterate_tiles(scan_tile, make_empty_statistics(1, WARP_SIZE), context, scan_region, TILE_COLUMNS, True)
        total = merge_statistics(make_empty_statistics(1, 1), lanes, False)
        total = iterate_unaligned_ends(scan_tile, total, context, scan_region, True)
        tl.atomic_xchg(packed_statistics.data + tl.program_id(0), _pack_statistics(total), sem="relaxed")
    output = MatrixRows(grad_logits, write_row * class_count, 1)
    write_region = Region(True, output.row_offsets, class_count, partition, partitioning)
    if writes_gradient & is_valid:
        merged = _wait_for_row(packed_statistics, write_row, _get_timeout_flag(packed_statistics, row_count))
        # The statistics become scalars, because blocks could make the compiler change the layout of the tile.
        row = Statistics(tl.sum(merged.row_max), tl.sum(merged.sum_exp), label_weight, 0.0)
        row_labels = RowLabels(tl.full([1, 1], label, tl.int64), is_valid, label_weight)
        terms = compute_row_terms(row, row_labels, upstream, divisors, 1.0, z_loss)
        gradients = GradientRows(absent, output, absent)
        write_gradients(reread_logits, targets, gradients, is_valid, terms, write_region, logits, TILE_COLUMNS, True)
    elif writes_gradient:
        iterate_tiles(_write_zeros, partition, output, write_region, TILE_COLUMNS, True)
        iterate_unaligned_ends(_write_zeros, partition, output, write_region, True)


@Kernel
def collect_statistics_kernel(
    logits: Value,
    labels: LabelVector,
    statistics: Value,
    packed_statistics: PackedStatistics,
    predicted_upstream: Value,
) -> None:
    """Writes each row's statistics, and invalidates the prediction if a program of `pipelined_kernel` timed out."""
    row = tl.program_id(0).to(tl.int64)
    if row == 0:
        tl.store(predicted_upstream, float("nan"), tl.load(_get_timeout_flag(packed_statistics, labels.row_count)) != 0)
    label, is_valid, label_weight = load_vector_labels(labels, row, row < labels.row_count)
    source = Logits(MatrixRows(logits, row * labels.class_count, 1), 0.0, None)
    label_logit = load_label_logit(source, label, is_valid, labels.class_count)
    total = _merge_entries(_load_entries(packed_statistics, row), packed_statistics.partition_count)
    total = merge_label(total, label_logit, label_weight)
    store_statistics(get_slot(statistics, 0, tl.full([1, 1], row, tl.int64), labels.row_count), total, True)
