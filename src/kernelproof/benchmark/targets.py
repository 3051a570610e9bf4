"""The targets that are timed on a case: each implementation, and the roofline baseline."""

import math
from typing import Any, Protocol

import torch

from ..operators.parameters import count_elements, get_shape
from ..scenarios import calls
from ..schema.case import ITEM_BYTES
from ..tensors.case_tensors import CaseTensors, get_torch_dtype

ALIGNMENT = 64  # the baseline's matrices are padded to this multiple, since BLAS is slow on odd sizes


class BenchmarkTarget(Protocol):
    def forward(self) -> Any: ...
    def backward(self, outputs: Any) -> Any: ...
    def reset_inputs(self) -> None:
        """Restores the inputs after a call, if the target overwrites them."""
        return None


class ImplementationTarget(BenchmarkTarget):
    """Calls an implementation with as little overhead from the harness as possible."""

    def __init__(self, function: calls.Function, case_tensors: CaseTensors, *, overwrites: bool) -> None:
        self.function, self.case_tensors, self.overwrites = function, case_tensors, overwrites
        self.arguments, self.keywords = case_tensors.bind_arguments()
        self.leaves = list(case_tensors.inputs_requiring_grad.values())
        self.upstream = calls.get_backward_roots(case_tensors, calls.run_forward(function, case_tensors))[1]

    def reset_inputs(self) -> None:
        if self.overwrites:
            self.case_tensors.restore_buffers()

    def forward(self) -> Any:
        with calls.enter_autocast(self.case_tensors):
            return self.function(*self.arguments, **self.keywords)

    def backward(self, outputs: Any) -> Any:
        outputs = outputs if isinstance(outputs, (tuple, list)) else [outputs]
        roots = [output for output in outputs if output.requires_grad]
        return torch.autograd.grad(roots, self.leaves, self.upstream, allow_unused=True) if roots else None


class CopyBaseline(BenchmarkTarget):
    """Copies as many bytes as each pass has to read and write."""

    def __init__(self, case_tensors: CaseTensors) -> None:
        case, operator = case_tensors.case, case_tensors.operator
        inputs = sum(tensor.nbytes for tensor in case_tensors.inputs.values())
        outputs = ITEM_BYTES[case.dtype] * sum(
            count_elements(case, upstream.axes) for upstream in operator.get_upstreams(case)
        )
        gradients = sum(tensor.nbytes for tensor in case_tensors.inputs_requiring_grad.values())
        self.lengths = [math.ceil(byte_count / 8) for byte_count in (inputs + outputs, inputs + outputs + gradients)]
        self.source, self.target = (torch.zeros(self.lengths[1], device=case_tensors.device) for _ in range(2))

    def forward(self) -> None:
        self.target[: self.lengths[0]].copy_(self.source[: self.lengths[0]])

    def backward(self, outputs: Any) -> None:
        self.target.copy_(self.source)


class MatmulBaseline(BenchmarkTarget):
    """Runs only the matrix products: one forward and two backward for each weight matrix."""

    def __init__(self, case_tensors: CaseTensors) -> None:
        case, self.layers = case_tensors.case, []
        row_count = count_elements(case, case_tensors.operator.intermediate_axes[:-1])
        dtype = get_torch_dtype(case.dtype)
        for argument in case_tensors.operator.get_inputs(case):
            if argument.parameter and len(argument.axes) == 2:
                outputs, inputs = (math.ceil(size / ALIGNMENT) * ALIGNMENT for size in get_shape(case, argument.axes))
                shapes = ((row_count, inputs), (outputs, inputs), (row_count, outputs))
                # Zeros would draw less power than random values, and so run at a higher clock.
                self.layers.append([torch.randn(shape, dtype=dtype, device=case_tensors.device) for shape in shapes])

    def forward(self) -> None:
        for input, weight, _ in self.layers:
            torch.mm(input, weight.T)

    def backward(self, outputs: Any) -> None:
        for input, weight, upstream in self.layers:
            torch.mm(upstream, weight)
            torch.mm(upstream.T, input)


def create_roofline_baseline(case_tensors: CaseTensors) -> BenchmarkTarget:
    return MatmulBaseline(case_tensors) if case_tensors.operator.has_matmul else CopyBaseline(case_tensors)
