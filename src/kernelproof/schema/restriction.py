"""One limit on the calls that an implementation supports."""

from typing import Any, Literal, Self

from pydantic import field_validator

from ..serialization import FrozenModel
from .case import Scalar, to_feature_value


class Restriction(FrozenModel):
    """A part of the contract that the implementation opts out of."""

    kind: Literal[
        "backward", "mutates", "transforms", "dtype", "feature", "contiguous",
        "rank", "max_size", "size_multiple", "power_of_two",
    ]  # fmt: skip
    name: str = ""
    """The tensor, dtype, feature or axis. A rank lists its axes with commas. For backward, none means all inputs."""
    value: Scalar | None = None
    """The size limit, the multiple, or the feature's unsupported value. Null means every value of the feature."""
    reason: str
    """The source of the restriction: the declaration, the signature, or the implementation's own message."""

    @field_validator("value", mode="before")
    @classmethod
    def _convert_value(cls, value: Any) -> Any:
        return to_feature_value(value)

    def implies_restriction(self, other: Self) -> bool:
        """Returns whether this restriction excludes every call that `other` excludes."""
        if self.kind == other.kind == "backward" and not self.name:
            return True
        if (self.kind, self.name) != (other.kind, other.name):
            return False
        if self.kind == "max_size":
            return int(self.value or 0) <= int(other.value or 0)
        if self.kind == "size_multiple":
            return int(self.value or 1) % int(other.value or 1) == 0
        return self.value is None or self.value == other.value

    def __str__(self) -> str:
        """Describes the calls that a passing run does not cover."""
        return {
            "backward": f"the gradient of {self.name}" if self.name else "backward",
            "transforms": "function transforms and tensor subclasses",
            "contiguous": f"non-contiguous {self.name}",
            "power_of_two": f"{self.name} not a power of two",
            "mutates": f"writes to {self.name}",
            "dtype": self.name,
            "feature": self.name if self.value is None else f"{self.name}={self.value}",
            "rank": f"shape ({self.name.replace(',', ', ')})",
            "max_size": f"{self.name} above {self.value}",
            "size_multiple": f"{self.name} not divisible by {self.value}",
        }[self.kind]
