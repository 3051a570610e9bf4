"""Selects the configuration of autotuned Triton kernels by index, so that each can be checked and none is timed.

Triton is imported on first use, since this module is preloaded before the interpreter is enabled.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from typing import Any

DEFAULT_OPTIONS = {"num_ctas": 1, "num_stages": 3}  # of triton.Config, omitted from descriptions

_tuner_lock = threading.RLock()  # a tuner keeps a launch's arguments and saved tensors in its attributes


@dataclass
class AutotuneRecord:
    """The autotuned kernels that were launched in one block."""

    configuration_count: int = 0  # the maximum over launches, after pruning
    selections: dict[Any, tuple[int, Any]] = field(default_factory=dict)  # each tuner's last index and configuration

    def describe_selections(self) -> str:
        return "; ".join(_describe_selection(tuner, *selection) for tuner, selection in self.selections.items())


def _describe_selection(tuner: Any, index: int, config: Any) -> str:
    options = ", ".join(
        f"{name}: {value}" for name, value in config.all_kwargs().items() if DEFAULT_OPTIONS.get(name, ()) != value
    )
    return f"autotune configuration {index} of `{tuner.base_fn.__name__}` ({options})"


@cache
def import_triton() -> Any:
    """Returns None if Triton is not installed."""
    try:
        return import_module("triton")
    except ImportError:
        return None


def replace_attribute(stack: ExitStack, owner: type, name: str, value: Any) -> None:
    """Restores it when `stack` closes, at a fraction of the cost of unittest.mock.patch."""
    stack.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def _iterate_subclasses(base: type[Any]) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _iterate_subclasses(subclass)


def _is_discarded(error: BaseException) -> bool:
    """Whether Triton's tuner drops a configuration that raises `error`."""
    triton = import_triton()
    errors = triton.runtime.errors
    while isinstance(error, errors.InterpreterError) and error.__cause__ is not None:
        error = error.__cause__
    discarded = (errors.OutOfResources, errors.PTXASError, triton.compiler.errors.CompileTimeAssertionFailure)
    return isinstance(error, discarded)


def _run_trial_launch(tuner: Any, launch: Callable[[], Any], arguments: dict[str, Any]) -> None:
    """Has the side effects of tuning, which corrupt an in-place kernel that lacks reset_to_zero or restore_value."""
    tuner.pre_hook(arguments)
    try:
        launch()
    except Exception as error:
        tuner.post_hook(arguments, exception=error)
        raise
    tuner.post_hook(arguments, exception=None)
    tuner.pre_hook(arguments, reset_only=True)


def _wrap_run(original: Any, index: int, record: AutotuneRecord, trial_launch: bool) -> Any:
    original = getattr(original, "original_run", original)  # an inner block overrides an outer one

    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _tuner_lock:
            return run_selected(tuner, args, kwargs)

    def run_selected(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(tuner.configs) <= 1:
            record.configuration_count = max(record.configuration_count, 1)
            return original(tuner, *args, **kwargs)
        # A copy with one configuration does no tuning, yet runs whatever else a subclass adds to `run`.
        pinned = copy.copy(tuner)
        pinned.cache, pinned.nargs = {}, dict(zip(tuner.arg_names, args, strict=False))
        arguments, configs = pinned.nargs | kwargs, list(pinned.prune_configs(kwargs))
        if not configs:
            raise ValueError(f"prune_configs_by left no configuration of `{tuner.base_fn.__name__}`")
        record.configuration_count = max(record.configuration_count, len(configs))
        needs_trial = trial_launch and len(configs) > 1 and tuner not in record.selections
        launch = partial(original, pinned, *args, **kwargs)
        for offset in range(len(configs)):
            selected = (index + offset) % len(configs)
            config = tuner.best_config = configs[selected]  # Liger reads best_config after a launch
            pinned.configs = [config]
            if len(configs) > 1:
                record.selections[tuner] = (selected, config)
            try:
                if needs_trial:
                    _run_trial_launch(tuner, launch, arguments | config.all_kwargs())
                return launch()
            except Exception as error:
                if offset == len(configs) - 1 or not _is_discarded(error):
                    raise

    run.original_run = original  # type: ignore[attr-defined]
    return run


@contextmanager
def select_configuration(index: int, *, trial_launch: bool = True) -> Iterator[AutotuneRecord]:
    """On all threads, runs each autotuned kernel with its pruned configuration `index`, modulo their count.

    With `trial_launch`, a kernel's first launch in the block is repeated between its tuner's hooks, as in tuning.
    """
    record = AutotuneRecord()
    with ExitStack() as stack:
        if (triton := import_triton()) is not None:
            for owner in set(_iterate_subclasses(triton.runtime.Autotuner)):
                if "run" in vars(owner):
                    replace_attribute(stack, owner, "run", _wrap_run(vars(owner)["run"], index, record, trial_launch))
        yield record
