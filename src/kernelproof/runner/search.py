"""Searches for the case with the largest error, with Hypothesis's targeted generation."""

from collections.abc import Callable
from contextlib import suppress

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings, target
from hypothesis.errors import Unsatisfiable

from ..generation.context import GenerationContext
from ..generation.strategies import build_case_strategy
from ..schema.case import Case

# Hypothesis starts targeting after half of `max_examples`, which must come well before `max_cases` is reached.
EXAMPLES_PER_CASE = 2
# Most examples repeat an earlier case and are not executed, so a restart with another seed uses the remaining cases.
RUN_COUNT = 2


class SearchFinished(BaseException):
    """Ends the search. Hypothesis would treat an `Exception` as a test failure, and replay the case."""


def maximize_score(context: GenerationContext, max_cases: int, score_case: Callable[[Case], float | None]) -> None:
    """Calls `score_case` on up to `max_cases` distinct cases of `context`, or until it returns None."""
    scores: dict[str, float] = {}

    @settings(
        settings.get_profile("default"),  # the user's active profile must not apply
        max_examples=EXAMPLES_PER_CASE * max_cases,
        phases=[Phase.generate, Phase.target],
        database=None,
        deadline=None,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    @given(build_case_strategy(context.domain, [context.dtype]))
    def run_example(case: Case) -> None:
        key = repr(case)
        if key not in scores:
            if len(scores) == max_cases or (score := score_case(case)) is None:
                raise SearchFinished
            scores[key] = score
        target(scores[key])

    with suppress(SearchFinished, Unsatisfiable):  # a domain may contain no drawn case
        for index in range(RUN_COUNT):
            seed(f"{context.seed} {context.operator.name} {context.dtype} {index}")(run_example)()
