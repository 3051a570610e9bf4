"""Scenarios for tensors whose values differ from the contents of the memory at their data pointer."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, distributed

from .. import torch_compat
from ..errors import PlatformLimitError
from ..schema.case import Case
from ..schema.case_result import Measurement
from .calls import Results, map_outputs, run_backward, run_forward
from .context import ScenarioContext
from .exceptions import ImplementationError, InvalidOutputError, UnsupportedError, suppress_implementation_errors
from .invalid_arguments import run_valid_call
from .registry import scenario

RANK_COUNT = 2


def _make_negated_view(tensor: Tensor) -> Tensor:
    """Returns the same values as `complex.conj().imag` has them: at a stride of 2, and stored with the other sign."""
    return torch_compat.set_negative_bit(torch.stack((-tensor, -tensor), -1)[..., 1])


@scenario("negated_view")
def check_negated_view(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Replaces each tensor that has a layout in `case` by a view with the negative bit."""
    run_valid_call(context, case)
    case_tensors = context.make_tensors(case)
    views = {name: _make_negated_view(tensor) for name, tensor in case_tensors.inputs.items() if name in case.layouts}
    with suppress_implementation_errors():
        outputs = run_forward(context.function, case_tensors, case_tensors.alias_mutated(case_tensors.inputs) | views)
        for name, upstream in case_tensors.used_upstreams.items():
            if upstream in case.layouts and outputs[name].requires_grad:
                outputs[name].register_hook(_make_negated_view)
        return context.compare_with_reference(case_tensors, outputs | run_backward(case_tensors, outputs))
    return [Measurement("wrong", False)]


def _run_on_ranks[T](function: Callable[[int], T], device: torch.device) -> list[T]:
    """Calls `function(rank)` on a thread for each rank, in a process group whose collectives work between threads."""
    if not distributed.is_available() or distributed.is_initialized() or device.type not in ("cpu", "cuda"):
        raise PlatformLimitError(f"the suite cannot start a process group of its own for {device.type} here")
    store, errors = distributed.HashStore(), list[BaseException]()

    def run_rank(rank: int) -> Any:
        try:
            if device.type != "cpu":
                torch.accelerator.set_device_index(device.index)
            distributed.init_process_group("threaded", rank=rank, world_size=RANK_COUNT, store=store)
            return function(rank)
        except BaseException as error:
            errors.append(error)
            abort_collectives(error)

    with torch_compat.use_threaded_process_groups() as abort_collectives, ThreadPoolExecutor(RANK_COUNT) as pool:
        results = list(pool.map(run_rank, range(RANK_COUNT)))
    if errors:
        raise errors[0]
    return results


@scenario("sharded", shrink_attempts=0, accepted_exit="crash")
def check_sharded(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Passes DTensors that are sharded on the class axis, or else on the batch axis. Any error is acceptable.

    The tensors without that axis are first plain, then replicated.
    """
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

    case_tensors, axis = context.make_tensors(case), context.operator.class_axis or context.operator.batch_axis

    def call_and_gather(*arguments: Any, **keywords: Any) -> Any:
        returned = context.function(*arguments, **keywords)
        return map_outputs(
            lambda output: output.full_tensor().clone() if isinstance(output, DTensor) else output, returned
        )

    def run_rank(rank: int, replicates: bool) -> Results:
        mesh, inputs = DeviceMesh(context.device.type, list(range(RANK_COUNT))), dict[str, Tensor]()
        for argument in case_tensors.operator.get_inputs(case):
            tensor, axes = (
                case_tensors.inputs[argument.name].detach(),
                [name for name in argument.axes if name in case.sizes],
            )
            if axis and axis in axes:
                shard = tensor.chunk(RANK_COUNT, axes.index(axis))[rank].clone(memory_format=torch.contiguous_format)
                inputs[argument.name] = DTensor.from_local(shard, mesh, [Shard(axes.index(axis))])
            else:
                inputs[argument.name] = (
                    DTensor.from_local(tensor.clone(), mesh, [Replicate()]) if replicates else tensor.clone()
                )
        return run_forward(call_and_gather, case_tensors, inputs)

    measurements = [Measurement("wrong", False)]
    for replicates in (False, True):
        # A wrapper's null data pointer causes an invalid access, and a local shard has another shape. Both raise.
        with suppress(ImplementationError, UnsupportedError, InvalidOutputError):
            for results in _run_on_ranks(lambda rank: run_rank(rank, replicates), context.device):  # noqa: B023 (called at once)
                measurements += context.compare_with_reference(case_tensors, results)
    return measurements
