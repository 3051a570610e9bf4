"""The pytest plugin. It has no entry point: a checkout's conftest.py loads it, and so does `kernelproof run`."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytest

from ..command_line import find_report_directories, reject_positionals, reject_repeated_options, require_functions
from ..errors import UsageError, escape_unprintable
from ..execution.executor import ExecutorInfo
from ..execution.probing import probe_restrictions
from ..execution.sandbox import Sandbox
from ..implementation import ADAPTER_MODULES
from ..reports.directory import claim_directory, invalidate_report
from ..schema.clause import MARKERS
from ..settings import OPTIONS, add_options, read_settings
from .capacity import count_workers, get_host_resources
from .controller import WORKER_CONFIG_ADAPTER, Controller
from .worker import Worker

SUITES = Path(__file__).parents[1] / "suites"
SANDBOX_KEY = pytest.StashKey[tuple[Sandbox, ExecutorInfo]]()


@contextmanager
def _translate_usage_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(escape_unprintable(str(error))) from None


def _is_suite_run(config: pytest.Config) -> bool:
    paths = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]
    suites = [SUITES.resolve(), (config.rootpath / "suites").resolve()]
    is_selected = any(path.is_relative_to(suite) or suite.is_relative_to(path) for path in paths for suite in suites)
    is_selected |= "kernelproof.suites" in config.args
    return is_selected and not (config.option.help or config.option.version or config.option.markers)


def _start_sandbox(config: pytest.Config) -> tuple[Sandbox, ExecutorInfo]:
    """Starts the sandbox once, which validates the files, the implementation and the device before any test."""
    if SANDBOX_KEY not in config.stash:
        with _translate_usage_errors():
            if config.option.report and not config.option.collectonly:
                stack = ExitStack()
                config.add_cleanup(stack.close)
                stack.enter_context(claim_directory(config.option.report))
            settings = read_settings(**vars(config.option))
            sandbox = Sandbox(settings)
            config.add_cleanup(sandbox.close)
            # An adapter may lack an operator, but never because of a misspelt function name.
            if config.option.op and settings.implementation not in ADAPTER_MODULES:
                require_functions(settings.implementation, settings.operators, sandbox.info.operators)
            config.stash[SANDBOX_KEY] = sandbox, probe_restrictions(sandbox, settings, skip_launches=True)
            sandbox.stop_process()
    return config.stash[SANDBOX_KEY]


def _join_option_values(config: pytest.Config) -> None:
    """Joins options to their values, since xdist's workers take any argument that names a file for a test path."""
    arguments: list[str] = []
    for argument in map(str, config.invocation_params.args):
        arguments.append(f"{arguments.pop()}={argument}" if arguments and arguments[-1] in OPTIONS else argument)
    before = config.invocation_params
    config.invocation_params = config.InvocationParams(args=arguments, plugins=before.plugins, dir=before.dir)


def _invalidate_after_usage_error(config: pytest.Config) -> None:
    if isinstance(sys.exception(), pytest.UsageError):
        for directory in find_report_directories(list(map(str, config.invocation_params.args))):
            invalidate_report(directory)


def _check_arguments(config: pytest.Config) -> None:
    option = config.option
    if hasattr(config, "workerinput") or option.help or option.version or option.markers:
        return
    reject_repeated_options(map(str, config.invocation_params.args))
    if _is_suite_run(config):
        modules = [Path(argument) for argument in config.args if argument.endswith(".py")]
        reject_positionals([str(path) for path in modules if not path.name.startswith("test_")])
    elif option.impl or option.report:
        raise UsageError(f"--impl and --report apply to the suite, which is not in {' '.join(config.args)}")


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    add_options(parser.getgroup("kernelproof").addoption)
    # No later hook is called if the command line does not parse, but the cleanups are.
    config = pluginmanager.get_plugin("pytestconfig")
    assert isinstance(config, pytest.Config)
    config.add_cleanup(lambda: _invalidate_after_usage_error(config))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Any:
    option = config.option
    with _translate_usage_errors():
        _check_arguments(config)
    # A worker still has the --tx options, and would start workers of its own recursively.
    has_default_dist = getattr(option, "dist", None) == "no" and not hasattr(config, "workerinput")
    if has_default_dist and (option.numprocesses or option.tx) and _is_suite_run(config):
        option.dist = "worksteal"  # adjacent checks share compiled kernels, and their durations vary widely
    return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    if not _is_suite_run(config) or "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    platform = _start_sandbox(config)[1].platform
    return count_workers(*get_host_resources(), platform.device_count, platform.device_bytes, platform.device)


def pytest_configure(config: pytest.Config) -> None:
    for marker, description in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {description}")
    if (worker_input := getattr(config, "workerinput", None)) is not None:
        if "kernelproof" in worker_input:
            settings, executor_info = WORKER_CONFIG_ADAPTER.validate_json(worker_input["kernelproof"])
            sandbox = Sandbox(settings, worker_input["kernelproof_worker_index"], worker_input["workercount"])
            config.add_cleanup(sandbox.close)
            config.pluginmanager.register(Worker(sandbox, executor_info))
    elif _is_suite_run(config):
        sandbox, executor_info = _start_sandbox(config)
        with _translate_usage_errors():
            config.pluginmanager.register(Controller(config, sandbox.settings, executor_info))
        config.pluginmanager.register(Worker(sandbox, executor_info))
        if getattr(config.option, "dist", "no") != "no":
            _join_option_values(config)
