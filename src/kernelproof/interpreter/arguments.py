"""Gives a launch's arguments the types that they have in a compiled kernel."""

import inspect
import operator
from functools import lru_cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter, jit

from .builtin_cache import MAX_CACHE_SIZE, Handle, Tensor


@lru_cache(MAX_CACHE_SIZE)
def _inspect_kernel(kernel: Any) -> tuple[inspect.Signature, list[Any]]:
    """Returns the signature of `kernel`, and Triton's description of each parameter."""
    signature, unspecialized = inspect.signature(kernel.fn), kernel.kwargs.get("do_not_specialize") or ()
    return signature, [
        jit.KernelParam(index, parameter, index in unspecialized or name in unspecialized, False)
        for index, (name, parameter) in enumerate(signature.parameters.items())
    ]


def bind_arguments(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    """Binds a launch's arguments, without the keywords that are compiler options, such as num_warps."""
    signature, _ = _inspect_kernel(kernel)
    bound = signature.bind(*args, **{name: value for name, value in kwargs.items() if name in signature.parameters})
    bound.apply_defaults()
    return bound


def convert_arguments(kernel: Any, bound: inspect.BoundArguments) -> inspect.BoundArguments:
    signature, parameters = _inspect_kernel(kernel)
    converted: Any = {param.name: _convert_argument(bound.arguments[param.name], param) for param in parameters}
    return inspect.BoundArguments(signature, converted)


def _convert_argument(value: Any, parameter: Any) -> Any:
    if parameter.is_constexpr or value is None:
        return value
    if not parameter.annotation_type:
        return _convert_by_value(value, specialize=not parameter.do_not_specialize)
    dtype = tl.str_to_ty(parameter.annotation_type, None)
    try:
        return Tensor(Handle(_pack_scalar(value, dtype), dtype), dtype)
    except (TypeError, OverflowError) as error:
        raise type(error)(f"parameter `{parameter.name}` is annotated {parameter.annotation_type}: {error}") from error


def _pack_scalar(value: Any, dtype: Any) -> Any:
    if dtype.is_ptr():
        return np.array([value.data_ptr() if hasattr(value, "data_ptr") else operator.index(value)], np.uint64)
    if dtype.is_bf16():  # Triton's launcher truncates
        return (np.array([float(value)], np.float32).view(np.uint32) >> 16).astype(np.uint16).view("bfloat16")
    return np.array([float(value) if dtype.is_floating() else operator.index(value)], interpreter._get_np_dtype(dtype))


def _convert_by_value(value: Any, specialize: bool) -> Any:
    if isinstance(value, tuple):  # do_not_specialize does not apply to a tuple's items
        items = [_convert_by_value(item, specialize=True) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if specialize and isinstance(value, int) and not isinstance(value, bool) and value == 1:
        return 1  # the compiler specializes 1 to a constant, which has no `.to`
    if isinstance(value, (np.generic, str, list, tl.dtype)):
        jit.mangle_type(value)  # raises the TypeError of a compiled launch
    return interpreter._implicit_cvt(value)
