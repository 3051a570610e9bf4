"""The operators that a run knows, and the validation of the names that users' files give for them."""

import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib import import_module

from ..errors import UsageError, parse_choice
from ..schema.case import Case
from ..schema.tolerances import Tolerances
from ..schema.waiver import Waiver
from . import builtin
from .spec import Operator


class OperatorRegistry(dict[str, Operator]):
    """Maps names to operators."""

    def __init__(self, operators: Iterable[Operator]) -> None:
        for operator in operators:
            if self.setdefault(operator.name, operator) is not operator:
                raise UsageError(f"two operators are named {operator.name!r}")

    def find_operator(self, name: str) -> Operator:
        """Returns the operator that a user's `name` spells, or raises UsageError with the nearest name."""
        return self[parse_choice("operator", name, self)]

    def parse_case(self, case: Case) -> Case:
        """Validates a case from a user, and removes the options that only spell out their default."""
        operator = self.find_operator(case.operator)
        for name, option in operator.options.items():
            if isinstance(option.default, str) and case.options.get(name) == option.default not in option.choices:
                case = case.remove_feature(f"options.{name}")
        operator.validate_case(case)
        return case

    def validate_waiver(self, waiver: Waiver) -> None:
        operators = [self.find_operator(name) for name in waiver.operators]
        for feature in (*waiver.when, *(waiver.other_features or ())):
            parse_choice("feature", feature, {name for operator in operators for name in operator.get_features()})
        for axis in waiver.at_least | waiver.at_most:
            parse_choice("axis", axis, {name for operator in operators for name in operator.axes})

    def validate_tolerances(self, tolerances: Tolerances) -> None:
        for name in tolerances.memory.budgets:
            parse_choice("operator", name, ["default", *self])


@cache
def load_registry(module_names: tuple[str, ...] = ()) -> OperatorRegistry:
    """Returns the operators in the `OPERATORS` lists of the built-in modules and of `module_names`."""
    builtin_names = [f"{builtin.__name__}.{module.name}" for module in pkgutil.iter_modules(builtin.__path__)]
    modules = map(import_module, (*builtin_names, *module_names))
    return OperatorRegistry(operator for module in modules for operator in getattr(module, "OPERATORS", ()))
