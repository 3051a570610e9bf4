"""The SwiGLU MLP. Forward saves the gate and up projections, and backward recomputes the hidden tensor from them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .launch.accumulation import accumulate_in_float32
from .launch.elementwise import launch_elementwise
from .launch.matmul import matmul_into, write_parameter_gradients
from .launch.operation import BackwardState, Operation, Tensors
from .silu_mul import compute_silu_mul, compute_silu_mul_gradients


class Options(NamedTuple):
    keep_hidden: bool


class SwiGLU(Operation[Options]):
    name = "swiglu"
    inputs = ("x", "w1", "b1", "w2", "b2", "w3", "b3")
    options = Options
    residual_count = 2

    def allocate_results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        x, w1, _, w2, _, w3, _ = tensors
        return [x.new_empty(x.shape[0], weight.shape[0]) for weight in (w3, w1, w2)]

    @accumulate_in_float32
    def forward(self, tensors: Tensors, options: Options, state: BackwardState | None) -> list[Tensor]:
        x, w1, b1, w2, b2, w3, b3 = tensors
        output, gate, up = self.allocate_results(tensors, options)
        matmul_into(x, w1.T, gate, b1)
        matmul_into(x, w2.T, up, b2)
        hidden = torch.empty_like(gate)
        launch_elementwise(compute_silu_mul, (gate, up), (hidden,))
        matmul_into(hidden, w3.T, output, b3)
        if options.keep_hidden and state is not None and state.needs_input_grad[5]:
            state.cached_tensors = (hidden,)
        return [output, gate, up]

    @accumulate_in_float32
    def backward(self, saved: Tensors, options: Options, upstream: Tensors, state: BackwardState) -> Tensors:
        x, w1, _, w2, _, w3, _, gate, up = saved
        grad_output = upstream[0].contiguous()
        gradients = self.allocate_gradients(saved, state.needs_input_grad)
        grad_x, grad_w1, grad_b1, grad_w2, grad_b2, grad_w3, grad_b3 = gradients
        needs_gate, needs_up = (state.needs_input_grad[0] or any(state.needs_input_grad[i : i + 2]) for i in (1, 3))

        hidden = None if grad_w3 is None or state.cached_tensors else torch.empty_like(gate)
        if needs_gate or needs_up:
            grad_hidden = matmul_into(grad_output, w3, torch.empty_like(gate))
            # One of the two gradients overwrites `grad_hidden`.
            grad_gate = grad_hidden if needs_gate else None
            grad_up = (torch.empty_like(up) if needs_gate else grad_hidden) if needs_up else None
            launch_elementwise(compute_silu_mul_gradients, (gate, up, grad_hidden), (grad_gate, grad_up, hidden))
            if grad_gate is not None:
                write_parameter_gradients(x, grad_gate, grad_w1, grad_b1)
            if grad_up is not None:
                write_parameter_gradients(x, grad_up, grad_w2, grad_b2)
            if grad_x is not None and grad_gate is not None and grad_up is not None:
                matmul_into(grad_up, w2, grad_x, matmul_into(grad_gate, w1, grad_x))
        elif hidden is not None:
            launch_elementwise(compute_silu_mul, (gate, up), (hidden,))
        w3_input: Any = state.cached_tensors[0] if state.cached_tensors else hidden  # None only if `grad_w3` is None
        write_parameter_gradients(w3_input, grad_output, grad_w3, grad_b3)
        return gradients


swiglu = SwiGLU()
