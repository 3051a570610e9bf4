"""A linear layer and cross entropy, one chunk of classes at a time.

Chunks of classes, unlike chunks of tokens, finish each row of the weight gradient in one matrix product, so it is
rounded once however many chunks there are. In exchange, backward needs the logits again. Forward caches those that
fit in the buffer of the weight gradient, which takes no extra memory, and backward recomputes the rest.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .launch.accumulation import accumulate_in_float32
from .launch.kernel import VECTOR_LENGTH, ceil_div
from .launch.matmul import matmul_into, sum_columns_into
from .launch.operation import BackwardState, Operation, Tensors
from .softmax.launcher import LossOptions, SoftmaxLauncher, allocate_statistics

ALIGNMENT = 64  # classes: cuBLAS has its fast kernels only for aligned sizes
PREFERRED_WIDTH = 256  # classes: a whole number of cuBLAS's tiles
MIN_DEFAULT_WORKSPACE = 32 << 20  # bytes: a smaller workspace saves little memory and adds many launches


class Options(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float
    workspace: int  # bytes, or 0 for the default
    dtype: torch.dtype


def _pad_class_count(class_count: int) -> int:
    # A small class count gets a smaller alignment, so that padding does not multiply its size.
    alignment = ALIGNMENT if class_count > 4 * ALIGNMENT else VECTOR_LENGTH.value
    return ceil_div(class_count, alignment) * alignment


class Chunks:
    """Divides the classes of one call into chunks, and provides the memory for each chunk's logits."""

    def __init__(self, tensors: Tensors, workspace: int) -> None:
        self.input: Tensor = tensors[0]
        self.weight: Tensor = tensors[1]
        self.bias: Tensor | None = tensors[3]
        self.token_count, self.hidden_size = self.input.shape
        class_count, item_bytes = len(self.weight), self.input.element_size()
        column_bytes = self.token_count * item_bytes
        workspace = workspace or max(class_count * column_bytes // 8, MIN_DEFAULT_WORKSPACE)
        self.keeps_all_logits = _pad_class_count(class_count) * column_bytes <= workspace
        width = _pad_class_count(class_count)
        if not self.keeps_all_logits:
            # Besides a chunk, the workspace holds the rows' statistics, the extra bytes of the input gradient's
            # float32 accumulator and, under autocast, a copy of the chunk's weights.
            available_bytes = workspace - self.token_count * (64 + self.hidden_size * (4 - item_bytes))
            cast_row_bytes = self.hidden_size * item_bytes * (self.weight.dtype != self.input.dtype)
            width = max(available_bytes, workspace // 4) // (column_bytes + cast_row_bytes)
            width = width // PREFERRED_WIDTH * PREFERRED_WIDTH or max(width // ALIGNMENT, 1) * ALIGNMENT
        # The last few classes of an odd vocabulary get a chunk to themselves, so that the others stay aligned.
        aligned_count = class_count - class_count % ALIGNMENT if class_count > 16 * ALIGNMENT else class_count
        # A chunk also ends where the weight gradient's buffer is full, unless it would become very narrow.
        self.logits_per_weight_row = self.hidden_size * self.weight.element_size() // item_bytes
        capacity = class_count * self.logits_per_weight_row // max(self.token_count, 1)  # in classes
        capacity -= capacity % PREFERRED_WIDTH
        ends_at_capacity = not self.keeps_all_logits and capacity < aligned_count and 4 * (capacity % width) >= width
        cache_end = capacity if ends_at_capacity else 0
        boundaries = {*range(0, cache_end, width), *range(cache_end, aligned_count, width), aligned_count, class_count}
        self.ranges = [range(*pair) for pair in pairwise(sorted(boundaries))]
        self._buffer: Tensor | None = None

    def __iter__(self) -> Iterator[tuple[range, slice]]:
        return ((classes, slice(classes.start, classes.stop)) for classes in self.ranges)

    def _view_logits(self, memory: Tensor, start: int, classes: range) -> Tensor:
        return memory.as_strided(
            (self.token_count, len(classes)), (_pad_class_count(len(classes)), 1), memory.storage_offset() + start
        )

    def get_scratch_buffer(self, classes: range) -> Tensor:
        if self._buffer is None:
            self._buffer = self.input.new_empty(self.token_count * _pad_class_count(max(map(len, self.ranges))))
        return self._view_logits(self._buffer, 0, classes)

    def allocate_cache(self, needs_weight_gradient: bool) -> Tensor | None:
        if self.keeps_all_logits:
            return self.input.new_empty(self.token_count * _pad_class_count(len(self.weight)))
        return self.weight.new_empty(self.weight.shape) if needs_weight_gradient else None

    def get_cached_logits(self, cache: Tensor | None, classes: range) -> Tensor | None:
        """Returns the view of `cache` that holds the logits of `classes`, or None if they do not fit.

        In the weight gradient they start no earlier than the chunk's own rows, which therefore overwrite only logits
        that backward has already used.
        """
        if cache is None:
            return None
        if self.keeps_all_logits:
            return self._view_logits(cache, classes.start * self.token_count, classes)
        start = classes.start * max(self.token_count, self.logits_per_weight_row)
        if start + self.token_count * _pad_class_count(len(classes)) > len(cache) * self.logits_per_weight_row:
            return None
        return self._view_logits(cache.view(self.input.dtype), start, classes)

    def get_weights(self, rows: slice) -> Tensor:
        return self.weight[rows].to(self.input.dtype)

    def compute_logits(self, weights: Tensor, rows: slice, out: Tensor) -> Tensor:
        return matmul_into(self.input, weights.T, out, None if self.bias is None else self.bias[rows])


def _make_launcher(tensors: Tensors, options: Options, statistics: Tensor) -> SoftmaxLauncher:
    input, linear_weight, target, _, weight = tensors[:5]
    return SoftmaxLauncher((len(input), len(linear_weight)), 1, statistics, target, weight, LossOptions(*options[:5]))


class LinearCrossEntropy(Operation[Options]):
    name = "linear_cross_entropy"
    inputs = ("input", "linear_weight", "target", "linear_bias", "weight")
    options = Options
    residual_count = 1
    non_differentiable = ("weight",)

    def allocate_results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        input = tensors[0]
        loss = input.new_empty(input.shape[:1] if options.reduction == "none" else (), dtype=options.dtype)
        return [loss, allocate_statistics(input, input.shape[0], options.reduction)]

    @accumulate_in_float32
    def forward(self, tensors: Tensors, options: Options, state: BackwardState | None) -> list[Tensor]:
        loss, statistics = self.allocate_results(tensors, options)
        launcher, chunks = _make_launcher(tensors, options, statistics), Chunks(tensors, options.workspace)
        cache = None
        if state is not None:
            cache = chunks.allocate_cache(needs_weight_gradient=state.needs_input_grad[1])
            state.cached_tensors = () if cache is None else (cache,)
        partial_statistics = launcher.allocate_partial_statistics(len(chunks.ranges))
        for index, (classes, rows) in enumerate(chunks):
            cached_logits = chunks.get_cached_logits(cache, classes)
            logits = chunks.compute_logits(
                chunks.get_weights(rows),
                rows,
                chunks.get_scratch_buffer(classes) if cached_logits is None else cached_logits,
            )
            if len(chunks.ranges) == 1:
                launcher.forward(logits)
            else:
                launcher.scan_chunk(logits, classes, partial_statistics, index)
        launcher.merge_partial_statistics(partial_statistics)
        launcher.write_loss(loss)
        return [loss, statistics]

    @accumulate_in_float32
    def backward(self, saved: Tensors, options: Options, upstream: Tensors, state: BackwardState) -> Tensors:
        input, launcher, chunks = saved[0], _make_launcher(saved, options, saved[-1]), Chunks(saved, options.workspace)
        needs_input, needs_weight, _, needs_bias, _ = state.needs_input_grad
        cache, grad_input, grad_weight = next(iter(state.cached_tensors), None), None, None
        if needs_weight:
            grad_weight = self.allocate_gradient(saved, 1) if cache is None or chunks.keeps_all_logits else cache
        grad_bias = self.allocate_gradient(saved, 3) if needs_bias else None
        if needs_input:
            grad_input = input.new_empty(input.shape, dtype=torch.float32 if len(chunks.ranges) > 1 else input.dtype)

        for classes, rows in chunks:
            logits = chunks.get_cached_logits(cache, classes)
            weights: Any = chunks.get_weights(rows) if needs_input or logits is None else None
            grad_logits = (
                logits if chunks.keeps_all_logits and logits is not None else chunks.get_scratch_buffer(classes)
            )
            if logits is None:
                logits = chunks.compute_logits(weights, rows, grad_logits)
            launcher.backward(logits, classes, upstream[0], None, grad_logits)
            if grad_input is not None:
                matmul_into(grad_logits, weights, grad_input, grad_input if classes.start else None)
            if grad_weight is not None:
                matmul_into(grad_logits.T, input, grad_weight[rows])
            if grad_bias is not None:
                sum_columns_into(grad_logits, grad_bias[rows])
            del weights  # Under autocast this is a copy, which must be freed before the next is allocated.
        del chunks, logits, grad_logits  # This frees the workspace before the rounded input gradient is allocated.
        return None if grad_input is None else grad_input.to(input.dtype), grad_weight, None, grad_bias, None


linear_cross_entropy = LinearCrossEntropy()
