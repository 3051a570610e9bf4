"""A finding groups the failures that have one cause, and is represented by the smallest of their cases."""

import hashlib
from typing import Annotated, Literal

from pydantic import BeforeValidator, PositiveInt

from ..serialization import FrozenModel
from .case import Case, normalize_names
from .case_result import Symptom
from .clause import Clause
from .waiver import Waiver

UNNAMED_FUNCTION = "<function>"  # the name of a lambda or a local function, which cannot be imported


class SavedCase(FrozenModel):
    """A file in cases/."""

    format: Literal[1]
    case: Case
    trial: Annotated[str, BeforeValidator(normalize_names)]
    clause: Clause
    profile: Annotated[str, BeforeValidator(normalize_names)]
    found_with: str
    """The implementation's name. It is informational: a replay imports only what --impl names."""
    message: str


class Finding(FrozenModel):
    case: Case
    trial: str
    clause: Clause
    symptom: Symptom
    kind: str
    """Failures of different kinds are never merged."""
    gross: bool
    """Whether the error is too large to be explained by precision."""
    shrunk: bool
    message: str
    failures: PositiveInt
    scope: Waiver
    """One waiver that matches all of the finding's failures. It may match many others."""
    suggested_waivers: list[Waiver] = []
    """The waivers that a run prints, which are limited to the observed failures."""
    consequences: list["Finding"] = []
    """The secondary failures that probably have the same cause. Each keeps its own case and waiver."""

    @property
    def self_and_related(self) -> list["Finding"]:
        return [self, *self.consequences]

    @property
    def file_name(self) -> str:
        digest = hashlib.sha256(f"{self.case.model_dump_json()} {self.trial} {self.kind}".encode()).hexdigest()
        return f"{self.case.operator}-{digest[:12]}.json"
