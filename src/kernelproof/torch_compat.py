"""The private names of torch that the scenarios and the executor use. A new torch release may break these."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

get_float32_precision = torch._C._get_fp32_precision_getter
set_float32_precision = torch._C._set_fp32_precision_setter
get_dispatch_mode = _get_current_dispatch_mode
get_function_mode = torch.overrides._get_current_function_mode
pop_function_mode = torch.overrides._pop_mode
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks


def get_saved_tensor_hooks() -> object:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def pop_dispatch_mode() -> None:
    if (mode := get_dispatch_mode()) is not None:
        mode.__exit__(None, None, None)


def set_negative_bit(tensor: Tensor) -> Tensor:
    """Returns a view whose values are those of `tensor`, negated lazily."""
    return torch._neg_view(tensor)


def delay_cuda_stream(cycle_count: int) -> None:
    torch.cuda._sleep(cycle_count)


def list_profiler_events(profile: Any) -> list[Any]:
    """Returns the raw events of a finished profile in order of time. The public list lacks some memory events."""
    return sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())


def disable_compile_caches() -> None:
    """These caches identify a custom operator by its name alone, so they could serve code for an older version."""
    import_module("torch._functorch.config").enable_autograd_cache = False  # type: ignore[attr-defined]
    import_module("torch._inductor.config").fx_graph_cache = False  # type: ignore[attr-defined]


def get_graph_break_guard() -> Callable[[bool], AbstractContextManager[Any]]:
    """Returns the context manager within which a graph break is an error, if its argument is true."""
    guard: Callable[[bool], AbstractContextManager[Any]] = import_module("torch._dynamo").error_on_graph_break
    return guard


@contextmanager
def use_threaded_process_groups() -> Iterator[Callable[[BaseException], None]]:
    """Enables the backend "threaded", in which each thread is a rank. Yields a function that aborts all collectives."""
    threaded, c10d = import_module("torch.testing._internal.distributed.multi_threaded_pg"), torch._C._distributed_c10d
    c10d._set_thread_isolation_mode(True)  # type: ignore[attr-defined]
    threaded._install_threaded_pg()
    try:
        yield threaded.ProcessLocalGroup.exception_handle
    finally:
        threaded._uninstall_threaded_pg()
        threaded.ProcessLocalGroup.reset()
        c10d._set_thread_isolation_mode(False)  # type: ignore[attr-defined]
