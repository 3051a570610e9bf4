"""Launches the softmax kernels, on whole logits or on one chunk of classes at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..launch.kernel import SINGLE_PROGRAM_GRID, SUM_WARPS, Kernel, ceil_div
from ..launch.speculation import get_history, get_speculation, should_speculate
from .backward import Gradients, backward_kernel
from .forward import NO_OUTPUTS, Outputs, Scan, forward_kernel
from .loss import LOSS_TILE_ROWS, Reduction, loss_kernel, prepare_speculation_kernel, reduce_loss_kernel
from .parameters import (
    ABSENT_MATRIX,
    ABSENT_ROW_VALUES,
    ClassWeights,
    LabelVector,
    LossParameters,
    Matrix,
    RowValues,
    Shape,
    Targets,
)
from .pipelined import PackedStatistics, collect_statistics_kernel, pipelined_kernel
from .summaries import FIELD_COUNT, MERGE_TILE_ROWS, merge_kernel
from .tiling import Tiling, can_vectorize, choose_pipeline, choose_tiling

STATISTICS_WARPS = 4  # for the kernels that read only the statistics of each row
NO_TARGETS = Targets(None, None, 0, 0, 0)


class LossOptions(NamedTuple):
    ignore_index: int = -100
    reduction: str = "none"
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float = 0.0  # 0 disables the cap.


def allocate_statistics(input: Tensor, row_count: int, reduction: str = "none") -> Tensor:
    """Allocates each row's statistics, then a reduction's two divisors. Backward needs only these and the inputs."""
    return input.new_empty(FIELD_COUNT.value * row_count + (0 if reduction == "none" else 2), dtype=torch.float32)


class SoftmaxLauncher:
    """Launches the kernels for logits of `shape` with classes along `dim`, and for the loss of a `target`."""

    def __init__(
        self,
        shape: Sequence[int],
        dim: int,
        statistics: Tensor,
        target: Tensor | None = None,
        weight: Tensor | None = None,
        options: LossOptions = LossOptions(),  # noqa: B008 (immutable)
    ) -> None:
        leading, trailing = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
        self.leading_size, self.class_count, self.trailing_size = leading, shape[dim], trailing
        # The rows of a tile are consecutive in the inner dimension, so the longer dimension is the inner one.
        self.outer_size, self.inner_size = (leading, trailing) if trailing > leading else (trailing, leading)
        self.row_count, self.statistics, self.options = leading * trailing, statistics, options
        # Class weights are always a float32 pointer, which saves compiled variants. `statistics` is an unread default.
        weight_data = statistics if weight is None else weight.float()
        self.weights = ClassWeights(weight_data, weight_data.stride(0), weight is not None)
        self.labels, self.probabilities, self.targets = ABSENT_ROW_VALUES, ABSENT_MATRIX, NO_TARGETS
        if target is not None and target.is_floating_point():
            self.probabilities = self._view_as_matrix(target, self.class_count)
            self.targets = Targets(None, *self.probabilities)
        elif target is not None:
            self.labels = data, outer_stride, inner_stride = self._view_as_row_values(target)
            self.targets = Targets(data, None, outer_stride, inner_stride, 0)

    def _view_as_matrix(self, tensor: Tensor | None, column_count: int) -> Matrix:
        if tensor is None:
            return ABSENT_MATRIX
        if self.trailing_size == 1 and tensor.shape == (self.leading_size, column_count):
            return Matrix(tensor, 0, *tensor.stride())
        tensor = tensor.reshape(self.leading_size, column_count, self.trailing_size)
        leading_stride, class_stride, trailing_stride = tensor.stride()
        if self.trailing_size == 1:
            return Matrix(tensor, 0, leading_stride, class_stride)
        if self.trailing_size > self.leading_size:
            return Matrix(tensor, leading_stride, trailing_stride, class_stride)
        return Matrix(tensor, trailing_stride, leading_stride, class_stride)

    def _view_as_row_values(self, tensor: Tensor | None) -> RowValues:
        if tensor is not None and self.trailing_size == 1 and tensor.ndim == 1:
            return RowValues(tensor, 0, tensor.stride(0))
        data, outer_stride, inner_stride, _ = self._view_as_matrix(tensor, 1)
        return RowValues(data, outer_stride, inner_stride)

    def _choose_tiling(
        self,
        column_count: int,
        logits: Matrix,
        *others: Matrix,
        can_partition: bool = True,
        reads_twice: bool = False,
        verifies_prediction: bool = False,
    ) -> Tiling:
        is_vectorized = can_vectorize((logits, *others, self.probabilities))
        has_dense_targets = self.probabilities is not ABSENT_MATRIX or self.options.label_smoothing != 0
        features = (has_dense_targets, has_dense_targets and self.weights.is_present, self.options.softcap != 0)
        data, outer_stride, inner_stride, class_stride = logits
        return choose_tiling(
            (self.outer_size, self.inner_size, column_count), (outer_stride, inner_stride, class_stride), data.itemsize,
            is_vectorized, features, can_partition, reads_twice, verifies_prediction,
        )  # fmt: skip

    def _launch_tiled(self, kernel: Kernel, logits: Matrix, classes: range, tiling: Tiling, *arguments: Any) -> None:
        """Launches the forward or the backward kernel. `arguments` are those between `statistics` and `config`."""
        ignore_index, _, smoothing, z_loss, softcap = self.options
        shape = Shape(self.row_count, self.inner_size, len(classes), classes.start, self.class_count)
        loss = LossParameters(ignore_index, 1.0 - smoothing, smoothing / self.class_count, z_loss, softcap)
        kernel(
            tiling.grid, tiling.warp_count, logits, self.targets, self.weights, shape, tiling.partitioning, loss,
            self.statistics, *arguments, tiling.config,
        )  # fmt: skip

    def allocate_partial_statistics(self, slot_count: int) -> Tensor:
        if slot_count == 1:
            return self.statistics
        return self.statistics.new_empty(slot_count, FIELD_COUNT.value, self.row_count)

    def merge_partial_statistics(self, partial_statistics: Tensor) -> None:
        if partial_statistics is not self.statistics:
            grid, slot_count = (ceil_div(self.row_count, MERGE_TILE_ROWS.value), 1, 1), len(partial_statistics)
            merge_kernel(grid, STATISTICS_WARPS, partial_statistics, slot_count, self.row_count, self.statistics)

    def write_loss(self, loss: Tensor, *, stores_divisors: bool = True) -> None:
        """Computes `loss` from the statistics."""
        options, is_reduced = self.options, self.options.reduction != "none"
        tile_count = self.outer_size * ceil_div(self.inner_size, LOSS_TILE_ROWS.value) or 1
        partial_sums = self.statistics.new_empty(4 * tile_count) if is_reduced and tile_count > 1 else self.statistics
        output, outer_stride, inner_stride = (loss, 0, 0) if is_reduced else self._view_as_row_values(loss)
        is_mean = options.reduction == "mean"
        reduction = Reduction(output, self.statistics, self.row_count, is_mean, stores_divisors, partial_sums)
        loss_kernel(
            (tile_count, 1, 1), STATISTICS_WARPS, reduction, is_reduced, outer_stride, inner_stride,
            self.labels, self.weights, self.inner_size if self.row_count else 0, self.class_count,
            options.ignore_index, options.z_loss,
        )  # fmt: skip
        if partial_sums is not self.statistics:
            reduce_loss_kernel(SINGLE_PROGRAM_GRID, SUM_WARPS, reduction, tile_count)

    def forward(self, logits: Tensor, log_probs: Tensor | None = None) -> None:
        """Writes the statistics, and `log_probs` unless it is None."""
        if not self.row_count:
            return
        source = self._view_as_matrix(logits, self.class_count)
        destination = self._view_as_matrix(log_probs, self.class_count)
        tiling = self._choose_tiling(self.class_count, source, destination, reads_twice=log_probs is not None)
        classes, is_partitioned = range(self.class_count), tiling.partition_count > 1
        partial_statistics = self.allocate_partial_statistics(tiling.partition_count)
        scan, outputs = (
            Scan(partial_statistics, 0, True),
            NO_OUTPUTS if log_probs is None else Outputs(None, *destination),
        )
        self._launch_tiled(forward_kernel, source, classes, tiling, scan, None, outputs, not is_partitioned)
        self.merge_partial_statistics(partial_statistics)
        if log_probs is not None and is_partitioned:
            no_scan = Scan(partial_statistics, 0, False)
            self._launch_tiled(forward_kernel, source, classes, tiling, no_scan, None, outputs, True)

    def forward_with_gradient(self, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        """Writes the statistics and the divisors, and returns a speculative gradient and the predicted upstream.

        If speculation would not save time, this launches nothing and returns None.
        """
        options, statistics = self.options, self.statistics
        if self.labels is ABSENT_ROW_VALUES or logits.ndim != 2 or not should_speculate(logits, options.reduction):
            return None
        source = self._view_as_matrix(logits, self.class_count)
        tiling = self._choose_tiling(self.class_count, source, reads_twice=True)
        can_pipeline = can_vectorize([source]) and not (options.label_smoothing or options.softcap)
        pipeline = choose_pipeline(self.class_count, logits.itemsize) if can_pipeline else None
        if not (tiling.is_cached or pipeline):
            return None
        gradient, predicted_upstream = torch.empty_like(logits), statistics.new_empty(1)
        label_data, _, label_stride = self.labels
        labels = LabelVector(
            label_data, label_stride, self.weights, self.row_count, self.class_count, options.ignore_index
        )
        history, is_mean = get_history("cross_entropy", logits.device), options.reduction == "mean"
        prepare_speculation_kernel(
            SINGLE_PROGRAM_GRID, SUM_WARPS, history, predicted_upstream, labels, statistics, is_mean
        )
        if pipeline:
            tile_columns, partition_count, lag = pipeline
            entries = logits.new_zeros(self.row_count * partition_count + 1, dtype=torch.int64)
            packed = PackedStatistics(entries, partition_count)
            pipelined_kernel(
                ((self.row_count + lag) * partition_count, 1, 1), 1, logits, labels, statistics, packed, lag,
                tiling.partitioning.has_unaligned_ends, options.z_loss, predicted_upstream, gradient, tile_columns,
            )  # fmt: skip
            collect_statistics_kernel((self.row_count, 1, 1), 1, logits, labels, statistics, packed, predicted_upstream)
        else:
            scan, classes = Scan(statistics, 0, True), range(self.class_count)
            outputs = Outputs(gradient, None, source.outer_stride, source.inner_stride, source.class_stride)
            self._launch_tiled(forward_kernel, source, classes, tiling, scan, predicted_upstream, outputs, False)
        return gradient, predicted_upstream

    def scan_chunk(self, chunk: Tensor, classes: range, partial_statistics: Tensor, slot: int) -> None:
        """Writes the statistics of `chunk`, which holds the logits of `classes`, to `partial_statistics[slot]`."""
        source, scan = self._view_as_matrix(chunk, len(classes)), Scan(partial_statistics, slot, True)
        tiling = self._choose_tiling(len(classes), source, can_partition=False)
        self._launch_tiled(forward_kernel, source, classes, tiling, scan, None, NO_OUTPUTS, False)

    def _sum_rows(self, matrix: Matrix) -> Tensor:
        data, *strides = matrix
        rows: Tensor = data.as_strided((self.outer_size, self.inner_size, self.class_count), strides)
        return rows.sum(2, dtype=torch.float32).contiguous()

    def backward(
        self,
        logits: Tensor,
        classes: range,
        grad_loss: Tensor | None,
        grad_log_probs: Tensor | None,
        grad_logits: Tensor | None,
        grad_target: Tensor | None = None,
        predicted_upstream: Tensor | None = None,
    ) -> None:
        """Writes `grad_logits` and `grad_target`, which have the same strides, for the `classes` that `logits` holds.

        If there is a `predicted_upstream`, `grad_logits` already holds the gradient for that value.
        """
        if not self.row_count:
            return
        column_count = len(classes)
        source = self._view_as_matrix(logits, column_count)
        upstream = self._view_as_matrix(grad_log_probs, column_count)
        logits_output = self._view_as_matrix(grad_logits, column_count)
        target_output = self._view_as_matrix(grad_target, column_count)
        tiling = self._choose_tiling(
            column_count, source, upstream, logits_output, target_output,
            reads_twice=grad_log_probs is not None, verifies_prediction=predicted_upstream is not None,
        )  # fmt: skip
        # A program sums the upstream gradients of its rows itself, unless the rows are partitioned.
        has_upstream_sums = grad_log_probs is not None and tiling.partition_count > 1
        upstream_sums = self._sum_rows(upstream) if has_upstream_sums else self.statistics
        is_reduced = self.options.reduction != "none"
        row_upstream = RowValues(grad_loss, 0, 0) if is_reduced else self._view_as_row_values(grad_loss)
        _, outer_stride, inner_stride, class_stride = target_output if grad_logits is None else logits_output
        outputs = Gradients(logits_output.data, target_output.data, outer_stride, inner_stride, class_stride)
        self._launch_tiled(
            backward_kernel, source, classes, tiling, row_upstream, is_reduced,
            get_speculation("cross_entropy", predicted_upstream), upstream, upstream_sums, has_upstream_sums, outputs,
        )  # fmt: skip


def allocate_like(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Allocates a result that `_view_as_matrix` never copies. It is transposed if `logits` is a transposed matrix."""
    is_transposed = logits.ndim == 2 and logits.stride(0) == 1
    return torch.empty_like(
        logits, dtype=dtype, memory_format=torch.preserve_format if is_transposed else torch.contiguous_format
    )
