"""torch's global and thread-local state. A call that leaves any of it changed alters every later call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import torch_compat
from ..schema.case_result import Measurement, make_failure
from ..schema.clause import Clause

MATMUL, CUDNN = torch.backends.cuda.matmul, torch.backends.cudnn
REDUCED_PRECISION_FLAGS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
# Each inherits from the "all" before it while it is "none".
FLOAT32_BACKENDS = [
    ("generic", "all"),
    *((backend, operation) for backend in ("cuda", "mkldnn") for operation in ("all", "matmul", "conv", "rnn")),
]


class GlobalSetting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    normalize: Callable[[Any], Any] = lambda value: value  # maps values with the same effect to one


def _make_attribute_setting(owner: Any, name: str) -> GlobalSetting:
    return GlobalSetting(partial(getattr, owner, name), partial(setattr, owner, name))


def _get_float32_precisions() -> tuple[str | None, list[str]]:
    legacy_precision = None
    with suppress(RuntimeError):  # raised while the legacy setting and those of the backends disagree
        legacy_precision = torch.get_float32_matmul_precision()
    return legacy_precision, [torch_compat.get_float32_precision(*backend) for backend in FLOAT32_BACKENDS]


def _set_float32_precisions(precisions: tuple[str | None, list[str]]) -> None:
    torch.set_float32_matmul_precision(precisions[0] or "highest")
    for backend, precision in zip(FLOAT32_BACKENDS, precisions[1], strict=True):
        if torch_compat.get_float32_precision(*backend) != precision:
            torch_compat.set_float32_precision(*backend, precision)


def _make_stack_setting(get_top: Callable[[], Any], pop: Callable[[], Any]) -> GlobalSetting:
    """Returns a setting whose value is the top of a stack, where a context manager that was never exited remains."""

    def pop_until(top: Any) -> None:
        while get_top() not in (top, None):
            pop()

    return GlobalSetting(get_top, pop_until)


def _make_autocast_setting(device_type: str) -> GlobalSetting:
    def set_autocast(state: tuple[bool, torch.dtype]) -> None:
        torch.set_autocast_enabled(device_type, state[0])
        torch.set_autocast_dtype(device_type, state[1])

    return GlobalSetting(
        lambda: (torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)), set_autocast
    )


GLOBAL_SETTINGS = {
    "gradient mode": GlobalSetting(torch.is_grad_enabled, torch.set_grad_enabled),
    "default dtype": GlobalSetting(torch.get_default_dtype, torch.set_default_dtype),
    "default device": GlobalSetting(
        torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)
    ),
    "float32 matmul precision": GlobalSetting(
        _get_float32_precisions,
        _set_float32_precisions,
        lambda precisions: [precision.replace("none", "ieee") for precision in precisions[1]],
    ),
    "deterministic mode": GlobalSetting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, bool),
    "filling of new tensors": _make_attribute_setting(torch.utils.deterministic, "fill_uninitialized_memory"),
    "anomaly detection": GlobalSetting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "number of threads": GlobalSetting(torch.get_num_threads, torch.set_num_threads),
    "seed": GlobalSetting(torch.initial_seed, torch.default_generator.manual_seed),
    "flushing of subnormals": GlobalSetting(lambda: float.fromhex("1p-1074") * 2 == 0, torch.set_flush_denormal),
    "autocast cache": GlobalSetting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    "stack of saved tensor hooks": _make_stack_setting(
        torch_compat.get_saved_tensor_hooks, torch_compat.pop_saved_tensor_hooks
    ),
    "stack of dispatch modes": _make_stack_setting(torch_compat.get_dispatch_mode, torch_compat.pop_dispatch_mode),
    "stack of function modes": _make_stack_setting(torch_compat.get_function_mode, torch_compat.pop_function_mode),
    **{name: _make_attribute_setting(MATMUL, name) for name in (*REDUCED_PRECISION_FLAGS, "allow_fp16_accumulation")},
    **{f"cudnn.{name}": _make_attribute_setting(CUDNN, name) for name in ("enabled", "benchmark", "deterministic")},
}


def get_global_settings(device: torch.device) -> dict[str, GlobalSetting]:
    global_settings = GLOBAL_SETTINGS.copy()
    for device_type in filter(torch.amp.is_autocast_available, {"cpu", device.type}):
        global_settings[f"autocast on {device_type}"] = _make_autocast_setting(device_type)
    if device.type == "cuda":
        global_settings["current device"] = GlobalSetting(torch.cuda.current_device, torch.cuda.set_device)
        global_settings["current stream"] = GlobalSetting(torch.cuda.current_stream, torch.cuda.set_stream)
        global_settings["sync debug mode"] = GlobalSetting(
            torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode
        )
    return global_settings


@contextmanager
def check_global_state(global_settings: dict[str, GlobalSetting], measurements: list[Measurement]) -> Iterator[None]:
    """Restores each setting that the block changed, and appends a failure for it to `measurements`."""
    initial_values = {name: setting.get() for name, setting in global_settings.items()}
    try:
        yield
    finally:
        for name, setting in global_settings.items():
            if (value := setting.get()) != initial_values[name]:
                setting.set(initial_values[name])
                if setting.normalize(value) != setting.normalize(initial_values[name]):
                    message = f"torch's {name} was left changed"
                    measurements.append(make_failure("overwritten", message, "", Clause.INDEPENDENT_CALLS))


@contextmanager
def override_global_settings(values: dict[str, Any]) -> Iterator[None]:
    initial_values = {name: GLOBAL_SETTINGS[name].get() for name in values}
    try:
        for name, value in values.items():
            GLOBAL_SETTINGS[name].set(value)
        yield
    finally:
        for name, value in initial_values.items():
            GLOBAL_SETTINGS[name].set(value)
