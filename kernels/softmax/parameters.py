"""The parameter groups that several softmax kernels share. A tensor on the host is a pointer in a kernel."""

from typing import NamedTuple

import triton.language as tl

from ..launch.kernel import Flag, Size, Value


class Matrix(NamedTuple):
    """A tensor that is indexed as (outer, inner, class). A row is one (outer, inner) pair."""

    data: Value
    outer_stride: Size
    inner_stride: Size
    class_stride: Size


class RowValues(NamedTuple):
    """A tensor that has one value for each row."""

    data: Value
    outer_stride: Size
    inner_stride: Size


ABSENT_MATRIX, ABSENT_ROW_VALUES = Matrix(None, 0, 0, 0), RowValues(None, 0, 0)


class Targets(NamedTuple):
    """At most one of `labels` and `probabilities` is present, and the strides are its own."""

    labels: Value
    probabilities: Value
    outer_stride: Size
    inner_stride: Size
    class_stride: Size


class ClassWeights(NamedTuple):
    data: Value
    stride: Size
    is_present: Flag


class LabelVector(NamedTuple):
    """The labels of two-dimensional logits, with the arguments that define their weights."""

    data: Value
    stride: Size
    weights: ClassWeights
    row_count: Size
    class_count: Size
    ignore_index: Size


class Shape(NamedTuple):
    """The logits of one launch hold `column_count` of the `class_count` classes, starting at `first_class`."""

    row_count: Size
    inner_size: Size
    column_count: Size
    first_class: Size
    class_count: Size


class Partitioning(NamedTuple):
    """Each program processes one partition of its rows. Partition 0 also processes their unaligned ends."""

    tiles_per_partition: tl.int32
    has_unaligned_ends: Flag


class LossParameters(NamedTuple):
    ignore_index: Size
    label_fraction: float  # 1 - label_smoothing
    smoothing_per_class: float  # label_smoothing / class_count
    z_loss: float
    softcap: float  # 0 disables the cap.


class Config(NamedTuple):
    """The compile-time constants of a variant. A feature that a variant supports is still tested at run time."""

    TILE_ROWS: tl.constexpr
    TILE_COLUMNS: tl.constexpr
    LANE_COUNT: tl.constexpr  # partial sums for each row
    VECTORIZED: tl.constexpr
    SUPPORTS_SMOOTHING: tl.constexpr
    SUPPORTS_DENSE_WEIGHTS: tl.constexpr
    SUPPORTS_SOFTCAP: tl.constexpr
