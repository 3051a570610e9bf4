"""Compares the failures of an operator that has some in both runs.

Identical cases are compared one by one. Different cases are compared statistically, ignoring what a seed can change.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import median_low

from ...schema.case_result import LARGE_ERROR_RATIO
from ...schema.failure_group import MARGINAL_RATIO, CheckKey, FailureGroup
from ...schema.failure_signature import format_feature, get_required_features
from ...schema.finding import Finding
from ...schema.report import CheckResult, Report
from ..terminal import format_identifier, format_limit_ratio
from .changes import Change

# An error must grow by these factors: in one case, between the quartiles of two samples, and over the old maximum.
CASE_FACTOR, QUARTILE_FACTOR, MAXIMUM_FACTOR = 4, 10, 30
MIN_QUARTILE_SAMPLE = 8
# Random cases are correlated, so the odds of failure must also triple. A rise from zero needs less evidence.
MIN_Z_SCORE, MIN_Z_SCORE_FROM_ZERO, MIN_ODDS_RATIO = 4, 3, 3
MIN_OPTION_CHECKS = 3  # the number of checks that must fail with a new option before it counts as a cause
SymptomKey = tuple[str, str]  # the class of a symptom, and the kind of error
Ratios = dict[str, float]  # by case hash; infinite for a failure without a finite ratio


def has_rate_grown(old_failures: int, old_total: int, new_failures: int, new_total: int) -> bool:
    """Returns whether the failure rate grew, by a one-sided two-proportion z-test with a minimum effect size."""
    if not (old_total and new_total):
        return False
    old_rate, new_rate = min(old_failures / old_total, 1), min(new_failures / new_total, 1)
    pooled = (old_rate * old_total + new_rate * new_total) / (old_total + new_total)
    deviation = math.sqrt(max(pooled * (1 - pooled), 0) * (1 / old_total + 1 / new_total))
    significant = new_rate - old_rate > (MIN_Z_SCORE if old_failures else MIN_Z_SCORE_FROM_ZERO) * deviation
    return significant and new_rate * (1 - old_rate) > MIN_ODDS_RATIO * old_rate * (1 - new_rate)


def _classify_symptom(symptom: str) -> str:
    """Maps `noisy` and `biased` to `wrong`, since one error can show as any of them, depending on its size."""
    return "wrong" if symptom in ("noisy", "biased") else symptom


def _get_symptom_key(group: FailureGroup) -> SymptomKey:
    return _classify_symptom(group.symptom), group.error_kind


def _merge_ratios(groups: Iterable[FailureGroup]) -> Ratios:
    ratios: Ratios = {}
    for group in groups:
        for case_id, ratio in group.shares.items():
            ratios[case_id] = max(ratios.get(case_id, 0), math.inf if ratio is None else ratio)
    return ratios


def _has_large_error(group: FailureGroup) -> bool:
    return any(ratio is None or ratio > LARGE_ERROR_RATIO for ratio in group.shares.values())


def _index_groups(report: Report, operator: str) -> dict[CheckKey, list[FailureGroup]]:
    index = defaultdict(list)
    for group in report.faults or ():
        if group.operator == operator:
            index[group.key].append(group)
    return index


def _describe_group(group: FailureGroup) -> str:
    return format_identifier(group.symptom) + (f" in {group.tensor}" if group.tensor else "")


def _list_required_features(finding: Finding) -> set[str]:
    """Returns the names of the features that `finding` requires. They are unknown unless it was shrunk."""
    return {name for name, _ in get_required_features(finding.case)} if finding.shrunk else set()


class FailureComparison:
    def __init__(self, baseline: Report, new: Report, operator: str, *, same_limits: bool) -> None:
        self.operator, self.same_limits = operator, same_limits
        self.old_findings, self.new_findings = (
            [finding for finding in report.all_findings if finding.case.operator == operator]
            for report in (baseline, new)
        )
        self.has_failure_groups = baseline.faults is not None and new.faults is not None
        self.old_index, self.new_index = _index_groups(baseline, operator), _index_groups(new, operator)
        self.old_groups = [group for groups in self.old_index.values() for group in groups]
        self.old_tensors = {group.tensor for group in self.old_groups}
        self.old_features = {feature for group in self.old_groups for feature in group.features}
        self.old_waived = any(check.cases.get("waived") for check in baseline.checks if check.operator == operator)
        self.new_options = self._find_new_options()
        self.old_maxima: dict[SymptomKey, dict[str, float]] = defaultdict(dict)  # by symptom and dtype
        for group in self.old_groups:
            maxima = self.old_maxima[_get_symptom_key(group)]
            maxima[group.dtype] = max([maxima.get(group.dtype, 0), *_merge_ratios([group]).values()])

    def _find_new_options(self) -> set[str]:
        """Returns the options that no baseline failure has, also from waived failures, which have no shrunk case."""
        check_counts = Counter(
            feature
            for groups in self.new_index.values()
            for feature in {feature for group in groups if _has_large_error(group) for feature in group.features}
            if feature.startswith(("options.", "given.")) and feature not in self.old_features
        )
        return {feature for feature, count in check_counts.items() if count >= MIN_OPTION_CHECKS}

    @property
    def has_known_failures(self) -> bool:
        return self.has_failure_groups and bool(self.old_groups)

    def can_explain(self, old: CheckResult, new: CheckResult) -> bool:
        """Returns whether a known failure may account for new failures in a check that has different cases."""
        if self.has_failure_groups:
            return self.has_known_failures  # `compare_other_cases` then decides
        failures = new.completed_count - new.cases.get("passed", 0)
        is_rare = 2 * failures < new.completed_count
        is_rare &= not has_rate_grown(0, old.completed_count, failures, new.completed_count)
        return is_rare and any(new.clause in finding.scope.clauses for finding in self.old_findings)

    def compare_same_cases(self, check: CheckResult) -> Iterator[Change]:
        old_groups = self.old_index.get(check.key, [])
        before = {(_get_symptom_key(group), group.tensor): _merge_ratios([group]) for group in old_groups}
        marginal = any(ratio <= MARGINAL_RATIO for ratios in before.values() for ratio in ratios.values())
        for group in self.new_index.get(check.key, ()):
            old, new = before.get((_get_symptom_key(group), group.tensor), {}), _merge_ratios([group])
            added = [key for key in new if key not in old and not (marginal and new[key] <= MARGINAL_RATIO)]
            if added and (check.outcome != "waived" or old_groups):
                detail = f"{_describe_group(group)}, in {len(added)} cases that did not have it"
                yield Change(True, "new failure", check.label, detail)
            grown = [(old[key], ratio) for key, ratio in new.items() if ratio > CASE_FACTOR * old.get(key, math.inf)]
            if grown and self.same_limits:
                yield self._report_growth(check, _describe_group(group), *max(grown, key=lambda pair: pair[1]))

    def compare_other_cases(self, old_check: CheckResult, check: CheckResult) -> Iterator[Change]:
        before: dict[SymptomKey, list[FailureGroup]] = defaultdict(list)
        after: dict[SymptomKey, list[FailureGroup]] = defaultdict(list)
        for index, by_symptom in ((self.old_index, before), (self.new_index, after)):
            for group in index.get(check.key, ()):
                by_symptom[_get_symptom_key(group)].append(group)
        for symptom_key, groups in after.items():
            old, new = (sorted(_merge_ratios(members).values()) for members in (before[symptom_key], groups))
            symptom = format_identifier(symptom_key[0])
            rates = f"{len(old)} of {old_check.completed_count} cases, now {len(new)} of {check.completed_count}"
            # A check with a few cases cannot reach significance.
            widespread = not old and 2 * len(new) >= check.completed_count and median_low(new) > MARGINAL_RATIO
            if symptom_key not in self.old_maxima:
                yield Change(True, "new failure", check.label, f"a new symptom, {symptom}: {rates}")
            elif widespread or has_rate_grown(len(old), old_check.completed_count, len(new), check.completed_count):
                yield Change(True, "new failure", check.label, f"{symptom}: {rates}")
            elif new_features := self._find_new_features(groups):
                yield Change(True, "new failure", check.label, f"{symptom}, now also with {', '.join(new_features)}")
            elif self.same_limits:
                maximum = self.old_maxima[symptom_key].get(check.dtype, math.inf)
                sampled = min(len(old), len(new)) >= MIN_QUARTILE_SAMPLE
                if sampled and new[len(new) // 4] > QUARTILE_FACTOR * old[3 * len(old) // 4]:
                    yield self._report_growth(check, symptom, median_low(old), median_low(new))
                elif median_low(new) > MAXIMUM_FACTOR * maximum:
                    yield self._report_growth(check, symptom, maximum, median_low(new))

    def _find_new_features(self, groups: list[FailureGroup]) -> list[str]:
        """Returns the invalid arguments, options and tensors with large errors that no baseline failure has."""
        features = {feature for group in groups for feature in group.features} - self.old_features
        tensors = {group.tensor for group in groups if _has_large_error(group)} - self.old_tensors - {""}
        misuses = {feature for feature in features if feature.startswith("misuse=")}
        return sorted(misuses | (features & self.new_options) | tensors)

    @staticmethod
    def _report_growth(check: CheckResult, subject: str, old: float, new: float) -> Change:
        now = format_limit_ratio(new) if math.isfinite(new) else "not finite"
        return Change(True, "error grew", check.label, f"{subject}: {format_limit_ratio(old)} of the limit, now {now}")

    def compare_causes(self) -> Iterator[Change]:
        """Compares the shrunk cases, which keep only the features that a failure requires."""
        if not self.old_findings or (self.old_waived and not self.has_failure_groups):
            return
        scopes = [finding.scope for finding in self.old_findings]
        symptoms = {_classify_symptom(symptom) for scope in scopes for symptom in scope.symptoms}
        pairs = [(name, value) for scope in scopes for name, values in scope.when.items() for value in values]
        pairs += [pair for finding in self.old_findings for pair in finding.case.get_features().items()]
        known_features = self.old_features | {format_feature(*pair) for pair in pairs}
        old_requirements = [_list_required_features(finding) for finding in self.old_findings]
        common = set.intersection(*old_requirements, *(set(scope.when) for scope in scopes))
        common.intersection_update(*(group.common_features for group in self.old_groups))
        for finding in self.new_findings:
            required, features = _list_required_features(finding), finding.case.get_features()
            # A case that has a known cause may need more features only to show it, as a sum does to overflow.
            if explained := [names for names in old_requirements if names and names <= features.keys()]:
                required &= set.union(*explained)
            observed = {format_feature(name, features[name]) for name in required}
            for name in required & finding.scope.when.keys():  # merged findings differ in the values of options
                if name.startswith("options."):
                    observed |= {format_feature(name, value) for value in finding.scope.when[name]}
            details = []
            if finding.shrunk and (finding.gross or finding.failures > 1):
                details += [f"with {feature}" for feature in sorted(observed - known_features)]
                details += [f"without {name}" for name in sorted(common - features.keys())]
            if not self.has_failure_groups:
                added = {_classify_symptom(symptom) for symptom in finding.scope.symptoms} - symptoms
                details += [f"as {format_identifier(symptom)}" for symptom in sorted(added)]
            if details:
                yield Change(True, "new failure", self.operator, f"now fails {', '.join(details)}: {finding.case}")
