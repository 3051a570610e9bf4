"""The properties by which failures are attributed to the same bug, within a run and between two runs."""

from typing import NamedTuple, Self

from .case import Case, Scalar
from .finding import Finding
from .layouts import LARGE_OFFSET_LAYOUTS, REPEATING

LARGE_SIZE = 64  # an axis that does not shrink below this size is part of the cause
FeatureSet = frozenset[tuple[str, str]]  # pairs of a feature's name and its value's family


class FailureSignature(NamedTuple):
    """The properties that two findings of one bug usually have in common."""

    operator: str
    kind: str
    scenario: str
    required_features: FeatureSet

    @classmethod
    def from_finding(cls, finding: Finding) -> Self:
        return cls(finding.case.operator, finding.kind, finding.trial, get_required_features(finding.case))

    def remove_value_families(self) -> Self:
        return self._replace(required_features=frozenset((name, "") for name, _ in self.required_features))


def _get_value_family(value: Scalar) -> str:
    """Returns the family of values that tend to break a kernel in the same way as `value`, or an empty string."""
    if value in REPEATING:
        return "repeating"
    return "far" if value in LARGE_OFFSET_LAYOUTS else "masked" if str(value).startswith("masked") else ""


def get_large_sizes(case: Case) -> dict[str, int]:
    return {axis: size for axis, size in case.sizes.items() if size >= LARGE_SIZE}


def get_all_features(case: Case) -> FeatureSet:
    """Returns the features of `case`, including its large axes."""
    features = frozenset((name, _get_value_family(value)) for name, value in case.get_features().items())
    return features | {(axis, "large") for axis in get_large_sizes(case)}


def get_required_features(case: Case) -> FeatureSet:
    """Returns the features of `case` without large axes and data distributions, which only make an error likelier."""
    return frozenset(
        (name, family)
        for name, family in get_all_features(case)
        if family != "large" and (family or not name.startswith("data."))
    )


def has_features_of(case: Case, minimal_case: Case) -> bool:
    """Returns whether `case` has the operator and every feature of `minimal_case`."""
    return case.operator == minimal_case.operator and get_all_features(minimal_case) <= get_all_features(case)


def format_feature(name: str, value: Scalar) -> str:
    """Formats a feature, with `value` only if it selects a code path, so that the text does not depend on the seed."""
    if name == "misuse" or (name.startswith("options.") and isinstance(value, str)):
        return f"{name}={value}"
    return f"{name}={family}" if (family := _get_value_family(value)) else name
