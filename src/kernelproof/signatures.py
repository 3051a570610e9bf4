"""Reads an implementation's restrictions from its signature and from `declare_capabilities`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any

from .capabilities import ATTRIBUTE, Capabilities
from .errors import UsageError, parse_choice
from .operators.spec import Operator
from .schema.case import DTYPES
from .schema.restriction import Restriction

DECLARED = "declared"
# Of functools.wraps, functools.partial, nn.Module, torch.library.custom_op and a packet in torch.ops.
WRAPPER_ATTRIBUTES = ("__wrapped__", "func", "forward", "_opoverload", "default")


def _iterate_wrapped(function: Any) -> Iterator[Any]:
    """Yields `function`, then what it forwards to: as a partial, a decorator, a module or a custom operator."""
    visited: list[Any] = []
    while function is not None and all(function is not other for other in visited):
        visited.append(function)
        yield function
        function = next((getattr(function, name) for name in WRAPPER_ATTRIBUTES if hasattr(function, name)), None)


def get_keywords(function: Callable[..., Any]) -> tuple[frozenset[str], bool]:
    """Returns the keywords that `function` names, and whether it may take others.

    A wrapper that has only `*args` and `**kwargs` has the keywords of what it wraps.
    """
    for wrapped in _iterate_wrapped(function):
        if schema := getattr(wrapped, "_schema", None):
            if not isinstance(schema, str):  # an overload in torch.ops
                return frozenset(argument.name for argument in schema.arguments), False
            continue
        try:
            parameters = inspect.signature(wrapped, follow_wrapped=False).parameters.values()
        except (TypeError, ValueError):  # a function written in C
            continue
        kinds = {parameter.name: parameter.kind for parameter in parameters}
        if set(kinds.values()) != {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}:
            names = (name for name in kinds if kinds[name] in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY))
            return frozenset(names), Parameter.VAR_KEYWORD in kinds.values()
    return frozenset(), True


def read_restrictions(function: Callable[..., Any], operator: Operator) -> tuple[Restriction, ...]:
    declarations = (getattr(wrapped, ATTRIBUTE, None) for wrapped in _iterate_wrapped(function))
    try:
        declared = list(_read_declaration(next(filter(None, declarations), Capabilities()), operator))
    except UsageError as error:
        raise UsageError(f"declare_capabilities of {operator.name}: {error}") from None
    return (*_read_signature(function, operator), *declared)


def _read_signature(function: Callable[..., Any], operator: Operator) -> Iterator[Restriction]:
    keywords, takes_others = get_keywords(function)
    features = {name: f"options.{name}" for name in operator.options}
    features |= {argument.name: f"given.{argument.name}" for argument in operator.arguments if argument.keyword}
    for keyword, feature in features.items():
        if keyword not in keywords and not takes_others:
            yield Restriction(kind="feature", name=feature, reason="not in the signature")


def _read_declaration(declared: Capabilities, operator: Operator) -> Iterator[Restriction]:
    def make_restriction(kind: Any, name: str = "", value: Any = None) -> Restriction:
        return Restriction(kind=kind, name=name, value=value, reason=DECLARED)

    inputs = list(dict.fromkeys(argument.name for argument in operator.arguments))
    differentiable = list(dict.fromkeys(argument.name for argument in operator.arguments if argument.differentiable))
    if not declared.backward:
        yield make_restriction("backward")
    elif declared.backward is not True:
        supported = [parse_choice("differentiable input", name, differentiable) for name in declared.backward]
        yield from (make_restriction("backward", name) for name in differentiable if name not in supported)
    tensors = [*inputs, *(output.upstream for output in operator.outputs if output.differentiable)]
    yield from (make_restriction("mutates", parse_choice("tensor", name, tensors)) for name in declared.mutates)
    if declared.dtypes is not None:
        dtypes = [parse_choice("dtype", name.removeprefix("torch."), DTYPES) for name in declared.dtypes]
        if not dtypes:
            raise UsageError("dtypes is empty")
        yield from (make_restriction("dtype", dtype) for dtype in DTYPES if dtype not in dtypes)
        stored_dtypes = {mode: {"float32"} for mode in operator.autocasts if mode != "on"}
        stored_dtypes |= {"float16_input": {"float32", "float16"}} if operator.has_matmul else {}
        for mode, stored in stored_dtypes.items():
            if not stored <= set(dtypes):
                yield make_restriction("feature", "autocast", mode)
    if declared.ranks is not None:
        first_axes = operator.arguments[0].axes
        ranks = {",".join(axes): sum(axis in axes for axis in first_axes) for axes in operator.ranks}
        if not set(declared.ranks) & set(ranks.values()):
            raise UsageError(f"ranks must include one of {sorted(set(ranks.values()))}, not only {declared.ranks}")
        yield from (make_restriction("rank", axes) for axes, rank in ranks.items() if rank not in declared.ranks)
    if declared.contiguous_only:
        yield from (make_restriction("contiguous", name) for name in inputs)
    if not declared.transforms:
        yield make_restriction("transforms")
    for kind, sizes in (("max_size", declared.max_sizes), ("size_multiple", declared.size_multiples)):
        yield from (make_restriction(kind, axis, size) for axis, size in _validate_sizes(sizes, operator).items())
    features = {
        name: values for name, values in operator.get_features().items() if name not in ("misuse", "configuration")
    }
    for spelling, values in declared.excludes.items():
        name = parse_choice("feature", spelling, features)
        for value in [None] if values is True else values if isinstance(values, (list, tuple)) else [values]:
            known = [None, *features[name], *(o.default for n, o in operator.options.items() if name == f"options.{n}")]
            if value not in known:
                raise UsageError(f"excludes: {name} has no value {value!r}")
            yield make_restriction("feature", name, value)


def _validate_sizes(sizes: Mapping[str, int], operator: Operator) -> dict[str, int]:
    for axis, size in sizes.items():
        if type(size) is not int or size < 1:
            raise UsageError(f"the limit on {axis} must be a positive integer, not {size!r}")
    return {parse_choice("axis", axis, operator.axes): size for axis, size in sizes.items()}
