"""Turns failures into findings, and reduces a finding to its smallest failing case."""

from collections.abc import Callable

from ..execution.executor import ExecutionRequest, ExecutorInfo
from ..generation.relevance import choose_clause, keeps_subject
from ..generation.shrinking import shrink_case
from ..schema.case import Case
from ..schema.case_result import Measurement
from ..schema.clause import Clause
from ..schema.finding import Finding
from ..schema.scenario import PLAIN_SCENARIO
from .checks import CheckInstance
from .grouping import create_finding

FATAL_SHRINK_ATTEMPTS = {"timeout": 8, "crash": 25}  # each costs a timeout or a new process
SHRINK_ELEMENT_BUDGET = 2**26  # over all attempts, since a very large case takes seconds
SCENARIO_SYMPTOMS = ("accepted", "over_budget", "unfused")  # a plain call cannot have these


def create_findings(request: ExecutionRequest, clause: Clause, failures: list[Measurement]) -> list[Finding]:
    """Returns one finding for each kind among `failures`."""
    failures_by_kind: dict[str, list[Measurement]] = {}
    for failure in failures:
        failures_by_kind.setdefault(failure.kind, []).append(failure)
    return [create_finding(request.case, request.scenario, clause, group) for group in failures_by_kind.values()]


def minimize_finding(
    finding: Finding,
    instance: CheckInstance,
    info: ExecutorInfo,
    find_failures: Callable[[ExecutionRequest], list[Measurement]],
) -> Finding:
    """Returns the finding of the simplest scenario and case that still fail in the same way."""
    domain, clause = instance.context.domain, instance.check.clauses[0]
    smallest, element_budget = finding, SHRINK_ELEMENT_BUDGET

    def try_case(case: Case, scenario: str | None = None) -> bool:
        nonlocal smallest, element_budget
        element_count = domain.operator.get_max_element_count(case)
        if element_count > element_budget or not domain.contains_case(case):
            return False
        element_budget -= element_count
        request = instance.create_request(scenario or smallest.trial, case)
        request = request._replace(short_timeout=finding.symptom == "timeout")
        for candidate in create_findings(request, clause, find_failures(request)):
            if candidate.kind == finding.kind and (candidate.gross or not finding.gross):
                smallest = candidate
                return True
        return False

    if finding.trial != PLAIN_SCENARIO and finding.symptom not in SCENARIO_SYMPTOMS:
        try_case(finding.case.replace_fields(misuse=None), PLAIN_SCENARIO)
    spec = info.get_scenario(smallest.trial)
    if spec.shrink_attempts:
        attempts = FATAL_SHRINK_ATTEMPTS.get(finding.symptom, spec.shrink_attempts)
        shrink_case(smallest.case, domain.operator, try_case, attempts)

    changes: dict[str, object] = {"shrunk": spec.shrink_attempts > 0}
    keeps_scenario = smallest.trial == finding.trial or clause.marker == "accuracy"
    keeps_clause = keeps_scenario and keeps_subject(domain.operator, clause, finding.case, smallest.case)
    if smallest.clause == clause and spec.is_single_call and not keeps_clause:
        # Without a backward pass every input is frozen, which is unrelated to the failure.
        case = smallest.case.replace_fields(frozen=()) if domain.get_names("backward") else smallest.case
        changes["clause"] = choose_clause(domain.operator, case)
    return smallest.model_copy(update=changes)
