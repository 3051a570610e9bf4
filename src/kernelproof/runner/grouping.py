"""Groups failures by the bug that causes them: into findings for a reader, and into failure groups for `compare`."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import escape_unprintable
from ..schema.case import Case
from ..schema.case_result import Measurement, Symptom
from ..schema.clause import Clause
from ..schema.failure_group import FailureGroup
from ..schema.failure_signature import (
    FailureSignature,
    format_feature,
    get_all_features,
    get_large_sizes,
    get_required_features,
    has_features_of,
)
from ..schema.finding import Finding
from ..schema.layouts import ALIASING, REPEATING
from ..schema.scenario import PLAIN_SCENARIO, ScenarioSpec
from ..schema.waiver import Waiver
from .check_result import Failure

NUMERICAL_KINDS = ("value", "gradient")
Scenarios = Mapping[str, ScenarioSpec]


def compute_ceiling(ratio: float) -> float:
    """Returns a waiver's ceiling for an observed `ratio`, with a margin for nondeterministic kernels."""
    return float(f"{2 * ratio + 1:.2g}")


def create_finding(
    case: Case, scenario: str, clause: Clause, failures: list[Measurement], *, shrunk: bool = False
) -> Finding:
    """Returns the finding for the `failures` of one case, which must all be of one kind."""
    worst = max(failures, key=lambda failure: math.inf if failure.share is None else failure.share)
    tensors = {failure.tensor for failure in failures}
    scope = Waiver(
        reason=f"Known fault under {worst.clause or clause}",
        operators=[case.operator],
        symptoms=sorted({failure.symptom for failure in failures}),
        clauses=sorted({failure.clause or clause for failure in failures}),
        dtypes=[case.dtype],
        tensors=[] if "" in tensors else sorted(tensors),
        when={name: [value] for name, value in case.get_features().items()},
        at_least=get_large_sizes(case),
        ceiling=None if worst.share is None else compute_ceiling(worst.share),
    )
    # A wrong output also makes the gradients wrong, but wrong gradients alone have a different cause.
    is_gradient_only = worst.kind == "value" and all(tensor.startswith("grad_") for tensor in tensors)
    return Finding(
        case=case,
        trial=scenario,
        clause=worst.clause or clause,
        symptom=worst.symptom,
        kind="gradient" if is_gradient_only else worst.kind,
        gross=worst.gross,
        shrunk=shrunk,
        message=escape_unprintable(worst.message),
        failures=1,
        scope=scope,
    )


def subsumes_finding(finding: Finding, other: Finding) -> bool:
    """Returns whether `other` fails in the same way as `finding`, on a case that has all of its features."""
    # An exception's message identifies its cause, whichever scenario raised it.
    matches_scenario = finding.trial in (PLAIN_SCENARIO, other.trial) or finding.symptom == "error"
    matches_kind = finding.kind == other.kind and (finding.gross or not other.gross)
    return matches_scenario and matches_kind and has_features_of(other.case, finding.case)


def merge_findings(finding: Finding, other: Finding, *, counted: bool = True) -> Finding:
    """Widens the scope of `finding` to include `other`, and adds the failure count of `other` if `counted`."""
    left, right = finding.scope, other.scope
    changes = {
        "symptoms": sorted({*left.symptoms, *right.symptoms}),
        "clauses": sorted({*left.clauses, *right.clauses}),
        "dtypes": sorted({*left.dtypes, *right.dtypes}),
        "tensors": sorted({*left.tensors, *right.tensors}) if left.tensors and right.tensors else [],
        "when": {name: sorted({*left.when[name], *right.when[name]}) for name in left.when if name in right.when},
        "at_least": {
            axis: min(size, right.at_least[axis]) for axis, size in left.at_least.items() if axis in right.at_least
        },
        "ceiling": left.ceiling and right.ceiling and max(left.ceiling, right.ceiling),
    }
    failure_count = finding.failures + counted * other.failures
    return finding.model_copy(update={"failures": failure_count, "scope": left.model_copy(update=changes)})


def _has_same_cause(existing: Finding, finding: Finding) -> bool:
    """Returns whether one case and one waiver can represent both findings."""
    is_subsumed = subsumes_finding(existing, finding)
    # A feature that survived shrinking is required for a numerical failure, and so indicates a separate bug.
    is_minimal = finding.shrunk and existing.kind in NUMERICAL_KINDS
    if is_subsumed and (not is_minimal or get_all_features(existing.case) == get_all_features(finding.case)):
        return True
    # A small error may need different data or sizes to exceed the limit in each case.
    return (
        FailureSignature.from_finding(existing) == FailureSignature.from_finding(finding)
        and finding.case.dtype in existing.scope.dtypes
        and (is_subsumed or not (existing.gross or finding.gross))
    )


