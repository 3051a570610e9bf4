"""The models of report.json. Their docstrings are published in its JSON Schema."""

import datetime
from collections import Counter
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeInt

from ..serialization import FrozenModel
from .clause import Clause
from .failure_group import CheckKey, FailureGroup
from .finding import Finding
from .restriction import Restriction
from .waiver import Waiver

Outcome = Literal["failed", "crashed", "timed_out", "waived", "passed", "unsupported", "not_run"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILING = OUTCOMES[:3]
FATAL_OUTCOMES: dict[str, Outcome] = {"crash": "crashed", "timeout": "timed_out"}  # by symptom
# Format 1 stores these texts as keys of `CheckResult.notes`, so they must not change.
PREEMPTED_NOTE = "another fault came first"
SKIP_REASONS = {"crashed": "every case like it has crashed", "timed_out": "every case like it has timed out"}


def get_worst_outcome(cases: dict[Outcome, int]) -> Outcome:
    return next((outcome for outcome in OUTCOMES if cases.get(outcome)), "not_run")


class Platform(FrozenModel):
    device: str
    device_name: str
    device_count: int
    device_bytes: int
    driver: str | None
    system: str
    versions: dict[str, str]
    tf32: dict[str, str]
    """The TF32 settings in force after the implementation was imported."""


class MemoryUse(FrozenModel):
    case: str
    used: NonNegativeInt
    allowed: int


def _migrate_notes(*notes: str) -> Any:
    """Declares a field that format 1 does not store. Its default is the total count of `notes` in the stored notes."""
    return Field(
        default_factory=lambda fields: sum(fields.get("notes", {}).get(note, 0) for note in notes), exclude=True
    )


class CheckResult(FrozenModel):
    """The result of one clause for one operator and dtype."""

    operator: str
    dtype: str
    clause: Clause
    outcome: Outcome
    """The first outcome, in the order of this list, that any case had."""
    cases: dict[Outcome, NonNegativeInt]
    cases_digest: str
    """A hash of the cases that were requested, independent of their results."""
    share: float | None = None
    """The largest finite ratio of error to limit among the cases."""
    memory: list[MemoryUse] = []
    notes: dict[str, NonNegativeInt] = {}
    """The number of unsupported or not run cases for each reason."""
    skipped_count: NonNegativeInt = _migrate_notes(*SKIP_REASONS.values())
    """The number of cases that the circuit breaker skipped after repeated crashes or timeouts."""
    preempted_count: NonNegativeInt = _migrate_notes(PREEMPTED_NOTE)
    """The number of cases that did not reach this clause, because they failed under another one first."""

    @property
    def key(self) -> CheckKey:
        return self.operator, self.dtype, self.clause

    @property
    def label(self) -> str:
        return f"{self.operator} {self.dtype} {self.clause}"

    @property
    def completed_count(self) -> int:
        return sum(count for outcome, count in self.cases.items() if outcome not in ("unsupported", "not_run"))


class Verdict(FrozenModel):
    operator: str
    verdict: Literal["conforms", "conforms_with_waivers", "incomplete", "fails"]
    reasons: list[str]
    """The reasons why the operator fails or is incomplete."""
    cases: dict[str, dict[Outcome, NonNegativeInt]]
    """The number of cases by dtype and outcome. Each case is counted once."""
    covers: dict[str, list[str]]
    """The options and optional tensors of the completed cases, by dtype."""
    unsupported: list[str]
    """The messages with which the implementation declined cases at run time."""
    unsupported_counts: dict[str, NonNegativeInt] = {}
    """The number of cases for each of the most frequent messages. Those that differ only in numbers count as one."""
    restrictions: list[Restriction] = []
    """The features that the implementation does not support. No case was generated with them."""
    excluded_clauses: list[Clause] = []
    """The clauses that have no case within the restrictions."""
    meets_strict: bool | None
    """Whether the values met the strict profile. Null if no values were compared."""
    repeatable: bool | None
    sampled: bool
    """Whether large cases were compared on a sample of rows only, since the device has no float64."""


class WaiverUse(FrozenModel):
    waiver: Waiver
    bundled: bool
    """Whether the waiver comes with the adapter."""
    expired: bool
    cases: NonNegativeInt
    line: int | None = None
    """The line number of the waiver's header in the file given to --waivers."""

    @property
    def exceeded(self) -> bool:
        return self.waiver.max_cases is not None and self.cases > self.waiver.max_cases


class Report(FrozenModel):
    format: Literal[1]
    suite_version: str
    started: datetime.datetime
    seconds: float
    finished: bool
    """Whether the run completed. It is false during the run and after an interruption."""
    implementation: str
    platforms: Annotated[list[Platform], Field(min_length=1)]
    """The distinct platforms of the hosts that ran cases."""
    interpreter: bool
    """Whether Triton's interpreter ran any kernel."""
    level: str
    profile: str
    seed: int
    tolerances_sha256: str
    """The hash of the file given to --tolerances, or else of the default file."""
    stock_tolerances: bool
    waivers_sha256: str | None
    cases_digest: str
    """A hash of all the cases. It depends on the level, the seed, the selection and the restrictions."""
    verdicts: list[Verdict]
    checks: list[CheckResult]
    findings: list[Finding]
    waivers: list[WaiverUse]
    errors: list[str]
    """The errors of the suite itself, including lost workers."""
    tests: dict[str, bool] | None = None
    """Whether each test of the selected operators, dtypes and level ran. Null in reports of release 0.1.0."""
    limits: dict[str, float | str] | None = None
    """The tolerances and budgets in force for the profile, operators and dtypes. Null in reports of release 0.1.0."""
    faults: list[FailureGroup] | None = None
    """Every failure, waived or not, for `compare`. Null in reports of release 0.1.0."""

    @property
    def failed(self) -> bool:
        expired = any(use.expired for use in self.waivers)
        return expired or bool(self.errors) or any(verdict.verdict == "fails" for verdict in self.verdicts)

    @property
    def all_findings(self) -> list[Finding]:
        return [finding for cause in self.findings for finding in cause.self_and_related]

    @property
    def cases(self) -> Counter[Outcome]:
        return sum((Counter(cases) for verdict in self.verdicts for cases in verdict.cases.values()), Counter())
