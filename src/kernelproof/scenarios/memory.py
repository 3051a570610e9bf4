"""Scenarios for the memory budgets."""

import math
from functools import cache

import torch

from ..errors import PlatformLimitError
from ..interpreter.cost import cost_counter
from ..operators.parameters import count_elements
from ..schema import formulas
from ..schema.case import DTYPES, ITEM_BYTES, Case
from ..schema.case_result import Measurement
from ..schema.clause import Clause
from ..tensors.case_tensors import CaseTensors, get_torch_dtype
from .calls import Function, Results, run_backward, run_forward, run_forward_backward
from .context import ScenarioContext
from .exceptions import ImplementationError
from .memory_tracker import MemoryTracker
from .registry import scenario

BUDGETS = {
    "forward": (Clause.FORWARD_PEAK, "the peak of forward"),
    "training": (Clause.TRAINING_PEAK, "the peak of forward and backward"),
    "between": (Clause.SAVED_FOR_BACKWARD, "what is held until backward"),
    "after": (Clause.RETAINED_AFTER_BACKWARD, "what is held after backward"),
    "growth": (Clause.GROWTH, "the peak with ten times the rows"),
    "leak": (Clause.LEAK, "what two more calls left behind"),
}


@cache
def _warm_up_blas(device: torch.device) -> None:
    """Allocates the BLAS library's workspaces, so that they are not attributed to the implementation."""
    for dtype in map(get_torch_dtype, DTYPES):
        matrix = torch.ones(64, 64, dtype=dtype, device=device)
        torch.nn.functional.linear(matrix @ matrix, matrix, matrix[0])


def _prepare_tensors(context: ScenarioContext, case: Case) -> CaseTensors:
    case_tensors = context.make_tensors(case)
    case_tensors.allocate_upstreams()
    return case_tensors


def _reduce_batch_size(context: ScenarioContext, case: Case) -> Case:
    """Returns `case` with a tenth of the rows, or the next supported number above."""
    axis = context.operator.batch_axis
    if axis is None or axis not in case.sizes:
        raise PlatformLimitError("the budgets are defined for shapes that have a batch axis")
    reduced_case = context.operator.normalize_case(case.extend_fields(sizes={axis: math.ceil(case.sizes[axis] / 10)}))
    return context.domain.fit_case(reduced_case) or case


def _count_bytes(results: Results) -> int:
    return sum(tensor.nbytes for tensor in results.values() if tensor is not None)


def _count_new_bytes(case_tensors: CaseTensors, results: Results) -> int:
    """Returns the bytes of the storages that hold `results`, except those of `case_tensors`."""
    tensors = (tensor for tensor in results.values() if tensor is not None)
    new_tensors = (
        tensor
        for tensor in tensors
        if not any(buffer.contains_tensor(tensor) for buffer in case_tensors.buffers.values())
    )
    return sum(
        {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in new_tensors}.values()
    )


