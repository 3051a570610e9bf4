"""The functions of the eager adapter, under torch.compile with its default settings."""

from collections.abc import Callable
from typing import Any

import torch

from . import eager

# Above this limit, torch.compile silently runs eager PyTorch, whose results would be reported as compiled ones.
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 2**20


def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    def call_function(*arguments: Any, **keywords: Any) -> Any:  # torch.compile skips torch's own functions
        return function(*arguments, **keywords)

    # torch.compile caches its graphs on the code object, so each operator needs a separate one.
    call_function.__code__ = call_function.__code__.replace(co_name=function.__name__)
    return torch.compile(call_function)


globals().update({name: _compile_function(getattr(eager, name)) for name in eager.__all__})
