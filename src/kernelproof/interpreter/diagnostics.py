"""Explains an error inside a kernel. Failures are grouped by a message's first line, so details go on the second."""

import linecache
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from .access_checks import describe_address
from .cost import InterpreterLimitError, OutOfBoundsAccessError

Frames = list[tuple[FrameType, int]]


def explain_error(error: BaseException, kernel_name: str, arguments: Mapping[str, Any]) -> Any:
    """Returns the exception that the launch raises for `error`."""
    frames = list(traceback.walk_tb(error.__traceback__))
    kernel = f"kernel `{kernel_name}`"
    location = f"program id {interpreter.interpreter_builder.grid_idx}{_describe_line(frames)}"
    if isinstance(error, OutOfBoundsAccessError):
        details = f"{error.element_count} elements, the first at {describe_address(error.address, arguments)}"
        message = f"{kernel} {error} outside all of its tensors\n{details}; {location}"
        return OutOfBoundsAccessError(message, error.address, error.element_count)
    if limit := _describe_limit(error, frames):
        return InterpreterLimitError(f"{limit}, in {kernel}\n{location}")
    text = str(error)
    if isinstance(error, CompileTimeAssertionFailure):
        summary, text = f"tl.static_assert failed in {kernel}", str(error.error_message)
    elif isinstance(error, AssertionError):
        summary = f"an assertion failed in {kernel}"
    else:
        summary = f"{kernel} raised {type(error).__name__}"
    text = " ".join(text.split())
    return InterpreterError(f"{summary}: {text}\n{location}" if text else f"{summary}\n{location}")


def _describe_line(frames: Frames) -> str:
    """Describes the innermost line of a @triton.jit function that is not part of Triton."""
    for frame, line_number in reversed(frames):
        is_rewritten = "interpreter_semantic" in frame.f_globals  # Triton adds this to such a function's module
        if is_rewritten and not frame.f_globals.get("__name__", "").startswith("triton."):
            path = frame.f_code.co_filename
            return f" at {path}:{line_number}: {linecache.getline(path, line_number).strip()}"
    return ""


def _describe_limit(error: BaseException, frames: Frames) -> str | None:
    """Returns None unless `error` comes from a feature that compiled Triton has and the interpreter lacks."""
    builder, (frame, _) = interpreter.interpreter_builder, frames[-1]
    if isinstance(error, InterpreterLimitError):
        return str(error)
    if isinstance(error, AttributeError) and (error.obj is builder or error.obj is builder.options):
        feature = f"`{error.name}`"
    elif isinstance(error, NotImplementedError) and frame.f_globals is vars(interpreter):
        feature = "inline assembly" if "inline_asm" in frame.f_code.co_name else f"`{frame.f_code.co_name}`"
    elif isinstance(error, ValueError) and "`_semantic` argument must be provided" in str(error):
        feature = "a builtin that is defined outside triton.language"
    else:
        return None
    return f"Triton's interpreter does not support {feature}"
