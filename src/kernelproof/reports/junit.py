"""Renders junit.xml, with a test suite for each operator and a test case for each check."""

from collections import defaultdict
from functools import cache
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from ..errors import escape_unprintable
from ..schema.report import FAILING, Report
from .exclusions import list_exclusions
from .matrix import index_findings
from .terminal import describe_finding, format_counts, format_identifier, format_verdict, format_waiver_state

MAX_FINDINGS = 3  # for each check, since one finding can account for a hundred checks
TAGS = {"failed": "failure", "crashed": "error", "timed_out": "error"}
COUNTED_TAGS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}  # by attribute


def _add_case(suite: Element, group: str, name: str, tag: str | None, message: str, text: str = "") -> None:
    case = SubElement(suite, "testcase", classname=group, name=name)
    if tag:
        SubElement(case, tag, message=message).text = text


def render_junit(report: Report) -> str:
    root = Element("testsuites", name=f"kernelproof: {report.implementation}", time=str(report.seconds))
    run_settings = (report.implementation, report.platforms[0].device, report.profile)
    findings, checks_by_operator = index_findings(report), defaultdict(list)
    for check in report.checks:
        checks_by_operator[check.operator].append(check)

    @cache
    def format_finding(index: int) -> str:
        return describe_finding(report.findings[index], *run_settings)

    for verdict in report.verdicts:
        suite = SubElement(root, "testsuite", name=verdict.operator)
        SubElement(SubElement(suite, "properties"), "property", name="verdict", value=format_verdict(verdict))
        checks = checks_by_operator[verdict.operator]
        for check in checks:
            indexes = findings.get(check.key, [])
            texts = [format_finding(index) for index in indexes[:MAX_FINDINGS]]
            if indexes[MAX_FINDINGS:]:
                texts.append(f"report.html has {len(indexes) - MAX_FINDINGS} more findings for this check.")
            tag = None if check.outcome == "passed" else TAGS.get(check.outcome, "skipped")
            message = f"{format_identifier(check.outcome)}: {format_counts(check.cases) or 'no case'}"
            _add_case(suite, f"{check.operator}.{check.dtype}", str(check.clause), tag, message, "\n\n".join(texts))
        if exclusions := list_exclusions(verdict):
            _add_case(suite, verdict.operator, "left out", "skipped", "; ".join(exclusions), "\n".join(exclusions))
        if verdict.verdict == "fails" and not any(check.outcome in FAILING for check in checks):
            _add_case(suite, verdict.operator, "verdict", "failure", "; ".join(verdict.reasons))

    suite = SubElement(root, "testsuite", name="run")
    errors = ["the run did not finish, so this report is incomplete"] * (not report.finished) + report.errors
    _add_case(suite, "run", "finished", "error" if errors else None, "; ".join(errors)[:200], "\n".join(errors))
    for use in report.waivers:
        if use.expired or use.exceeded:
            _add_case(suite, "run", f"waiver: {use.waiver.reason}", "failure", format_waiver_state(use))

    for group in (root, *root):
        for attribute, tag in COUNTED_TAGS.items():
            group.set(attribute, str(len(list(group.iter(tag)))))
    del root.attrib["skipped"]  # Jenkins' schema allows it on <testsuite> only
    ElementTree.indent(root)
    return escape_unprintable(ElementTree.tostring(root, encoding="unicode", xml_declaration=True))
