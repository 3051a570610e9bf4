"""The result of running one case on an implementation."""

import re
from dataclasses import dataclass, field
from typing import Literal

from .clause import Clause

Symptom = Literal[
    "wrong",  # an element is outside its bound
    "not_finite",  # an element is NaN or infinite, and should not be
    "noisy",  # the errors are larger than independent roundings make them
    "biased",
    "malformed",  # a result is missing, or has the wrong shape, dtype or device
    "overwritten",
    "unrepeatable",
    "accepted",  # an invalid argument was not rejected
    "error",  # a valid call raised
    "over_budget",
    "unfused",
    "crash",
    "timeout",
]
LARGE_ERROR_RATIO = 20  # an error of this multiple of the limit cannot be explained by rounding


@dataclass(frozen=True)
class Measurement:
    symptom: Symptom  # the type of the failure, if `failed` is set
    failed: bool
    tensor: str = ""
    message: str = ""
    share: float | None = None  # the ratio of the measured value to its limit, if there is a limit
    clause: Clause | None = None  # None means the clause of the check
    memory: tuple[int, int] | None = None  # bytes used and allowed
    corrupts_heap: bool = False  # the write may have passed the guard bands, and would damage later cases

    @property
    def gross(self) -> bool:
        return self.share is None or self.share > LARGE_ERROR_RATIO

    @property
    def kind(self) -> str:
        """The failure signature. Failures with different signatures have different causes."""
        if self.symptom in ("wrong", "not_finite", "noisy"):
            return "value"
        if self.symptom == "error":
            return re.sub(r"[^A-Za-z]", "", self.message.partition("\n")[0])[:40]
        if self.symptom == "over_budget" and self.clause != Clause.LEAK:
            return self.symptom
        return f"{self.symptom} {int(self.clause or 0)}"


def make_failure(symptom: Symptom, message: str, tensor: str = "", clause: Clause | None = None) -> Measurement:
    return Measurement(symptom, True, tensor, message, clause=clause)


@dataclass
class CaseResult:
    status: Literal["completed", "unsupported", "not_run", "unspecified"] = "completed"
    measurements: list[Measurement] = field(default_factory=list)
    note: str = ""  # the reason for any status other than "completed"
    cost: float = 0.0  # the value of the interpreter's cost counter
    meets_strict: bool | None = None  # None if the strict profile was not checked
    repeatable: bool | None = None  # None unless the scenario repeats a call
    sampled: bool = False  # only numpy's sample of rows was compared
    out_of_memory: bool = False  # other workers may be the cause, so the case is retried alone
    aborted: bool = False  # the process ended itself, as PyTorch does on a failed assertion
    requires_restart: bool = False  # the process can run no more cases
    configuration_count: int = 0  # the largest number of autotune configurations of a launched kernel

    @property
    def failures(self) -> list[Measurement]:
        return [measurement for measurement in self.measurements if measurement.failed]
