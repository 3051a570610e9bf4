"""Loads the logits and the targets of a tile, for both forward and backward."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch.kernel import Value
from .parameters import ClassWeights, LabelVector, RowValues
from .tiles import Columns, MatrixRows, Rows, get_pointers, get_row_offsets

LOG2_E = tl.constexpr(1.4426950408889634)


class Logits(NamedTuple):
    matrix: MatrixRows
    softcap: Value  # 0 disables the cap.
    prefetched_tile: Value  # the program's only vectorized tile, or None


class RowLabels(NamedTuple):
    label: Value
    is_valid: Value  # whether the row exists and is not ignored
    weight: Value  # the row's weight in a mean, which is NaN for a label that is out of range


class DenseTargets(NamedTuple):
    """The targets that apply to every class: probability targets and label smoothing."""

    probabilities: MatrixRows
    weights: ClassWeights
    first_class: Value
    label_fraction: Value
    smoothing_per_class: Value


@triton.jit
def compute_exp(x: Value) -> Value:
    return tl.exp2(x * LOG2_E)


@triton.jit
def _compute_tanh(x: Value) -> Value:
    """This takes fewer instructions than libdevice's tanh. Near 0, where the subtraction cancels, it uses a series."""
    root = tl.rsqrt(tl.exp2(tl.abs(x) * (2 * LOG2_E)) + 1.0)  # A division would take six instructions.
    magnitude = tl.fma(-2.0 * root, root, 1.0)
    square = x * x
    series = tl.fma(x * square, tl.fma(square, tl.fma(square, -17 / 315, 2 / 15), -1 / 3), x)
    return tl.where(square < 0.04, series, tl.where(x < 0, -magnitude, magnitude))


@triton.jit
def load_logits(
    logits: Logits, columns: Columns, mask: Value, VECTORIZED: tl.constexpr, EVICTION: tl.constexpr
) -> Value:
    """Returns the capped logits in float32, and -inf outside `mask`."""
    if VECTORIZED and logits.prefetched_tile is not None:
        z = logits.prefetched_tile.to(tl.float32)
    else:
        pointers = get_pointers(logits.matrix, columns, VECTORIZED)
        z = tl.load(pointers, mask, float("-inf"), eviction_policy=EVICTION).to(tl.float32)
    if logits.softcap != 0:
        z = tl.where(mask, logits.softcap * _compute_tanh(z * (1.0 / logits.softcap)), float("-inf"))
    return z


@triton.jit
def _load_class_weights(weights: ClassWeights, classes: Value, mask: Value) -> Value:
    values = mask.to(tl.float32)
    if weights.is_present:
        values = tl.load(weights.data + tl.broadcast_to(classes, mask.shape) * weights.stride, mask, 0.0)
    return values


@triton.jit
def load_labels(
    labels: RowValues, weights: ClassWeights, rows: Rows, ignore_index: Value, class_count: Value
) -> RowLabels:
    """If `labels` is absent, every existing row is valid and has a weight of 1."""
    label, is_valid, weight = rows.inner, rows.mask, rows.mask.to(tl.float32)
    if labels.data is not None:
        label = tl.load(labels.data + get_row_offsets(rows, labels), rows.mask).to(tl.int64)
        is_valid = rows.mask & (label != ignore_index)
        is_in_range = is_valid & (label >= 0) & (label < class_count)
        weight = tl.where(is_valid == is_in_range, _load_class_weights(weights, label, is_in_range), float("nan"))
    return RowLabels(label, is_valid, weight)


@triton.jit
def load_vector_labels(labels: LabelVector, row: Value, mask: Value) -> Value:
    values, rows = RowValues(labels.data, 0, labels.stride), Rows(0, row, row, mask, 0)
    return load_labels(values, labels.weights, rows, labels.ignore_index, labels.class_count)


@triton.jit
def load_dense_targets(targets: DenseTargets, columns: Columns, mask: Value, VECTORIZED: tl.constexpr) -> Value:
    """Returns the weighted targets of `columns`, without the label's own term, and the class weights."""
    weight = _load_class_weights(targets.weights, targets.first_class + columns.start + columns.lanes, mask)
    target = targets.smoothing_per_class
    if targets.probabilities.data is not None:
        probability = tl.load(get_pointers(targets.probabilities, columns, VECTORIZED), mask, 0.0).to(tl.float32)
        target += targets.label_fraction * probability
    return target * weight, weight
