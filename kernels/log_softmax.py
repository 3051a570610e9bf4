"""log_softmax. Backward reads the input, because a rounded output is too imprecise to recover the softmax."""

from typing import NamedTuple

import torch
from torch import Tensor

from .launch.operation import BackwardState, Operation, Tensors
from .softmax.launcher import SoftmaxLauncher, allocate_like, allocate_statistics


class Options(NamedTuple):
    dim: int
    dtype: torch.dtype


class LogSoftmax(Operation[Options]):
    name = "log_softmax"
    inputs = ("input",)
    options = Options
    residual_count = 1

    def allocate_results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        [input] = tensors
        row_count = input.numel() // torch.sym_max(input.shape[options.dim], 1)
        return [allocate_like(input, options.dtype), allocate_statistics(input, row_count)]

    def forward(self, tensors: Tensors, options: Options, state: BackwardState | None) -> list[Tensor]:
        [input] = tensors
        log_probs, statistics = self.allocate_results(tensors, options)
        if input.numel():
            SoftmaxLauncher(input.shape, options.dim, statistics).forward(input, log_probs)
        return [log_probs, statistics]

    def allocate_gradient(self, tensors: Tensors, index: int) -> Tensor:
        return allocate_like(tensors[0], tensors[0].dtype)

    def backward(self, saved: Tensors, options: Options, upstream: Tensors, state: BackwardState) -> Tensors:
        input, statistics = saved
        gradient = self.allocate_gradient(saved, 0)
        launcher = SoftmaxLauncher(input.shape, options.dim, statistics)
        if input.numel():
            launcher.backward(input, range(launcher.class_count), None, upstream[0], gradient)
        return [gradient]


log_softmax = LogSoftmax()
