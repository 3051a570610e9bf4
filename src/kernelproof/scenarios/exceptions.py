"""Classifies the exceptions of an implementation, and separates them from errors in the suite."""

import dis
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ..errors import PlatformLimitError, UsageError
from ..interpreter import check_triton_version
from ..interpreter.cost import InterpreterLimitError, OutOfBoundsAccessError
from ..signatures import get_keywords

FRAMEWORKS = frozenset({"torch", "triton", "numpy", *sys.stdlib_module_names})
HARNESS_PACKAGES = ("kernelproof.scenarios", "kernelproof.tensors", "kernelproof.interpreter", "kernelproof.benchmark")
MAX_MESSAGE_LENGTH = 400
RESTRICTION_HINT = "If this call is not supported, raise NotImplementedError or use kernelproof.declare_capabilities."


class UnsupportedError(Exception):
    """The implementation declined the call deliberately."""


class InvalidOutputError(Exception):
    pass


class GlobalStateError(InvalidOutputError):
    """The call changed a mode that the caller's context manager would restore before it could be detected."""


class ImplementationError(Exception):
    """The implementation raised the exception that is this one's cause."""

    @property
    def causes(self) -> list[BaseException]:
        return list_causes(self)[1:]

    @property
    def accessed_out_of_bounds(self) -> bool:
        return any(
            isinstance(cause, OutOfBoundsAccessError) for cause in self.causes
        ) or "illegal memory access" in str(self)


def list_causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    return causes


def _get_module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_user_frame(frame: FrameType) -> bool:
    module = _get_module(frame)
    return module.partition(".")[0] not in FRAMEWORKS and not module.startswith(HARNESS_PACKAGES)


def _is_deliberate(error: BaseException, function: Callable[..., Any] | None) -> bool:
    """Returns whether a `raise` statement of the implementation raised `error`.

    torch raises NotImplementedError too: for a missing `backward`, or a dtype that an operator lacks.
    """
    entry = error.__traceback__
    assert entry is not None
    while entry.tb_next:
        entry = entry.tb_next
    frame = entry.tb_frame
    is_raise_statement = frame.f_code.co_code[entry.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raise_statement and (_is_user_frame(frame) or _get_module(frame) == getattr(function, "__module__", None))


def _shorten_message(text: str) -> str:
    return " ".join(text.split())[:MAX_MESSAGE_LENGTH]


def _describe_error(error: BaseException) -> str:
    """Returns a message whose first line identifies `error`. The other lines give its details and its location."""
    headline, _, details = str(error).strip().partition("\n")
    lines = [_shorten_message(details)]
    if (root := list_causes(error)[-1]) is not error and str(root) not in str(error):
        lines.append(f"caused by {type(root).__name__}: {_shorten_message(str(root))}")
    if frames := [entry for entry in traceback.walk_tb(error.__traceback__) if _is_user_frame(entry[0])]:
        code, line_number = frames[-1][0].f_code, frames[-1][1]
        source = _shorten_message(linecache.getline(code.co_filename, line_number))
        lines.append(f"at {code.co_filename}:{line_number}, in {code.co_name}: {source}")
        headline = headline or source  # an `assert` without a message
    if isinstance(error, (AssertionError, NotImplementedError)):
        lines.append(RESTRICTION_HINT)
    return "\n".join([f"{type(error).__name__}: {_shorten_message(headline)}", *filter(None, lines)])


def _check_triton_mode(error: BaseException) -> None:
    """Without a GPU, Triton fails in its driver if the kernels were defined before the interpreter was enabled."""
    if "0 active drivers" not in str(error) or "kernelproof.interpreter.correctness_patches" in sys.modules:
        return
    check_triton_version()  # an untested version is the other reason for which the interpreter is not enabled
    raise UsageError(
        "there is no GPU, and Triton was imported before its interpreter was enabled: call "
        "kernelproof.interpreter.enable() before importing Triton, such as in conftest.py, or set TRITON_INTERPRET=1"
    ) from error


@contextmanager
def translate_implementation_errors(
    function: Callable[..., Any] | None = None, keywords: Container[str] = ()
) -> Iterator[None]:
    """Translates an exception of the implementation. `keywords` are those that the suite passed to `function`."""
    try:
        yield
    except (
        UnsupportedError,
        PlatformLimitError,
        InvalidOutputError,
        ImplementationError,
        UsageError,
        InterpreterLimitError,
    ):  # already classified
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, NotImplementedError) and _is_deliberate(error, function):
            raise UnsupportedError(_shorten_message(str(error)) or "NotImplementedError") from error
        keyword = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        # A keyword that the signature names is supported, so an inner call that lacks it is a failure.
        is_passed = isinstance(error, TypeError) and keyword and keyword[1] in keywords
        if is_passed and keyword and function and keyword[1] not in get_keywords(function)[0]:
            raise UnsupportedError(f"no keyword {keyword[1]}") from error
        _check_triton_mode(error)
        raise ImplementationError(_describe_error(error)) from error


@contextmanager
def suppress_implementation_errors() -> Iterator[None]:
    """Suppresses any exception of the implementation, except one that reports an out-of-bounds access."""
    try:
        yield
    except UnsupportedError:
        pass
    except ImplementationError as error:
        if error.accessed_out_of_bounds:
            raise
