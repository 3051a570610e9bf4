"""Verifies each implementation on one case, then times them round-robin, at the same clocks and temperature."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..comparison.comparator import Comparator
from ..errors import escape_unprintable
from ..operators.spec import Operator
from ..scenarios import exceptions
from ..scenarios.calls import Function, Results, run_forward_backward, synchronize_device
from ..scenarios.context import create_reference
from ..scenarios.memory_tracker import MemoryTracker
from ..schema.benchmark import Timing
from ..schema.case import Case
from ..schema.clause import Clause
from ..tensors.case_tensors import CaseTensors
from .results import ROOFLINE_NAME
from .targets import BenchmarkTarget, ImplementationTarget, create_roofline_baseline
from .timer import Timer, summarize_times

WARMUP_COUNT = 2


def _run_forward_backward(target: BenchmarkTarget) -> None:
    target.backward(target.forward())


def _prepare_target(function: Function, case_tensors: CaseTensors) -> tuple[ImplementationTarget, Results, int]:
    """Runs `function`, and returns its benchmark target, its results and its peak memory in bytes."""
    # The results are cloned, since one may alias an input, which is about to be restored.
    results = {
        name: None if tensor is None else tensor.clone()
        for name, tensor in run_forward_backward(function, case_tensors).items()
    }
    synchronize_device(case_tensors.device)
    overwrites = any(measurement.failed for measurement in case_tensors.check_inputs_unchanged())
    target = ImplementationTarget(function, case_tensors, overwrites=overwrites)
    with exceptions.translate_implementation_errors(), torch.no_grad():
        target.forward()
    with MemoryTracker(case_tensors.device).record_allocations() as tracker:
        with exceptions.translate_implementation_errors():
            _run_forward_backward(target)
        tracker.take_snapshot("both")
    return target, results, tracker["both"].peak


def _verify_results(
    functions: Mapping[str, Function], case_tensors: CaseTensors, comparator: Comparator
) -> tuple[dict[str, Timing], dict[str, ImplementationTarget]]:
    case, timings, entries = case_tensors.case, {}, {}
    for name, function in functions.items():
        try:
            entries[name] = _prepare_target(function, case_tensors)
        except (exceptions.UnsupportedError, exceptions.ImplementationError, exceptions.InvalidOutputError) as error:
            outcome: Any = "unsupported" if isinstance(error, exceptions.UnsupportedError) else "error"
            timings[name] = Timing(case=case, implementation=name, outcome=outcome, note=escape_unprintable(str(error)))
        case_tensors.restore_buffers()
    reference = create_reference(case_tensors.values, case_tensors.used_upstreams, cross_check=False)
    comparisons = comparator.compare_all(reference, case.dtype, [results for _, results, _ in entries.values()])
    for (name, (target, _, peak_bytes)), measurements in zip(entries.items(), comparisons, strict=True):
        failures = [measurement.message for measurement in measurements if measurement.failed]
        typical_errors = (measurement for measurement in measurements if measurement.clause == Clause.TYPICAL_ERROR)
        timings[name] = Timing(
            case=case,
            implementation=name,
            outcome="wrong" if failures else "overwrites_inputs" if target.overwrites else "right",
            note=failures[0] if failures else "",
            peak_bytes=peak_bytes,
            errors={item.tensor: item.share for item in typical_errors if item.share is not None},
        )
    return {name: timings[name] for name in functions}, {name: entry[0] for name, entry in entries.items()}


def _measure_iteration(target: BenchmarkTarget, timer: Timer) -> dict[str, float]:
    wall = timer.measure_wall_time(partial(_run_forward_backward, target))
    target.reset_inputs()
    both = timer.measure_device_time(partial(_run_forward_backward, target), wall)
    target.reset_inputs()
    with torch.no_grad():
        forward = timer.measure_device_time(target.forward, wall)
    target.reset_inputs()
    backward = timer.measure_device_time(partial(target.backward, target.forward()), wall)
    target.reset_inputs()
    return {"forward": forward, "backward": backward, "both": both, "wall": wall}


def benchmark_case(
    functions: Mapping[str, Function],
    operator: Operator,
    case: Case,
    device: torch.device,
    comparator: Comparator,
    repeat_count: int,
    trace_directory: Path | None,
) -> list[Timing]:
    torch.compiler.reset()  # or a second shape would be compiled as dynamic, which is slower
    case_tensors, timer = CaseTensors(operator, case, device), Timer(device)
    timings, targets = _verify_results(functions, case_tensors, comparator)
    timings[ROOFLINE_NAME] = Timing(case=case, implementation=ROOFLINE_NAME, outcome="right")
    all_targets: dict[str, BenchmarkTarget] = {**targets, ROOFLINE_NAME: create_roofline_baseline(case_tensors)}

    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in all_targets}
    for _ in range(WARMUP_COUNT + repeat_count):
        for name, target in all_targets.items():
            for phase, milliseconds in _measure_iteration(target, timer).items():
                samples[name][phase].append(milliseconds)
    for name, phases in samples.items():
        times = {phase: summarize_times(durations[WARMUP_COUNT:]) for phase, durations in phases.items()}
        timings[name] = timings[name].model_copy(update={"times": times})

    if trace_directory:
        for name, target in targets.items():
            with torch.profiler.profile() as profile:
                timer.measure_wall_time(partial(_run_forward_backward, target))
            target.reset_inputs()
            file_name = re.sub(r"\W+", "_", f"{Path(name).stem} {case}")[:200] + ".json"
            profile.export_chrome_trace(str(trace_directory / file_name))
    return list(timings.values())
