"""Skips cases that are certain to crash or time out, since each costs a new process or a full timeout."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ..schema.case import Case
from ..schema.case_result import Symptom
from ..schema.failure_signature import has_features_of
from ..schema.finding import Finding
from ..schema.scenario import PLAIN_SCENARIO
from .grouping import subsumes_finding

# A shape is skipped after this many fatal failures. All shapes are skipped after fatal failures at this many shapes.
FATAL_FAILURE_THRESHOLDS: dict[Symptom, int] = {"timeout": 3, "crash": 10}
Shape = frozenset[tuple[str, int]]


@dataclass
class _FailureHistory:
    fatal_counts: Counter[Shape] = field(default_factory=Counter)
    completed_shapes: set[Shape] = field(default_factory=set)


@dataclass
class _Cause:
    """A shrunk crash or timeout, with the results of the cases that match it."""

    finding: Finding
    history_by_dtype: defaultdict[str, _FailureHistory] = field(default_factory=lambda: defaultdict(_FailureHistory))

    def matches_case(self, scenario: str, case: Case) -> bool:
        """Returns whether `case` has the features, and at least the sizes, of the shrunk case."""
        minimal_case = self.finding.case
        is_as_large = all(case.sizes.get(axis, 1) >= size for axis, size in minimal_case.sizes.items())
        return self.finding.trial in (PLAIN_SCENARIO, scenario) and is_as_large and has_features_of(case, minimal_case)

    def record_result(self, scenario: str, case: Case, is_fatal: bool) -> None:
        if self.matches_case(scenario, case):
            history, shape = self.history_by_dtype[case.dtype], frozenset(case.sizes.items())
            if is_fatal:
                history.fatal_counts[shape] += 1
            else:
                history.completed_shapes.add(shape)

    def should_skip(self, scenario: str, case: Case) -> bool:
        history, shape = self.history_by_dtype[case.dtype], frozenset(case.sizes.items())
        threshold = FATAL_FAILURE_THRESHOLDS[self.finding.symptom]
        fails_at_all_shapes = len(history.fatal_counts) >= threshold and not history.completed_shapes
        fails_at_shape = history.fatal_counts[shape] >= threshold and shape not in history.completed_shapes
        return (fails_at_all_shapes or fails_at_shape) and self.matches_case(scenario, case)


class CircuitBreaker:
    def __init__(self) -> None:
        self._causes: list[_Cause] = []
        self._results: list[tuple[str, Case, bool]] = []

    def record_result(self, scenario: str, case: Case, *, is_fatal: bool) -> None:
        self._results.append((scenario, case, is_fatal))
        for cause in self._causes:
            cause.record_result(scenario, case, is_fatal)

    def add_cause(self, finding: Finding) -> None:
        """Registers a shrunk crash or timeout. The results that were recorded earlier count towards its threshold."""
        self._causes.append(_Cause(finding))
        for result in self._results:
            self._causes[-1].record_result(*result)

    def find_cause(self, finding: Finding) -> Finding | None:
        return next((cause.finding for cause in self._causes if subsumes_finding(cause.finding, finding)), None)

    def predict_failure(self, scenario: str, case: Case) -> Symptom | None:
        """Returns the symptom that `case` is predicted to have, or None if it must run."""
        return next((cause.finding.symptom for cause in self._causes if cause.should_skip(scenario, case)), None)
