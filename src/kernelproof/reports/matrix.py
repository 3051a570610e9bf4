"""Arranges a report's checks by clause, operator and dtype, and collects the gaps in their coverage."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import product

from ..schema.clause import MARKERS, Clause
from ..schema.failure_group import CheckKey
from ..schema.report import FAILING, CheckResult, Report


@dataclass(frozen=True)
class Cell:
    check: CheckResult
    findings: list[int]  # finding numbers, the most relevant first

    @property
    def is_partial(self) -> bool:
        """Whether the check passed or was waived although some of its cases were unsupported or not run."""
        cases = self.check.cases
        return self.check.outcome in ("passed", "waived") and bool(cases.get("unsupported") or cases.get("not_run"))

    @property
    def link(self) -> str | None:
        if self.check.outcome in FAILING:
            return f"finding-{self.findings[0]}" if self.findings else "findings"
        if self.check.outcome == "waived":
            return "waivers"
        return f"gaps-{self.check.operator}" if _get_gap_reasons(self.check) else None


@dataclass
class Gap:
    """The cases of one operator that were unsupported or not run for one reason."""

    count: int = 0
    dtypes: list[str] = field(default_factory=list)
    clauses: set[Clause] = field(default_factory=set)


def _get_gap_reasons(check: CheckResult) -> dict[str, int]:
    return check.notes if check.cases else {"the test did not run": 0}


def index_findings(report: Report) -> dict[CheckKey, list[int]]:
    """Returns the indexes of the findings that account for each check, the most relevant first."""
    ranked = defaultdict(set)
    for index, finding in enumerate(report.findings):
        for related in finding.self_and_related:
            for dtype, clause in product(related.scope.dtypes, related.scope.clauses):
                ranked[finding.case.operator, dtype, clause].add((finding.clause != clause, -finding.failures, index))
    return {key: [index for *_, index in sorted(entries)] for key, entries in ranked.items()}


def build_matrix(report: Report) -> dict[str, dict[Clause, list[list[Cell | None]]]]:
    """Returns the cells by marker, clause, operator and dtype. A cell is None if the run had no such check."""
    findings = index_findings(report)
    cells = {
        check.key: Cell(check, [index + 1 for index in findings.get(check.key, ()) if check.outcome in FAILING])
        for check in report.checks
    }
    groups: dict[str, dict[Clause, list[list[Cell | None]]]] = {marker: {} for marker in MARKERS}
    for clause in sorted({check.clause for check in report.checks}):
        groups[clause.marker][clause] = [
            [cells.get((verdict.operator, dtype, clause)) for dtype in verdict.cases] for verdict in report.verdicts
        ]
    return {marker: rows for marker, rows in groups.items() if rows}


def collect_gaps(report: Report) -> dict[str, dict[str, Gap]]:
    """Returns the gaps by operator and reason."""
    gaps: dict[str, dict[str, Gap]] = {}
    for check in report.checks:
        for reason, count in _get_gap_reasons(check).items():
            gap = gaps.setdefault(check.operator, {}).setdefault(reason, Gap())
            gap.count += count
            gap.clauses.add(check.clause)
            if check.dtype not in gap.dtypes:
                gap.dtypes.append(check.dtype)
    return gaps
