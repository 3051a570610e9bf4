"""The JSON file of `kernelproof bench`."""

import datetime
from typing import Literal

from ..serialization import FrozenModel
from .case import Case
from .report import Platform


class Time(FrozenModel):
    """A duration in milliseconds."""

    median: float
    spread: float
    """The interquartile range of the samples."""


class Timing(FrozenModel):
    case: Case
    implementation: str
    outcome: Literal["right", "overwrites_inputs", "wrong", "unsupported", "error"]
    note: str = ""
    times: dict[str, Time] = {}
    """The device time of `forward` (no gradients), `backward` and `both`, and the `wall` time of both."""
    peak_bytes: int | None = None
    errors: dict[str, float] = {}
    """The ratio of error to typical bound, for each large 16-bit result."""


class Results(FrozenModel):
    format: Literal[1]
    suite_version: str
    started: datetime.datetime
    platform: Platform
    interpreter: bool
    repeats: int
    timings: list[Timing]
