"""Runs a scenario in this process, and turns whatever happens into a `CaseResult`."""

import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import torch

from ..comparison.comparator import Comparator
from ..errors import PlatformLimitError
from ..generation.domain import Domain
from ..goldens.precision import UnspecifiedResultError
from ..implementation import Implementation, load_implementation
from ..interpreter import check_triton_version
from ..interpreter.cost import CostLimitExceeded, InterpreterLimitError, cost_counter
from ..operators.spec import Operator
from ..scenarios.calls import Function, synchronize_device
from ..scenarios.context import ScenarioContext, create_reference
from ..scenarios.exceptions import GlobalStateError, ImplementationError, InvalidOutputError, UnsupportedError
from ..scenarios.registry import get_scenario_specs, load_scenarios
from ..schema.case import Case
from ..schema.case_result import CaseResult, make_failure
from ..schema.clause import Clause
from ..settings import Settings
from ..signatures import get_keywords, read_restrictions
from ..tensors.case_tensors import InputValues
from . import devices
from .autotuning import select_configuration
from .executor import ExecutionRequest, ExecutorInfo
from .global_state import REDUCED_PRECISION_FLAGS, check_global_state, get_global_settings, override_global_settings
from .launches import skip_launches

MAX_CACHED_BYTES = 1 << 29  # after a larger case, the allocator's cache is released for the other workers
MAX_UNSPECIFIED_ELEMENTS = 2**20  # an error in a larger case is a failure without asking the reference


def _omit_fixed_keywords(function: Function, operator: Operator) -> Function:
    """The suite always passes some options, such as `dim`. A function without one is called at its default only."""
    keywords, takes_others = get_keywords(function)
    omitted = {name for name, option in operator.options.items() if option.always_passed and name not in keywords}
    if takes_others or not omitted:
        return function
    return lambda *arguments, **options: function(*arguments, **{k: v for k, v in options.items() if k not in omitted})


