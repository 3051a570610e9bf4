"""Calls an implementation on the tensors of a case, and checks the shape, dtype and device of its outputs."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..operators.parameters import get_shape
from ..tensors.case_tensors import CaseTensors, get_torch_dtype
from .exceptions import GlobalStateError, InvalidOutputError, translate_implementation_errors

Function = Callable[..., Any]
# The keys are the names of outputs and `grad_<input>`. A gradient that autograd did not compute is None.
Results = dict[str, Any]


def enter_autocast(case_tensors: CaseTensors) -> AbstractContextManager[Any]:
    if not case_tensors.case.autocast:
        return nullcontext()
    dtype = "bfloat16" if case_tensors.case.dtype == "float32" else case_tensors.case.dtype
    return torch.autocast(case_tensors.device.type, get_torch_dtype(dtype))


def _get_modes(device: str) -> dict[str, object]:
    enabled = torch.is_autocast_enabled(device)
    return {"gradient mode": torch.is_grad_enabled(), "autocast": enabled and torch.get_autocast_dtype(device)}


def run_forward(function: Function, case_tensors: CaseTensors, inputs: Mapping[str, Tensor] | None = None) -> Results:
    arguments, keywords = case_tensors.bind_arguments(inputs)
    with enter_autocast(case_tensors):
        initial_modes = _get_modes(case_tensors.device.type)
        with translate_implementation_errors(function, keywords):
            returned = function(*arguments, **keywords)
        if changed := [
            name for name, mode in _get_modes(case_tensors.device.type).items() if mode != initial_modes[name]
        ]:
            torch.set_grad_enabled(bool(initial_modes["gradient mode"]))
            torch.set_autocast_enabled(case_tensors.device.type, bool(initial_modes["autocast"]))
            raise GlobalStateError(f"torch's {changed[0]} was left changed")
    case, operator = case_tensors.case, case_tensors.operator
    outputs = operator.get_outputs(case)
    tensors = returned if len(outputs) > 1 else [returned]
    if not isinstance(tensors, (tuple, list)) or len(tensors) != len(outputs):
        raise InvalidOutputError(f"the call must return ({', '.join(output.name for output in outputs)})")
    for output, tensor in zip(outputs, tensors, strict=True):
        if not isinstance(tensor, Tensor):
            raise InvalidOutputError(f"{output.name} is a {type(tensor).__name__}, not a tensor")
        allows_float32 = output.may_be_float32 or (case.autocast and not operator.has_matmul and not output.dtype)
        dtypes = dict.fromkeys([get_torch_dtype(output.dtype or case.dtype), *[torch.float32] * bool(allows_float32)])
        expected = get_shape(case, operator.get_output_axes(case, output))
        if tensor.shape != expected or tensor.dtype not in dtypes or tensor.device != case_tensors.device:
            raise InvalidOutputError(
                f"{output.name} is {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}, "
                f"expected {' or '.join(map(str, dtypes))} {expected} on {case_tensors.device}"
            )
    return {output.name: tensor for output, tensor in zip(outputs, tensors, strict=True)}


def map_outputs(transform: Callable[[Any], Any], returned: Any) -> Any:
    """Applies `transform` to the single output of a call, or to each of several."""
    return tuple(map(transform, returned)) if isinstance(returned, (tuple, list)) else transform(returned)


def get_backward_roots(case_tensors: CaseTensors, outputs: Results) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the outputs that backward starts from, and their upstream gradients."""
    used = {name: upstream for name, upstream in case_tensors.used_upstreams.items() if outputs[name].requires_grad}
    return [outputs[name] for name in used], [
        case_tensors.get_upstream(used[name], outputs[name].dtype) for name in used
    ]


def run_backward(
    case_tensors: CaseTensors, outputs: Results, *, retain: bool = False, inputs: Mapping[str, Tensor] | None = None
) -> Results:
    roots, upstream = get_backward_roots(case_tensors, outputs)
    leaves = [(inputs or case_tensors.inputs)[name] for name in case_tensors.inputs_requiring_grad]
    gradients: Any = [None] * len(leaves)
    if roots and leaves:
        with translate_implementation_errors():
            gradients = torch.autograd.grad(roots, leaves, upstream, retain_graph=retain, allow_unused=True)
    return {
        f"grad_{name}": gradient for name, gradient in zip(case_tensors.inputs_requiring_grad, gradients, strict=True)
    }


def run_forward_backward(function: Function, case_tensors: CaseTensors) -> Results:
    outputs = run_forward(function, case_tensors)
    results = outputs | run_backward(case_tensors, outputs)
    return {name: None if tensor is None else tensor.detach() for name, tensor in results.items()}


def synchronize_device(device: torch.device) -> None:
    if device.type != "cpu":
        with translate_implementation_errors():  # a kernel's errors surface here
            torch.accelerator.synchronize(device)
