"""A waiver describes known failures, which are reported but do not fail a run."""

import datetime
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from .. import serialization
from ..errors import escape_unprintable, parse_choice
from ..serialization import FrozenModel
from .case import Case, Dtype, Scalar
from .case_result import Measurement, Symptom
from .clause import Clause


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, (list, tuple)) else [value]


def _flatten_keys(table: Any) -> Any:
    """Restores dotted feature names, since TOML reads `data.input = ...` as a nested table."""
    return serialization.flatten_table(table) if isinstance(table, dict) else table


OneOrMany = BeforeValidator(_wrap_in_list)
LowercaseName = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
SymptomName = Annotated[Symptom, BeforeValidator(lambda name: parse_choice("symptom", name, get_args(Symptom)))]
FeatureValue = Annotated[
    Scalar, BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
]


class Waiver(FrozenModel):
    """A failure is waived if it matches every field that is set."""

    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    operators: Annotated[list[LowercaseName], OneOrMany, Field(min_length=1)]
    symptoms: Annotated[list[SymptomName], OneOrMany] = []
    """An empty list matches every symptom except a crash or a timeout."""
    clauses: Annotated[list[Clause], OneOrMany] = []
    dtypes: Annotated[list[Dtype], OneOrMany] = []
    devices: Annotated[list[LowercaseName], OneOrMany] = []
    tensors: Annotated[list[LowercaseName], OneOrMany] = []
    when: Annotated[dict[str, Annotated[list[FeatureValue], OneOrMany]], BeforeValidator(_flatten_keys)] = {}
    """The case must have each feature with one of its values. `true` matches any value, and `false` none."""
    other_features: Annotated[list[LowercaseName], OneOrMany] | None = None
    """The only features that the case may have besides those in `when`. Null allows any."""
    at_least: dict[str, PositiveInt] = {}
    at_most: dict[str, NonNegativeInt] = {}
    messages: Annotated[list[Annotated[str, StringConstraints(min_length=1)]], OneOrMany] = []
    """The failure's message must contain one of these patterns. `*` matches any text."""
    floor: Annotated[float, Field(gt=0)] | None = None
    """The smallest error that is waived, as a multiple of the limit."""
    ceiling: Annotated[float, Field(gt=1)] | None = None
    """The largest error that is waived, as a multiple of the limit. A NaN is above any ceiling."""
    max_cases: PositiveInt | None = None
    """The run fails if the waiver covers more cases than this."""
    expires: datetime.date | None = None

    @model_validator(mode="after")
    def _check_scope(self) -> Self:
        if not self.symptoms and not self.clauses:
            raise ValueError("a waiver must name its symptoms or its clauses")
        for axis, size in self.at_most.items():
            if size < self.at_least.get(axis, 0):
                raise ValueError(f"at_most.{axis} = {size} is below at_least.{axis} = {self.at_least[axis]}")
        if self.floor and self.ceiling and self.floor > self.ceiling:
            raise ValueError(f"floor = {self.floor:g} is above ceiling = {self.ceiling:g}")
        return self

    @property
    def expired(self) -> bool:
        return self.expires is not None and self.expires < datetime.date.today()

    def matches_failure(self, case: Case, clause: Clause, measurement: Measurement, device: str) -> bool:
        features = case.get_features()
        filters: list[tuple[list[Any], Any]] = [
            (self.operators, case.operator),
            (self.symptoms, measurement.symptom),
            (self.clauses, clause),
            (self.dtypes, case.dtype),
            (self.devices, device),
            (self.tensors, measurement.tensor),
        ]
        return (
            all(not allowed or value in allowed for allowed, value in filters)
            and (bool(self.symptoms) or measurement.symptom not in ("crash", "timeout"))
            and all(_matches_feature(features.get(name), values) for name, values in self.when.items())
            and all(case.sizes.get(axis, 0) >= size for axis, size in self.at_least.items())
            and all(case.sizes.get(axis, 0) <= size for axis, size in self.at_most.items())
            and (self.other_features is None or features.keys() <= {*self.when, *self.other_features})
            and (not self.messages or any(_contains_pattern(measurement.message, pattern) for pattern in self.messages))
            and (self.floor is None or measurement.share is None or measurement.share >= self.floor)
            and (self.ceiling is None or (measurement.share is not None and measurement.share <= self.ceiling))
            and not self.expired
        )


def _matches_feature(feature: Scalar | None, values: list[Scalar]) -> bool:
    return any((feature is not None) is value if isinstance(value, bool) else feature == value for value in values)


def _contains_pattern(message: str, pattern: str) -> bool:
    remainder = escape_unprintable(message)
    for part in filter(None, pattern.split("*")):
        _, found, remainder = remainder.partition(part)
        if not found:
            return False
    return True


class WaiverFile(FrozenModel):
    format: Literal[1] = 1
    waiver: Annotated[list[Waiver], OneOrMany] = []


def load_waivers(path: Path) -> list[Waiver]:
    return serialization.load_model(WaiverFile, path, toml=True).waiver


def find_waiver_lines(path: Path, waiver_count: int) -> list[int | None]:
    """Returns the line number of each waiver's header, which tomllib does not report. Inline tables have none."""
    lines = path.read_text(encoding="utf-8-sig").split("\n") if path.is_file() else []
    header = re.compile(r"""\s*\[\[\s*["']?waiver["']?\s*\]\]""", re.IGNORECASE)
    numbers: list[int | None] = [number for number, line in enumerate(lines, 1) if header.match(line)]
    return numbers if len(numbers) == waiver_count else [None] * waiver_count
