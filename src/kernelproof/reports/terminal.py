"""Renders a report for the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from ..errors import escape_line, escape_unprintable
from ..schema.case import DTYPES
from ..schema.clause import Clause
from ..schema.finding import Finding
from ..schema.report import OUTCOMES, Outcome, Report, Verdict, WaiverUse, get_worst_outcome
from .exclusions import describe_unrun_cases, is_restricted_pass, list_exclusions
from .snippets import format_reproducer, format_suggested_waivers

BOOLEAN_LABELS = {True: "yes", False: "no", None: "-"}


def format_identifier(name: str) -> str:
    return name.replace("_", " ")


def format_table(rows: Sequence[Sequence[str]], left_column_count: int = 1) -> str:
    """Aligns the first `left_column_count` columns and the last to the left, and the others to the right."""
    rows = [[escape_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    left_indexes = {*range(left_column_count), len(widths) - 1}
    specs = [f"{'<' if index in left_indexes else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in rows)


def format_header(report: Report) -> str:
    devices = dict.fromkeys(f"{platform.device} ({platform.device_name})" for platform in report.platforms)
    return escape_line(
        f"kernelproof {report.suite_version}: {report.implementation} on {' and '.join(devices)}"
        f"{', under the Triton interpreter' * report.interpreter}; level {report.level}, profile {report.profile}, "
        f"seed {report.seed}{'' if report.stock_tolerances else ', changed tolerances'}"
    )


def format_counts(cases: dict[Outcome, int]) -> str:
    return ", ".join(f"{cases[outcome]} {format_identifier(outcome)}" for outcome in OUTCOMES if cases.get(outcome))


def format_limit_ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0%}" if ratio < 10 else f"{ratio:.2g}x"


def describe_finding(finding: Finding, implementation: str, device: str, profile: str) -> str:
    scope = finding.scope
    clauses = ", ".join(str(clause.value) for clause in scope.clauses)
    related = (
        f"It also shows under {item.clause}:\n  {item.case}\n  {item.message}\n" for item in finding.consequences
    )
    return escape_unprintable(
        f"{finding.case.operator} breaks {finding.clause}: {format_identifier(finding.symptom)}\n"
        f"case: {finding.case}\n"
        f"{finding.message}\n"
        f"failing cases: {finding.failures}, in {', '.join(scope.dtypes)}, under clauses {clauses}\n"
        f"{''.join(related)}To reproduce it:\n\n{format_reproducer(finding, implementation, device, profile)}"
    )


def list_relevant_waivers(report: Report) -> list[WaiverUse]:
    """Omits the unused waivers whose operators, dtypes, clauses or devices were not part of the run."""
    checked_keys = {check.key for check in report.checks if check.cases}
    devices = {platform.device for platform in report.platforms}

    def is_relevant(use: WaiverUse) -> bool:
        keys = product(use.waiver.operators, use.waiver.dtypes or DTYPES, use.waiver.clauses or Clause)
        return not devices.isdisjoint(use.waiver.devices or devices) and not checked_keys.isdisjoint(keys)

    return [use for use in report.waivers if use.expired or use.cases or is_relevant(use)]


def format_waiver_state(use: WaiverUse) -> str:
    if use.expired:
        return f"expired on {use.waiver.expires}"
    if use.exceeded:
        return f"matched {use.cases} cases, above max_cases = {use.waiver.max_cases}"
    return f"waived {use.cases} cases" if use.cases else "matched nothing"


def _format_waiver_use(use: WaiverUse) -> str:
    location = ", ".join(use.waiver.operators) + (f"; line {use.line}" if use.line else "")
    return escape_line(f"{format_waiver_state(use)}: {use.waiver.reason} ({location})")


def format_verdict(verdict: Verdict) -> str:
    if not is_restricted_pass(verdict):
        return format_identifier(verdict.verdict)
    return f"{format_identifier(verdict.verdict)} {'with' if verdict.verdict == 'conforms' else 'and'} restrictions"


def format_exclusions(report: Report) -> str:
    """Returns what each operator's result excludes and why, or an empty string if it excludes nothing."""
    blocks = (
        (verdict.operator, list_exclusions(verdict) + describe_unrun_cases(report, verdict))
        for verdict in report.verdicts
    )
    return "\n".join(
        "\n  ".join([f"{escape_line(operator)} leaves out:", *lines]) for operator, lines in blocks if lines
    )


def _format_results(report: Report) -> str:
    rows = [["operator", "dtype", "outcome", "cases", "error/limit", "memory/budget", "cases by outcome"]]
    by_marker = defaultdict(list)
    for check in report.checks:
        if check.share is not None:
            by_marker[check.operator, check.dtype, check.clause.marker].append(check.share)
    for verdict in report.verdicts:
        for dtype, cases in verdict.cases.items():
            ratios = (max(by_marker[verdict.operator, dtype, name], default=None) for name in ("accuracy", "memory"))
            outcome, total = format_identifier(get_worst_outcome(cases)), str(sum(cases.values()))
            labels = map(format_limit_ratio, ratios)
            rows.append([verdict.operator, dtype, outcome, total, *labels, format_counts(cases)])
    return format_table(rows, left_column_count=3)


def _make_verdict_row(verdict: Verdict) -> list[str]:
    reasons = "; ".join(verdict.reasons[:2]) + (f"; and {len(verdict.reasons) - 2} more" if verdict.reasons[2:] else "")
    return [verdict.operator, format_verdict(verdict), BOOLEAN_LABELS[verdict.meets_strict], reasons]


def render_sections(report: Report, directory: Path | None = None) -> Iterator[tuple[str, str]]:
    return ((title, escape_unprintable(body)) for title, body in _build_sections(report, directory))


def _build_sections(report: Report, directory: Path | None) -> Iterator[tuple[str, str]]:
    run_settings = (report.implementation, report.platforms[0].device, report.profile)
    for number, finding in enumerate(report.findings, 1):
        yield f"finding {number} of {len(report.findings)}", describe_finding(finding, *run_settings)
    if report.findings:
        yield "waivers that would cover these findings", "\n\n".join(map(format_suggested_waivers, report.findings))
    if uses := [use for use in list_relevant_waivers(report) if use.expired or use.cases or not use.bundled]:
        yield "waivers", "\n".join(map(_format_waiver_use, uses))
    if report.errors:
        yield "errors of the run itself", "\n".join(report.errors[:3])
    if exclusions := format_exclusions(report):
        yield "not checked", exclusions
    verdicts = [["operator", "verdict", "strict met", "why"], *map(_make_verdict_row, report.verdicts)]
    summary = [format_header(report), _format_results(report), format_table(verdicts, left_column_count=3)]
    summary.append(f"{report.cases.total()} cases: {format_counts(report.cases) or 'nothing was checked'}")
    if not report.finished:
        summary[-1] += ". The run did not finish."
    if directory:
        summary[-1] += f"\nreport: {directory / 'report.html'}"
    yield "kernelproof", "\n\n".join(summary)
