"""Renders report.html, a single page that needs no script and no network."""

import shlex
from collections.abc import Iterable
from functools import cache
from itertools import groupby

import jinja2

from ..errors import escape_unprintable
from ..operators.registry import load_registry
from ..schema.clause import Clause
from ..schema.finding import Finding
from ..schema.report import OUTCOMES, Report, Verdict
from . import plot, snippets, terminal
from .exclusions import is_restricted_pass, list_exclusions
from .matrix import build_matrix, collect_gaps


def _format_replay_command(finding: Finding, report: Report) -> str:
    options = ["--impl", report.implementation, "--device", report.platforms[0].device]
    return shlex.join(["kernelproof", "replay", f"cases/{finding.file_name}", *options])


def _group_dtypes_by_options(verdict: Verdict) -> dict[tuple[str, ...], list[str]]:
    """Returns the dtypes that cover each set of options."""
    dtypes: dict[tuple[str, ...], list[str]] = {}
    for dtype, options in verdict.covers.items():
        dtypes.setdefault(tuple(options), []).append(dtype)
    return dtypes


def _format_ranges(clauses: Iterable[Clause]) -> str:
    """Formats the numbers of `clauses` as ranges, such as 1, 4-7, 11."""
    runs = groupby(enumerate(sorted(clause.value for clause in clauses)), lambda pair: pair[1] - pair[0])
    numbers = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{run[0]}\N{EN DASH}{run[-1]}" if run[1:] else str(run[0]) for run in numbers)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kernelproof.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_identifier=terminal.format_identifier,
        format_counts=terminal.format_counts,
        waiver_state=terminal.format_waiver_state,
        format_ratio=plot.format_ratio_label,
        worst_mark=plot.get_worst_mark,
        replay_command=_format_replay_command,
        reproducer=snippets.format_reproducer,
        suggested_waivers=snippets.format_suggested_waivers,
        waiver_toml=snippets.format_waiver,
        coverage=_group_dtypes_by_options,
        ranges=_format_ranges,
        plural=_format_count,
        exclusions=list_exclusions,
    )
    environment.tests.update(restricted_pass=is_restricted_pass)
    environment.globals.update(OUTCOMES=OUTCOMES, BOOLEAN_LABELS=terminal.BOOLEAN_LABELS)
    return environment.get_template("page.html.jinja")


def render_html(report: Report) -> str:
    selected = {verdict.operator for verdict in report.verdicts}
    html = _load_template().render(
        report=report,
        waivers=terminal.list_relevant_waivers(report),
        unselected_operators=[operator for operator in load_registry() if operator not in selected],
        matrix=build_matrix(report),
        gaps=collect_gaps(report),
        error_plot=plot.build_plot(report, memory=False),
        memory_plot=plot.build_plot(report, memory=True),
    )
    return escape_unprintable(html)
