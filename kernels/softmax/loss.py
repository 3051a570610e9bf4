"""Computes the loss from the rows' statistics. A reduction stores its two divisors after them, for backward."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch.kernel import SUM_BLOCK_SIZE, Flag, Kernel, Size, Value, reduce_partial_sums
from ..launch.speculation import predict_upstream
from .parameters import ClassWeights, LabelVector, RowValues
from .summaries import FIELD_COUNT, get_slot, load_statistics
from .terms import load_labels, load_vector_labels
from .tiles import get_program_rows, get_row_offsets

LOSS_TILE_ROWS = tl.constexpr(512)


class Reduction(NamedTuple):
    loss: Value
    statistics: Value
    row_count: Size
    is_mean: Flag
    stores_divisors: Flag
    partial_sums: Value  # four arrays, each with one float for each tile


class Divisors(NamedTuple):
    """Both divisors are 1 unless the reduction is a mean."""

    weight_sum: Value  # divides the cross entropy
    valid_count: Value  # divides the z-loss


@triton.jit
def load_divisors(statistics: Value, row_count: Value, is_reduced: Value) -> Divisors:
    pointer = statistics + row_count.to(tl.int64) * FIELD_COUNT
    return Divisors(tl.load(pointer, is_reduced, 1.0), tl.load(pointer + 1, is_reduced, 1.0))


@triton.jit
def _store_divisors(statistics: Value, row_count: Value, sums: Divisors, is_mean: Value, mask: Value) -> Divisors:
    divisors = Divisors(tl.where(is_mean, sums.weight_sum, 1.0), tl.where(is_mean, sums.valid_count, 1.0))
    pointer = statistics + row_count.to(tl.int64) * FIELD_COUNT
    tl.store(pointer, divisors.weight_sum, mask)
    tl.store(pointer + 1, divisors.valid_count, mask)
    return divisors


@triton.jit
def _finalize_loss(reduction: Reduction, sums: Value) -> None:
    loss, statistics, row_count, is_mean, stores_divisors, _ = reduction
    loss_sum, z_loss_sum, weight_sum, valid_count = sums
    divisors = _store_divisors(statistics, row_count, Divisors(weight_sum, valid_count), is_mean, stores_divisors)
    tl.store(loss, loss_sum / divisors.weight_sum + z_loss_sum / divisors.valid_count)


@Kernel
def loss_kernel(
    reduction: Reduction, is_reduced: Flag, loss_outer_stride: Size, loss_inner_stride: Size,
    labels: RowValues, weights: ClassWeights, inner_size: Size, class_count: Size, ignore_index: Size, z_loss: float,
) -> None:  # fmt: skip
    rows = get_program_rows(reduction.row_count, inner_size, LOSS_TILE_ROWS)
    _, is_valid, label_weight = load_labels(labels, weights, rows, ignore_index, class_count)
    row = load_statistics(get_slot(reduction.statistics, 0, rows.flat, reduction.row_count), rows.mask)
    log_total = tl.log(row.sum_exp)
    losses = tl.where(is_valid, row.weighted_distance + row.target_sum * log_total, 0.0)
    log_normalizer = tl.where(is_valid & (z_loss != 0), row.row_max + log_total, 0.0)
    z_losses = z_loss * log_normalizer * log_normalizer
    if is_reduced:
        sums = (tl.sum(losses), tl.sum(z_losses), tl.sum(label_weight), tl.sum(is_valid.to(tl.float32)))
        if tl.num_programs(0) == 1:
            _finalize_loss(reduction, sums)
        else:
            for index in tl.static_range(4):
                tl.store(reduction.partial_sums + index * tl.num_programs(0) + tl.program_id(0), sums[index])
    else:
        output = RowValues(reduction.loss, loss_outer_stride, loss_inner_stride)
        tl.store(output.data + get_row_offsets(rows, output), losses + z_losses, rows.mask)


@Kernel
def reduce_loss_kernel(reduction: Reduction, tile_count: Size) -> None:
    loss_sums, z_loss_sums = tl.split(reduce_partial_sums(reduction.partial_sums, tile_count, 4).reshape(2, 2))
    loss_sum, weight_sum = tl.split(loss_sums)
    z_loss_sum, valid_count = tl.split(z_loss_sums)
    _finalize_loss(reduction, (loss_sum, z_loss_sum, weight_sum, valid_count))


@Kernel
def prepare_speculation_kernel(
    history: Value, predicted_upstream: Value, labels: LabelVector, statistics: Value, is_mean: Flag
) -> None:
    """Writes the prediction and the divisors, which a speculative forward needs before it has read every row."""
    predict_upstream(history, predicted_upstream)
    weight_sums, valid_counts = tl.zeros([SUM_BLOCK_SIZE], tl.float32), tl.zeros([SUM_BLOCK_SIZE], tl.float32)
    for start in range(0, labels.row_count, SUM_BLOCK_SIZE):
        rows = tl.arange(0, SUM_BLOCK_SIZE).to(tl.int64) + start
        _, is_valid, label_weight = load_vector_labels(labels, rows, rows < labels.row_count)
        weight_sums += label_weight
        valid_counts += is_valid.to(tl.float32)
    _store_divisors(statistics, labels.row_count, Divisors(tl.sum(weight_sums), tl.sum(valid_counts)), is_mean, True)
