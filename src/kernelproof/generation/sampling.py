"""Builds an operator's cases from a source of choices, such as a seeded random generator."""

from collections.abc import Sequence
from random import Random
from typing import Protocol

from ..operators.distributions import DIRECTED_ONLY
from ..operators.parameters import Axis
from ..operators.spec import Operator
from ..schema.case import Case
from ..schema.layouts import SMALL_OFFSET_LAYOUTS

VOCABULARY_SIZES = (1000, 8080, 30522, 32000, 32003, 50257, 50304, 65024, 100277, 128256, 151936, 200019, 256000)
BOUNDARY_SIZES = sorted({step * 2**power + offset for power in range(20) for step in (1, 3) for offset in (-1, 0, 1)})
SHORT_AXIS_SIZE = 40
MAX_DRAWN_ELEMENTS = 2**18
# Upper bounds for the one long axis of a case. Most cases are small, since those are cheap and expose most faults.
AXIS_SIZE_LIMITS = (*[SHORT_AXIS_SIZE] * 6, *[300] * 8, *[5000] * 5, MAX_DRAWN_ELEMENTS)


class ChoiceSource(Protocol):
    """The decisions that determine a case. The simplest case results from `minimum`, False and None."""

    def draw_integer(self, minimum: int, maximum: int) -> int: ...

    def draw_flag(self, period: int) -> bool:
        """Returns True with probability `1 / period`."""

    def draw_optional[T](self, period: int, values: Sequence[T]) -> T | None:
        """Returns an element of `values` with probability `1 / period`, and otherwise None."""


class RandomSource:
    """A `ChoiceSource` that depends on `seed` alone. Changing the order of its calls changes `cases_digest`."""

    def __init__(self, seed: str) -> None:
        self._random = Random(seed)

    def draw_integer(self, minimum: int, maximum: int) -> int:
        return self._random.randint(minimum, maximum)

    def draw_flag(self, period: int) -> bool:
        return self.draw_integer(1, period) == 1

    def draw_optional[T](self, period: int, values: Sequence[T]) -> T | None:
        return _draw_element(self, values) if self.draw_flag(period) else None


def _draw_element[T](source: ChoiceSource, values: Sequence[T]) -> T:
    return values[source.draw_integer(0, len(values) - 1)]


def _draw_size(source: ChoiceSource, axis: Axis, max_size: int) -> int:
    max_size = max(min(max_size, axis.max_size), 1)
    if axis.min_size == 0 and source.draw_flag(60):
        return 0
    if source.draw_flag(3):
        return source.draw_integer(1, max_size)
    sizes = [size for size in (*BOUNDARY_SIZES, *VOCABULARY_SIZES) if max_size // 64 < size <= max_size]
    return int(_draw_element(source, sizes))


def _draw_plain_case(source: ChoiceSource, operator: Operator, dtype: str, max_elements: int) -> Case:
    """Returns a case with sizes and a seed, but no features."""
    axes = source.draw_optional(3, operator.ranks)
    axes = operator.ranks[0] if axes is None else axes
    case = Case(operator=operator.name, dtype=dtype, sizes=dict.fromkeys(axes, 1), seed=source.draw_integer(0, 2**31))
    long_axis = _draw_element(source, axes) if axes else None
    for name in sorted(axes, key=lambda name: name != long_axis):
        if name == long_axis:
            max_size = _draw_element(source, AXIS_SIZE_LIMITS)
        else:
            max_size = SHORT_AXIS_SIZE if len(axes) <= 3 and name != "d1" else 6
        max_size = min(max_size, max_elements // max(operator.get_max_element_count(case), 1))
        case = case.extend_fields(sizes={name: _draw_size(source, operator.axes[name], max_size)})
    return case


def _remove_none[T](values: dict[str, T | None]) -> dict[str, T]:
    return {name: value for name, value in values.items() if value is not None}


def draw_case(source: ChoiceSource, operator: Operator, dtype: str, max_elements: int = MAX_DRAWN_ELEMENTS) -> Case:
    case = _draw_plain_case(source, operator, dtype, max_elements)
    options = {
        name: source.draw_optional(each.sampling_period, each.choices) for name, each in operator.options.items()
    }
    case = case.replace_fields(
        options=_remove_none(options),
        given=tuple(name for name in operator.optional if source.draw_flag(4 if name in operator.variants else 2)),
        autocast=source.draw_optional(8, operator.autocasts),
        poison=not source.draw_flag(4),
    )
    tensors = operator.get_tensors(case)
    period = len(tensors) + 1
    typical_data = {
        tensor.name: tensor.typical_distribution
        for tensor in tensors
        if tensor.typical_distribution and source.draw_integer(1, 3) > 1
    }
    data = {
        tensor.name: source.draw_optional(period, [name for name in tensor.distributions if name not in DIRECTED_ONLY])
        for tensor in tensors
    }
    layouts = {tensor.name: source.draw_optional(period, list(SMALL_OFFSET_LAYOUTS)) for tensor in tensors}
    frozen = tuple(tensor.name for tensor in tensors if tensor.differentiable and source.draw_flag(6))
    return operator.normalize_case(
        case.replace_fields(data=typical_data | _remove_none(data), layouts=_remove_none(layouts), frozen=frozen)
    )


def draw_cases(operator: Operator, dtype: str, count: int, seed: str) -> list[Case]:
    source = RandomSource(seed)
    return [draw_case(source, operator, dtype) for _ in range(count)]
