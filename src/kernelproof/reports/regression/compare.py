"""Compares a new report with a baseline, and lists the regressions and improvements."""

from collections.abc import Iterator

from ...schema.report import FAILING, CheckResult, Report
from ..terminal import format_counts, format_identifier, format_limit_ratio, format_waiver_state
from .changes import Change
from .coverage import compare_selection, compare_support, have_same_limits
from .failures import FailureComparison, has_rate_grown

# An error has grown if it doubled and its ratio to the limit rose by ERROR_STEP. Atomics cause smaller changes.
ERROR_FACTOR, ERROR_STEP = 2.0, 0.2
OTHER_CASES_ERROR_FACTOR = 1000  # for a report that has only each check's largest error, which varies widely
MEMORY_FACTOR, MEMORY_STEP = 1.1, 1 << 20
# Different cases may include rare unsupported ones that the baseline missed by chance, but not this fraction.
MAX_UNSUPPORTED_FRACTION = 0.25


def has_memory_grown(before: int, after: int) -> bool:
    return after > MEMORY_FACTOR * before + MEMORY_STEP


def _count_failing(check: CheckResult) -> int:
    return sum(check.cases.get(outcome, 0) for outcome in FAILING)


def _compare_outcomes(old: CheckResult, new: CheckResult, comparison: FailureComparison) -> Iterator[Change]:
    detail = f"{format_counts(old.cases) or 'not run'}, now {format_counts(new.cases) or 'not run'}"
    same_cases = old.cases_digest == new.cases_digest
    # Which cases the circuit breaker skips depends on how the checks were distributed over the workers.
    presumed_failure_count = _count_failing(old) + old.skipped_count
    by_chance = not same_cases and comparison.can_explain(old, new)
    if new.outcome in FAILING:
        is_first_failure = not presumed_failure_count and (old.outcome == "waived" or not by_chance)
        if is_first_failure or (same_cases and _count_failing(new) > presumed_failure_count):
            yield Change(True, "new failure", new.label, detail)
            return
    if presumed_failure_count and new.skipped_count:
        return
    if same_cases:
        has_fewer_cases = new.completed_count < old.completed_count and not new.preempted_count
        has_fewer_cases |= new.outcome not in FAILING and new.cases.get("passed", 0) < old.cases.get("passed", 0)
    else:
        has_fewer_cases = new.cases.get("unsupported", 0) > MAX_UNSUPPORTED_FRACTION * sum(new.cases.values())
        has_fewer_cases &= old.outcome != "not_run" and not old.cases.get("unsupported")
    is_unchecked = new.outcome in ("unsupported", "not_run") and old.outcome not in ("unsupported", "not_run")
    if has_fewer_cases or is_unchecked or (old.outcome == "passed" and new.outcome == "waived" and not by_chance):
        yield Change(True, "coverage lost", new.label, detail)
    elif old.outcome != new.outcome and new.outcome == "passed":
        yield Change(False, "now passes", new.label, detail)


def _compare_known_failures(old: CheckResult, new: CheckResult, comparison: FailureComparison) -> Iterator[Change]:
    same_cases = old.cases_digest == new.cases_digest
    if comparison.has_known_failures:
        if same_cases and not old.skipped_count:
            yield from comparison.compare_same_cases(new)
        elif not (old.skipped_count and new.outcome in ("crashed", "timed_out")):
            yield from comparison.compare_other_cases(old, new)
    elif not same_cases and not old.skipped_count:
        old_count, new_count = (_count_failing(check) + check.cases.get("waived", 0) for check in (old, new))
        if old_count and has_rate_grown(old_count, old.completed_count, new_count, new.completed_count):
            yield Change(True, "new failure", new.label, f"{format_counts(old.cases)}, now {format_counts(new.cases)}")


def _compare_ratios(old: CheckResult, new: CheckResult, comparison: FailureComparison) -> Iterator[Change]:
    if not comparison.same_limits or old.memory or old.share is None:
        return
    if old.cases_digest == new.cases_digest and old.cases == new.cases:
        threshold = max(ERROR_FACTOR * old.share, old.share + ERROR_STEP)
    elif not comparison.has_failure_groups and old.share > 1:
        threshold = OTHER_CASES_ERROR_FACTOR * old.share
    else:
        return
    if (new.share or 0) > threshold:
        detail = f"{format_limit_ratio(old.share)} of the limit, now {format_limit_ratio(new.share)}"
        yield Change(True, "error grew", new.label, detail)


def _compare_check(old: CheckResult, new: CheckResult | None, comparison: FailureComparison) -> Iterator[Change]:
    if new is None:
        if old.outcome not in ("unsupported", "not_run"):
            yield Change(True, "coverage lost", old.label, f"{format_identifier(old.outcome)}, now absent")
        return
    changes: dict[str, Change] = {}  # one row of each kind for a check
    for compare_part in (_compare_outcomes, _compare_known_failures, _compare_ratios):
        for change in compare_part(old, new, comparison):
            changes.setdefault(change.kind, change)
    yield from changes.values()
    before = {use.case: use.used for use in old.memory}
    for use in new.memory:
        if use.case in before and has_memory_grown(before[use.case], use.used):
            detail = f"{before[use.case]:,} bytes, now {use.used:,}, for {use.case}"
            yield Change(True, "memory grew", new.label, detail)


def compare_reports(baseline: Report, new: Report) -> list[Change]:
    same_limits = have_same_limits(baseline, new)
    before, after = ({check.key: check for check in report.checks} for report in (baseline, new))
    comparisons = {
        operator: FailureComparison(baseline, new, operator, same_limits=same_limits)
        for operator in dict.fromkeys(check.operator for check in baseline.checks)
    }
    changes = [change for key in before for change in _compare_check(before[key], after.get(key), comparisons[key[0]])]
    for key, check in after.items():
        if key not in before and check.outcome in FAILING:
            changes.append(Change(True, "new failure", check.label, format_counts(check.cases)))
    for comparison in comparisons.values():
        if not (comparison.has_failure_groups and baseline.cases_digest == new.cases_digest):
            changes += comparison.compare_causes()

    failing_operators = {verdict.operator for verdict in baseline.verdicts if verdict.verdict == "fails"}
    for verdict in new.verdicts:
        if verdict.verdict == "fails" and verdict.operator not in failing_operators:
            changes.append(Change(True, "new failure", verdict.operator, "; ".join(verdict.reasons[:2])))
    changes += compare_support(baseline, new)
    # After a narrower selection, a check may pass only because less was checked.
    if selection_changes := list(compare_selection(baseline, new)):
        changes = selection_changes + [change for change in changes if change.kind != "now passes"]

    if not new.finished or new.errors:
        changes.append(Change(True, "incomplete", "the new run", "it did not finish, or had errors of its own"))
    if not baseline.finished:
        changes.append(Change(True, "incomplete", "the baseline", "it did not finish, so it may hide any loss"))
    for use in new.waivers:
        if use.expired:
            changes.append(Change(True, "expired waiver", "the new run", use.waiver.reason))
        elif use.exceeded:
            detail = f"{format_waiver_state(use)}: {use.waiver.reason}"
            changes.append(Change(True, "exceeded waiver", "the new run", detail))
    if not same_limits:
        changes.append(Change(False, "not compared", "error", "the runs have different limits"))
    if baseline.cases_digest != new.cases_digest:
        changes.append(Change(False, "not compared", "error", "within its limit, where the runs have different cases"))
    return changes
