"""Disables Triton launches, so that an implementation's host code can be probed without compiling anything."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .autotuning import import_triton, replace_attribute, select_configuration


def _wrap_run(original: Any) -> Any:
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The caller of kernel.warmup() reads the compiled kernel, for example its register count.
        return original(kernel, *args, **kwargs) if kwargs.get("warmup") else None

    return run


@contextmanager
def skip_launches() -> Iterator[None]:
    """On all threads, `kernel[grid](...)` returns None without compiling or running. Heuristics are still evaluated."""
    with ExitStack() as stack:
        if (triton := import_triton()) is not None:
            stack.enter_context(select_configuration(0, trial_launch=False))
            owners = [triton.runtime.JITFunction]
            if interpreter := sys.modules.get("triton.runtime.interpreter"):
                owners.append(interpreter.InterpretedFunction)
            for owner in owners:
                replace_attribute(stack, owner, "run", _wrap_run(owner.run))
            replace_attribute(stack, triton.compiler.CompiledKernel, "__getitem__", lambda *_: lambda *_, **__: None)
        yield
