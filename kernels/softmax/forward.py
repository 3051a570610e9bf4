"""The forward kernel of every softmax operator, which computes each row's statistics in one read of the logits.

A second pass can then write the log-probabilities or a speculative gradient, while the row is still in cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch.kernel import Flag, Kernel, Size, Value
from .backward import GradientRows, compute_row_terms, write_gradients
from .loss import load_divisors
from .parameters import ClassWeights, Config, LossParameters, Matrix, Partitioning, RowValues, Shape, Targets
from .summaries import Statistics, get_slot, load_statistics, make_empty_statistics, merge_statistics, store_statistics
from .terms import DenseTargets, Logits, load_dense_targets, load_labels, load_logits
from .tiles import (
    Columns,
    MatrixRows,
    Region,
    get_pointers,
    get_program_rows,
    get_row_offsets,
    iterate_tiles,
    iterate_unaligned_ends,
)


class Scan(NamedTuple):
    """The first pass, in which partition p writes slot `first_slot + p` of `partial_statistics`."""

    partial_statistics: Value
    first_slot: tl.int32
    is_enabled: Flag


class Outputs(NamedTuple):
    """The outputs of the second pass. At most one is present, and the strides are its own."""

    grad_logits: Value
    log_probs: Value
    outer_stride: Size
    inner_stride: Size
    class_stride: Size


NO_OUTPUTS = Outputs(None, None, 0, 0, 0)


@triton.jit
def scan_tile(total: Statistics, context: Value, columns: Columns, mask: Value, VECTORIZED: tl.constexpr) -> Value:
    """Merges one tile into `total`. If an output follows, the load keeps the tile in cache for the second pass."""
    logits, targets, has_dense_targets, log_probs, grad_logits = context
    EVICTION: tl.constexpr = "" if log_probs is None and grad_logits is None else "evict_last"
    z = load_logits(logits, columns, mask, VECTORIZED, EVICTION)
    weighted_targets = tl.full(z.shape, 0.0, tl.float32)
    if has_dense_targets:
        weighted_targets = load_dense_targets(targets, columns, mask, VECTORIZED)[0]
    return merge_statistics(total, Statistics(z, 1.0, weighted_targets, 0.0), has_dense_targets)


@triton.jit
def load_label_logit(logits: Logits, column: Value, row_mask: Value, column_count: Value) -> Value:
    """Returns the logit in `column`, and whether `logits` contains that column."""
    is_present = row_mask & (column >= 0) & (column < column_count)
    return load_logits(logits, Columns(column, tl.full([1, 1], 0, tl.int32)), is_present, False, ""), is_present


@triton.jit
def merge_label(total: Statistics, label_logit: Value, weighted_target: Value) -> Value:
    logit, is_present = label_logit
    # A multiplication, unlike tl.where, propagates the NaN weight of a label that is out of range.
    weighted_target = weighted_target * tl.broadcast_to(is_present, logit.shape)
    return merge_statistics(total, Statistics(logit, 0.0, weighted_target, 0.0), True)


@triton.jit
def _write_log_probs(state: Value, context: Value, columns: Columns, mask: Value, VECTORIZED: tl.constexpr) -> Value:
    logits, log_probs, row_max, log_total = context
    z = load_logits(logits, columns, mask, VECTORIZED, "evict_first")
    pointers = get_pointers(log_probs, columns, VECTORIZED)
    tl.store(pointers, z - row_max - log_total, mask, eviction_policy="evict_first")
    return state


@Kernel
def forward_kernel(
    logits: Matrix, targets: Targets, weights: ClassWeights, shape: Shape, partitioning: Partitioning,
    loss: LossParameters, statistics: Value, scan: Scan, predicted_upstream: Value, outputs: Outputs,
    writes_log_probs: Flag, config: Config,
) -> None:  # fmt: skip
    """Partitioned rows take one launch for the scan and, after the merge, a second one for the log-probabilities."""
    smoothing = loss.smoothing_per_class if config.SUPPORTS_SMOOTHING else 0.0
    softcap = loss.softcap if config.SUPPORTS_SOFTCAP else 0.0
    rows = get_program_rows(shape.row_count, shape.inner_size, config.TILE_ROWS)
    offsets = get_row_offsets(rows, logits)
    source = Logits(MatrixRows(logits.data, offsets, logits.class_stride), softcap, None)
    labels = RowValues(targets.labels, targets.outer_stride, targets.inner_stride)
    row_labels = load_labels(labels, weights, rows, loss.ignore_index, shape.class_count)
    # An ignored row is not read, unless its log-probabilities are requested.
    row_mask = row_labels.is_valid if outputs.log_probs is None else rows.mask
    region = Region(row_mask, offsets, shape.column_count, rows.partition, partitioning)
    has_dense_targets = True if targets.probabilities is not None else smoothing != 0
    dense_targets = DenseTargets(
        MatrixRows(targets.probabilities, get_row_offsets(rows, targets), targets.class_stride),
        ClassWeights(weights.data, weights.stride, weights.is_present if config.SUPPORTS_DENSE_WEIGHTS else False),
        shape.first_class, loss.label_fraction, smoothing,
    )  # fmt: skip
    if predicted_upstream is not None:  # These loads are issued early, so that they overlap with the scan.
        upstream, divisors = tl.load(predicted_upstream), load_divisors(statistics, shape.row_count, True)

    if True if outputs.log_probs is None else scan.is_enabled:
        context = (source, dense_targets, has_dense_targets, outputs.log_probs, outputs.grad_logits)
        lanes = make_empty_statistics(config.TILE_ROWS, config.LANE_COUNT)
        lanes = iterate_tiles(scan_tile, lanes, context, region, config.TILE_COLUMNS, config.VECTORIZED)
        if targets.labels is not None:
            label_column, label_mask = row_labels.label - shape.first_class, row_labels.is_valid & (rows.partition == 0)
            label_logit = load_label_logit(source, label_column, label_mask, shape.column_count)
        row = lanes
        if config.LANE_COUNT > 1:
            row = merge_statistics(make_empty_statistics(config.TILE_ROWS, 1), lanes, has_dense_targets)
        row = iterate_unaligned_ends(scan_tile, row, context, region, config.VECTORIZED)
        if targets.labels is not None:
            row = merge_label(row, label_logit, loss.label_fraction * row_labels.weight)
        slot = get_slot(scan.partial_statistics, scan.first_slot + rows.partition, rows.flat, shape.row_count)
        store_statistics(slot, row, rows.mask)
    else:
        row = load_statistics(get_slot(statistics, 0, rows.flat, shape.row_count), rows.mask)

    # The second pass runs in reverse, because the end of the row is the most likely to be in cache.
    output_offsets = get_row_offsets(rows, outputs)
    if False if outputs.log_probs is None else writes_log_probs:
        log_probs = MatrixRows(outputs.log_probs, output_offsets, outputs.class_stride)
        output_context = (source, log_probs, row.row_max, tl.log(row.sum_exp))
        iterate_tiles(
            _write_log_probs, row.row_max, output_context, region, config.TILE_COLUMNS, config.VECTORIZED, True
        )
        iterate_unaligned_ends(_write_log_probs, row.row_max, output_context, region, config.VECTORIZED)
    if False if predicted_upstream is None else upstream == upstream:  # NaN means that there is no prediction.
        terms = compute_row_terms(row, row_labels, upstream, divisors, loss.label_fraction, loss.z_loss)
        absent = MatrixRows(None, 0, 0)
        gradients = GradientRows(absent, MatrixRows(outputs.grad_logits, output_offsets, outputs.class_stride), absent)
        all_rows = Region(rows.mask, offsets, shape.column_count, rows.partition, partitioning)
        write_gradients(
            source, dense_targets, gradients, row_labels.is_valid, terms, all_rows,
            logits.data, config.TILE_COLUMNS, config.VECTORIZED,
        )  # fmt: skip
