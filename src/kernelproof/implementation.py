"""Loads the module that --impl names."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import UsageError, parse_choice
from .schema.tolerances import PROFILES

BUILT_IN = "kernelproof.kernels.functional"
ADAPTER_DIRECTORY = Path(__file__).with_name("adapters")
# Each adapter's name, with its module and the distribution that it needs.
ADAPTER_MODULES = {
    "kernelproof": (BUILT_IN, "triton"),
    "torch": ("kernelproof.adapters.eager", "torch"),
    "torch-chunked": ("kernelproof.adapters.chunked", "torch"),
    "torch-compile": ("kernelproof.adapters.compiled", "torch"),
    "liger": ("kernelproof.adapters.liger", "liger-kernel"),
    "cce": ("kernelproof.adapters.cce", "cut-cross-entropy"),
    "fla": ("kernelproof.adapters.fla", "fla-core"),
}


@dataclass(frozen=True)
class Implementation:
    functions: dict[str, Callable[..., Any]]
    profile: str
    library: str  # whose version belongs in a report


def resolve_implementation_name(name: str) -> str:
    """A name that means the same from any directory."""
    name = name.strip()
    if name.lower() in ADAPTER_MODULES:
        return name.lower()
    if name.lower().endswith(".py") or "/" in name:
        if not Path(name).expanduser().is_file():
            raise UsageError(f"--impl {name}: no such file")
        return str(Path(name).expanduser().absolute())
    return "kernelproof" if name == BUILT_IN else name


def find_bundled_waivers(name: str) -> Path | None:
    """They go by the adapter's name alone, since no implementation may waive its own faults."""
    return ADAPTER_DIRECTORY / "torch-waivers.toml" if name == "torch" else None


def _import_module(name: str) -> ModuleType:
    path = Path(name)
    if not path.is_absolute():
        if name not in ADAPTER_MODULES:
            sys.path.insert(0, str(Path.cwd()))  # first, as for `python -m`: an installed namesake must not be checked
        return importlib.import_module(ADAPTER_MODULES[name][0] if name in ADAPTER_MODULES else name)
    sys.path.append(str(path.parent))  # last, since a kernel's file may well be called triton.py
    spec = importlib.util.spec_from_file_location("kernelproof_implementation", path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find_function_reference(function: Callable[..., Any]) -> str | None:
    """Returns `MODULE:FUNCTION` or `FILE.py:FUNCTION`, with which another process can import `function`."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    name = next((name for name, value in vars(module).items() if value is function), None) if module else None
    if module is None or name is None:
        return None
    file = getattr(module, "__file__", None)
    package = sys.modules.get(module.__name__.partition(".")[0])
    # A script or a test file is importable by its path only. A module of a package needs its name for relative imports.
    if str(getattr(package, "__file__", "")).endswith("__init__.py"):
        return f"{module.__name__}:{name}"
    return f"{Path(file).absolute()}:{name}" if file else None


def load_function(reference: str) -> Callable[..., Any]:
    """Imports the function that `MODULE:FUNCTION` or `FILE.py:FUNCTION` names."""
    module_name, _, name = reference.rpartition(":")
    function: Callable[..., Any] | None = getattr(_import_module(resolve_implementation_name(module_name)), name, None)
    if function is None:
        raise UsageError(f"{module_name} has no function {name!r}")
    return function


def load_implementation(name: str, operators: Iterable[str]) -> Implementation:
    try:
        module = _import_module(name)
    except (Exception, SystemExit) as error:
        hint = ""
        if isinstance(error, ModuleNotFoundError) and name in ADAPTER_MODULES:
            hint = f". It needs: pip install {ADAPTER_MODULES[name][1]}"
        elif isinstance(error, ModuleNotFoundError) and (nearest := get_close_matches(name, ADAPTER_MODULES, n=1)):
            hint = f". Did you mean {nearest[0]!r}?"
        raise UsageError(f"--impl {name} failed on import: {type(error).__name__}: {error}{hint}") from None
    functions = {operator: getattr(module, operator) for operator in operators if hasattr(module, operator)}
    profile = parse_choice(f"PROFILE of {name}", getattr(module, "PROFILE", "standard"), PROFILES)
    return Implementation(
        functions, profile, ADAPTER_MODULES[name][1] if name in ADAPTER_MODULES else module.__name__.partition(".")[0]
    )
