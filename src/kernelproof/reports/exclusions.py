"""Describes what a verdict leaves out: restrictions, excluded clauses and cases that were unsupported at run time."""

from collections import defaultdict
from collections.abc import Iterable

from ..errors import escape_line
from ..schema.report import PREEMPTED_NOTE, Report, Verdict
from ..schema.restriction import Restriction

MAX_VALUES = 3  # the most values of one feature that are listed; more are only counted
NO_FUNCTION = "no such function"


def _collapse_values(restrictions: list[Restriction]) -> str:
    first, values = restrictions[0], list(dict.fromkeys(str(restriction.value) for restriction in restrictions))
    if len(values) == 1:
        return str(first)
    if any(restriction.value is None for restriction in restrictions):
        return first.name
    return f"{first.name} ({len(values)} values)" if values[MAX_VALUES:] else f"{first.name}={'|'.join(values)}"


def format_restrictions(restrictions: Iterable[Restriction]) -> list[str]:
    """Returns one line for each reason."""
    by_reason: dict[str, dict[str, list[Restriction]]] = defaultdict(lambda: defaultdict(list))
    for restriction in restrictions:
        name = restriction.name if restriction.kind == "feature" else str(restriction)
        by_reason[restriction.reason][name].append(restriction)
    return [f"{', '.join(map(_collapse_values, items.values()))}: {reason}" for reason, items in by_reason.items()]


def list_exclusions(verdict: Verdict) -> list[str]:
    lines = format_restrictions(verdict.restrictions)
    if verdict.excluded_clauses:
        clauses = ", ".join(f"{clause.value} ({clause.title})" for clause in sorted(verdict.excluded_clauses))
        lines.append(f"excluded clauses: {clauses}")
    if verdict.unsupported != [NO_FUNCTION]:  # the verdict's reasons already state this
        for message, count in verdict.unsupported_counts.items():
            lines.append(f"{count} case{'s' * (count != 1)} unsupported at run time: {message or 'no message'}")
        total = sum(cases.get("unsupported", 0) for cases in verdict.cases.values())
        if not verdict.unsupported_counts:  # a report from an older release
            lines += [f"unsupported at run time: {message}" for message in verdict.unsupported]
        elif (remainder := total - sum(verdict.unsupported_counts.values())) > 0:
            lines.append(f"{remainder} more unsupported at run time, with other messages")
    return [escape_line(line) for line in lines]


def describe_unrun_cases(report: Report, verdict: Verdict) -> list[str]:
    """Returns one line with the number of the operator's cases that were not run and the reasons, or no line."""
    count = sum(cases.get("not_run", 0) for cases in verdict.cases.values())
    checks = (check for check in report.checks if check.operator == verdict.operator and check.cases.get("not_run"))
    reasons = sorted({note for check in checks for note in check.notes} - {PREEMPTED_NOTE, *verdict.unsupported})
    line = f"{count} case{'s' * (count != 1)} not run: {'; '.join(reasons[:MAX_VALUES])}"
    return [escape_line(line)] if count else []


def is_restricted_pass(verdict: Verdict) -> bool:
    return verdict.verdict.startswith("conforms") and bool(list_exclusions(verdict))
