"""The table of scenarios. A function in any module of this package joins it through the `scenario` decorator."""

import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from ..schema.case import Case
from ..schema.case_result import Measurement
from ..schema.scenario import ScenarioSpec
from .context import ScenarioContext

ScenarioFunction = Callable[[ScenarioContext, Case], list[Measurement]]


class Scenario(NamedTuple):
    run: ScenarioFunction
    spec: ScenarioSpec


_SCENARIOS: dict[str, Scenario] = {}


def scenario[F: ScenarioFunction](name: str, **spec: Any) -> Callable[[F], F]:
    """Registers a function under `name`, with the fields of a `ScenarioSpec`. Stored cases use `name`."""

    def register_function(function: F) -> F:
        if _SCENARIOS.setdefault(name, Scenario(function, ScenarioSpec(**spec))).run is not function:
            raise ValueError(f"two scenarios are named {name!r}")
        return function

    return register_function


@cache
def load_scenarios() -> dict[str, Scenario]:
    for module in pkgutil.iter_modules(import_module(__package__).__path__):
        import_module(f"{__package__}.{module.name}")
    return _SCENARIOS


def get_scenario_specs() -> dict[str, ScenarioSpec]:
    return {name: entry.spec for name, entry in load_scenarios().items()}
