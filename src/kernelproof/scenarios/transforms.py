"""Scenarios for second derivatives, forward mode and `vmap`. Each may raise, but must not give a wrong result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..goldens.precision import EXACT, BoundedValue
from ..schema.case import Case
from ..schema.case_result import Measurement
from ..tensors.case_tensors import CaseTensors, InputValues
from .calls import Results, get_backward_roots, run_forward
from .context import ScenarioContext, create_reference
from .exceptions import suppress_implementation_errors, translate_implementation_errors
from .invalid_arguments import run_valid_call
from .registry import scenario

STEP = 1e-6  # a central difference in float64 with this step has an error of about 1e-10
SECOND_DERIVATIVE_HINT = (
    "To refuse second derivatives, decorate backward with torch.autograd.function.once_differentiable."
)
FORWARD_MODE_HINT = (
    "To refuse forward mode, call the kernel through a torch.autograd.Function, also without requires_grad."
)


class PlainSubclass(Tensor):
    """A subclass without overrides, which selects a kernel's code path for subclasses."""


def _make_directions(case_tensors: CaseTensors) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(case_tensors.case.seed)
    return {
        name: torch.randn(tensor.shape, generator=generator).to(tensor)
        for name, tensor in case_tensors.inputs_requiring_grad.items()
    }


def _differentiate_golden(
    context: ScenarioContext, case_tensors: CaseTensors, directions: Mapping[str, Tensor]
) -> dict[str, BoundedValue]:
    """Returns the derivative of each output and gradient along `directions`.

    No golden bounds these, so half of the dtype's digits must be correct, relative to the largest element.
    """

    def evaluate_at(step: float) -> dict[str, BoundedValue]:
        values = InputValues(context.operator, case_tensors.case, case_tensors.device)
        values.update({name: values[name].double() + step * delta.cpu().double() for name, delta in directions.items()})
        return create_reference(values, case_tensors.used_upstreams).evaluate_golden(EXACT)

    rounding = context.comparator.tolerances.get_precision(context.comparator.profile, case_tensors.case.dtype).operand
    above, below, expected = evaluate_at(STEP), evaluate_at(-STEP), {}
    excluded_names = [output.name for output in context.operator.outputs if not output.differentiable]
    for name in (name for name in above if name not in excluded_names):
        derivative = np.asarray((above[name].value - below[name].value) / (2 * STEP))
        # A reduced loss's derivative can cancel, so the magnitude of the result itself counts too.
        scale = max(np.abs(derivative).max(), np.abs(above[name].value).max() * (derivative.ndim == 0))
        noise = STEP * np.abs(above[name].value).max()
        error = rounding.rtol**0.5 * scale + noise + rounding.floor
        expected[name] = BoundedValue(derivative, np.full(derivative.shape, error))
    return expected


def _add_hint(measurements: list[Measurement], quantity: str, hint: str) -> list[Measurement]:
    return [
        replace(measurement, message=f"the {quantity} of {measurement.message}\n{hint}")
        if measurement.failed
        else measurement
        for measurement in measurements
    ]


@scenario("second_derivative", shrink_attempts=0)
def check_second_derivative(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Differentiates the gradients, as a gradient penalty does."""
    run_valid_call(context, case)
    case_tensors = context.make_tensors(case)
    directions = _make_directions(case_tensors)
    with suppress_implementation_errors():
        roots, upstream = get_backward_roots(
            case_tensors, run_forward(context.function, case_tensors, case_tensors.copy_mutated(case_tensors.inputs))
        )
        # Only then does `once_differentiable` raise.
        upstream = [gradient.detach().requires_grad_().clone() for gradient in upstream]
        with translate_implementation_errors():
            leaves = list(case_tensors.inputs_requiring_grad.values())
            gradients = torch.autograd.grad(roots, leaves, upstream, create_graph=True, materialize_grads=True)
            pairs = [pair for pair in zip(gradients, directions.values(), strict=True) if pair[0].requires_grad]
            if pairs:
                torch.autograd.backward([pair[0] for pair in pairs], [pair[1] for pair in pairs])
        results = {f"grad_{name}": leaf.grad for name, leaf in case_tensors.inputs_requiring_grad.items()}
        measurements = context.compare_with(case, _differentiate_golden(context, case_tensors, directions), results)
        return _add_hint(measurements, "derivative", SECOND_DERIVATIVE_HINT)
    return [Measurement("wrong", False)]


@scenario("forward_mode", shrink_attempts=0)
def check_forward_mode(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Uses inputs with and without `requires_grad`, and of a subclass, since a kernel may have a path for each."""
    run_valid_call(context, case)
    measurements = [Measurement("wrong", False)]
    for convert in (Tensor.clone, Tensor.detach, lambda tensor: tensor.detach().as_subclass(PlainSubclass)):
        case_tensors = context.make_tensors(case)
        directions = _make_directions(case_tensors)
        with suppress_implementation_errors(), forward_ad.dual_level():
            duals = {
                name: forward_ad.make_dual(convert(case_tensors.inputs[name]), directions[name].clone())
                for name in directions
            }
            outputs = run_forward(context.function, case_tensors, case_tensors.inputs | duals)
            tangents = {name: forward_ad.unpack_dual(outputs[name]).tangent for name in case_tensors.used_upstreams}
            measurements += context.compare_with(
                case, _differentiate_golden(context, case_tensors, directions), tangents
            )
    return _add_hint(measurements, "tangent", FORWARD_MODE_HINT)


@scenario("vmap")
def check_vmap(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Computes the outputs and the gradients of two samples with `torch.func`."""
    run_valid_call(context, case)
    all_tensors = [context.make_tensors(case.replace_fields(seed=case.seed + index)) for index in range(2)]
    case_tensors, measurements = all_tensors[0], [Measurement("wrong", False)]

    def compute_outputs(inputs: dict[str, Tensor], upstreams: dict[str, Tensor]) -> Results:
        return run_forward(context.function, case_tensors, case_tensors.copy_mutated(inputs))

    def run_with_gradients(inputs: dict[str, Tensor], upstreams: dict[str, Tensor]) -> Results:
        differentiable = {name: inputs[name] for name in case_tensors.inputs_requiring_grad}

        def split_outputs(primals: dict[str, Tensor]) -> tuple[Results, Results]:
            outputs = compute_outputs(inputs | primals, upstreams)
            return {name: outputs[name] for name in upstreams}, outputs

        roots, vjp, outputs = torch.func.vjp(split_outputs, differentiable, has_aux=True)  # type: ignore[misc]
        (gradients,) = vjp({name: upstreams[name].to(root.dtype) for name, root in roots.items()})
        return dict(outputs) | {f"grad_{name}": gradient for name, gradient in gradients.items()}

    inputs = {
        name: torch.stack([sample.inputs[name].detach() for sample in all_tensors]) for name in case_tensors.inputs
    }
    upstreams = {
        output: torch.stack([sample.values[name] for sample in all_tensors]).to(case_tensors.device)
        for output, name in case_tensors.used_upstreams.items()
    }
    for function in (compute_outputs, run_with_gradients) if case_tensors.inputs_requiring_grad else (compute_outputs,):
        with suppress_implementation_errors():
            with translate_implementation_errors():
                batched: dict[str, Any] = torch.vmap(function)(inputs, upstreams)
            for index, sample in enumerate(all_tensors):
                measurements += context.compare_with_reference(
                    sample, {name: tensor[index] for name, tensor in batched.items()}
                )
    return measurements
