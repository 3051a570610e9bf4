"""A check is a generator of cases. It has one instance, which is one pytest test, for each operator and dtype."""

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Literal, NamedTuple

from ..execution.executor import ExecutionRequest
from ..generation.context import GenerationContext
from ..generation.domain import Domain
from ..generation.relevance import keeps_subject
from ..schema.case import Case
from ..schema.clause import Clause
from ..schema.report import Platform
from ..schema.restriction import Restriction
from ..settings import LEVELS, Settings

Cases = Iterator[Case]
CaseGenerator = Callable[[GenerationContext], Iterable[Case]]
Restrictions = Mapping[str, tuple[Restriction, ...]]  # by operator
UNRESTRICTED: Restrictions = {}
# The interpreter's work, in the units of its cost counter, at which a case is not run.
COST_LIMITS = {"smoke": 200, "ci": 400, "acceptance": 4000}
HIGH_COST_FACTOR = 10


class EmptyCheckError(RuntimeError):
    """A check applies to an operator but generates no case, so that it would pass without running."""


@dataclass(frozen=True)
class Check:
    generate: CaseGenerator
    clauses: tuple[Clause, ...]
    scenarios: tuple[str, ...]
    min_level: str
    applies: Callable[[GenerationContext], object] | None
    requires: tuple[Literal["backward", "transforms"], ...]
    high_interpreter_cost: bool
    high_memory: bool
    all_configurations: bool
    shards: Callable[[GenerationContext], int] | None
    max_search_cases: int = 0

    def applies_to(self, context: GenerationContext) -> bool:
        reaches_level = LEVELS.index(context.level) >= LEVELS.index(self.min_level)
        return reaches_level and (self.applies is None or bool(self.applies(context)))

    def generate_supported_cases(self, context: GenerationContext) -> Cases:
        """Yields the nearest supported case for each generated one, unless that no longer exercises the clause."""
        if not self.applies_to(context) or ("transforms" in self.requires and context.domain.get_names("transforms")):
            return
        for case in map(context.operator.normalize_case, self.generate(context)):
            fitted = context.domain.fit_case(case)
            if fitted is case or (fitted and self._is_relevant(context, case, fitted)):
                yield fitted
                if not self.high_memory and not self.shards and context.is_forward_only(case, fitted):
                    yield from context.make_unreduced_variants(fitted)

    def _is_relevant(self, context: GenerationContext, case: Case, fitted: Case) -> bool:
        has_gradient = "backward" not in self.requires or bool(context.operator.get_inputs_requiring_grad(fitted))
        return has_gradient and keeps_subject(context.operator, self.clauses[0], case, fitted)

    def collect_instances(
        self, settings: Settings, platform: Platform, restrictions: Restrictions = UNRESTRICTED
    ) -> Iterator["CheckInstance"]:
        for operator in settings.operators:
            contexts = list(filter(self.applies_to, _make_contexts(operator, settings, platform, restrictions)))
            instances = [
                CheckInstance(self, replace(context, shard=shard))
                for context in contexts
                for shard in range(self._count_instances(context))
            ]
            if (
                contexts
                and not instances
                and not self.shards
                and not any(any(self.generate(context)) for context in contexts)
            ):
                raise EmptyCheckError(f"{self.generate.__name__} applies to {operator} but generates no case")
            yield from instances

    def _count_instances(self, context: GenerationContext) -> int:
        return self.shards(context) if self.shards else any(self.generate_supported_cases(context))


class CheckInstance(NamedTuple):
    check: Check
    context: GenerationContext

    @property
    def name(self) -> str:
        shard = f"-{self.context.shard}" if self.context.shard else ""
        return f"{self.check.generate.__name__}[{self.context.operator.name}-{self.context.dtype}{shard}]"

    def generate_requests(self) -> list[ExecutionRequest]:
        cases = {
            repr(case): case
            for case in map(self.context.derive_seed, self.check.generate_supported_cases(self.context))
        }
        return [self.create_request(scenario, case) for case in cases.values() for scenario in self.check.scenarios]

    def create_request(self, scenario: str, case: Case) -> ExecutionRequest:
        cost_limit = COST_LIMITS[self.context.level] * (HIGH_COST_FACTOR if self.check.high_interpreter_cost else 1)
        return ExecutionRequest(scenario, case, self.context.domain.restrictions, cost_limit)


def check(
    *clauses: Clause,
    scenarios: tuple[str, ...] = ("values",),
    min_level: str = "smoke",
    applies: Callable[[GenerationContext], object] | None = None,
    requires: tuple[Literal["backward", "transforms"], ...] = (),
    high_interpreter_cost: bool = False,
    high_memory: bool = False,
    all_configurations: bool = False,
    shards: Callable[[GenerationContext], int] | None = None,
    max_search_cases: int = 0,
) -> Callable[[CaseGenerator], Check]:
    """Returns a decorator that makes a check of a generator.

    Args:
        min_level: the lowest level that runs the check.
        applies: whether the check applies to a context. If it does, it must generate a case.
        requires: the capabilities without which the check is omitted.
        high_interpreter_cost: the cases are large on purpose, so the interpreter's cost limit is higher.
        high_memory: the cases need so much device memory that they run one at a time.
        all_configurations: each case runs with every autotune configuration, and not with a sample.
        shards: the number of pytest tests for a context, if it is not one.
        max_search_cases: the number of cases that a search for the largest error executes after the generated ones.
    """
    return lambda generate: Check(
        generate,
        clauses,
        scenarios,
        min_level,
        applies,
        requires,
        high_interpreter_cost,
        high_memory,
        all_configurations,
        shards,
        max_search_cases,
    )


def _make_contexts(
    name: str, settings: Settings, platform: Platform, restrictions: Restrictions
) -> list[GenerationContext]:
    domain = Domain(settings.registry[name], restrictions.get(name, ()))
    dtypes = tuple(dtype for dtype in settings.dtypes if dtype not in domain.get_names("dtype"))
    return [
        GenerationContext(domain, dtype, dtypes, settings.level, settings.seed, platform.device, platform.device_count)
        for dtype in dtypes
    ]


def _load_checks() -> list[Check]:
    suites = import_module("kernelproof.suites")
    modules = (import_module(f"{suites.__name__}.{module.name}") for module in pkgutil.iter_modules(suites.__path__))
    return [value for module in modules for value in vars(module).values() if isinstance(value, Check)]


def collect_check_instances(
    settings: Settings, platform: Platform, restrictions: Restrictions = UNRESTRICTED
) -> list[CheckInstance]:
    return [
        instance for check in _load_checks() for instance in check.collect_instances(settings, platform, restrictions)
    ]


@cache
def count_excluded_cases(context: GenerationContext) -> int:
    """Returns how many fewer fixed cases `context` has than it would without restrictions."""
    if not context.domain.restrictions:
        return 0
    checks = [check for check in _load_checks() if not check.shards]
    unrestricted = replace(context, domain=Domain(context.operator))
    return sum(
        len(CheckInstance(check, unrestricted).generate_requests())
        - len(CheckInstance(check, context).generate_requests())
        for check in checks
    )


def find_excluded_clauses(
    operator: str, settings: Settings, platform: Platform, instances: list[CheckInstance]
) -> list[Clause]:
    """Returns the clauses that `operator` has a check for, but that none of `instances` covers."""
    unrestricted = collect_check_instances(settings.model_copy(update={"operators": [operator]}), platform)
    included = {
        clause
        for instance in instances
        if instance.context.operator.name == operator
        for clause in instance.check.clauses
    }
    return sorted({clause for instance in unrestricted for clause in instance.check.clauses} - included)
