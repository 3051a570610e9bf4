"""Finds what a new run no longer checks: tests, levels, limits, options and supported calls."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from ...schema.clause import Clause
from ...schema.limits import find_looser_limits
from ...schema.report import FAILING, Report, Verdict
from ...schema.restriction import Restriction
from ...settings import LEVELS
from ..exclusions import format_restrictions
from .changes import Change

MAX_NAMES = 3
# The default file of release 0.1.0 has today's limits, with other comments. Remove this if a default limit changes.
OLD_DEFAULT_TOLERANCES_SHA256 = "dff222a5a08c917d797b18752e6a0b6b7cfcba77ac754c981b5feee821a599de"
# If a report records no restrictions, the cases of these clauses show whether a feature was unsupported.
FEATURE_CLAUSES = {"layouts": Clause.LAYOUTS, "frozen": Clause.FROZEN, "autocast": Clause.AUTOCAST}
_make_loss = partial(Change, True, "coverage lost")


def _join_names(names: list[str]) -> str:
    return ", ".join(names[:MAX_NAMES]) + (f" and {len(names) - MAX_NAMES} more" if names[MAX_NAMES:] else "")


def have_same_limits(baseline: Report, new: Report) -> bool:
    if baseline.limits is None or new.limits is None:
        hashes = {report.tolerances_sha256 for report in (baseline, new)}
        are_default = baseline.stock_tolerances and new.stock_tolerances and OLD_DEFAULT_TOLERANCES_SHA256 in hashes
        equal = len(hashes) == 1 or are_default
    else:
        equal = all(new.limits.get(name, value) == value for name, value in baseline.limits.items())
    return equal and baseline.profile == new.profile


def _compare_limits(baseline: Report, new: Report) -> Iterator[Change]:
    if baseline.profile == "strict" != new.profile:
        yield _make_loss("the profile", f"strict, now {new.profile}")
        return
    if baseline.limits is None or new.limits is None:
        if not new.stock_tolerances and baseline.tolerances_sha256 != new.tolerances_sha256:
            yield _make_loss("the tolerances", "changed, and a report from an older release does not record how")
    elif not (baseline.stock_tolerances and new.stock_tolerances):
        looser = find_looser_limits(baseline.limits, new.limits)
        if details := [f"{name} ({baseline.limits[name]}, now {new.limits[name]})" for name in looser]:
            yield _make_loss("the tolerances", f"looser: {_join_names(details)}")


def _compare_tests(baseline: Report, new: Report) -> Iterator[Change]:
    if baseline.tests is not None and new.tests is not None:
        if skipped := [name for name, ran in baseline.tests.items() if ran and new.tests.get(name) is False]:
            yield _make_loss("the tests", f"{len(skipped)} no longer ran: {_join_names(skipped)}")
    elif baseline.level == new.level and (new.tests is None or not all(new.tests.values())):
        # A report from an older release does not name its tests. On another seed, the number of cases varies a little.
        # The typical error is checked only in large cases that pass, whose number varies more.
        minimum_ratio = 1 if baseline.seed == new.seed else 0.9
        before = {check.key: check.completed_count for check in baseline.checks if check.clause != Clause.TYPICAL_ERROR}
        for check in new.checks:
            if not check.skipped_count and 0 < check.completed_count < minimum_ratio * before.get(check.key, 0):
                yield _make_loss(check.label, f"{before[check.key]} cases were checked, now {check.completed_count}")


def compare_selection(baseline: Report, new: Report) -> Iterator[Change]:
    if baseline.level in LEVELS and new.level in LEVELS[: LEVELS.index(baseline.level)]:
        yield _make_loss("the level", f"{baseline.level}, now {new.level}")
    if new.interpreter and not baseline.interpreter:
        yield _make_loss("the device", "Triton's interpreter now does the work")
    yield from _compare_limits(baseline, new)
    yield from _compare_tests(baseline, new)


def _was_unsupported(restriction: Restriction, baseline: Report, verdict: Verdict) -> bool:
    """Returns whether `baseline`, from a release that did not record restrictions, shows `restriction`."""
    keys = {(verdict.operator, dtype) for dtype in verdict.covers}
    checks = [check for check in baseline.checks if check.key[:2] in keys]
    field, _, name = restriction.name.partition(".")
    if restriction.kind == "dtype":
        return restriction.name not in verdict.covers
    if restriction.kind == "mutates":
        outcomes = {check.outcome for check in checks if check.clause == Clause.INPUTS_UNCHANGED}
        return not outcomes.isdisjoint((*FAILING, "waived"))
    if restriction.kind == "backward":
        backward_checks = [check for check in checks if check.clause in (Clause.UPSTREAM, Clause.SECOND_BACKWARD)]
        if any(check.completed_count for check in backward_checks):
            return False
    elif field in ("options", "given"):
        covered = any(name in options for options in verdict.covers.values())
        if not covered or restriction.value is None:
            return not covered
    elif field in FEATURE_CLAUSES:
        checks = [check for check in checks if check.clause == FEATURE_CLAUSES[field] and check.cases] or checks
    return any(check.cases.get("unsupported") for check in checks)


def _compare_restrictions(baseline: Report, old: Verdict, new: Verdict) -> Iterator[Change]:
    added: dict[bool, list[Restriction]] = defaultdict(list)
    for restriction in new.restrictions:
        if not any(existing.implies_restriction(restriction) for existing in old.restrictions):
            added[baseline.tests is None and _was_unsupported(restriction, baseline, old)].append(restriction)
    for line in format_restrictions(added[False]):
        yield _make_loss(new.operator, f"now leaves out {line}")
    if added[True]:
        detail = "the baseline has unsupported cases, but is from a release that does not record restrictions"
        yield Change(False, "not compared", f"{new.operator} restrictions", detail)


def compare_support(baseline: Report, new: Report) -> Iterator[Change]:
    keys_with_skips = {check.key[:2] for check in new.checks if check.skipped_count}
    verdicts = {verdict.operator: verdict for verdict in baseline.verdicts}
    for verdict in new.verdicts:
        if (old := verdicts.get(verdict.operator)) is None or not old.covers:
            continue
        yield from _compare_restrictions(baseline, old, verdict)
        for dtype, options in old.covers.items():
            lost = sorted(set(options) - set(verdict.covers.get(dtype, options)))
            if lost and (verdict.operator, dtype) not in keys_with_skips:
                yield _make_loss(f"{verdict.operator} {dtype}", ", ".join(lost))
