"""The settings of a run. The options are the same under pytest and on the command line."""

import hashlib
import math
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from . import implementation
from .errors import UsageError, parse_choice
from .operators.registry import OperatorRegistry, load_registry
from .schema.case import DTYPES
from .schema.tolerances import DEFAULT_TOLERANCES_PATH, PROFILES, Tolerances, load_tolerances
from .schema.waiver import Waiver, find_waiver_lines, load_waivers
from .serialization import FrozenModel, convert_to_usage_error

LEVELS = ("smoke", "ci", "acceptance")
OPTIONS: dict[str, dict[str, Any]] = {
    "--impl": {
        "metavar": "NAME|MODULE|FILE.py",
        "help": f"the implementation: {', '.join(implementation.ADAPTER_MODULES)}, or your own (default: kernelproof)",
    },
    "--op": {"action": "append", "metavar": "NAME", "help": "an operator to check; repeatable (default: all)"},
    "--device": {"metavar": "TYPE", "help": "cpu, cuda, xpu, npu, mps, ... (default: the accelerator, if any)"},
    "--dtype": {"action": "append", "metavar": "NAME", "help": f"{', '.join(DTYPES)}; repeatable (default: all)"},
    "--level": {"metavar": "|".join(LEVELS), "help": "how many cases (default: ci)"},
    "--profile": {"metavar": "|".join(PROFILES), "help": "the limits (default: the implementation's, or standard)"},
    "--seed": {"type": int, "metavar": "N", "help": "the cases' seed (default: 0, or random for acceptance)"},
    "--tolerances": {"type": Path, "metavar": "FILE", "help": "changes to the default limits"},
    "--waivers": {"type": Path, "metavar": "FILE", "help": "known failures that do not fail the run"},
    "--report": {"type": Path, "metavar": "DIR", "help": "write report.json, report.html, junit.xml and cases/"},
    "--case-timeout": {"type": float, "metavar": "SECONDS", "help": "the timeout of a small case (default: 120)"},
}


def add_options(add_option: Callable[..., Any], names: Iterable[str] = OPTIONS) -> None:
    for name in names:
        add_option(name, **OPTIONS[name])


class Settings(FrozenModel):
    implementation: str
    operator_modules: tuple[str, ...] = ()  # modules that register operators in addition to the built-in ones
    operators: list[str]
    dtypes: list[str]
    device: str | None
    level: str
    profile: str | None
    seed: int
    case_timeout: float
    tolerances: Tolerances
    tolerances_sha256: str
    waivers: list[Waiver]
    bundled_waiver_count: int  # the number of leading entries of `waivers` that come with the adapter
    waivers_sha256: str | None
    waiver_lines: dict[int, int | None] = {}  # line numbers in the user's file, by index in `waivers`

    @property
    def registry(self) -> OperatorRegistry:
        return load_registry(self.operator_modules)


def parse_choices(label: str, names: list[str] | None, choices: Iterable[str]) -> list[str]:
    choices = list(choices)
    parts = (part for name in names or choices for part in name.split(","))
    selected = {parse_choice(label, part.removeprefix("torch."), choices) for part in parts}
    return [name for name in choices if name in selected]


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_settings(**options: Any) -> Settings:
    """Builds the settings from `options`, which have their argparse names. Any option may be absent or None."""
    options = {name: value for name, value in options.items() if value is not None}
    name = implementation.resolve_implementation_name(options.get("impl", "kernelproof"))
    level = parse_choice("level", options.get("level", "ci"), LEVELS)
    timeout = options.get("case_timeout", 120.0)
    if not 0 < timeout < math.inf:
        raise UsageError(f"--case-timeout must be a positive number of seconds, not {timeout}")
    operator_modules = tuple(options.get("operator_modules", ()))
    registry = load_registry(operator_modules)
    bundled_waivers = load_waivers(path) if (path := implementation.find_bundled_waivers(name)) else []
    user_waivers = load_waivers(Path(options["waivers"])) if "waivers" in options else []
    lines = find_waiver_lines(Path(options["waivers"]), len(user_waivers)) if user_waivers else []
    for number, waiver in enumerate(user_waivers, 1):
        with convert_to_usage_error(f"{options['waivers']}: waiver.{number}"):
            registry.validate_waiver(waiver)
    tolerances_path = Path(options.get("tolerances", DEFAULT_TOLERANCES_PATH))
    tolerances = load_tolerances(tolerances_path)
    with convert_to_usage_error(f"{tolerances_path}: memory.budgets"):
        registry.validate_tolerances(tolerances)
    return Settings(
        implementation=name,
        operator_modules=operator_modules,
        operators=parse_choices("operator", options.get("op"), registry),
        dtypes=parse_choices("dtype", options.get("dtype"), DTYPES),
        device=options.get("device"),
        level=level,
        profile=parse_choice("profile", options["profile"], PROFILES) if "profile" in options else None,
        seed=options.get("seed", secrets.randbits(31) if level == "acceptance" else 0),
        case_timeout=timeout,
        tolerances=tolerances,
        tolerances_sha256=_hash_file(tolerances_path),
        waivers=bundled_waivers + user_waivers,
        bundled_waiver_count=len(bundled_waivers),
        waiver_lines=dict(enumerate(lines, len(bundled_waivers))),
        waivers_sha256=_hash_file(Path(options["waivers"])) if "waivers" in options else None,
    )