def _measure_memory(
    function: Function, case_tensors: CaseTensors, small_batch: CaseTensors
) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the bytes used under each budget, and the measured variables of the budget formulas."""

    def run_step_on_copies() -> None:  # a leaking cache may use the tensors as keys
        inputs = {
            name: tensor.detach().clone().requires_grad_(tensor.requires_grad)
            for name, tensor in small_batch.inputs.items()
        }
        run_backward(small_batch, run_forward(function, small_batch, small_batch.alias_mutated(inputs)), inputs=inputs)

    # Memory that the first call retains counts in every measurement. Its peak does not, since it may autotune.
    with MemoryTracker(case_tensors.device).record_allocations() as tracker:
        run_forward_backward(function, small_batch)
        tracker.take_snapshot("first")
        run_forward_backward(function, small_batch)
        tracker.take_snapshot("smaller")
        if case_tensors.device.type != "cpu":  # the CPU does not autotune, and is slow
            run_forward_backward(function, case_tensors)
        tracker.take_snapshot("warm")
        with torch.no_grad():
            run_forward(function, case_tensors)
        tracker.take_snapshot("forward")
        outputs = run_forward(function, case_tensors)
        tracker.take_snapshot("between")
        gradients = run_backward(case_tensors, outputs)
        tracker.take_snapshot("after")
        variables = {"outputs": _count_bytes(outputs), "gradients": _count_bytes(case_tensors.inputs_requiring_grad)}
        new_bytes = _count_new_bytes(case_tensors, outputs | gradients)
        del outputs, gradients
        run_step_on_copies()
        tracker.take_snapshot("steady")
        run_step_on_copies()
        run_step_on_copies()
        tracker.take_snapshot("repeated")
    if tracker["after"].allocated_bytes < new_bytes:
        raise PlatformLimitError("the results were allocated outside torch, where their memory cannot be measured")
    training = max(tracker["between"].peak, tracker["after"].peak)
    used = {
        "forward": tracker["forward"].peak,
        "training": training,
        "between": tracker["between"].allocated_bytes,
        "after": tracker["after"].allocated_bytes,
        "growth": training,
        "leak": tracker["repeated"].allocated_bytes - tracker["steady"].allocated_bytes,
    }
    return used, variables | {"smaller": tracker["smaller"].peak}


def _get_formula_values(case_tensors: CaseTensors) -> dict[str, int]:
    case, operator, item_bytes = case_tensors.case, case_tensors.operator, ITEM_BYTES[case_tensors.case.dtype]
    floats = [tensor for tensor in case_tensors.inputs.values() if tensor.is_floating_point()]
    upcasts = case_tensors.device.type == "cpu" and item_bytes < 4
    return {
        "input": floats[0].nbytes,
        "rows": case.sizes[operator.batch_axis or ""],
        "inner": item_bytes * count_elements(case, operator.intermediate_axes) if operator.intermediate_axes else 0,
        "widened": sum(4 * tensor.numel() for tensor in floats) if upcasts else 0,
        "casts": sum(item_bytes * tensor.numel() for tensor in floats if tensor.element_size() > item_bytes),
    }


@scenario("budgets", shrink_attempts=0)
def check_budgets(context: ScenarioContext, case: Case) -> list[Measurement]:
    _warm_up_blas(context.device)
    case_tensors, small_batch = (
        _prepare_tensors(context, case),
        _prepare_tensors(context, _reduce_batch_size(context, case)),
    )
    # An interpreted kernel does not use torch's allocator, so it need not run.
    cost_counter.limit, cost_counter.skips_launches = 0, True
    try:
        used, variables = _measure_memory(context.function, case_tensors, small_batch)
    except ImplementationError as error:
        if cost_counter.total_cost:
            raise PlatformLimitError(f"with its kernels left out of the interpreter, it raised {error}") from error
        raise
    memory = context.comparator.tolerances.memory
    variables |= _get_formula_values(case_tensors) | {"slack": memory.slack, "crumbs": memory.crumbs}
    measurements = []
    for budget, (clause, description) in BUDGETS.items():
        formula = memory.get_formula(case.operator, budget)
        values = ", ".join(f"{name} = {size:,}" for name, size in variables.items() if name in formula)
        allowed = int(formulas.evaluate_formula(formula, variables))
        measurements.append(
            _compare_with_budget(
                clause, description, used[budget], allowed, f"{formula}{values and ', where '}{values}"
            )
        )
    return measurements


def _compare_with_budget(clause: Clause, description: str, used: int, allowed: int, formula: str) -> Measurement:
    message = f"{description} is {used:,} bytes, allowed {allowed:,} = {formula}"
    limit_ratio = max(used, 0) / allowed if allowed > 0 else None
    return Measurement("over_budget", used > allowed, "", message, limit_ratio, clause, (max(used, 0), allowed))


@scenario("below_unfused", shrink_attempts=0)
def check_below_unfused(context: ScenarioContext, case: Case) -> list[Measurement]:
    _warm_up_blas(context.device)
    case_tensors, peaks = _prepare_tensors(context, case), []
    assert case_tensors.operator.unfused is not None
    for function in (case_tensors.operator.unfused, context.function):
        with MemoryTracker(context.device).record_allocations() as tracker:
            run_forward_backward(function, case_tensors)
            tracker.take_snapshot("step")
        peaks.append(tracker["step"].peak)
    return [
        _compare_with_budget(
            Clause.BELOW_UNFUSED, "the peak", peaks[1], peaks[0] - 1, "less than unfused PyTorch's peak"
        )
    ]
