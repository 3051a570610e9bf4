"""Builds an operator's cases from Hypothesis's choices."""

from collections.abc import Sequence

from hypothesis import reject
from hypothesis import strategies as st

from ..schema.case import Case
from .domain import Domain
from .sampling import MAX_DRAWN_ELEMENTS, draw_case

# Hypothesis also draws the integer literals of imported modules, so that editing a kernel would change the cases of a
# seed. Ranges are shifted by this arbitrary offset, where no literal is likely to lie.
INTEGER_OFFSET = 7**16
FEATURE_REMOVAL_PERIOD = 16


class HypothesisSource:
    """A `ChoiceSource` that draws one integer for each decision, whatever its outcome."""

    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def draw_integer(self, minimum: int, maximum: int) -> int:
        return self._draw(st.integers(INTEGER_OFFSET + minimum, INTEGER_OFFSET + maximum)) - INTEGER_OFFSET

    def draw_flag(self, period: int) -> bool:
        return self.draw_integer(1, period) == period

    def draw_optional[T](self, period: int, values: Sequence[T]) -> T | None:
        index = self.draw_integer(0, period * len(values) - 1) - (period - 1) * len(values)
        return values[index] if index >= 0 else None


@st.composite
def build_case_strategy(
    draw: st.DrawFn, domain: Domain, dtypes: Sequence[str], max_elements: int = MAX_DRAWN_ELEMENTS
) -> Case:
    """Generates cases within `domain`, which shrink to the first of `dtypes`, small sizes and no features."""
    source = HypothesisSource(draw)
    case = draw_case(source, domain.operator, draw(st.sampled_from(dtypes)), max_elements)
    # Not drawing an optional tensor shifts all later choices, so the shrinker needs a way to remove it afterwards.
    for feature in case.get_features():
        if source.draw_integer(1, FEATURE_REMOVAL_PERIOD) == 1:
            case = case.remove_feature(feature)
    return domain.fit_case(domain.operator.normalize_case(case)) or reject()
