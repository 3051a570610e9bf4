"""Scenarios under torch.compile."""

from dataclasses import replace
from typing import Any

import torch

from .. import torch_compat
from ..errors import PlatformLimitError
from ..interpreter.cost import cost_counter
from ..operators.spec import Operator
from ..schema.case import Case
from ..schema.case_result import Measurement
from . import invalid_arguments
from .calls import Function, run_forward, run_forward_backward, synchronize_device
from .context import ScenarioContext
from .exceptions import (
    ImplementationError,
    UnsupportedError,
    suppress_implementation_errors,
    translate_implementation_errors,
)
from .multi_call import change_options, increase_sizes
from .registry import scenario


def _compile_function(
    context: ScenarioContext, case: Case, *, forbids_graph_breaks: bool = True, **options: Any
) -> Function:
    # An eager call raises UnsupportedError before the compiler can wrap it in another exception.
    invalid_arguments.run_valid_call(context, case)
    torch.compiler.reset()
    torch_compat.disable_compile_caches()
    guard_graph_breaks = torch_compat.get_graph_break_guard()
    function = context.function

    def call_function(*arguments: Any, **keywords: Any) -> Any:
        # fullgraph=True is not used, because it allows reads of device values in the graph.
        with guard_graph_breaks(forbids_graph_breaks):
            return function(*arguments, **keywords)

    return torch.compile(call_function, **options)


def _is_supported(context: ScenarioContext, case: Case) -> bool:
    try:
        invalid_arguments.run_valid_call(context, case)
    except UnsupportedError:
        return False
    return True


def _check_compiled_calls(context: ScenarioContext, cases: list[Case], **options: Any) -> list[Measurement]:
    compiled, measurements = _compile_function(context, cases[0], **options), []
    for case_tensors in map(
        context.make_tensors,
        [cases[0], *(case for case in context.fit_cases(cases[1:]) if _is_supported(context, case))],
    ):
        try:
            results = run_forward_backward(compiled, case_tensors)
        except ImplementationError as error:
            if cost_counter.total_cost and any(
                "triton/runtime" in str(cause) or "Interpreted" in str(cause) for cause in error.causes
            ):
                raise PlatformLimitError("torch.compile cannot trace a launch in Triton's interpreter") from error
            raise
        measurements += context.compare_with_reference(case_tensors, results) + case_tensors.check_inputs_unchanged()
    return measurements


def _increase_batch_size(operator: Operator, case: Case) -> Case:
    sizes = {axis: size + 3 * (axis == operator.batch_axis) for axis, size in case.sizes.items()}
    return operator.normalize_case(case.replace_fields(sizes=sizes, seed=case.seed + 1))


@scenario("compiled", shrink_attempts=6, timeout_factor=5)
def check_static_shapes(context: ScenarioContext, case: Case) -> list[Measurement]:
    return _check_compiled_calls(context, [case, case.replace_fields(seed=case.seed + 1)], dynamic=False)


@scenario("compiled_dynamic", shrink_attempts=6, timeout_factor=5)
def check_dynamic_shapes(context: ScenarioContext, case: Case) -> list[Measurement]:
    return _check_compiled_calls(
        context,
        [case, _increase_batch_size(context.operator, case), increase_sizes(context.operator, case)],
        dynamic=True,
    )


@scenario("traced", shrink_attempts=20, timeout_factor=5)
def check_static_tracing(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Traces without generating code, which is fast enough for many cases."""
    return _check_compiled_calls(context, [case], dynamic=False, backend="aot_eager")


@scenario("traced_dynamic", shrink_attempts=12, timeout_factor=5)
def check_dynamic_tracing(context: ScenarioContext, case: Case) -> list[Measurement]:
    return _check_compiled_calls(
        context,
        [
            case,
            _increase_batch_size(context.operator, case),
            increase_sizes(context.operator, case),
            change_options(context.operator, case),
        ],
        dynamic=True,
        backend="aot_eager",
    )


@scenario("make_fx")
def check_make_fx(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Records forward on real tensors, and runs the graph on other data. A launch that is not recorded is lost."""
    from torch.fx.experimental.proxy_tensor import make_fx

    invalid_arguments.run_valid_call(context, case)
    recorded, replayed = context.make_tensors(case), context.make_tensors(case.replace_fields(seed=case.seed + 1))
    with suppress_implementation_errors(), torch.no_grad():
        with translate_implementation_errors():
            graph = make_fx(lambda inputs: run_forward(context.function, recorded, inputs))(recorded.inputs)
            outputs = graph(replayed.inputs)
        hint = "\nTo make the launch visible to make_fx, register it with torch.library.custom_op or triton_op."
        return [
            replace(measurement, message=measurement.message + hint) if measurement.failed else measurement
            for measurement in context.compare_with_reference(replayed, outputs)
        ]
    return [Measurement("wrong", False)]


def _compile_and_verify(context: ScenarioContext, case: Case) -> Function:
    """Compiles and runs the valid call, so that a compiler error is not taken for the rejection of an argument."""
    compiled = _compile_function(context, case, forbids_graph_breaks=False, dynamic=False)
    try:
        run_forward(compiled, context.make_tensors(case.replace_fields(misuse=None)))
    except ImplementationError as error:
        raise PlatformLimitError("the call does not compile even with valid arguments") from error
    return compiled


@scenario("compiled_refusal", shrink_attempts=0, timeout_factor=5)
def check_invalid_argument(context: ScenarioContext, case: Case) -> list[Measurement]:
    return invalid_arguments.expect_error(_compile_and_verify(context, case), context.make_tensors(case))


@scenario("compiled_bad_label", shrink_attempts=0, timeout_factor=5, accepted_exit="abort")
def check_invalid_label(context: ScenarioContext, case: Case) -> list[Measurement]:
    return invalid_arguments.check_invalid_label(replace(context, function=_compile_and_verify(context, case)), case)


@scenario("one_launch", shrink_attempts=0, timeout_factor=5)
def check_single_launch(context: ScenarioContext, case: Case) -> list[Measurement]:
    compiled, case_tensors = _compile_function(context, case, dynamic=False), context.make_tensors(case)
    measurements = context.compare_with_reference(case_tensors, run_forward_backward(compiled, case_tensors))
    with torch.profiler.profile() as profile:
        run_forward(compiled, case_tensors)
        synchronize_device(context.device)
    on_device = (event for event in profile.events() if event.device_type != torch.autograd.DeviceType.CPU)
    launches = [event.name for event in on_device if not event.is_user_annotation]
    if not launches:
        raise PlatformLimitError("torch's profiler sees no launches on this device")
    fused = len(launches) == 1 and "at::native" not in launches[0]
    message = f"forward launched {[name[:60] for name in launches]}, not one kernel that is none of PyTorch's own"
    return [*measurements, Measurement("unfused", not fused, message=message)]
