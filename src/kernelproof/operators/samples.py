"""The sizes and directed cases from which the checks build an operator's fixed cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..schema.case import DTYPES
from ..schema.clause import Clause
from .constraints import Sizes


@dataclass(frozen=True, kw_only=True)
class SampleSizes:
    """The sizes of the fixed cases.

    Attributes:
        small: sizes of the default rank that fit in one tile, and that differ from each other.
        medium: sizes of a few tiles. The first entry is aligned to tiles, and the last is not.
        edge: very long axes, and sizes next to a power of two.
        rounding: sizes that give thousands of results for the check of the rounding bias.
        memory: sizes at which the largest tensor is much larger than the constant term of a memory budget.
        benchmark: the sizes that `kernelproof bench` measures by default.
    """

    small: Sizes
    medium: Sequence[Sizes]
    edge: Sequence[Sizes]
    rounding: Sizes
    memory: Sizes
    benchmark: Sequence[Sizes] = ()

    def list_all(self) -> list[Sizes]:
        return [self.small, *self.medium, *self.edge, self.rounding, self.memory, *self.benchmark]


class DirectedCase(NamedTuple):
    """A case for one clause. `fields` has every field of a `Case` except the operator and the dtype."""

    clause: Clause
    fields: Mapping[str, Any]
    dtypes: Sequence[str] = DTYPES


def direct_case(clause: Clause, sizes: Sizes, *, dtypes: Sequence[str] = DTYPES, **fields: Any) -> DirectedCase:
    return DirectedCase(clause, {"sizes": dict(sizes), **fields}, dtypes)
