"""`declare_capabilities`. A kernel's own module imports it, so it imports only the standard library."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any, cast

ATTRIBUTE = "kernelproof_capabilities"


@dataclass(frozen=True)
class Capabilities:
    """The arguments of `declare_capabilities`. They are validated when the operator is known."""

    backward: bool | list[str] = True
    mutates: list[str] = field(default_factory=list)
    dtypes: list[str] | None = None
    contiguous_only: bool = False
    ranks: list[int] | None = None
    transforms: bool = True
    max_sizes: Mapping[str, int] = field(default_factory=dict)
    size_multiples: Mapping[str, int] = field(default_factory=dict)
    excludes: Mapping[str, Any] = field(default_factory=dict)


def list_names(names: object) -> list[str]:
    """Converts one name or dtype, or an iterable of them, to a list of strings."""
    return list(map(str, names)) if isinstance(names, Iterable) and not isinstance(names, str) else [str(names)]


def declare_capabilities[F: Callable[..., Any]](
    *,
    backward: bool | Iterable[str] = True,
    mutates: Iterable[str] = (),
    dtypes: Iterable[object] | None = None,
    contiguous_only: bool = False,
    ranks: int | Iterable[int] | None = None,
    transforms: bool = True,
    max_sizes: Mapping[str, int] | None = None,
    size_multiples: Mapping[str, int] | None = None,
    excludes: Mapping[str, Any] | None = None,
) -> Callable[[F], F]:
    """Returns a decorator that states what a function supports. The function's behaviour does not change.

    Args:
        backward: False for a forward-only kernel, or the names of the inputs that get gradients.
        mutates: the inputs and upstream gradients that the kernel may overwrite.
        dtypes: the supported dtypes, as names or `torch.dtype`s.
        contiguous_only: whether the inputs must be contiguous. Upstream gradients may still have any layout.
        ranks: the supported numbers of dimensions of the first input.
        transforms: False to leave out second derivatives, forward mode, `vmap`, `make_fx` and tensor subclasses.
        max_sizes: the largest supported size of each named axis.
        size_multiples: the number that the size of each named axis must be divisible by.
        excludes: unsupported features, spelt as a failure prints them, each with its values or True for all.
    """
    capabilities = Capabilities(
        backward=backward if isinstance(backward, bool) else list_names(backward),
        mutates=list_names(mutates),
        dtypes=None if dtypes is None else list_names(dtypes),
        contiguous_only=contiguous_only,
        ranks=None if ranks is None else [ranks] if isinstance(ranks, int) else list(ranks),
        transforms=transforms,
        max_sizes=dict(max_sizes or {}),
        size_multiples=dict(size_multiples or {}),
        excludes=dict(excludes or {}),
    )

    def attach_capabilities(function: F) -> F:
        # A bound method, such as `Function.apply`, takes no attributes.
        declared = function if isinstance(function, FunctionType) else update_wrapper(partial(function), function)
        setattr(declared, ATTRIBUTE, capabilities)
        return cast("F", declared)

    return attach_capabilities
