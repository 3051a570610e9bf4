"""Runs Triton's front end once for each signature of a builtin, and replays the recorded builder calls afterwards.

This is sound because the front end depends on types and constants only, never on a tensor's values.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

Handle, Tensor = interpreter.TensorHandle, tl.tensor
Builtin = Callable[..., Any]
Expression = Callable[[Sequence[Any]], Any]  # computes a value from the handles of a call's tensor arguments

OPERATORS = ("add", "sub", "mul", "truediv", "and", "or", "lt", "le", "gt", "ge", "eq", "ne", "radd", "rsub", "rmul")
# Each of these has one result, or is a store. An atomic would be replayed once for every use of its result.
CACHED_BUILTINS = (
    *OPERATORS, "floordiv", "mod", "neg", "invert", "lshift", "rshift", "rtruediv", "getitem",
    "abs", "arange", "broadcast_to", "cast", "exp", "exp2", "fma", "full", "load", "log", "maximum", "minimum",
    "program_id", "reshape", "store", "to", "where",
)  # fmt: skip
BROADCAST_CALLS = ("create_splat", "create_broadcast")
# numpy broadcasts the operands of these calls itself. Replaying the explicit broadcasts takes 8% more CPU time.
IMPLICITLY_BROADCASTING_CALLS = ("create_addptr", "create_select")
MAX_CACHE_SIZE = 4096  # bounded, since each value of a constant is a separate signature


def bind_builtin(builtin: Builtin) -> Builtin:
    """Returns `builtin` with its `_semantic` argument supplied, as the compiler supplies it."""
    return lambda *args, _semantic=None, **kwargs: builtin(*args, **kwargs, _semantic=interpreter.interpreter_semantic)


class Recorder:
    """A proxy for the builder that records which call created each handle."""

    def __init__(self, builder: Any, inputs: Sequence[Any]) -> None:
        self._builder, self.calls = builder, list[tuple[str, tuple[Any, ...], Any]]()
        self._inputs = {id(handle): index for index, handle in enumerate(inputs)}

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._builder, name)

        def record_call(*arguments: Any) -> Any:
            self.calls.append((name, arguments, member(*arguments)))
            return self.calls[-1][2]

        return record_call if name.startswith(("create_", "get_")) else member

    def _find_creating_call(self, handle: Any) -> tuple[str, tuple[Any, ...], Any]:
        return next((call for call in self.calls if call[2] is handle), ("", (), handle))

    def _is_variable(self, value: Any) -> bool:
        if type(value) is not Handle:
            return False
        name, arguments, _ = self._find_creating_call(value)
        return not name or name == "create_get_program_id" or any(map(self._is_variable, arguments))

    def _strip_broadcast(self, value: Any) -> Any:
        name, arguments, _ = self._find_creating_call(value)
        handles = [argument for argument in arguments if type(argument) is Handle]
        return handles[0] if name in BROADCAST_CALLS else value

    def build_expression(self, value: Any) -> Expression:
        """Raises LookupError for a handle that is neither an input nor the result of a recorded call."""
        if not self._is_variable(value):
            return lambda _: value
        name, arguments, _ = self._find_creating_call(value)
        return self.build_call(name, arguments, value) if name else itemgetter(self._inputs[id(value)])

    def build_call(self, name: str, arguments: Sequence[Any], result: Any) -> Expression:
        if name in IMPLICITLY_BROADCASTING_CALLS:
            operands = [self._strip_broadcast(argument) for argument in arguments]
            if np.broadcast(*(operand.data for operand in operands)).shape == result.data.shape:
                arguments = operands
        method, expressions = getattr(self._builder, name), [self.build_expression(argument) for argument in arguments]
        return lambda handles: method(*[evaluate(handles) for evaluate in expressions])


def _get_cache_key(argument: Any) -> Any:
    return argument.type.name if type(argument) is Tensor else (repr(argument),)


def _is_literal(argument: Any) -> bool:
    """Whether `argument` is a constant that its repr identifies."""
    if isinstance(argument, (list, tuple, tl.tuple)):
        return all(map(_is_literal, argument))
    if isinstance(argument, tl.constexpr):
        return _is_literal(argument.value)
    return argument is None or isinstance(argument, (int, float, str, slice, tl.dtype))


def _can_record(values: Sequence[Any], handles: Sequence[Any]) -> bool:
    """False for a block pointer, whose handle has another type, and for a tensor that is passed twice."""
    distinct = {id(handle) for handle in handles if type(handle) is Handle}
    return len(distinct) == len(handles) and all(type(value) is Tensor or _is_literal(value) for value in values)


def _add_entry(cache: dict[Any, Any], signature: Any, value: Any) -> None:
    if len(cache) == MAX_CACHE_SIZE:
        cache.clear()
    cache[signature] = value


def _record_builtin(builtin: Builtin, arguments: Any, keywords: Any, handles: list[Any]) -> tuple[Any, Any]:
    """Calls `builtin`, and returns its result and its cache entry."""
    semantic = interpreter.interpreter_semantic
    builder = semantic.builder
    recorder = semantic.builder = Recorder(builder, handles)
    try:
        result = builtin(*arguments, **keywords)
    finally:
        semantic.builder = builder
    if type(result) is not Tensor:
        return result, None
    try:
        is_store = result.type == tl.void
        expression = recorder.build_call(*recorder.calls[-1]) if is_store else recorder.build_expression(result.handle)
    except LookupError:
        return result, None
    return result, (expression, result.type)


def cache_builtin(builtin: Builtin) -> Builtin:
    """Returns `builtin` with a cache from signature to expression and result type. None marks an uncacheable call."""
    semantic, cache = interpreter.interpreter_semantic, dict[tuple[Any, ...], Any]()

    def call_cached(*arguments: Any, _semantic: Any = None, **keywords: Any) -> Any:
        if type(semantic.builder) is Recorder:  # one builtin calls another
            return builtin(*arguments, **keywords)
        values = (*arguments, *keywords.values())
        signature = (*map(_get_cache_key, values), *keywords)
        handles = [value.handle for value in values if type(value) is Tensor]
        if (entry := cache.get(signature)) is not None:
            return Tensor(entry[0](handles), entry[1])
        if signature in cache or not _can_record(values, handles):
            return builtin(*arguments, **keywords)
        result, entry = _record_builtin(builtin, arguments, keywords, handles)
        _add_entry(cache, signature, entry)
        return result

    return call_cached


def _is_stored_as_integer(value: Any) -> bool:
    """Whether `value` is a pointer or an 8-bit float, for which numpy's arithmetic differs from Triton's."""
    return type(value) is Tensor and bool(value.dtype.is_ptr() or value.dtype.is_fp8())


def cache_operator(operator: Builtin, reflected: bool) -> Builtin:
    """Like `cache_builtin`, but calls the numpy function directly for a signature that reduces to a single one."""
    builder, cache = interpreter.interpreter_builder, dict[tuple[str, Any], Any]()
    semantic, fallback = interpreter.interpreter_semantic, cache_builtin(operator)

    def record_operator(tensor: Any, other: Any) -> tuple[Any, Any]:
        calls, original_binary_op = [], builder.binary_op

        def record_call(*arguments: Any) -> Any:
            calls.append(arguments)
            return original_binary_op(*arguments)

        with patch.object(builder, "binary_op", record_call):
            result = operator(tensor, other)
        if len(calls) != 1 or _is_stored_as_integer(tensor) or _is_stored_as_integer(other):
            return result, None
        left, right, function = calls[0]
        other_data = (left if reflected else right).data
        wraps_around = other_data.dtype == np.bool_ and function in (np.add, np.subtract, np.multiply)
        if wraps_around or function(left.data, right.data).dtype != result.handle.data.dtype:
            return result, None
        return result, (function, other_data.ravel()[:1].copy(), result.handle.dtype, result.type)

    def call_cached(tensor: Any, other: Any, _semantic: Any = None) -> Any:
        if type(semantic.builder) is Recorder:
            return operator(tensor, other)
        if (signature := (tensor.type.name, _get_cache_key(other))) not in cache:
            result, entry = record_operator(tensor, other)
            _add_entry(cache, signature, entry)
            return result
        if (entry := cache[signature]) is None:
            return fallback(tensor, other)
        function, constant, dtype, result_type = entry
        left = tensor.handle.data.astype(constant.dtype, copy=False)
        right = other.handle.data.astype(constant.dtype, copy=False) if type(other) is Tensor else constant
        return Tensor(Handle(function(right, left) if reflected else function(left, right), dtype), result_type)

    return call_cached
