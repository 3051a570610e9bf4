"""Scenarios for several calls, which detect state that one call leaves for the next."""

from contextlib import suppress

import torch

from ..operators.spec import Operator
from ..schema.case import DTYPES, Case
from ..schema.case_result import Measurement
from ..tensors.buffers import have_same_bits
from .calls import run_backward, run_forward, run_forward_backward
from .context import ScenarioContext
from .exceptions import UnsupportedError, suppress_implementation_errors
from .registry import scenario


def increase_sizes(operator: Operator, case: Case) -> Case:
    sizes = {axis: size + size // 2 + 1 for axis, size in case.sizes.items()}
    return operator.normalize_case(case.replace_fields(sizes=sizes, seed=case.seed + 2))


def change_options(operator: Operator, case: Case) -> Case:
    """Returns `case` with another value for each option that it sets."""
    options = {
        name: next((other for other in operator.options[name].choices if other != value), value)
        for name, value in case.options.items()
    }
    return operator.normalize_case(case.replace_fields(options=options, seed=case.seed + 3))


@scenario("second_backward", rereads_inputs=True)
def check_second_backward(context: ScenarioContext, case: Case) -> list[Measurement]:
    case_tensors = context.make_tensors(case)
    outputs = run_forward(context.function, case_tensors)
    first, first_values = (
        case_tensors.preserve_results(run_backward(case_tensors, outputs, retain=True)),
        case_tensors.values,
    )
    first |= case_tensors.preserve_results(outputs)
    measurements = case_tensors.check_inputs_unchanged()
    for _ in range(2):
        case_tensors.refill_buffers(upstream_only=True)
        with suppress_implementation_errors():
            measurements += context.compare_with_reference(
                case_tensors, run_backward(case_tensors, outputs, retain=True)
            )
    return measurements + context.compare_with_reference(case_tensors, first, first_values)


@scenario("interleaved", rereads_inputs=True)
def check_interleaved_calls(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Runs all forward passes before any backward pass, as a pipeline does, and compares the results last."""
    plain = context.operator.normalize_case(case.replace_fields(options={}, given=()))
    others = [
        increase_sizes(context.operator, case),
        case.replace_fields(seed=case.seed + 1),
        change_options(context.operator, case),
        plain,
    ]
    others.append(context.operator.normalize_case(case.replace_fields(dtype=DTYPES[DTYPES.index(case.dtype) - 1])))
    first = context.make_tensors(case)
    calls = [(first, run_forward(context.function, first))]
    for case_tensors in map(context.make_tensors, context.fit_cases(others)):
        with suppress(UnsupportedError):
            calls.append((case_tensors, run_forward(context.function, case_tensors)))
    with torch.no_grad():
        run_forward(context.function, context.make_tensors(case.replace_fields(seed=case.seed + 4)))
    finished = []
    for case_tensors, outputs in calls[::2] + calls[1::2]:
        with suppress(*[UnsupportedError] * (case_tensors is not first)):
            finished.append((case_tensors, outputs | run_backward(case_tensors, outputs)))
    # The results in another dtype are compared by the checks for that dtype.
    comparable = [
        (case_tensors, results) for case_tensors, results in finished if case_tensors.case.dtype == case.dtype
    ]
    return [
        measurement
        for case_tensors, results in comparable
        for measurement in context.compare_with_reference(case_tensors, results) + case_tensors.check_inputs_unchanged()
    ]


@scenario("refilled", rereads_inputs=True)
def check_buffer_reuse(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Reuses the same tensors with new data after an evaluation pass, as a training loop does."""
    case_tensors, steps = context.make_tensors(case), []
    with torch.no_grad():
        run_forward(context.function, case_tensors)
    for _ in range(3):
        case_tensors.refill_buffers()
        steps.append(
            (case_tensors.preserve_results(run_forward_backward(context.function, case_tensors)), case_tensors.values)
        )
    measurements = case_tensors.check_inputs_unchanged()
    case_tensors.refill_buffers()  # a result that is a view of an input changes now
    return measurements + [
        measurement
        for results, values in steps
        for measurement in context.compare_with_reference(case_tensors, results, values)
    ]


@scenario("repeated")
def check_repeatability(context: ScenarioContext, case: Case) -> list[Measurement]:
    first, *others = (run_forward_backward(context.function, context.make_tensors(case)) for _ in range(4))
    present = [name for name, tensor in first.items() if tensor is not None]
    differing = [name for name in present if not all(have_same_bits(first[name], other[name]) for other in others)]
    context.result.repeatable = not differing
    required = context.comparator.profile == "strict"
    return [
        Measurement("unrepeatable", required and name in differing, name, f"{name} differs between equal calls")
        for name in present
    ]
