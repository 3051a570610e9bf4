"""The result of one check instance, which a worker sends to the process that writes the report."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel

from ..errors import escape_unprintable
from ..schema.case import Case
from ..schema.case_result import CaseResult, Measurement
from ..schema.clause import Clause
from ..schema.failure_group import CheckKey
from ..schema.finding import Finding
from ..schema.report import FATAL_OUTCOMES, PREEMPTED_NOTE, CheckResult, MemoryUse, Outcome, Platform, get_worst_outcome


class Failure(BaseModel):
    """One failed measurement of one case."""

    test: str
    case: Case
    case_id: str
    clause: Clause
    measurement: Measurement  # with a message only for an exception, since no suggested waiver uses the others
    error_kind: str  # computed from the unescaped message, like `Finding.kind`
    waived: bool

    @property
    def key(self) -> CheckKey:
        return self.case.operator, self.case.dtype, self.clause


class CheckRunResult(BaseModel):
    instance: str
    operator: str
    dtype: str
    platform: Platform
    digest: str = "0"  # a hash of the requested cases
    cases: Counter[Outcome] = Counter()
    checks: dict[Clause, CheckResult] = {}
    findings: list[Finding] = []
    waived: Counter[int] = Counter()  # case counts by waiver index
    covers: set[str] = set()
    failures: list[Failure] = []
    unsupported: Counter[str] = Counter()  # case counts by message
    interpreted: bool = False
    meets_strict: bool = True
    repeatable: bool | None = None
    sampled: bool = False

    def add_case(
        self, clauses: Sequence[Clause], scenario: str, case: Case, result: CaseResult, unwaived: list[Measurement]
    ) -> None:
        """Counts `case` under the check's `clauses`, and under any other clause that `result` has a measurement for."""
        self.interpreted |= result.cost > 0
        self.meets_strict &= result.meets_strict is not False and result.repeatable is not False
        if result.repeatable is not None:
            self.repeatable = result.repeatable and self.repeatable is not False
        self.sampled |= result.sampled
        case_hash = _hash_case(scenario, case)
        self.digest = add_digests(self.digest, case_hash)
        if result.status == "unspecified":
            return
        for failure in result.failures:
            is_exception = failure.symptom == "error"
            self.failures.append(
                Failure(
                    test=self.instance,
                    case=case,
                    case_id=case_hash[:10],
                    clause=failure.clause or clauses[0],
                    measurement=replace(failure, message=escape_unprintable(failure.message) if is_exception else ""),
                    error_kind=failure.kind if is_exception else "",
                    waived=failure not in unwaived,
                )
            )
        by_clause: dict[Clause, list[Measurement]] = {clause: [] for clause in clauses}
        for measurement in result.measurements:
            by_clause.setdefault(measurement.clause or clauses[0], []).append(measurement)
        outcomes: Counter[Outcome] = Counter()
        for clause, measurements in by_clause.items():
            outcome = get_worst_outcome(Counter(_get_outcome(item, item in unwaived) for item in measurements))
            if not measurements and result.status == "unsupported":
                outcome = "unsupported"
            byte_counts = [item.memory for item in measurements if item.memory]
            check = CheckResult(
                operator=self.operator,
                dtype=self.dtype,
                clause=clause,
                outcome=outcome,
                cases={outcome: 1},
                cases_digest="0",  # the aggregator sets it
                share=max((item.share for item in measurements if item.share is not None), default=None),
                memory=[MemoryUse(case=str(case), used=used, allowed=allowed) for used, allowed in byte_counts],
                # A clause with no measurement and no note was not reached, because an earlier step failed.
                notes={} if measurements else {escape_unprintable(result.note) or PREEMPTED_NOTE: 1},
            )
            self.checks[clause] = merge_check_results(self.checks.get(clause), check)
            outcomes[outcome] += 1
        self.cases[get_worst_outcome(outcomes)] += 1
        if result.status == "unsupported":
            self.unsupported[escape_unprintable(result.note)] += 1
        elif result.status == "completed" and not case.misuse:
            self.covers |= {*case.options, *case.given}


def _get_outcome(measurement: Measurement, is_unwaived: bool) -> Outcome:
    if not measurement.failed:
        return "passed"
    return FATAL_OUTCOMES.get(measurement.symptom, "failed") if is_unwaived else "waived"


def _hash_case(scenario: str, case: Case) -> str:
    """Hashes `case` without its autotune configuration, which depends on the implementation."""
    return hashlib.sha256(f"{scenario} {case.model_dump_json(exclude={'configuration'})}".encode()).hexdigest()


def add_digests(*digests: str) -> str:
    """Combines `digests` by addition, so that the result does not depend on which worker ran which case."""
    return f"{sum(int(digest, 16) for digest in digests) % 2**64:016x}"


def merge_check_results(total: CheckResult | None, check: CheckResult) -> CheckResult:
    if total is None:
        return check
    cases = dict(Counter(total.cases) + Counter(check.cases))
    changes = {
        "outcome": get_worst_outcome(cases),
        "cases": cases,
        "share": max((ratio for ratio in (total.share, check.share) if ratio is not None), default=None),
        "memory": total.memory + check.memory,
        "notes": dict(Counter(total.notes) + Counter(check.notes)),
        "skipped_count": total.skipped_count + check.skipped_count,
        "preempted_count": total.preempted_count + check.preempted_count,
    }
    return total.model_copy(update=changes)
