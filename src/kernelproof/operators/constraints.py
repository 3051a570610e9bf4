"""Constraints between the sizes of axes. Each one defines the smallest valid size of one axis."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Sizes = Mapping[str, int]


class MultipleOf(NamedTuple):
    """Requires the size of `axis` to be a multiple of `operand`, which is another axis or a constant.

    It does not apply while the other axis is empty.
    """

    axis: str
    operand: str | int

    def round_up(self, size: int, operand_size: int) -> int:
        return math.ceil(size / operand_size) * operand_size if operand_size else size

    def __str__(self) -> str:
        return f"{self.axis} must be a multiple of {self.operand}"


class AtLeast(NamedTuple):
    """Requires the size of `axis` to be at least `operand`, which is another axis or a constant."""

    axis: str
    operand: str | int

    def round_up(self, size: int, operand_size: int) -> int:
        return max(size, operand_size)

    def __str__(self) -> str:
        return f"{self.axis} must be at least {self.operand}"


Constraint = MultipleOf | AtLeast


def get_valid_size(constraint: Constraint, sizes: Sizes) -> int | None:
    """Returns the next size that satisfies `constraint`, or None if the size in `sizes` already does.

    A constraint does not apply to a rank that lacks one of its axes.
    """
    operand_size = sizes.get(constraint.operand) if isinstance(constraint.operand, str) else constraint.operand
    if operand_size is None or constraint.axis not in sizes:
        return None
    size = constraint.round_up(sizes[constraint.axis], operand_size)
    return None if size == sizes[constraint.axis] else size


def satisfy_constraints(constraints: Sequence[Constraint], sizes: Sizes) -> dict[str, int]:
    """Returns `sizes` with each constrained axis rounded up until all of `constraints` hold.

    The loop terminates even for cyclic constraints: no size can pass a common multiple of all sizes and constants.
    """
    valid_sizes, previous_sizes = dict(sizes), None
    while valid_sizes != previous_sizes:
        previous_sizes = dict(valid_sizes)
        for constraint in constraints:
            if (size := get_valid_size(constraint, valid_sizes)) is not None:
                valid_sizes[constraint.axis] = size
    return valid_sizes
