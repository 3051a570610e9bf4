"""Aggregates the results of a run into its report, and computes each operator's verdict."""

import datetime
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from .. import __version__
from ..errors import escape_unprintable
from ..execution.executor import ExecutorInfo
from ..schema.case import DTYPES
from ..schema.clause import Clause
from ..schema.failure_group import CheckKey
from ..schema.limits import collect_limits
from ..schema.report import FAILING, CheckResult, Outcome, Report, Verdict, WaiverUse
from ..schema.tolerances import load_tolerances
from ..settings import Settings
from .check_result import CheckRunResult, add_digests, merge_check_results
from .checks import CheckInstance, find_excluded_clauses
from .grouping import deduplicate_findings, group_failures
from .waiver_suggestions import suggest_waivers

MAX_MESSAGES = 20


def count_messages(messages: Counter[str]) -> dict[str, int]:
    """Returns the most frequent messages. Messages that differ only in numbers are counted under the first."""
    examples: dict[str, str] = {}
    totals: Counter[str] = Counter()
    for message, count in sorted(messages.items()):
        totals[examples.setdefault(re.sub(r"\d[\d, ]*", "0", message), message)] += count
    return dict(totals.most_common(MAX_MESSAGES))


def _compute_clause_digest(clause: Clause, check_digests: list[tuple[tuple[Clause, ...], str]]) -> str:
    """Returns the digest of the checks for `clause`, or of all checks if the clause has none of its own."""
    clause_digests = [digest for clauses, digest in check_digests if clause in clauses]
    return add_digests(*(clause_digests or [digest for _, digest in check_digests]))


def _make_empty_checks(instance: CheckInstance) -> Iterator[CheckResult]:
    operator, dtype = instance.context.operator.name, instance.context.dtype
    for clause in instance.check.clauses:
        yield CheckResult(operator=operator, dtype=dtype, clause=clause, outcome="not_run", cases={}, cases_digest="0")


