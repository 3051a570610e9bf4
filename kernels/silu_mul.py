"""The element-wise operator `silu(gate) * up`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch.elementwise import Scalars, launch_elementwise
from .launch.kernel import Value
from .launch.operation import BackwardState, Operation, Tensors


@triton.jit
def compute_silu_mul(gate: Value, up: Value, unused: Value, scalars: Scalars) -> Value:
    return (gate * tl.sigmoid(gate) * up,)


@triton.jit
def compute_silu_mul_gradients(gate: Value, up: Value, upstream: Value, scalars: Scalars) -> Value:
    """Returns the two gradients and the recomputed output, so that swiglu need not save the output."""
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    return upstream * (up * (sigmoid + silu * (1.0 - sigmoid))), upstream * silu, silu * up


class NoOptions(NamedTuple):
    pass


class SiluMul(Operation[NoOptions]):
    name = "silu_mul"
    inputs = ("gate", "up")
    options = NoOptions

    def allocate_results(self, tensors: Tensors, options: NoOptions) -> list[Tensor]:
        return [torch.empty_like(tensors[0])]

    def forward(self, tensors: Tensors, options: NoOptions, state: BackwardState | None) -> list[Tensor]:
        results = self.allocate_results(tensors, options)
        launch_elementwise(compute_silu_mul, tensors, results)
        return results

    def allocate_gradient(self, tensors: Tensors, index: int) -> Tensor:
        return torch.empty_like(tensors[0])

    def backward(self, saved: Tensors, options: NoOptions, upstream: Tensors, state: BackwardState) -> Tensors:
        gradients = self.allocate_gradients(saved, state.needs_input_grad)
        launch_elementwise(compute_silu_mul_gradients, (*saved, *upstream), gradients)
        return gradients


silu_mul = SiluMul()
