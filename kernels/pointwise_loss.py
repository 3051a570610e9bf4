"""The point-wise losses: each is quadratic in the difference below a threshold, and linear above it."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch.elementwise import Scalars, launch_elementwise
from .launch.kernel import SINGLE_PROGRAM_GRID, Value
from .launch.operation import BackwardState, Operation, Tensors
from .launch.speculation import Speculation, get_history, get_speculation, predict_upstream_kernel, should_speculate


@triton.jit
def compute_losses(input: Value, target: Value, unused: Value, scalars: Scalars) -> Value:
    threshold, curvature, slope = scalars.coefficients
    distance = tl.abs(input - target)
    is_quadratic = (distance < threshold) | (threshold == float("inf"))
    loss = tl.where(is_quadratic, 0.5 * curvature * distance * distance, slope * (distance - 0.5 * threshold))
    return (scalars.scale * loss,)


@triton.jit
def compute_gradients(input: Value, target: Value, upstream: Value, scalars: Scalars) -> Value:
    threshold, curvature, slope = scalars.coefficients
    difference = input - target
    # The last branch is the difference itself: zero for equal values, and NaN for NaN.
    linear = tl.where(difference > 0, slope, tl.where(difference < 0, -slope, difference))
    gradient = tl.where(tl.abs(difference) < threshold, curvature * difference, linear)
    gradient *= scalars.scale * scalars.upstream * upstream
    return gradient, -gradient


@triton.jit
def compute_losses_and_gradients(input: Value, target: Value, upstream: Value, scalars: Scalars) -> Value:
    gradients = compute_gradients(input, target, upstream, scalars)
    return compute_losses(input, target, upstream, scalars)[0], gradients[0], gradients[1]


class Options(NamedTuple):
    threshold: float
    curvature: float
    slope: float
    reduction: str
    dtype: torch.dtype

    def get_scale(self, element_count: int) -> float:
        return 1 / element_count if self.reduction == "mean" and element_count else 1.0


class PointwiseLoss(Operation[Options]):
    name = "pointwise_loss"
    inputs = ("input", "target")
    options = Options

    def allocate_results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        if options.reduction == "none":
            return [torch.empty_like(tensors[0], dtype=options.dtype)]
        return [tensors[0].new_empty((), dtype=options.dtype)]

    def forward(self, tensors: Tensors, options: Options, state: BackwardState | None) -> list[Tensor]:
        [loss] = self.allocate_results(tensors, options)
        element_count = tensors[0].numel()
        if options.reduction == "none":
            launch_elementwise(compute_losses, tensors, (loss,), coefficients=options[:3])
        elif options.reduction == "mean" and element_count == 0:
            loss.fill_(math.nan)
        elif state is not None and should_speculate(tensors[0], options.reduction) and tensors[1].is_contiguous():
            gradients = self.allocate_gradients(tensors, state.needs_input_grad)
            predicted_upstream = loss.new_empty(1, dtype=torch.float32)
            predict_upstream_kernel(SINGLE_PROGRAM_GRID, 1, get_history(self.name, loss.device), predicted_upstream)
            launch_elementwise(
                compute_losses_and_gradients, tensors, (None, *gradients), coefficients=options[:3],
                total=loss, scale=options.get_scale(element_count), speculation=Speculation(predicted_upstream, None),
            )  # fmt: skip
            state.cached_tensors = (*gradients, predicted_upstream)
        else:
            launch_elementwise(
                compute_losses, tensors, total=loss, scale=options.get_scale(element_count), coefficients=options[:3]
            )
        return [loss]

    def allocate_gradient(self, tensors: Tensors, index: int) -> Tensor:
        return torch.empty_like(tensors[0], dtype=tensors[index].dtype)

    def backward(self, saved: Tensors, options: Options, upstream: Tensors, state: BackwardState) -> Tensors:
        if state.cached_tensors:
            *gradients, predicted_upstream = state.cached_tensors
        else:
            gradients, predicted_upstream = self.allocate_gradients(saved, state.needs_input_grad), None
        if options.reduction == "none":
            launch_elementwise(compute_gradients, (*saved, *upstream), gradients, coefficients=options[:3])
        else:
            scale, speculation = options.get_scale(saved[0].numel()), get_speculation(self.name, predicted_upstream)
            launch_elementwise(
                compute_gradients, saved, gradients,
                scale=scale, upstream=upstream[0], speculation=speculation, coefficients=options[:3],
            )  # fmt: skip
        return gradients


pointwise_loss = PointwiseLoss()
