"""Plots ratios of error to limit, on an axis that is linear up to 1 and logarithmic above."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..schema.report import FAILING, CheckResult, Outcome, Report
from .terminal import format_identifier, format_limit_ratio

# These positions are percentages of the width, so that the plot stretches and its text does not.
ZERO_X, LIMIT_X, END_X, NON_FINITE_X = 2, 50, 83, 95
# These are the ticks above the limit. The first axis that is long enough is used.
AXES = ({3: "3x", 10: "10x"}, {10: "10x", 100: "100x"}, {100: "100x", 10**4: "10⁴x"}, {10**3: "10³x", 10**6: "≥10⁶x"})


@dataclass(frozen=True)
class Mark:
    check: CheckResult
    ratio: float | None  # None for a failure that has no finite ratio
    detail: str

    @property
    def exceeds_limit(self) -> bool:
        return self.ratio is None or self.ratio > 1

    @property
    def outcome(self) -> Outcome:
        return "passed" if not self.exceeds_limit else "waived" if self.check.outcome == "waived" else "failed"


Rows = dict[str, dict[str, list[Mark]]]  # by operator, then by dtype


@dataclass(frozen=True)
class Plot:
    rows: Rows
    log_ticks: dict[int, str]

    def get_position(self, ratio: float | None) -> float:
        if ratio is None:
            return NON_FINITE_X
        if ratio <= 1:
            return round(ZERO_X + (LIMIT_X - ZERO_X) * ratio, 2)
        return round(LIMIT_X + (END_X - LIMIT_X) * min(math.log(ratio, max(self.log_ticks)), 1), 2)

    @property
    def ticks(self) -> list[tuple[float | None, str]]:
        return [(0, "0"), (0.5, "50%"), (1, "100%"), *self.log_ticks.items(), (None, "∞")]


def format_ratio_label(ratio: float | None) -> str:
    """Formats `ratio`, rounded up above the limit so that a failure is never shown as 100%."""
    if ratio is None:
        return "∞"
    if ratio <= 1 or ratio >= 1e6:
        return format_limit_ratio(ratio)
    return f"{math.ceil(ratio * 100) / 100:g}x" if ratio < 10 else f"{ratio:,.0f}x"


def get_worst_mark(marks: list[Mark]) -> Mark:
    """Returns the mark with the largest ratio. An unwaived failure takes precedence over a waived one."""
    return max(marks, key=lambda mark: (mark.outcome == "failed", math.inf if mark.ratio is None else mark.ratio))


def _iterate_marks(check: CheckResult) -> Iterator[Mark]:
    if check.clause.marker != "memory":
        yield from [] if check.share is None else [Mark(check, check.share, "")]
        return
    for use in check.memory:
        ratio = use.used / use.allowed if use.allowed > 0 else None if use.used > use.allowed else 0.0
        yield Mark(check, ratio, f"{use.used:,} of {use.allowed:,} bytes in {use.case}")


def build_plot(report: Report, *, memory: bool) -> Plot:
    """Plots the checks of the memory clauses if `memory` is true, and otherwise those of all other clauses."""
    rows: Rows = {verdict.operator: {dtype: [] for dtype in verdict.cases} for verdict in report.verdicts}
    max_ratio = 0.0
    for check in (check for check in report.checks if (check.clause.marker == "memory") == memory):
        marks = list(_iterate_marks(check))
        # Without this mark, a kernel that returns NaN or crashes would show only its passing cases.
        if check.outcome in (*FAILING, "waived") and not any(mark.exceeds_limit for mark in marks):
            marks.append(Mark(check, None, format_identifier(check.outcome)))
        rows[check.operator][check.dtype] += marks
        max_ratio = max([max_ratio, *(mark.ratio or 0 for mark in marks)])
    measured = {operator: lanes for operator, lanes in rows.items() if any(lanes.values())}
    return Plot(measured, next((axis for axis in AXES if max_ratio <= max(axis)), AXES[-1]))
