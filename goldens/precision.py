"""The types that the goldens share: a value with its error bound, and the roundings that contribute to a bound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from array_api_compat import array_namespace

Array = Any
Upstream = Mapping[str, Array] | None


class UnspecifiedResultError(Exception):
    """Correct implementations differ on these arguments, so the result is unspecified."""


class BoundedValue(NamedTuple):
    value: Array
    error: Array  # the absolute error bound, which excludes the rounding of the result itself
    allow_zero: bool = False  # whether 0 is accepted too, as for the mean of no elements, whose `value` is NaN

    def reshape_arrays(self, shape: tuple[int, ...]) -> "BoundedValue":
        return BoundedValue(self.value.reshape(shape), self.error.reshape(shape))


class Batch(NamedTuple):
    """Describes the whole problem to a golden that receives a block of its rows."""

    row_count: int
    labels: Array = None
    row_step: int = 1  # only every `row_step`-th row of a parameter's gradient is computed


@dataclass(frozen=True)
class Rounding:
    """Bounds the error of storing a number: `rtol` times its magnitude, plus at most `floor` for underflow."""

    rtol: float = 0.0
    floor: float = 0.0
    max_value: float = math.inf

    def __call__(self, value: Array) -> Array:
        magnitude = abs(value)
        error = magnitude.clip(max=self.floor)
        magnitude *= self.rtol  # in place, since a parameter's gradient can take gigabytes
        error += magnitude
        return error


@dataclass(frozen=True)
class Precision:
    intermediate: Rounding = Rounding()  # a tensor that an unfused program passes between its operators
    operand: Rounding = Rounding()  # an operand or result of a matrix product
    arithmetic: float = 0.0  # float32 arithmetic, relative to the magnitudes that enter it
    underflow: float = 0.0  # the largest magnitude that float32 arithmetic may flush to zero
    longest_chain: int = 0  # the number of additions in one accumulator beyond which a sum's bound stops growing
    typical: bool = False  # whether independent errors add in quadrature instead of linearly

    def get_sum_rtol(self, term_count: int) -> float:
        """Returns the error bound of a float32 sum, relative to the sum of its terms' magnitudes."""
        accumulation_length = min(term_count, self.longest_chain)
        return self.arithmetic * (1 + (math.sqrt(accumulation_length) / 4 if self.typical else accumulation_length / 8))

    def add(self, first: BoundedValue, second: BoundedValue) -> BoundedValue:
        """Returns the sum of two values whose errors are independent."""
        error = (first.error**2 + second.error**2) ** 0.5 if self.typical else first.error + second.error
        return BoundedValue(first.value + second.value, error, first.allow_zero)

    def round_to_operand(self, bounded_value: BoundedValue) -> BoundedValue:
        max_magnitude = abs(bounded_value.value) + bounded_value.error
        if bool((max_magnitude > self.operand.max_value).any()):
            raise UnspecifiedResultError("an operand or result of a matrix product overflows its dtype")
        return BoundedValue(bounded_value.value, bounded_value.error + self.operand(max_magnitude))

    def propagate_matmul(self, left: BoundedValue, right: Array, term_count: int | None = None) -> BoundedValue:
        """Returns `left @ right` for an exact `right`. For a partial sum, `term_count` is the whole sum's length."""
        error = left.error + self.get_sum_rtol(term_count or right.shape[0]) * abs(left.value)
        product_error = (error**2 @ right**2) ** 0.5 if self.typical else error @ abs(right)
        product_error += self.underflow
        return self.round_to_operand(BoundedValue(left.value @ right, product_error))


EXACT = Precision()


def make_exact_value(value: Array) -> BoundedValue:
    return BoundedValue(value, array_namespace(value).zeros_like(value))


def get_total_count(count: int, block: Array, batch: Batch | None) -> int:
    """Scales `count`, a number of elements or positions in `block`, to all rows of `batch`."""
    return count if batch is None else count // len(block) * batch.row_count
