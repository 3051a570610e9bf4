"""Detects command lines on which a run would check something other than what the user named."""

import ast
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path

from .errors import UsageError
from .settings import OPTIONS


def find_report_directories(arguments: Sequence[str]) -> list[Path]:
    """Returns the values of --report in `arguments`, which need not be a valid command line."""
    with suppress(ValueError):
        arguments = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *arguments]
    values = [value for option, value in pairwise(arguments) if option == "--report"]
    values += [argument.removeprefix("--report=") for argument in arguments if argument.startswith("--report=")]
    return [Path(value) for value in values]


def reject_repeated_options(arguments: Iterable[str]) -> None:
    """Replaces an argparse action, since pytest parses a command line several times into one namespace."""
    for option, count in Counter(argument.partition("=")[0] for argument in arguments).items():
        if count > 1 and option in OPTIONS and OPTIONS[option].get("action") != "append":
            raise UsageError(f"argument {option}: given more than once, but it takes one value")


def reject_positionals(positionals: Sequence[str]) -> None:
    if positionals:
        argument = positionals[0]
        hint = f"did you mean --impl {argument}?" if argument.endswith(".py") else "each value needs its own option"
        raise UsageError(f"unexpected argument {argument!r}: {hint}")


def _list_defined_names(implementation: str) -> list[str]:
    """Returns the names that the implementation's source defines. It is imported only in the sandbox."""
    path = Path(implementation if Path(implementation).is_absolute() else f"{implementation.replace('.', '/')}.py")
    names = []
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                    names.append(name)
                case ast.alias():
                    names.append(node.asname or node.name)
    return names


def require_functions(implementation: str, requested: Iterable[str], available: Sequence[str]) -> None:
    for operator in requested:
        if operator not in available:
            names = {name.lower(): name for name in _list_defined_names(implementation)}
            nearest = get_close_matches(operator, names.keys() - set(available), n=1, cutoff=0.7)
            if nearest and names[nearest[0]] != operator:
                hint = f"is {names[nearest[0]]!r} meant to have that name?"
            else:
                hint = f"it has {', '.join(available) or 'no operator'}"
            raise UsageError(f"--op {operator}: {implementation} has no function {operator!r}: {hint}")
