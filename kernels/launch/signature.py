"""Expands a kernel's parameter groups, which are NamedTuples, into the flat signature that Triton compiles.

Triton accepts a tuple as a kernel argument, but applies neither annotations nor `do_not_specialize` to its items. The
compiled code would then depend on each integer's width, on whether it is 1, and on each pointer's alignment. For
`def copy(source: Vector, SIZE: tl.constexpr)`, where a `Vector` has `data` and `stride`, this module generates:

    def copy(source_data: tl.tensor, source_stride: tl.int64, SIZE: tl.constexpr):
        source = Vector(source_data, source_stride)
        ...  # the original body

    def flatten_arguments(source, SIZE):
        (source_data, source_stride) = source
        return (source_data, source_stride, SIZE), (None if source_data is None else source_data.dtype, SIZE)

The body is copied and not called, because an early `return` compiles to different branches in a called function.
"""

import ast
import inspect
import linecache
import textwrap
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

ArgumentFlattener = Callable[..., tuple[tuple[Any, ...], tuple[Any, ...]]]

ANNOTATION_SOURCES = {
    tl.tensor: "tl.tensor",
    tl.constexpr: "tl.constexpr",
    tl.int1: "tl.int1",
    tl.int32: "tl.int32",
    tl.int64: "tl.int64",
    float: "float",
}


def _get_body(function: Callable[..., None]) -> tuple[list[str], int]:
    """Returns the source lines after the signature of `function`, and the line number of the first one."""
    lines, line_number = inspect.getsourcelines(function)
    source = textwrap.dedent("".join(lines))
    definition: Any = ast.parse(source).body[0]
    start = definition.body[0].lineno - 1
    return source.splitlines()[start:], line_number + start


def flatten_signature(function: Callable[..., None]) -> tuple[Any, ArgumentFlattener]:
    """Returns `function` as a JIT function with flat parameters, and a host function that flattens its arguments.

    The host function also returns the dtypes and constants that select a compiled variant. `function` can use only
    the global names that are already defined.
    """
    namespace = function.__globals__ | {"tl": tl}
    flat_parameters: dict[str, Any] = {}
    pack_statements: list[str] = []
    unpack_statements: list[str] = []

    def expand_parameter(name: str, annotation: Any) -> None:
        if not hasattr(annotation, "_fields"):
            flat_parameters[name] = annotation
            return
        namespace[annotation.__name__] = annotation
        fields = {f"{name}_{field}": kind for field, kind in inspect.get_annotations(annotation).items()}
        unpack_statements.append(f"({', '.join(fields)},) = {name}")
        for field, kind in fields.items():
            expand_parameter(field, kind)
        # An assignment without this annotation would convert the constants to tensors.
        target = f"{name}: tl.constexpr" if tl.constexpr in fields.values() else name
        pack_statements.append(f"{target} = {annotation.__name__}({', '.join(fields)})")

    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        expand_parameter(name, parameter.annotation)
    declarations = [f"{name}: {ANNOTATION_SOURCES[kind]}" for name, kind in flat_parameters.items()]
    constants = [name for name, kind in flat_parameters.items() if kind is tl.constexpr]
    pointers = [name for name, kind in flat_parameters.items() if kind is tl.tensor]
    dtypes = [f"None if {name} is None else {name}.dtype" for name in pointers]
    body, body_line_number = _get_body(function)
    lines = [
        *[""] * (body_line_number - 3),  # The body keeps its line numbers, for error messages and profilers.
        f"def {function.__name__}({', '.join(declarations)}):",
        f"    {'; '.join(pack_statements)}",
        *body,
        f"def flatten_arguments({', '.join(parameters)}):",
        *(f"    {statement}" for statement in unpack_statements),
        f"    return ({', '.join(flat_parameters)},), ({', '.join(dtypes + constants)},)",
    ]
    # Triton reads a kernel's source with `inspect`, which finds generated source only in `linecache`.
    source, filename = "\n".join(lines) + "\n", f"<{function.__name__} in {inspect.getfile(function)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), namespace)
    variables = [name for name in flat_parameters if name not in constants]
    return triton.jit(namespace[function.__name__], do_not_specialize=variables), namespace["flatten_arguments"]
