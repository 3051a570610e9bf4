"""The model of tolerances.toml, and the merging of a user's overrides into it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from .. import serialization
from ..errors import parse_choice
from ..goldens.precision import Precision, Rounding
from ..serialization import FrozenModel
from . import formulas
from .case import Dtype

DEFAULT_TOLERANCES_PATH = Path(__file__).parents[1] / "tolerances.toml"
PROFILES = ("standard", "strict")
FLOAT32_TINY, FLOAT16_TINY = 2.0**-126, 2.0**-14  # the smallest normal numbers
MAX_FINITE_VALUES = {"float32": 3.4028234663852886e38, "float16": 65504.0, "bfloat16": 3.3895313892515355e38}

Profile = Annotated[str, BeforeValidator(lambda name: parse_choice("profile", name, PROFILES))]
Limit = Annotated[float, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
Count = Annotated[int, Field(ge=0, strict=True)]
Formula = Annotated[str, AfterValidator(formulas.validate_formula)]


class RelativeTolerances(FrozenModel):
    result: Limit
    intermediate: Limit
    operand: Limit


class Arithmetic(FrozenModel):
    rtol: Limit
    longest_chain: Count


class Typical(FrozenModel):
    share: Positive
    rms: Positive
    peak: Positive
    least_elements: Count


class Bias(FrozenModel):
    limit: Positive
    widest_bound: Positive
    least_elements: Count


class Budgets(FrozenModel):
    forward: Formula | None = None
    training: Formula | None = None
    between: Formula | None = None
    after: Formula | None = None
    growth: Formula | None = None
    leak: Formula | None = None


class Memory(FrozenModel):
    slack: Count
    crumbs: Count
    budgets: dict[str, Budgets]

    def get_formula(self, operator: str, budget: str) -> str:
        return str(getattr(self.budgets.get(operator), budget, None) or getattr(self.budgets["default"], budget))


def _make_rounding(rtol: float, dtype: str) -> Rounding:
    # float16 keeps its spacing below the smallest normal number. The others' subnormals may be flushed to zero.
    return Rounding(rtol, rtol * FLOAT16_TINY if dtype == "float16" else 2 * FLOAT32_TINY, MAX_FINITE_VALUES[dtype])


class Tolerances(FrozenModel):
    format: Literal[1]
    rtol: dict[Profile, dict[Dtype, RelativeTolerances]]
    arithmetic: Arithmetic
    typical: Typical
    bias: Bias
    memory: Memory

    def get_result_rounding(self, profile: str, dtype: str) -> Rounding:
        return _make_rounding(self.rtol[profile][dtype].result, dtype)

    def get_precision(self, profile: str, dtype: str, *, typical: bool = False) -> Precision:
        rtols, scale = self.rtol[profile][dtype], self.typical.share if typical else 1.0
        return Precision(
            intermediate=_make_rounding(scale * rtols.intermediate, "float32" if profile == "strict" else dtype),
            operand=_make_rounding(scale * rtols.operand, dtype),
            arithmetic=scale * self.arithmetic.rtol,
            underflow=4 * FLOAT32_TINY,
            longest_chain=self.arithmetic.longest_chain,
            typical=typical,
        )


def _merge_tables(defaults: Any, overrides: Any) -> Any:
    if not (isinstance(defaults, dict) and isinstance(overrides, dict)):
        return overrides
    return defaults | {key: _merge_tables(defaults.get(key), override) for key, override in overrides.items()}


def load_tolerances(path: Path | None = None) -> Tolerances:
    data = _merge_tables(
        serialization.read_document(DEFAULT_TOLERANCES_PATH, toml=True),
        serialization.read_document(path, toml=True) if path else {},
    )
    with serialization.convert_to_usage_error(path or DEFAULT_TOLERANCES_PATH):
        return Tolerances.model_validate(data)
