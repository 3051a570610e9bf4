"""The run loop: executes the cases of a check, applies the waivers, and shrinks each new kind of failure."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import NamedTuple

from ..execution.executor import ExecutionRequest, Executor, execute_case
from ..schema.case import Case
from ..schema.case_result import CaseResult, Measurement
from ..schema.clause import Clause
from ..schema.finding import Finding
from ..schema.report import FATAL_OUTCOMES, SKIP_REASONS
from ..settings import Settings
from .check_result import CheckRunResult
from .checks import CheckInstance
from .circuit_breaker import CircuitBreaker
from .grouping import merge_findings, subsumes_finding
from .minimization import create_findings, minimize_finding

MAX_SHRINKS_PER_CHECK = 5
SAMPLED_CONFIGURATION_COUNT = 3  # the autotune configurations that a case gets after the first, below acceptance


class Execution(NamedTuple):
    request: ExecutionRequest
    result: CaseResult
    waiver_indices: dict[Measurement, int | None]  # for each failure, the first waiver that matches it
    is_searched: bool = False  # whether the results of earlier cases determined the case

    @property
    def unwaived_failures(self) -> list[Measurement]:
        return [failure for failure, index in self.waiver_indices.items() if index is None]

    @property
    def max_error_ratio(self) -> float:
        return max((measurement.share or 0 for measurement in self.result.measurements), default=0)

    @property
    def severity(self) -> tuple[bool, bool, float]:
        return bool(self.unwaived_failures), bool(self.waiver_indices), self.max_error_ratio


class CheckRunner:
    def __init__(self, executor: Executor, settings: Settings) -> None:
        self.executor, self.settings, self.info = executor, settings, executor.info
        self._non_strict_operators: set[str] = set()  # these have failed strict once, so it is not checked again
        self._circuit_breaker = CircuitBreaker()

    def run_check(self, instance: CheckInstance) -> CheckRunResult:
        context, clauses = instance.context, instance.check.clauses
        run_result = CheckRunResult(
            instance=instance.name, operator=context.operator.name, dtype=context.dtype, platform=self.info.platform
        )
        for execution in self.iterate_executions(instance):
            add_execution = self._add_searched_execution if execution.is_searched else self._add_execution
            add_execution(run_result, clauses, execution)
            for finding in create_findings(execution.request, clauses[0], execution.unwaived_failures):
                self._add_finding(finding, run_result.findings, instance)
        return run_result

    def iterate_executions(self, instance: CheckInstance) -> Iterator[Execution]:
        """Yields one execution for each request of `instance`, and then for each case of its search."""
        for request in instance.generate_requests():
            yield self._execute_configurations(instance, request)
        if instance.check.max_search_cases:
            yield from self._search_largest_error(instance)

    def _search_largest_error(self, instance: CheckInstance) -> list[Execution]:
        """Maximizes the ratio of error to limit, and stops at the first failure that no waiver matches."""
        from .search import maximize_score  # only a search needs Hypothesis

        executions = []

        def score_case(case: Case) -> float | None:
            request = instance.create_request(instance.check.scenarios[0], case)
            execution = self._execute_configurations(instance, request)
            executions.append(execution._replace(is_searched=True))
            if execution.unwaived_failures:
                return None
            # A waived failure would attract the search to a known fault.
            return 0.0 if execution.waiver_indices else execution.max_error_ratio

        maximize_score(instance.context, instance.check.max_search_cases, score_case)
        return executions

    def _execute_configurations(self, instance: CheckInstance, request: ExecutionRequest) -> Execution:
        """Executes `request`, and returns its worst result over the autotune configurations."""
        operator, clause = instance.context.operator.name, instance.check.clauses[0]
        request = request._replace(check_strict=operator not in self._non_strict_operators)
        executions = [self._execute_or_skip(request, clause)]
        for index in self._choose_configurations(instance, executions[0]):
            if executions[-1].unwaived_failures:
                break
            case = request.case.replace_fields(configuration=index)
            executions.append(self._execute_or_skip(request._replace(case=case), clause))
        worst = max(executions, key=lambda execution: execution.severity) if executions[1:] else executions[0]
        if any(execution.result.meets_strict is False for execution in executions):
            self._non_strict_operators.add(operator)
            worst = worst._replace(result=replace(worst.result, meets_strict=False))
        return worst

    def _choose_configurations(self, instance: CheckInstance, first: Execution) -> list[int]:
        """Returns the indices of the autotune configurations that a request runs with after the first."""
        if not self.info.get_scenario(first.request.scenario).is_single_call:
            return []
        indices = list(range(1, first.result.configuration_count))
        runs_all = instance.check.all_configurations or instance.context.level == "acceptance"
        if runs_all or len(indices) <= SAMPLED_CONFIGURATION_COUNT:
            return indices
        return sorted(Random(first.request.case.seed).sample(indices, SAMPLED_CONFIGURATION_COUNT))

    def _execute_or_skip(self, request: ExecutionRequest, clause: Clause) -> Execution:
        """Executes `request`, unless similar cases have reached the crash limit."""
        if symptom := self._circuit_breaker.predict_failure(request.scenario, request.case):
            return Execution(request, CaseResult("not_run", note=SKIP_REASONS[FATAL_OUTCOMES[symptom]]), {})
        execution = self._execute_request(request, clause)
        if execution.result.status == "completed":
            is_fatal = any(failure.symptom in FATAL_OUTCOMES for failure in execution.waiver_indices)
            self._circuit_breaker.record_result(request.scenario, request.case, is_fatal=is_fatal)
        return execution

    def _execute_request(self, request: ExecutionRequest, clause: Clause) -> Execution:
        result = execute_case(self.executor, request)
        indices = {failure: self._find_waiver_index(request.case, clause, failure) for failure in result.failures}
        return Execution(request, result, indices)

    def _find_waiver_index(self, case: Case, clause: Clause, failure: Measurement) -> int | None:
        for index, waiver in enumerate(self.settings.waivers):
            if waiver.matches_failure(case, failure.clause or clause, failure, self.info.platform.device):
                return index
        return None

    def _add_execution(self, run_result: CheckRunResult, clauses: tuple[Clause, ...], execution: Execution) -> None:
        request = execution.request
        run_result.waived.update({index for index in execution.waiver_indices.values() if index is not None})
        run_result.add_case(clauses, request.scenario, request.case, execution.result, execution.unwaived_failures)

    def _add_searched_execution(
        self, run_result: CheckRunResult, clauses: tuple[Clause, ...], execution: Execution
    ) -> None:
        """Counts `execution` in the verdict only.

        `compare` assumes that runs with one seed have the same cases, but any change in an error redirects a search.
        So a searched case is excluded from digests, clause results, failure groups, covered options and `max_cases`.
        """
        if execution.result.status != "completed":
            return
        case_result = CheckRunResult(**run_result.model_dump(include={"instance", "operator", "dtype", "platform"}))
        self._add_execution(case_result, clauses, execution)
        run_result.cases.update(case_result.cases)
        run_result.waived.update(i for i in case_result.waived if self.settings.waivers[i].max_cases is None)
        run_result.meets_strict &= case_result.meets_strict
        run_result.sampled |= case_result.sampled

    def _add_finding(self, finding: Finding, findings: list[Finding], instance: CheckInstance) -> None:
        """Merges `finding` into one of `findings` that subsumes it, or else appends it, shrunk within the budget."""
        for index, existing in enumerate(findings):
            if subsumes_finding(existing, finding):
                findings[index] = merge_findings(existing, finding)
                return
        is_fatal = finding.symptom in FATAL_OUTCOMES
        smallest = self._circuit_breaker.find_cause(finding) if is_fatal else None
        if smallest is None and len(findings) >= MAX_SHRINKS_PER_CHECK:
            for index, existing in enumerate(findings):
                if existing.kind == finding.kind and not existing.shrunk:
                    findings[index] = merge_findings(existing, finding)
                    return
            findings.append(finding)
            return
        if smallest is None:
            clause = instance.check.clauses[0]
            smallest = minimize_finding(
                finding, instance, self.info, lambda request: self._execute_request(request, clause).unwaived_failures
            )
            if is_fatal:
                self._circuit_breaker.add_cause(smallest)
        findings.append(merge_findings(smallest, finding, counted=False))
