"""The description of one call of an operator, from which its tensors can be reproduced."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator

from ..errors import parse_choice
from ..serialization import FrozenModel

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
DTYPES = tuple(ITEM_BYTES)
Dtype = Annotated[str, BeforeValidator(lambda name: parse_choice("dtype", name, DTYPES))]
Scalar = bool | int | float | str
OptionValue = Scalar | tuple[Scalar, ...]
Features = dict[str, Scalar]


def to_feature_value(value: OptionValue) -> Scalar:
    """Returns `value` as waivers and restrictions store it. A tuple becomes a string such as "(1, 2)"."""
    return str(value) if isinstance(value, tuple) else value


def normalize_names(value: Any) -> Any:
    """Strips and lowercases every string in `value`. All names and option values in a case are lowercase."""
    if isinstance(value, str):
        return value.strip().lower()
    if isinstance(value, dict):
        return {normalize_names(key): normalize_names(item) for key, item in value.items()}
    return tuple(map(normalize_names, value)) if isinstance(value, (list, tuple)) else value


class Case(FrozenModel):
    operator: str
    dtype: Dtype
    sizes: dict[str, NonNegativeInt]
    """The length of each axis. An axis that is left out lowers the rank."""
    options: dict[str, OptionValue] = {}
    """The keywords that differ from their defaults."""
    given: tuple[str, ...] = ()
    """The optional tensors that are passed, and variants of the call."""
    data: dict[str, str] = {}
    """The distribution of each tensor that does not have its default distribution."""
    layouts: dict[str, str] = {}
    """The layout of each tensor that is not contiguous."""
    frozen: tuple[str, ...] = ()
    """The differentiable inputs that need no gradient."""
    autocast: Literal["on", "float32_parameters", "float32_inputs", "float16_input"] | None = None
    """Whether the call is under autocast, and what is then stored in float32. With `float16_input`, parameters are."""
    misuse: str | None = None
    """The name of the invalid argument that the call passes."""
    poison: bool = True
    """Whether fresh allocations are filled with NaN, by torch's deterministic mode."""
    seed: NonNegativeInt = 0
    configuration: Annotated[NonNegativeInt | None, Field(exclude_if=lambda index: index is None)] = None
    """The index of the configuration that each autotuned Triton kernel runs with. The default is the first."""

    @field_validator(
        "operator", "sizes", "options", "given", "data", "layouts", "frozen", "autocast", "misuse", mode="before"
    )
    @classmethod
    def _normalize_field(cls, value: Any) -> Any:
        return normalize_names(value)

    def replace_fields(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def extend_fields(self, **additions: Any) -> Self:
        """Returns a copy in which mappings and tuples are extended by `additions`, and other fields are replaced."""
        for field, added in additions.items():
            current = getattr(self, field)
            if isinstance(current, (dict, tuple)):
                additions[field] = (
                    current | added if isinstance(current, dict) else tuple(dict.fromkeys((*current, *added)))
                )
        return self.replace_fields(**additions)

    def get_features(self) -> Features:
        """Returns the differences from the default call, except the sizes. Waivers use the same names."""
        features: Features = {}
        for field in ("options", "data", "layouts"):
            features |= {f"{field}.{name}": to_feature_value(value) for name, value in getattr(self, field).items()}
        features |= {f"{field}.{name}": True for field in ("given", "frozen") for name in getattr(self, field)}
        features |= {
            field: value for field in ("autocast", "misuse", "configuration") if (value := getattr(self, field))
        }
        return features | ({"empty": True} if 0 in self.sizes.values() else {})

    def remove_feature(self, feature: str) -> Self:
        if feature == "empty":
            return self.replace_fields(sizes={axis: size or 1 for axis, size in self.sizes.items()})
        field, _, name = feature.partition(".")
        current = getattr(self, field)
        if isinstance(current, dict):
            return self.replace_fields(**{field: {key: value for key, value in current.items() if key != name}})
        return self.replace_fields(**{field: tuple(key for key in current if key != name) if name else None})

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def __str__(self) -> str:
        parts = self.sizes | {name: value for name, value in self.get_features().items() if name != "empty"}
        described = (name if value is True else f"{name}={value}" for name, value in parts.items())
        return f"{self.operator}[{self.dtype}] {' '.join(described)}".rstrip()
