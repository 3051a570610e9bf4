"""Invalid arguments that an implementation must reject."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..schema.clause import Clause

# A mutation maps the valid tensors, by name, to the tensors and options that it replaces.
ArgumentMutation = Callable[[dict[str, Any]], dict[str, Any]]


class InvalidArgument(NamedTuple):
    """One way to make a call invalid.

    Attributes:
        feature: the option or optional tensor that `mutate` passes, such as `options.beta` or `given.weight`.
            The call is not generated for an implementation without that feature.
        clause: INVALID_ARGUMENTS requires an exception. LABEL_RANGE also accepts a NaN loss or a device-side assertion.
    """

    mutate: ArgumentMutation
    feature: str | None = None
    clause: Clause = Clause.INVALID_ARGUMENTS


def replace_option(name: str, value: object) -> InvalidArgument:
    return InvalidArgument(lambda _: {name: value}, f"options.{name}")


def truncate_dimension(name: str, dim: int = 0) -> InvalidArgument:
    return InvalidArgument(lambda tensors: {name: tensors[name].narrow(dim, 0, tensors[name].shape[dim] - 1).clone()})


def double_dimension(name: str, dim: int = 0) -> InvalidArgument:
    return InvalidArgument(lambda tensors: {name: tensors[name].repeat_interleave(2, dim)})


def reshape_incompatibly(name: str) -> InvalidArgument:
    """Keeps the element count, in a shape that neither matches nor broadcasts. The first dimension must be even."""
    return InvalidArgument(lambda tensors: {name: tensors[name].reshape(2, -1).clone()})


INVALID_REDUCTIONS = {
    "unknown_reduction": replace_option("reduction", "average"),
    "capitalised_reduction": replace_option("reduction", "Mean"),
}
