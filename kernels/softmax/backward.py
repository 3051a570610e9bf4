"""The backward kernel of every softmax operator, which reads the logits once and writes their gradient once.

With weighted targets q, loss scale s and upstream gradient u of the log-probabilities, the gradient of the capped
logits is `softmax * (s sum(q) + z-loss term - sum(u)) - s q + u`. It is scaled in float32, then rounded once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch.kernel import Flag, Kernel, Size, Value
from ..launch.speculation import Speculation, verify_prediction
from .loss import Divisors, load_divisors
from .parameters import ClassWeights, Config, LossParameters, Matrix, Partitioning, RowValues, Shape, Targets
from .summaries import Statistics, get_slot, load_statistics
from .terms import DenseTargets, Logits, RowLabels, compute_exp, load_dense_targets, load_labels, load_logits
from .tiles import (
    Columns,
    MatrixRows,
    Region,
    get_pointers,
    get_program_rows,
    get_row_offsets,
    iterate_tiles,
    iterate_unaligned_ends,
    reduce_to_lanes,
    store_tile,
)


class Gradients(NamedTuple):
    """The outputs of backward, which have the same strides. Either may be None."""

    logits: Value
    probabilities: Value
    outer_stride: Size
    inner_stride: Size
    class_stride: Size


class GradientRows(NamedTuple):
    """One program's rows of the upstream gradient and of the two outputs. Any of them may be absent."""

    log_probs: MatrixRows
    logits: MatrixRows
    probabilities: MatrixRows


class RowTerms(NamedTuple):
    """The terms of the gradient that are constant along a row."""

    row_max: Value
    sum_exp: Value
    softmax_scale: Value
    loss_scale: Value
    label: Value
    label_scale: Value


@triton.jit
def compute_row_terms(
    row: Statistics, labels: RowLabels, upstream: Value, divisors: Divisors, label_fraction: Value, z_loss: Value
) -> RowTerms:
    label, is_valid, label_weight = labels
    loss_scale = tl.where(is_valid, upstream / divisors.weight_sum, 0.0)
    softmax_scale = loss_scale * tl.where(is_valid, row.target_sum, 0.0)
    if z_loss != 0:
        log_normalizer = row.row_max + tl.log(row.sum_exp)
        softmax_scale += tl.where(is_valid, log_normalizer * (2.0 * z_loss * upstream / divisors.valid_count), 0.0)
    label_scale = loss_scale * (label_fraction * label_weight)
    return RowTerms(row.row_max, row.sum_exp, softmax_scale, loss_scale, label, label_scale)


@triton.jit
def _sum_upstream_tile(
    total: Value, upstream: MatrixRows, columns: Columns, mask: Value, VECTORIZED: tl.constexpr
) -> Value:
    values = tl.load(get_pointers(upstream, columns, VECTORIZED), mask, 0.0, eviction_policy="evict_last")
    return total + reduce_to_lanes(tl.sum, values.to(tl.float32), total.shape[1])


@triton.jit
def _write_gradient_tile(
    state: Value, context: Value, columns: Columns, mask: Value, VECTORIZED: tl.constexpr
) -> Value:
    logits, targets, gradients, is_active, row, exp_scale, cached_tensor = context
    load_mask = mask & is_active
    # The hint keeps cache space for rows that will be read again. Without such rows, it would evict half-used lines.
    EVICTION: tl.constexpr = "" if cached_tensor is None else "evict_first"
    z = load_logits(logits, columns, load_mask, VECTORIZED, EVICTION)
    gradient = compute_exp(z - row.row_max) * exp_scale
    label_lane = tl.minimum(tl.maximum(row.label - targets.first_class - columns.start, -1), 2**30).to(tl.int32)
    # Only one tile of a wide row contains its label, and the other tiles skip the comparison for each class.
    if tl.max((label_lane >= 0) & (label_lane < z.shape[1])) != 0 if VECTORIZED and z.shape[0] == 1 else True:
        gradient = tl.where(columns.lanes == label_lane, gradient - row.label_scale, gradient)
    if True if targets.probabilities.data is not None else targets.smoothing_per_class != 0:
        weighted_targets, weights = load_dense_targets(targets, columns, load_mask, VECTORIZED)
        gradient = tl.fma(-row.loss_scale, weighted_targets, gradient)
        if gradients.probabilities.data is not None:
            log_probs = z - row.row_max - tl.log(row.sum_exp)
            target_pointers = get_pointers(gradients.probabilities, columns, VECTORIZED)
            tl.store(target_pointers, -row.loss_scale * targets.label_fraction * weights * log_probs, mask)
    if gradients.log_probs.data is not None:
        upstream_pointers = get_pointers(gradients.log_probs, columns, VECTORIZED)
        gradient += tl.load(upstream_pointers, mask, 0.0, eviction_policy=EVICTION).to(tl.float32)
    if logits.softcap != 0:
        tanh = tl.where(load_mask, z * (1.0 / logits.softcap), 0.0)
        gradient *= tl.fma(-tanh, tanh, 1.0)
    if gradients.logits.data is not None:
        store_tile(gradients.logits, columns, gradient, mask, VECTORIZED, EVICTION)
    return state


