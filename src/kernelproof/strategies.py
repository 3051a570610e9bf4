"""Hypothesis strategies for users' own `@given` tests."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from hypothesis.strategies import SearchStrategy

from .capabilities import list_names
from .errors import UsageError
from .generation.domain import Domain
from .generation.sampling import MAX_DRAWN_ELEMENTS
from .generation.strategies import build_case_strategy
from .operators.registry import load_registry
from .schema.case import DTYPES, Case
from .settings import parse_choices
from .signatures import read_restrictions

if TYPE_CHECKING:
    import torch

__all__ = ["Case", "cases"]


def cases(
    op: str,
    *,
    dtypes: "str | torch.dtype | Iterable[str | torch.dtype] | None" = None,
    impl: Callable[..., Any] | None = None,
    max_elements: int = MAX_DRAWN_ELEMENTS,
) -> SearchStrategy[Case]:
    """Returns a strategy for valid calls of the operator `op`. Pass its values to `kernelproof.reproduce`.

    Args:
        dtypes: the dtypes to generate. The default is all.
        impl: a function whose signature and `declare_capabilities` restrict the cases. It is not called.
        max_elements: the element count of the largest tensor, before sizes are rounded up to what `impl` supports.
    """
    if not isinstance(max_elements, int) or max_elements < 1:
        raise UsageError(f"max_elements must be a positive integer, not {max_elements!r}")
    if impl is not None and not callable(impl):
        raise UsageError(f"impl must be a function, not {impl!r}")
    operator = load_registry().find_operator(op)
    domain = Domain(operator, () if impl is None else read_restrictions(impl, operator))
    selected = list(DTYPES) if dtypes is None else list_names(dtypes)
    if not selected:
        raise UsageError("dtypes is empty")
    supported = [name for name in parse_choices("dtype", selected, DTYPES) if name not in domain.get_names("dtype")]
    if not supported:
        raise UsageError(f"impl supports none of the dtypes {', '.join(selected)}")
    return build_case_strategy(domain, supported, max_elements)
