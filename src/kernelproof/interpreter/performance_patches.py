"""Patches that only make the interpreter faster. Most of its time goes to Triton's type handling, not to arithmetic.

Each figure is the extra CPU time without that one patch. It was measured with `time.process_time` and Triton 3.9, over
forward and backward of five built-in operators on small cases. A patch that saves less than 5% does not belong here.
"""

import dataclasses
from functools import cache
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from .builtin_cache import CACHED_BUILTINS, OPERATORS, Handle, Tensor, bind_builtin, cache_builtin, cache_operator


def apply_patches() -> None:
    _skip_handle_validation()
    _cache_tensor_attributes()
    _cache_numpy_dtypes()
    _cache_builtins()


@cache
def patch_language() -> None:
    """Patches triton.language once, where Triton patches it for each launch and call (+840%). Nothing is compiled."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))


def _skip_handle_validation() -> None:
    """Skips the check of the item size that Triton makes for each intermediate result (+5%)."""

    def initialize_handle(handle: Any, data: Any, dtype: Any, attr: Any = None) -> None:
        handle.data, handle.dtype, handle.attr = data, dtype, attr or {}

    Handle.__init__ = initialize_handle


def _cache_tensor_attributes() -> None:
    """Derives a tensor's shape and dtype once for each type (+25%)."""
    original_init, attributes = Tensor.__init__, dict[str, dict[str, Any]]()

    def initialize_tensor(tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in attributes:
            original_init(tensor, None, type)
            attributes[type.name] = vars(tensor)
        tensor.__dict__ = {**attributes[type.name], "handle": handle}

    Tensor.__init__ = initialize_tensor


def _cache_numpy_dtypes() -> None:
    """Converts each Triton dtype to a numpy dtype once (+17%)."""
    original_get_dtype, dtypes = interpreter._get_np_dtype, dict[str, Any]()
    interpreter._get_np_dtype = lambda t: dtypes.get(t.name) or dtypes.setdefault(t.name, original_get_dtype(t))


def _cache_builtins() -> None:
    """Installs `cache_builtin` and `cache_operator` (+150% without both, +18% without the latter)."""
    # A cached call omits the overflow assertions, so the first call must omit them too.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def patch_builtin(owner: Any, name: str, builtin: Any, _: Any, scope: Any) -> None:
        function = bind_builtin(builtin)
        bare_name = name.strip("_") if owner in (tl, tl.core, tl.math, Tensor) else None
        if name.startswith("__") and bare_name in OPERATORS:
            function = cache_operator(function, reflected=name.startswith("__r"))
        elif bare_name in CACHED_BUILTINS:
            function = cache_builtin(function)
        scope.set_attr(owner, name, function)

    interpreter._patch_attr = patch_builtin
