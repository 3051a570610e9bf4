"""A linear layer that accumulates in float32 whatever torch's settings are, for losses that need all their logits."""

from torch import Tensor

from .launch.accumulation import accumulate_in_float32
from .launch.matmul import matmul_into, write_parameter_gradients
from .launch.operation import BackwardState, Operation, Tensors
from .silu_mul import NoOptions


class Linear(Operation[NoOptions]):
    name = "linear"
    inputs = ("input", "linear_weight", "linear_bias")
    options = NoOptions

    def allocate_results(self, tensors: Tensors, options: NoOptions) -> list[Tensor]:
        input, weight, _ = tensors
        return [input.new_empty(input.shape[0], weight.shape[0])]

    @accumulate_in_float32
    def forward(self, tensors: Tensors, options: NoOptions, state: BackwardState | None) -> list[Tensor]:
        input, weight, bias = tensors
        return [matmul_into(input, weight.T, self.allocate_results(tensors, options)[0], bias)]

    @accumulate_in_float32
    def backward(self, saved: Tensors, options: NoOptions, upstream: Tensors, state: BackwardState) -> Tensors:
        (input, weight, _), grad_output = saved, upstream[0].contiguous()
        grad_input, grad_weight, grad_bias = gradients = self.allocate_gradients(saved, state.needs_input_grad)
        if grad_input is not None:
            matmul_into(grad_output, weight, grad_input)
        write_parameter_gradients(input, grad_output, grad_weight, grad_bias)
        return gradients


linear = Linear()
