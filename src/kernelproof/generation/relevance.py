"""Relates a case to the clauses that it exercises, since fitting or shrinking can remove the tested feature."""

from collections.abc import Callable

from ..operators.distributions import NON_FINITE
from ..operators.spec import Operator
from ..schema.case import Case
from ..schema.clause import Clause
from ..schema.layouts import LARGE_OFFSET_LAYOUTS

LARGE_SIZE = 64


def _has_large_axis(operator: Operator, case: Case) -> bool:
    return any(size >= LARGE_SIZE for size in case.sizes.values())


def _has_atypical_input_data(operator: Operator, case: Case) -> bool:
    inputs = operator.get_inputs(case)
    return any(
        case.data.get(argument.name, argument.typical_distribution) != argument.typical_distribution
        for argument in inputs
    )


def _has_distribution(operator: Operator, case: Case, clause: Clause) -> bool:
    return any(distribution.clause == clause for distribution in operator.get_distributions(case))


# Each predicate detects the feature that its clause tests. A case that has several belongs to the first clause.
SUBJECTS: dict[Clause, Callable[[Operator, Case], bool]] = {
    Clause.LARGE_OFFSETS: lambda _, case: any(layout in LARGE_OFFSET_LAYOUTS for layout in case.layouts.values()),
    Clause.LAYOUTS: lambda _, case: bool(case.layouts),
    Clause.SUBCLASSES: lambda _, case: bool(case.layouts),
    Clause.MASKED: lambda operator, case: _has_distribution(operator, case, Clause.MASKED),
    Clause.NAN: lambda _, case: any(name in NON_FINITE for name in case.data.values()),
    Clause.EMPTY: lambda operator, case: 0 in case.sizes.values() or _has_distribution(operator, case, Clause.EMPTY),
    Clause.AUTOCAST: lambda _, case: case.autocast is not None,
    Clause.RANGE: _has_atypical_input_data,
    Clause.UPSTREAM: lambda operator, case: any(output.upstream in case.data for output in operator.outputs),
    Clause.SIZES: lambda operator, case: _has_large_axis(operator, case) or set(case.sizes) != set(operator.ranks[0]),
    Clause.ACCUMULATION: _has_large_axis,
    Clause.OPTIONS: lambda _, case: bool(case.options or case.given),
    Clause.FROZEN: lambda _, case: bool(case.frozen),
}


def keeps_subject(operator: Operator, clause: Clause, original: Case, derived: Case) -> bool:
    """Returns whether `derived` still has the feature that made `original` a case of `clause`."""
    has_subject = SUBJECTS.get(clause)
    return has_subject is None or has_subject(operator, derived) or not has_subject(operator, original)


def choose_clause(operator: Operator, case: Case) -> Clause:
    """Returns the clause that a wrong result of a single call with `case` breaks."""
    return next((clause for clause, has_subject in SUBJECTS.items() if has_subject(operator, case)), Clause.VALUES)
