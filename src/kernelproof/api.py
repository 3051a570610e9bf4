"""Checks that run in the caller's own process, where a debugger can follow them."""

import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .capabilities import list_names
from .execution.executor import ExecutionRequest, execute_case
from .execution.probing import probe_restrictions
from .implementation import find_function_reference, load_function
from .operators.registry import load_registry
from .reports import terminal
from .runner.aggregation import ResultAggregator
from .runner.check_runner import CheckRunner
from .runner.checks import Check, collect_check_instances
from .schema.case import Case
from .schema.clause import MARKERS
from .schema.finding import UNNAMED_FUNCTION
from .schema.report import Report
from .serialization import convert_to_usage_error
from .settings import Settings, parse_choices, read_settings

if TYPE_CHECKING:
    import torch

    from .execution.in_process import InProcessExecutor


class CoverageWarning(UserWarning):
    """`assert_conforms` passed, but the implementation does not support all of the contract."""


def run_in_process(function: Callable[..., Any], settings: Settings, is_selected: Callable[[Check], bool]) -> Report:
    """Runs the selected checks with `function` as each of the settings' operators.

    A check is omitted if a correct implementation may end the process in it.
    """
    from .execution.in_process import InProcessExecutor

    executor = InProcessExecutor(settings, dict.fromkeys(settings.operators, function))
    info, runner = probe_restrictions(executor, settings, skip_launches=False), CheckRunner(executor, settings)
    aggregator = ResultAggregator(settings, info, collect_check_instances(settings, info.platform, info.restrictions))
    for instance in aggregator.instances:
        may_exit = any(info.scenarios[name].accepted_exit for name in instance.check.scenarios)
        if is_selected(instance.check) and not may_exit:
            aggregator.results[instance.name] = runner.run_check(instance)
    return aggregator.build_report(finished=True)


def assert_conforms(
    function: Callable[..., Any],
    *,
    op: str,
    device: str | None = None,
    dtypes: "str | torch.dtype | Iterable[str | torch.dtype] | None" = None,
    markers: str | Iterable[str] = ("accuracy", "contract"),
    level: str = "ci",
    profile: str = "standard",
    seed: int | None = None,
    tolerances: Path | str | None = None,
    waivers: Path | str | None = None,
) -> None:
    """Raises AssertionError, with the findings, unless `function` passes as the operator `op`.

    A pass that omits part of the contract, because `function` does not support it, issues a CoverageWarning.
    Targets out of range and sharded tensors are never tested, since a correct kernel may end the process on them.
    """
    __tracebackhide__ = True
    options = {"level": level, "profile": profile, "seed": seed, "tolerances": tolerances, "waivers": waivers}
    dtype_names = None if dtypes is None else list_names(dtypes)
    settings = read_settings(op=[op], device=device and str(device), dtype=dtype_names, **options)
    reference = find_function_reference(function)
    settings = settings.model_copy(update={"implementation": reference or UNNAMED_FUNCTION})
    selected = parse_choices("marker", list_names(markers), MARKERS)
    report = run_in_process(function, settings, lambda check: check.clauses[0].marker in selected)
    if report.failed or not (report.cases["passed"] or report.cases["waived"]):
        raise AssertionError("\n\n".join(body for _, body in terminal.render_sections(report)))
    if exclusions := terminal.format_exclusions(report):
        warnings.warn(exclusions, CoverageWarning, stacklevel=2)


def _create_executor(
    impl: str | Callable[..., Any], op: str, device: str | None, profile: str | None, tolerances: Path | str | None
) -> "InProcessExecutor":
    from .execution import devices
    from .execution.in_process import InProcessExecutor

    if isinstance(impl, str) and impl.rpartition(":")[2].isidentifier() and ":" in impl:
        # The interpreter must be enabled before the kernels are imported.
        devices.prepare_triton(devices.parse_device_type(device or devices.get_default_device_type()))
        impl = load_function(impl)
    settings = read_settings(
        impl=None if callable(impl) else impl, device=device, profile=profile, tolerances=tolerances
    )
    return InProcessExecutor(settings, {op: impl} if callable(impl) else None)


_get_cached_executor = lru_cache(maxsize=16)(_create_executor)


def _is_in_hypothesis_test() -> bool:
    return "hypothesis" in sys.modules and bool(sys.modules["hypothesis"].currently_in_test_context())


def reproduce(
    case: Case | Mapping[str, Any],
    *,
    trial: str = "values",
    impl: str | Callable[..., Any] = "kernelproof",
    device: str | None = None,
    profile: str | None = None,
    tolerances: Path | str | None = None,
) -> None:
    """Runs a case that a failure printed or `strategies.cases` generated, and raises AssertionError unless it passes.

    `impl` is a function, a value of `--impl`, or `MODULE:FUNCTION` or `FILE.py:FUNCTION`.
    In a Hypothesis test, a case that is unsupported, unspecified or not run is rejected, as by `hypothesis.assume`.
    """
    from .execution.global_state import get_global_settings

    __tracebackhide__ = True
    with convert_to_usage_error("case"):
        parsed = load_registry().parse_case(Case.model_validate(case))
    in_hypothesis_test = _is_in_hypothesis_test()
    # Elsewhere, such as in a debugger, the files that `impl` and `tolerances` name may be edited between calls.
    get_executor = _get_cached_executor if in_hypothesis_test and isinstance(impl, Hashable) else _create_executor
    executor = get_executor(impl, parsed.operator, device, profile, tolerances)
    executor.global_settings = get_global_settings(executor.device)  # the caller may have changed them since
    result = execute_case(executor, ExecutionRequest(trial, parsed))
    if not result.failures and result.status == "completed":
        return
    if not result.failures and in_hypothesis_test:
        from hypothesis import event, reject

        event(result.status, result.note)
        reject()
    raise AssertionError(
        "\n".join([str(parsed), *(measurement.message for measurement in result.failures), result.note]).strip()
    )
