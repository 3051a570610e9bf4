"""Cross entropy. Forward keeps no tensor of the logits' size, except for a speculative gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from .launch.operation import BackwardState, Operation, Tensors
from .softmax.launcher import LossOptions, SoftmaxLauncher, allocate_like, allocate_statistics


class Options(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float
    return_log_probs: bool
    dtype: torch.dtype


def _make_launcher(tensors: Tensors, options: Options, statistics: Tensor) -> SoftmaxLauncher:
    input, target, weight = tensors[:3]
    return SoftmaxLauncher(input.shape, min(1, input.ndim - 1), statistics, target, weight, LossOptions(*options[:5]))


class CrossEntropy(Operation[Options]):
    name = "cross_entropy"
    inputs = ("input", "target", "weight")
    options = Options
    residual_count = 1
    non_differentiable = ("weight",)

    def allocate_results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        input = tensors[0]
        dim = min(1, input.ndim - 1)
        loss_shape = (*input.shape[:dim], *input.shape[dim + 1 :])
        loss = input.new_empty(loss_shape if options.reduction == "none" else (), dtype=options.dtype)
        log_probs = [allocate_like(input, options.dtype)] if options.return_log_probs else []
        return [loss, *log_probs, allocate_statistics(input, input.numel() // input.shape[dim], options.reduction)]

    def forward(self, tensors: Tensors, options: Options, state: BackwardState | None) -> list[Tensor]:
        results = self.allocate_results(tensors, options)
        log_probs = results[1] if options.return_log_probs else None
        launcher = _make_launcher(tensors, options, results[-1])
        if state is not None and log_probs is None:
            state.cached_tensors = launcher.forward_with_gradient(tensors[0]) or ()
        is_speculative = state is not None and bool(state.cached_tensors)
        if not is_speculative:
            launcher.forward(tensors[0], log_probs)
        launcher.write_loss(results[0], stores_divisors=not is_speculative)
        return results

    def allocate_gradient(self, tensors: Tensors, index: int) -> Tensor:
        return allocate_like(tensors[0], tensors[index].dtype)

    def backward(self, saved: Tensors, options: Options, upstream: Tensors, state: BackwardState) -> Tensors:
        gradient, predicted_upstream = state.cached_tensors or (None, None)
        gradients = (
            self.allocate_gradients(saved, state.needs_input_grad) if gradient is None else [gradient, None, None]
        )
        launcher = _make_launcher(saved, options, saved[-1])
        grad_log_probs = upstream[1] if options.return_log_probs else None
        classes = range(launcher.class_count)
        launcher.backward(
            saved[0], classes, upstream[0], grad_log_probs, gradients[0], gradients[1], predicted_upstream
        )
        return gradients


cross_entropy = CrossEntropy()
