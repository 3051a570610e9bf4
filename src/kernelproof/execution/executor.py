"""The interface between the runner and whatever executes a case."""

import math
from typing import NamedTuple, Protocol

from ..errors import parse_choice
from ..schema.case import Case
from ..schema.case_result import CaseResult, Measurement
from ..schema.report import Platform
from ..schema.restriction import Restriction
from ..schema.scenario import VALID_CALL_SCENARIO, ScenarioSpec


class ExecutionRequest(NamedTuple):
    scenario: str
    case: Case
    restrictions: tuple[Restriction, ...] | None = None  # None for those of the signature and the declaration
    cost_limit: float = math.inf  # the interpreter's work at which the case is not run
    check_strict: bool = False  # whether to compare under the strict profile too
    short_timeout: bool = False  # for shrinking a case that has timed out
    skip_launches: bool = False  # for probing, which needs no results


class ExecutorInfo(NamedTuple):
    device: str
    platform: Platform
    operators: list[str]  # those that the implementation has
    profile: str
    scenarios: dict[str, ScenarioSpec]
    restrictions: dict[str, tuple[Restriction, ...]]  # by operator

    def get_scenario(self, name: str) -> ScenarioSpec:
        return self.scenarios[parse_choice("trial", name, self.scenarios)]


class Executor(Protocol):
    @property
    def info(self) -> ExecutorInfo: ...

    def execute(self, request: ExecutionRequest) -> CaseResult: ...


def execute_case(executor: Executor, request: ExecutionRequest) -> CaseResult:
    """Executes `request`. Where its scenario accepts that the process ends, a valid call must work first."""
    accepted_exit = executor.info.get_scenario(request.scenario).accepted_exit
    if accepted_exit is None:
        return executor.execute(request)
    valid_result = executor.execute(request._replace(scenario=VALID_CALL_SCENARIO))
    if valid_result.status != "completed" or valid_result.failures:
        return valid_result
    result = executor.execute(request)
    has_crashed = any(failure.symptom == "crash" for failure in result.failures)
    if result.aborted or (has_crashed and accepted_exit == "crash"):
        return CaseResult(measurements=[Measurement("accepted", False)])
    return result