class InProcessExecutor:
    """The `Executor` for `functions`, or by default for the implementation that `settings` names.

    `worker_index` selects the device, if there are several.
    """

    def __init__(self, settings: Settings, functions: Mapping[str, Function] | None = None, worker_index: int = 0):
        self.registry = registry = settings.registry
        device_name = settings.device or devices.get_default_device_type()
        devices.prepare_triton(devices.parse_device_type(device_name))
        # The implementation is imported first, since a vendor's module may be what registers the device with torch.
        if functions is None:
            implementation = load_implementation(settings.implementation, registry)
        else:
            implementation = Implementation(dict(functions), "standard", "torch")
        functions, profile = implementation.functions, settings.profile or implementation.profile
        self.functions = {name: _omit_fixed_keywords(function, registry[name]) for name, function in functions.items()}
        self.device = devices.open_device(device_name, worker_index)
        if self.device.type == "cpu" and implementation.library == "triton":  # the built-in kernels
            check_triton_version()
        self.comparator = Comparator(settings.tolerances, profile)
        self.global_settings = get_global_settings(self.device)
        self.info = ExecutorInfo(
            device=str(self.device),
            platform=devices.describe_platform(self.device, implementation.library),
            operators=list(functions),
            profile=profile,
            scenarios=get_scenario_specs(),
            restrictions={name: read_restrictions(function, registry[name]) for name, function in functions.items()},
        )

    def execute(self, request: ExecutionRequest) -> CaseResult:
        case = request.case
        if case.operator not in self.functions:
            return CaseResult("unsupported", note="no such function")
        restrictions = self.info.restrictions[case.operator] if request.restrictions is None else request.restrictions
        domain = Domain(self.registry[case.operator], restrictions)
        if restriction := domain.find_violation(case):
            return CaseResult("unsupported", note=f"{restriction} ({restriction.reason})")

        result = CaseResult(meets_strict=True if request.check_strict else None)
        context = ScenarioContext(self.functions[case.operator], self.device, self.comparator, domain, result)
        with select_configuration(case.configuration or 0) as autotuning:
            self._run_scenario(request, context)
        result.configuration_count = autotuning.configuration_count
        if result.failures and (description := autotuning.describe_selections()):
            result.measurements = [
                replace(measurement, message=f"{measurement.message}\nwith {description}")
                for measurement in result.measurements
            ]
        is_device_usable = release_device(self.device)
        result.requires_restart |= not is_device_usable or any(failure.corrupts_heap for failure in result.failures)
        return result

    @contextmanager
    def _isolate_case(self, request: ExecutionRequest, result: CaseResult) -> Iterator[None]:
        """Sets torch up for the case, and afterwards restores all that the suite or the implementation changed."""
        overrides: dict[str, object] = {"deterministic mode": "warn"} if request.case.poison else {}
        if self.comparator.profile != "strict":
            # By default cuBLAS may round the parts of a split sum to 16 bits, and its caller would fail for that.
            overrides |= dict.fromkeys(REDUCED_PRECISION_FLAGS, False)
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(override_global_settings(overrides))
            stack.enter_context(check_global_state(self.global_settings, result.measurements))
            if request.skip_launches:
                stack.enter_context(skip_launches())
                if "torch._dynamo" in sys.modules:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _run_scenario(self, request: ExecutionRequest, context: ScenarioContext) -> None:
        """Runs the scenario, and records its measurements or its exception in `context.result`."""
        result, case, scenario = context.result, request.case, load_scenarios()[request.scenario]
        cost_counter.total_cost, cost_counter.limit = 0.0, request.cost_limit
        try:
            with self._isolate_case(request, result):
                result.measurements += scenario.run(context, case)
        except UnsupportedError as error:
            result.status, result.note = "unsupported", str(error)
        except UnspecifiedResultError as error:
            result.status, result.note = "unspecified", str(error)
        except (PlatformLimitError, InterpreterLimitError) as error:
            result.status, result.note = "not_run", str(error).partition("\n")[0]
        except CostLimitExceeded:
            result.status, result.note = "not_run", "too costly for the interpreter"
        except torch.OutOfMemoryError:
            result.status, result.out_of_memory = "not_run", True
            result.note = f"needs about {context.operator.estimate_peak_bytes(case):,} bytes free"
        except torch.AcceleratorError as error:  # raised late, for a kernel that was queued earlier
            result.measurements.append(make_failure("crash", str(error).partition("\n")[0]))
        except GlobalStateError as error:
            result.measurements.append(make_failure("overwritten", str(error), clause=Clause.INDEPENDENT_CALLS))
        except InvalidOutputError as error:
            result.measurements.append(make_failure("malformed", str(error), clause=Clause.RESULT_METADATA))
        except ImplementationError as error:
            result.out_of_memory = any(isinstance(each, (MemoryError, torch.OutOfMemoryError)) for each in error.causes)
            result.requires_restart = scenario.spec.restarts_after_error
            if self._has_specified_result(context.operator, case):
                is_crash = result.out_of_memory or error.accessed_out_of_bounds
                result.measurements.append(make_failure("crash" if is_crash else "error", str(error)))
            else:
                result.status, result.note = "unspecified", "an error on arguments that have no right answer"
        finally:
            result.cost, cost_counter.limit, cost_counter.skips_launches = cost_counter.total_cost, math.inf, False

    def _has_specified_result(self, operator: Operator, case: Case) -> bool:
        if operator.get_max_element_count(case) > MAX_UNSPECIFIED_ELEMENTS:
            return True
        reference = create_reference(InputValues(operator, case, torch.device("cpu")), {})
        try:
            reference.evaluate_golden(self.comparator.tolerances.get_precision(self.comparator.profile, case.dtype))
        except UnspecifiedResultError:
            return False
        return True


def release_device(device: torch.device) -> bool:
    """Waits for `device` and empties a large cache. Returns False if this process can no longer use the device."""
    try:
        synchronize_device(device)
    except ImplementationError:
        return False
    with suppress(RuntimeError):  # a backend without a DeviceAllocator has no cache
        if device.type != "cpu" and torch.accelerator.memory_reserved(device) > MAX_CACHED_BYTES:
            torch.accelerator.empty_cache()
    return True
