"""Scenarios for how an implementation queues its work on an accelerator."""

from dataclasses import replace

import torch

from .. import torch_compat
from ..errors import PlatformLimitError
from ..schema.case import Case
from ..schema.case_result import Measurement, make_failure
from ..tensors.case_tensors import CaseTensors
from .calls import run_forward_backward, synchronize_device
from .context import ScenarioContext
from .exceptions import translate_implementation_errors
from .registry import scenario

DELAY_CYCLES = 2 * 10**8  # far longer than the host takes to queue a call
CALL_RANGE = "kernelproof call"


def _warm_up(context: ScenarioContext, case: Case) -> CaseTensors:
    if context.device.type != "cuda":
        raise PlatformLimitError(f"this scenario uses torch.cuda, and has no counterpart for {context.device.type}")
    case_tensors = context.make_tensors(case)
    run_forward_backward(context.function, case_tensors)
    case_tensors.restore_buffers()
    synchronize_device(context.device)
    return case_tensors


@scenario("side_stream")
def check_side_stream(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Delays the inputs on the caller's stream, so that a kernel on another stream reads stale memory."""
    case_tensors = _warm_up(context, case)
    case_tensors.refill_buffers()
    for buffer in case_tensors.buffers.values():
        buffer.snapshot = buffer.snapshot.to(context.device)  # a copy from the host would block until the delay ends
        buffer.memory.zero_()
    synchronize_device(context.device)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch_compat.delay_cuda_stream(DELAY_CYCLES)
        case_tensors.restore_buffers()
        results = run_forward_backward(context.function, case_tensors)
    return context.compare_with_reference(case_tensors, results)


@scenario("other_device")
def check_other_device(context: ScenarioContext, case: Case) -> list[Measurement]:
    device = torch.device(context.device.type, (context.device.index + 1) % torch.accelerator.device_count())
    case_tensors = replace(context, device=device).make_tensors(case)
    return context.compare_with_reference(case_tensors, run_forward_backward(context.function, case_tensors))


@scenario("no_sync")
def check_no_synchronization(context: ScenarioContext, case: Case) -> list[Measurement]:
    """The sync debug mode locates implicit waits. It misses explicit ones, which the profiler sees in the runtime."""
    case_tensors = _warm_up(context, case)
    with torch.profiler.profile() as profile, torch.profiler.record_function(CALL_RANGE):
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = run_forward_backward(context.function, case_tensors)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CPU]
    call = next(event.time_range for event in events if event.name == CALL_RANGE)
    names = {event.name for event in events if call.start <= event.time_range.start <= call.end}
    if waits := sorted(name for name in names if name.startswith(("cu", "hip")) and "Synchronize" in name):
        return [make_failure("error", f"the call waits for the device in {', '.join(waits)}")]
    return context.compare_with_reference(case_tensors, results)


@scenario("captured", restarts_after_error=True, fails_after="no_sync")
def check_graph_capture(context: ScenarioContext, case: Case) -> list[Measurement]:
    case_tensors, graph, stream = _warm_up(context, case), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        run_forward_backward(context.function, case_tensors)
    # A failed capture does not restore the current stream itself.
    with translate_implementation_errors(), torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
        results = run_forward_backward(context.function, case_tensors)
    measurements = []
    for _ in range(2):
        case_tensors.refill_buffers()
        graph.replay()
        measurements += context.compare_with_reference(case_tensors, results)
    return measurements