def _is_secondary_failure(cause: Finding, finding: Finding, scenarios: Scenarios) -> bool:
    """Returns whether `cause` probably explains `finding`, which still needs its own case and waiver."""
    if cause.case.operator != finding.case.operator:
        return False
    if cause.clause == Clause.INPUTS_UNCHANGED:
        shares_memory = any(layout in (*REPEATING, *ALIASING) for layout in finding.case.layouts.values())
        reads_overwritten_input = shares_memory or scenarios[finding.trial].rereads_inputs
        return finding.kind in NUMERICAL_KINDS and reads_overwritten_input and has_features_of(finding.case, cause.case)
    if cause.trial == scenarios[finding.trial].fails_after:
        return has_features_of(finding.case, cause.case)
    if cause.symptom == finding.symptom == "accepted":  # once in eager mode and once compiled
        return cause.case.misuse == finding.case.misuse
    expected, actual = (FailureSignature.from_finding(item).remove_value_families() for item in (cause, finding))
    return expected == actual and (bool(expected.required_features) or cause.scope.dtypes == finding.scope.dtypes)


def _get_sort_key(finding: Finding) -> tuple[Any, ...]:
    """Orders the simplest findings first, since the first one of a bug represents it."""
    features = get_all_features(finding.case)
    # A bug that affects every check belongs to the most general clause, and any other to the clause that targets it.
    is_general = all(name.startswith(("options.", "given.")) for name, _ in features)
    has_best_clause = (finding.clause in (Clause.VALUES, Clause.OPTIONS)) == is_general
    complexity = (not finding.shrunk, len(features), finding.trial != PLAIN_SCENARIO, not finding.gross)
    return *complexity, not has_best_clause, math.prod(finding.case.sizes.values()), finding.clause, finding.file_name


def deduplicate_findings(findings: Iterable[Finding], scenarios: Scenarios) -> list[Finding]:
    """Returns one finding for each bug, with its secondary failures in `consequences`."""
    return _attach_secondary_failures(_merge_duplicates(sorted(findings, key=_get_sort_key)), scenarios)


def _merge_duplicates(findings: list[Finding]) -> list[Finding]:
    merged: list[Finding] = []
    candidates: dict[object, list[int]] = defaultdict(list)  # indexes in `merged`, so that not every pair is compared
    for finding in findings:
        kind_key = (finding.case.operator, finding.kind)
        feature_key = (kind_key, get_required_features(finding.case))
        indexes = candidates[feature_key if finding.shrunk and finding.kind in NUMERICAL_KINDS else kind_key]
        if (index := next((i for i in indexes if _has_same_cause(merged[i], finding)), None)) is None:
            for key in (kind_key, feature_key):
                candidates[key].append(len(merged))
            merged.append(finding)
        else:
            merged[index] = merge_findings(merged[index], finding)
    return merged


def _attach_secondary_failures(findings: list[Finding], scenarios: Scenarios) -> list[Finding]:
    explaining_scenarios = {spec.fails_after for spec in scenarios.values()}
    causes: list[Finding] = []
    consequences: dict[int, list[Finding]] = defaultdict(list)
    candidates: dict[object, list[int]] = defaultdict(list)  # indexes in `causes`
    for finding in sorted(
        findings, key=lambda item: (item.clause != Clause.INPUTS_UNCHANGED, bool(scenarios[item.trial].fails_after))
    ):
        operator, signature = finding.case.operator, FailureSignature.from_finding(finding).remove_value_families()
        indexes = heapq.merge(candidates[operator], candidates[signature])
        if (index := next((i for i in indexes if _is_secondary_failure(causes[i], finding, scenarios)), None)) is None:
            # Only these findings can explain one with a different signature.
            is_general = finding.clause == Clause.INPUTS_UNCHANGED or finding.trial in explaining_scenarios
            candidates[operator if is_general or finding.symptom == "accepted" else signature].append(len(causes))
            causes.append(finding)
        else:
            consequences[index].append(finding)
    for index, added in consequences.items():
        causes[index] = causes[index].model_copy(update={"consequences": [*causes[index].consequences, *added]})
    return sorted(causes, key=lambda finding: (finding.case.operator, finding.clause, -finding.failures))


def group_failures(failures: Iterable[Failure]) -> list[FailureGroup]:
    grouped: dict[tuple[str, str, Clause, Symptom, str, str], list[Failure]] = defaultdict(list)
    for failure in failures:
        measurement = failure.measurement
        grouped[*failure.key, measurement.symptom, measurement.tensor, failure.error_kind].append(failure)
    groups = []
    for (operator, dtype, clause, symptom, tensor, error_kind), members in sorted(grouped.items()):
        features = [failure.case.get_features() for failure in members]
        # The order is ascending, so that a case with several measurements keeps its largest ratio.
        members.sort(key=lambda failure: (failure.measurement.share is None, failure.measurement.share))
        groups.append(
            FailureGroup(
                operator=operator,
                dtype=dtype,
                clause=clause,
                symptom=symptom,
                tensor=tensor,
                error_kind=error_kind,
                shares={
                    member.case_id: member.measurement.share and float(f"{member.measurement.share:.3g}")
                    for member in members
                },
                features=sorted(
                    {format_feature(*item) for case_features in features for item in case_features.items()}
                ),
                common_features=sorted(set(features[0]).intersection(*features)),
            )
        )
    return groups
