"""Scenarios for calls with an invalid argument."""

from contextlib import suppress

from ..schema.case import Case
from ..schema.case_result import Measurement, make_failure
from ..tensors.case_tensors import CaseTensors
from .calls import Function, run_backward, run_forward, run_forward_backward, synchronize_device
from .context import ScenarioContext
from .exceptions import InvalidOutputError, suppress_implementation_errors
from .registry import scenario


@scenario("right_call")
def run_valid_call(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Runs `case` with valid arguments. An error counts as a rejection only if this call succeeds."""
    run_forward_backward(context.function, context.make_tensors(case.replace_fields(misuse=None)))
    synchronize_device(context.device)
    return []


def expect_error(function: Function, case_tensors: CaseTensors) -> list[Measurement]:
    with suppress_implementation_errors():
        with suppress(InvalidOutputError):
            run_forward(function, case_tensors)
        synchronize_device(case_tensors.device)
        return [make_failure("accepted", f"the invalid argument {case_tensors.case.misuse} raised no error")]
    return [Measurement("accepted", False)]


@scenario("refusal", shrink_attempts=0)
def check_invalid_argument(context: ScenarioContext, case: Case) -> list[Measurement]:
    run_valid_call(context, case)
    return expect_error(context.function, context.make_tensors(case))


@scenario("bad_label", shrink_attempts=0, accepted_exit="abort")
def check_invalid_label(context: ScenarioContext, case: Case) -> list[Measurement]:
    # With NaN around the inputs, an out-of-bounds read would produce an acceptable NaN loss.
    case_tensors = CaseTensors(
        context.operator, case, context.device, guard=1.0, mutated_tensors=context.domain.mutated_tensors
    )
    with suppress_implementation_errors():
        outputs = run_forward(context.function, case_tensors)
        synchronize_device(context.device)
        losses = [outputs[output.name] for output in context.operator.get_outputs(case) if output.is_loss]
        if not any(tensor.isnan().any() for tensor in losses or outputs.values()):
            return [make_failure("accepted", f"{case.misuse} raised no error, and the loss is not NaN")]
        run_backward(case_tensors, outputs)
        synchronize_device(context.device)
        return [Measurement("accepted", False), *case_tensors.check_inputs_unchanged()]
    return [Measurement("accepted", False)]