@triton.jit
def write_gradients(
    logits: Logits, targets: DenseTargets, gradients: GradientRows, is_active: Value, row: RowTerms, region: Region,
    cached_tensor: Value, TILE_COLUMNS: tl.constexpr, VECTORIZED: tl.constexpr,
) -> None:  # fmt: skip
    """Rows that are not `is_active` get zeros. `cached_tensor` is a tensor that this launch has read, or None."""
    exp_scale = tl.where(is_active, row.softmax_scale / row.sum_exp, 0.0)
    context = (logits, targets, gradients, is_active, row, exp_scale, cached_tensor)
    iterate_tiles(_write_gradient_tile, row.row_max, context, region, TILE_COLUMNS, VECTORIZED, True)
    iterate_unaligned_ends(_write_gradient_tile, row.row_max, context, region, VECTORIZED)


@Kernel
def backward_kernel(
    logits: Matrix, targets: Targets, weights: ClassWeights, shape: Shape, partitioning: Partitioning,
    loss: LossParameters, statistics: Value, grad_loss: RowValues, is_reduced: Flag, speculation: Speculation,
    grad_log_probs: Matrix, upstream_sums: Value, has_upstream_sums: Flag, outputs: Gradients, config: Config,
) -> None:  # fmt: skip
    if speculation.predicted_upstream is not None:  # noqa: SIM102 (only this test is evaluated at compile time)
        if verify_prediction(speculation, tl.load(grad_loss.data).to(tl.float32)):
            return
    smoothing = loss.smoothing_per_class if config.SUPPORTS_SMOOTHING else 0.0
    softcap = loss.softcap if config.SUPPORTS_SOFTCAP else 0.0
    rows = get_program_rows(shape.row_count, shape.inner_size, config.TILE_ROWS)
    offsets = get_row_offsets(rows, logits)
    labels = RowValues(targets.labels, targets.outer_stride, targets.inner_stride)
    label, is_valid, label_weight = load_labels(labels, weights, rows, loss.ignore_index, shape.class_count)
    is_active = is_valid if grad_log_probs.data is None else rows.mask
    region = Region(rows.mask, offsets, shape.column_count, rows.partition, partitioning)
    row = load_statistics(get_slot(statistics, 0, rows.flat, shape.row_count), rows.mask)

    zeros = tl.full([config.TILE_ROWS, 1], 0.0, tl.float32)
    terms = RowTerms(row.row_max, row.sum_exp, zeros, zeros, label, zeros)
    if grad_loss.data is not None:
        row_upstream = tl.load(grad_loss.data + get_row_offsets(rows, grad_loss), is_valid, 0.0).to(tl.float32)
        row_labels = RowLabels(label, is_valid, zeros if targets.labels is None else label_weight)
        divisors = load_divisors(statistics, shape.row_count, is_reduced)
        terms = compute_row_terms(row, row_labels, row_upstream, divisors, loss.label_fraction, loss.z_loss)
    upstream = MatrixRows(grad_log_probs.data, get_row_offsets(rows, grad_log_probs), grad_log_probs.class_stride)
    if grad_log_probs.data is not None:
        if has_upstream_sums:
            total = tl.load(upstream_sums + rows.flat, rows.mask, 0.0)
        else:
            lane_sums = tl.full([config.TILE_ROWS, config.LANE_COUNT], 0.0, tl.float32)
            lane_sums = iterate_tiles(
                _sum_upstream_tile, lane_sums, upstream, region, config.TILE_COLUMNS, config.VECTORIZED
            )
            total = tl.sum(lane_sums, 1, keep_dims=True)
            total = iterate_unaligned_ends(_sum_upstream_tile, total, upstream, region, config.VECTORIZED)
        softmax_scale = terms.softmax_scale - total
        terms = RowTerms(row.row_max, row.sum_exp, softmax_scale, terms.loss_scale, label, terms.label_scale)

    dense_targets = DenseTargets(
        MatrixRows(targets.probabilities, get_row_offsets(rows, targets), targets.class_stride),
        ClassWeights(weights.data, weights.stride, weights.is_present if config.SUPPORTS_DENSE_WEIGHTS else False),
        shape.first_class, loss.label_fraction, smoothing,
    )  # fmt: skip
    output_offsets = get_row_offsets(rows, outputs)
    gradients = GradientRows(
        upstream,
        MatrixRows(outputs.logits, output_offsets, outputs.class_stride),
        MatrixRows(outputs.probabilities, output_offsets, outputs.class_stride),
    )
    source = Logits(MatrixRows(logits.data, offsets, logits.class_stride), softcap, None)
    write_gradients(
        source, dense_targets, gradients, is_active, terms, region,
        grad_log_probs.data, config.TILE_COLUMNS, config.VECTORIZED,
    )  # fmt: skip
