"""Expected values as data, and the protocol of whatever computes them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..arrays import Rows
from ..goldens.precision import BoundedValue, Precision


class ExpectedBlock(NamedTuple):
    """The expected values and error bounds for some rows of one result, in numpy or on a device."""

    name: str
    expected: BoundedValue
    rows: Rows = None
    is_cross_check: bool = False  # numpy's recomputation of rows that other blocks also cover


class Reference(Protocol):
    """The source of the expected results of one call."""

    @property
    def has_independent_errors(self) -> bool:
        """Whether rounding errors are independent between elements, which the statistical checks assume."""

    def iterate_blocks(self, precision: Precision) -> Iterator[ExpectedBlock]:
        """Yields every output and gradient, with the error that arithmetic of `precision` may add."""


@dataclass(frozen=True)
class FixedReference:
    """Expected values whose bounds are already computed."""

    values: Mapping[str, BoundedValue]
    has_independent_errors = False

    def iterate_blocks(self, precision: Precision) -> Iterator[ExpectedBlock]:
        return (ExpectedBlock(name, expected) for name, expected in self.values.items())
