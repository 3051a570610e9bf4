"""The compact form in which a report stores every failure, for `compare`."""

from ..serialization import FrozenModel
from .case_result import Symptom
from .clause import Clause

MARGINAL_RATIO = 2  # a nondeterministic kernel may pass or fail a case whose error is below this many limits
CheckKey = tuple[str, str, Clause]


class FailureGroup(FrozenModel):
    """The failures of one check, waived or not, that have one symptom in one tensor."""

    operator: str
    dtype: str
    clause: Clause
    symptom: Symptom
    tensor: str
    error_kind: str
    """For the symptom `error`, the first letters of the message."""
    shares: dict[str, float | None]
    """The ratio of error to limit, by the hash of each failing case. Null if the ratio is not finite."""
    features: list[str]
    """The features that any of these cases has."""
    common_features: list[str]
    """The names of the features that all of these cases have."""

    @property
    def key(self) -> CheckKey:
        return self.operator, self.dtype, self.clause
