"""A conformance suite for training kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .capabilities import declare_capabilities

if TYPE_CHECKING:
    from .api import CoverageWarning, assert_conforms, reproduce

__all__ = ["CoverageWarning", "assert_conforms", "declare_capabilities", "interpreter", "reproduce", "strategies"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Imports lazily, so that a program that uses only the kernels does not import the harness."""
    if name in ("interpreter", "strategies"):
        return import_module(f".{name}", __name__)
    if name in __all__:
        return getattr(import_module(".api", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