class ResultAggregator:
    def __init__(self, settings: Settings, executor_info: ExecutorInfo, instances: list[CheckInstance]) -> None:
        self.settings, self.executor_info, self.instances = settings, executor_info, instances
        self.started = datetime.datetime.now(datetime.UTC)
        self.results: dict[str, CheckRunResult] = {}
        self.errors: list[str] = []
        self.excluded_clauses = {
            operator: find_excluded_clauses(operator, settings, executor_info.platform, instances)
            for operator in settings.operators
            if executor_info.restrictions.get(operator)
        }
        self.has_default_tolerances = settings.tolerances == load_tolerances()

    def build_report(self, *, finished: bool) -> Report:
        settings, checks = self.settings, self._merge_checks()
        results = [self.results[name] for name in sorted(self.results)]
        failures = [failure for result in results for failure in result.failures]
        findings = deduplicate_findings(
            (finding for result in results for finding in result.findings), self.executor_info.scenarios
        )
        operators_with_skips = {check.operator for check in checks if check.skipped_count}
        platforms = [result.platform for result in results] or [self.executor_info.platform]
        return Report(
            format=1,
            suite_version=__version__,
            started=self.started.replace(microsecond=0),
            seconds=round((datetime.datetime.now(datetime.UTC) - self.started).total_seconds(), 1),
            finished=finished,
            implementation=settings.implementation,
            platforms=list({repr(platform): platform for platform in platforms}.values()),
            interpreter=any(result.interpreted for result in results),
            level=settings.level,
            profile=self.executor_info.profile,
            seed=settings.seed,
            tolerances_sha256=settings.tolerances_sha256,
            stock_tolerances=self.has_default_tolerances,
            waivers_sha256=settings.waivers_sha256,
            cases_digest=add_digests(*(result.digest for result in results)),
            verdicts=[self._build_verdict(operator, checks) for operator in settings.operators],
            checks=checks,
            findings=suggest_waivers(findings, failures, self.executor_info.platform.device, operators_with_skips),
            waivers=self._count_waiver_uses(),
            errors=[escape_unprintable(error) for error in self.errors],
            tests={instance.name: instance.name in self.results for instance in self.instances},
            limits=collect_limits(settings.tolerances, self.executor_info.profile, settings.operators, settings.dtypes),
            faults=group_failures(failures),
        )

    def _count_waiver_uses(self) -> list[WaiverUse]:
        waived = sum((result.waived for result in self.results.values()), Counter[int]())
        return [
            WaiverUse(
                waiver=waiver,
                bundled=index < self.settings.bundled_waiver_count,
                expired=waiver.expired,
                cases=waived[index],
                line=self.settings.waiver_lines.get(index),
            )
            for index, waiver in enumerate(self.settings.waivers)
        ]

    def _merge_checks(self) -> list[CheckResult]:
        checks: dict[CheckKey, CheckResult] = {}
        digests = defaultdict(list)  # by operator and dtype
        for instance in self.instances:
            if result := self.results.get(instance.name):
                digests[result.operator, result.dtype].append((instance.check.clauses, result.digest))
            for check in result.checks.values() if result else _make_empty_checks(instance):
                checks[check.key] = merge_check_results(checks.get(check.key), check)
        return [
            checks[key].model_copy(update={"cases_digest": _compute_clause_digest(key[2], digests[key[:2]])})
            for key in sorted(checks, key=lambda key: (key[0], DTYPES.index(key[1]), key[2]))
        ]

    def _build_verdict(self, operator: str, all_checks: list[CheckResult]) -> Verdict:
        checks = [check for check in all_checks if check.operator == operator]
        results = [result for result in self.results.values() if result.operator == operator]
        restrictions = self.executor_info.restrictions.get(operator, ())
        unsupported_dtypes = {restriction.name for restriction in restrictions if restriction.kind == "dtype"}
        cases = {
            dtype: sum((result.cases for result in results if result.dtype == dtype), Counter[Outcome]())
            for dtype in self.settings.dtypes
            if dtype not in unsupported_dtypes
        }
        total_counts = sum(cases.values(), Counter[Outcome]())
        completed_dtypes = [dtype for dtype in cases if cases[dtype].keys() - {"unsupported", "not_run"}]
        # The clauses of the shrunk cases come first, since the other clauses only encountered the same bugs.
        finding_clauses = {finding.clause for result in results for finding in result.findings}
        other_clauses = {check.clause for check in checks if check.outcome in FAILING} - finding_clauses
        reasons = [f"breaks {clause}" for clause in (*sorted(finding_clauses), *sorted(other_clauses))]
        if any(use.exceeded and operator in use.waiver.operators for use in self._count_waiver_uses()):
            reasons.append("a waiver matched more cases than its max_cases")
        missing_count = sum(instance.context.operator.name == operator for instance in self.instances) - len(results)
        # In a partial run, the supported cases may be among those that were not run. A complete run has small cases.
        is_partial = total_counts["not_run"] and missing_count
        is_present = operator in self.executor_info.operators
        if is_present and total_counts["unsupported"] and not completed_dtypes and not is_partial:
            reasons = ["is present, but supports no case"]
        incomplete_reasons = self._get_incomplete_reasons(operator, results, checks, missing_count)

        value_checks = [check for check in checks if check.clause.marker != "memory" and check.share is not None]
        repeatable_flags = [result.repeatable for result in results if result.repeatable is not None]
        meets_strict = all(result.meets_strict for result in results)
        meets_strict &= all(check.outcome == "passed" for check in value_checks)
        passing_verdict: Any = "conforms_with_waivers" if total_counts["waived"] else "conforms"
        return Verdict(
            operator=operator,
            verdict="fails" if reasons else "incomplete" if incomplete_reasons else passing_verdict,
            reasons=reasons or incomplete_reasons,
            cases={dtype: dict(counts) for dtype, counts in cases.items()},
            covers={
                dtype: sorted({name for result in results if result.dtype == dtype for name in result.covers})
                for dtype in completed_dtypes
            },
            unsupported=sorted({note for result in results for note in result.unsupported})[:20],
            unsupported_counts=count_messages(sum((result.unsupported for result in results), Counter[str]())),
            restrictions=list(restrictions),
            excluded_clauses=self.excluded_clauses.get(operator, []),
            meets_strict=meets_strict if value_checks else None,
            repeatable=all(repeatable_flags) if repeatable_flags else None,
            sampled=any(result.sampled for result in results),
        )

    def _get_incomplete_reasons(
        self, operator: str, results: list[CheckRunResult], checks: list[CheckResult], missing_count: int
    ) -> list[str]:
        """Returns the reasons why a run without failures does not certify `operator`."""
        if operator not in self.executor_info.operators:
            return ["the implementation has no such function"]
        settings, not_run_count = self.settings, sum(result.cases["not_run"] for result in results)
        checked_clauses = {check.clause for check in checks if check.outcome in ("passed", "waived")}
        unchecked_clauses = sorted({check.clause.value for check in checks if check.clause not in checked_clauses})
        incomplete_reasons = {
            f"{missing_count} of its tests did not run": missing_count > 0,
            f"the level is {settings.level}, not acceptance": settings.level != "acceptance",
            "Triton's interpreter did the work": any(result.interpreted for result in results),
            "the tolerances are not the stock ones": not self.has_default_tolerances,
            "not every dtype was asked for": len(settings.dtypes) < len(DTYPES),
            f"{not_run_count} of its cases were not run": not_run_count > 0,
            f"no case was judged under clauses {unchecked_clauses}": bool(unchecked_clauses) and not missing_count,
            "a waiver has expired": any(waiver.expired and operator in waiver.operators for waiver in settings.waivers),
        }
        return [reason for reason, present in incomplete_reasons.items() if present]
