"""Builds the waivers that a failing run prints. Each is limited to the failures that were observed."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import compress, product
from typing import Any

from ..schema.case import Scalar
from ..schema.failure_group import MARGINAL_RATIO, CheckKey
from ..schema.finding import Finding
from ..schema.waiver import Waiver
from .check_result import Failure
from .grouping import compute_ceiling

MAX_SPLITS = 2  # for each finding, so that the printed waivers stay readable
SPLIT_SIZES = (64, 1024, 16384)
MIN_SPLIT_GAIN = 0.5  # orders of magnitude by which a split must lower the mean ceiling
MAX_MESSAGES, MAX_MESSAGE_LENGTH = 4, 100
VARIABLE_TEXT = re.compile(r"(?:0x[0-9a-f]+|[\d\n])(?:[\s,.]*\d)*")
FailureIndex = dict[CheckKey, list[Failure]]


def _list_partitions(failures: list[Failure]) -> Iterator[list[bool]]:
    for dtype in sorted({failure.case.dtype for failure in failures}):
        yield [failure.case.dtype == dtype for failure in failures]
    for tensor in sorted({failure.measurement.tensor for failure in failures}):
        yield [failure.measurement.tensor == tensor for failure in failures]
    for axis, size in product(sorted({axis for failure in failures for axis in failure.case.sizes}), SPLIT_SIZES):
        yield [failure.case.sizes.get(axis, 0) >= size for failure in failures]


def _sum_log_ceilings(failures: list[Failure]) -> float:
    return len(failures) * math.log10(max([1.0, *(failure.measurement.share or 1 for failure in failures)]))


def _split_by_error(failures: list[Failure]) -> list[list[Failure]]:
    """Separates the dtypes, tensors or sizes whose errors differ most, so that one ceiling does not apply to all."""
    groups = [failures]
    for _ in range(MAX_SPLITS):
        best_gain, best_groups = MIN_SPLIT_GAIN * len(failures), groups
        for index, group in enumerate(groups):
            total = _sum_log_ceilings(group)
            for mask in _list_partitions(group):
                parts = [list(compress(group, mask)), list(compress(group, (not flag for flag in mask)))]
                if (gain := total - sum(map(_sum_log_ceilings, parts))) > best_gain:
                    best_gain, best_groups = gain, [*groups[:index], *parts, *groups[index + 1 :]]
        if best_groups is groups:
            break
        groups = best_groups
    return groups


def _build_message_patterns(failures: list[Failure]) -> list[str]:
    """Returns the messages with wildcards for their numbers, which are often sizes and addresses."""
    messages = {failure.measurement.message for failure in failures}
    patterns = sorted({VARIABLE_TEXT.sub("*", message)[:MAX_MESSAGE_LENGTH].strip() for message in messages})
    if len(patterns) > MAX_MESSAGES:
        first, last = patterns[0], patterns[-1]  # the list is sorted, so their common prefix is that of all
        patterns = [next(first[:end] for end in range(len(first), -1, -1) if last.startswith(first[:end])).strip()]
    return patterns if all(patterns) else []


def _build_feature_scope(failures: list[Failure]) -> dict[str, Any]:
    values: dict[str, list[Scalar]] = defaultdict(list)
    for failure in failures:
        for name, value in failure.case.get_features().items():
            values[name].append(value)
    when: dict[str, list[Scalar]] = {}
    for name, observed in sorted(values.items()):
        if len(observed) == len(failures):
            when[name] = sorted(set(observed))
        elif name.startswith("options.") and isinstance(observed[0], str):
            when[name] = [*sorted(set(observed)), False]
    return {"when": when, "other_features": sorted(values.keys() - when.keys())}


def _build_waiver(finding: Finding, failures: list[Failure], device: str) -> Waiver:
    axes = dict.fromkeys(axis for failure in failures for axis in failure.case.sizes)
    sizes = {axis: [failure.case.sizes.get(axis, 0) for failure in failures] for axis in axes}
    tensors = {failure.measurement.tensor for failure in failures}
    scope = _build_feature_scope(failures) | {
        "symptoms": sorted({failure.measurement.symptom for failure in failures}),
        "clauses": sorted({failure.clause for failure in failures}),
        "dtypes": sorted({failure.case.dtype for failure in failures}),
        "devices": [device],
        "tensors": [] if "" in tensors else sorted(tensors),
        "at_least": {axis: min(observed) for axis, observed in sizes.items() if min(observed) > 1},
        "at_most": {axis: max(observed) for axis, observed in sizes.items()},
        "messages": _build_message_patterns(failures),
    }
    if ratios := [failure.measurement.share for failure in failures if failure.measurement.share is not None]:
        ceiling = min(compute_ceiling(max(ratios)), finding.scope.ceiling or math.inf)
        floor = float(f"{min(ratios) / 4:.2g}")
        scope |= {"ceiling": ceiling if math.isfinite(ceiling) else None, "floor": floor if floor > 1 else None}
    return finding.scope.model_copy(update=scope)


def _find_matching_failures(waiver: Waiver, index: FailureIndex, device: str) -> list[Failure]:
    keys = product(waiver.operators, waiver.dtypes, waiver.clauses)
    failures = (failure for key in keys for failure in index.get(key, ()))
    return [item for item in failures if waiver.matches_failure(item.case, item.clause, item.measurement, device)]


def _limit_case_count(waiver: Waiver, index: FailureIndex, device: str) -> Waiver:
    """Sets `max_cases`, which detects new failures in passing cases that the waiver's ranges include.

    The count includes failures that other waivers match, so that it holds for any order of the waivers.
    """
    matched = _find_matching_failures(waiver, index, device)
    marginal = {failure.case_id for failure in matched if (failure.measurement.share or math.inf) < MARGINAL_RATIO}
    count = len({(failure.test, failure.case_id) for failure in matched}) + len(marginal) // 4
    return waiver.model_copy(update={"max_cases": count})


def _build_waivers(finding: Finding, index: FailureIndex, device: str, *, has_skipped_cases: bool) -> list[Waiver]:
    if has_skipped_cases and finding.symptom in ("crash", "timeout"):
        # Once the waiver applies, the skipped cases run and fail too, under clauses that were not observed.
        when = {name: [True] for name in finding.scope.when}
        return [finding.scope.model_copy(update={"clauses": [], "devices": [device], "when": when})]
    failures = [
        failure
        for failure in _find_matching_failures(finding.scope, index, device)
        if not failure.waived and failure.error_kind in ("", finding.kind)
    ]
    finite = [failure for failure in failures if failure.measurement.share is not None]
    groups = [*_split_by_error(finite), [failure for failure in failures if failure.measurement.share is None]]
    return [_limit_case_count(_build_waiver(finding, group, device), index, device) for group in groups if group]


def suggest_waivers(
    findings: list[Finding], failures: list[Failure], device: str, operators_with_skips: Collection[str]
) -> list[Finding]:
    """Returns `findings` with `suggested_waivers` set, in their consequences too."""
    index: FailureIndex = defaultdict(list)
    for failure in failures:
        index[failure.key].append(failure)

    def add_waivers(finding: Finding) -> Finding:
        has_skipped_cases = finding.case.operator in operators_with_skips
        waivers = _build_waivers(finding, index, device, has_skipped_cases=has_skipped_cases)
        consequences = [add_waivers(related) for related in finding.consequences]
        return finding.model_copy(update={"suggested_waivers": waivers, "consequences": consequences})

    return [add_waivers(finding) for finding in findings]
