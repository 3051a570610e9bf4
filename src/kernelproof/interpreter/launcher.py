"""Replaces the interpreter's launch loop with one that takes the arguments and options of a compiled launch."""

import dataclasses
import operator
import sys
import threading
from typing import Any

import numpy as np
import torch
from triton import knobs
from triton.runtime import interpreter

from . import access_checks
from .arguments import bind_arguments, convert_arguments
from .cost import CostLimitExceeded, DriverUnavailableError, InterpreterLimitError, cost_counter
from .diagnostics import explain_error
from .performance_patches import patch_language

_launch_lock = threading.RLock()  # all threads share the builder, the caches and the registered address ranges


class MissingCompiledKernel:
    """The result of kernel.warmup(), whose callers read properties such as the register count."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InterpreterLimitError(f"Triton's interpreter does not support a compiled kernel's `{name}`")


def apply_patches() -> None:
    interpreter.InterpretedFunction.run = _launch_kernel
    interpreter.InterpretedFunction.__call__ = _call_device_function


def _call_device_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` without wrapping its errors as Triton does, so that a traceback includes the failing line."""
    patch_language()
    return function.rewrite()(*args, **kwargs)


def _launch_kernel(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if warmup:
        return MissingCompiledKernel()
    # torch.compile would trace the interpreter's numpy and fail. Importing Dynamo just to disable it takes seconds.
    launch = _run_without_dynamo if "torch._dynamo" in sys.modules else _run_with_lock
    return launch(kernel, grid, args, kwargs)


def _run_with_lock(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with _launch_lock, np.errstate(all="ignore"):  # a GPU does not warn of overflow either
        try:
            cost_counter.add_cost(access_checks.LAUNCH_COST)
            _run_programs(kernel, grid, args, kwargs)
        except CostLimitExceeded:
            if not cost_counter.skips_launches:
                raise
        except DriverUnavailableError as error:  # no longer an Exception, since the launch cannot fall back
            raise InterpreterLimitError(str(error)) from error


_run_without_dynamo: Any = torch._disable_dynamo(_run_with_lock)  # imports Dynamo on its first call


def _run_programs(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    builder = interpreter.interpreter_builder
    patch_language()
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = bind_arguments(kernel, args, kwargs)
    sizes = [operator.index(size) for size in (grid(dict(bound.arguments)) if callable(grid) else grid)]
    if len(sizes) > 3:
        raise ValueError(f"a grid has at most 3 dimensions, got {len(sizes)}")
    width, height, depth = sizes + [1] * (3 - len(sizes))
    debug = bool(kwargs.get("debug", kernel.kwargs.get("debug")) or knobs.runtime.debug)
    if debug != builder.options.debug:  # it enables tl.device_assert
        builder.options = dataclasses.replace(builder.options, debug=debug)
    function, converted = kernel.rewrite(), convert_arguments(kernel, bound)
    positional, keywords = converted.args, converted.kwargs
    access_checks.register_tensors(bound.arguments)
    builder.set_grid_dim(width, height, depth)
    try:
        for x in range(width):
            for y in range(height):
                for z in range(depth):
                    builder.set_grid_idx(x, y, z)
                    function(*positional, **keywords)
    except (Exception, InterpreterLimitError) as error:
        raise explain_error(error, kernel.fn.__name__, bound.arguments) from error
