"""The limits that were in force in a run, and which of them another run loosened."""

from ..errors import UsageError
from ..serialization import flatten_table
from . import formulas
from .tolerances import Budgets, Tolerances

Limits = dict[str, float | str]
LOOSER_IF_SMALLER = ("bias.widest_bound",)  # it selects the elements that are checked
# Budgets are sums of sizes, so each coefficient dominates at one of these points.
SAMPLE_POINTS = [
    *(dict.fromkeys(formulas.NAMES, value) for value in (0.0, 1e9)),
    *(dict.fromkeys(formulas.NAMES, 0.0) | {name: 1e9} for name in formulas.NAMES),
]


def collect_limits(tolerances: Tolerances, profile: str, operators: list[str], dtypes: list[str]) -> Limits:
    table = tolerances.model_dump(exclude={"format"})
    table["rtol"] = {dtype: table["rtol"][profile][dtype] for dtype in dtypes}
    table["memory"]["budgets"] = {
        operator: {budget: tolerances.memory.get_formula(operator, budget) for budget in Budgets.model_fields}
        for operator in operators
    }
    return flatten_table(table)


def _is_looser(name: str, old: float | str, new: float | str) -> bool:
    if not isinstance(old, str) and not isinstance(new, str):
        return new < old if name in LOOSER_IF_SMALLER else new > old
    try:
        values = [
            (formulas.evaluate_formula(str(old), point), formulas.evaluate_formula(str(new), point))
            for point in SAMPLE_POINTS
        ]
    except UsageError:  # a formula from another release, which may be looser
        return True
    return any(after - before > 1e-12 * abs(before) for before, after in values)


def find_looser_limits(old: Limits, new: Limits) -> list[str]:
    return [name for name in old if new.get(name, old[name]) != old[name] and _is_looser(name, old[name], new[name])]
