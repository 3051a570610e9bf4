"""What the terminal summary, report.html and junit.xml show, and what it costs to build them."""

import pprint
from collections import Counter
from itertools import product
from string import ascii_lowercase
from xml.etree import ElementTree

import pytest

from kernelproof.reports.html import render_html
from kernelproof.reports.junit import render_junit
from kernelproof.reports.regression.changes import render_changes
from kernelproof.reports.regression.compare import compare_reports
from kernelproof.reports.terminal import format_exclusions, render_sections
from kernelproof.runner import grouping
from kernelproof.runner.grouping import create_finding
from kernelproof.scenarios.registry import get_scenario_specs
from kernelproof.schema.case_result import CaseResult, Measurement, make_failure
from kernelproof.schema.clause import Clause
from kernelproof.schema.layouts import LAYOUTS
from kernelproof.schema.restriction import Restriction
from support import fakes
from support.fakes import add_restrictions, build_report, make_measurement, make_result, measure_sums

CONTROL_CHARACTERS = "\x1b\x07\x08\r\x7f\x9b\u202e"


def format_summary(report):
    return "\n".join(body for _, body in render_sections(report))


def build_restricted_report():
    def get_result(case):
        too_wide = CaseResult("unsupported", note=f"width {case.sizes['columns']} is too large")
        return too_wide if case.sizes["columns"] > 28 else make_result()

    layouts = (Restriction(kind="feature", name="layouts.input", value=name, reason="no strides") for name in LAYOUTS)
    return add_restrictions(
        build_report(get_result),
        Restriction(kind="backward", reason="declared"),
        *layouts,
        *(
            Restriction(kind="feature", name="options.reduction", value=value, reason="declared")
            for value in ("sum", "none")
        ),
        excluded_clauses=[Clause.SECOND_BACKWARD],
    )


def test_summary_lists_exclusions():
    report = build_restricted_report()
    assert format_exclusions(report).splitlines() == [
        "l1_loss leaves out:",
        "  backward, options.reduction=sum|none: declared",
        f"  layouts.input ({len(LAYOUTS)} values): no strides",
        "  excluded clauses: 19 (Second backward)",
        "  6 cases unsupported at run time: width 29 is too large",
    ]
    assert format_exclusions(build_report()) == ""


@pytest.mark.parametrize("format_report", [format_summary, render_html, render_junit])
def test_every_output_shows_the_restrictions(format_report):
    report = build_restricted_report()
    for line in ("with restrictions", *format_exclusions(report).splitlines()[1:]):
        assert line.strip() in format_report(report)
    assert "with restrictions" not in format_report(build_report())


def test_the_error_column_shows_only_accuracy():
    second_backward = Measurement("wrong", True, "grad_input", "off", 4e37, Clause.SECOND_BACKWARD)
    report = build_report(measure_sums(make_measurement(0.4), second_backward))
    assert " 40% " in dict(render_sections(report))["kernelproof"]
    assert "e+37" not in dict(render_sections(report))["kernelproof"]


@pytest.mark.parametrize(
    "format_report",
    [
        format_summary,
        render_html,
        render_junit,
        lambda report: render_changes(compare_reports(build_report(), report)),
        lambda report: render_changes(compare_reports(build_report(), report), markdown=True),
    ],
    ids=["summary", "html", "junit", "compare", "markdown"],
)
def test_control_characters_are_escaped(file, format_report):
    reason = "".join(f"\\u{ord(character):04x}" for character in CONTROL_CHARACTERS) + "\\nforged line"
    waivers = file(f'[[waiver]]\nreason = "{reason}"\noperators = "l1_loss"\nclauses = 1\nexpires = 2020-01-01')
    report = add_restrictions(build_report(waivers=waivers), Restriction(kind="backward", reason=CONTROL_CHARACTERS))
    text = format_report(report.model_copy(update={"implementation": CONTROL_CHARACTERS, "errors": ["\x1b"]}))
    assert "x1b" in text
    assert not set(text) & set(CONTROL_CHARACTERS)
    assert format_report is render_html or "\nforged line" not in text


def test_junit_has_only_the_attributes_of_the_jenkins_schema():
    allowed = {
        "testsuites": {"name", "time", "tests", "failures", "errors"},
        "testsuite": {"name", "tests", "failures", "errors", "skipped"},
        "properties": set(),
        "property": {"name", "value"},
        "testcase": {"name", "classname"},
        "skipped": {"message"},
    }
    root = ElementTree.fromstring(render_junit(build_restricted_report()))
    assert {element.tag: set(element.attrib) for element in root.iter()} == allowed


def build_findings(count):
    """Returns `count` findings with different exceptions, so that none is merged."""
    messages = ("".join(letters) for letters in product(ascii_lowercase, repeat=2))
    return [
        create_finding(fakes.make_case(), "values", Clause.VALUES, [make_failure("error", next(messages))], shrunk=True)
        for _ in range(count)
    ]


def count_calls(monkeypatch, owner, *names):
    calls = Counter()
    for name in names:

        def wrapper(*arguments, name=name, function=getattr(owner, name), **keywords):  # noqa: B008
            calls[name] += 1
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, wrapper)
    return calls


@pytest.mark.parametrize("format_report", [render_junit, render_html])
def test_a_finding_is_formatted_once_whatever_the_number_of_checks(monkeypatch, format_report):
    report = build_report(lambda case: make_result(50))
    scope = report.findings[0].scope
    findings = [finding.model_copy(update={"scope": scope}) for finding in build_findings(100)]
    calls = count_calls(monkeypatch, pprint, "pformat")  # each reproducer calls it once
    format_report(report.model_copy(update={"findings": findings}))
    assert 0 < calls.total() <= len(findings)


def test_merging_does_not_compare_every_pair(monkeypatch):
    calls = count_calls(monkeypatch, grouping, "_has_same_cause", "_is_secondary_failure")
    assert len(grouping.deduplicate_findings(build_findings(300) * 2, get_scenario_specs())) == 300
    assert calls.total() <= 600
