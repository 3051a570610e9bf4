"""The pytest hooks of a process that collects and runs checks."""

from collections.abc import Generator
from functools import cached_property
from typing import Any

import pytest

from ..execution.executor import ExecutorInfo
from ..execution.sandbox import Sandbox
from ..reports.terminal import describe_finding
from ..runner.check_result import CheckRunResult
from ..runner.check_runner import CheckRunner
from ..runner.checks import Check, CheckInstance


class CheckItem(pytest.Item):
    def __init__(self, *, instance: CheckInstance, worker: "Worker", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.instance, self.worker = instance, worker
        self.run_result: CheckRunResult | None = None
        self.add_marker(instance.check.clauses[0].marker)

    def runtest(self) -> None:
        runner = self.worker.runner
        result = self.run_result = runner.run_check(self.instance)
        if result.findings:
            run_settings = (runner.settings.implementation, result.platform.device, runner.info.profile)
            pytest.fail(
                "\n\n".join(describe_finding(finding, *run_settings) for finding in result.findings), pytrace=False
            )
        if result.cases["waived"]:
            pytest.xfail("waived")
        if not result.cases["passed"]:
            notes = sorted({note for check in result.checks.values() for note in check.notes})
            pytest.skip(f"{'unsupported' if result.cases['unsupported'] else 'not run'}: {'; '.join(notes)}")

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, self.instance.check.generate.__code__.co_firstlineno - 1, self.name


def _get_sort_key(instance: CheckInstance) -> tuple[bool, str, str]:
    """Orders the checks so that few workers compile the same kernel, since each starts on a contiguous range.

    High-memory checks hold the device for seconds. They come last, so that few workers wait while others have work.
    """
    return (
        instance.check.high_memory and instance.context.level == "acceptance",
        instance.context.operator.name,
        instance.context.dtype,
    )


class Worker:
    def __init__(self, sandbox: Sandbox, executor_info: ExecutorInfo) -> None:
        """`executor_info` comes from the controller, so that every worker collects the same tests."""
        self.sandbox, self.executor_info = sandbox, executor_info

    @cached_property
    def runner(self) -> CheckRunner:
        return CheckRunner(self.sandbox, self.sandbox.settings)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, obj: object) -> list[CheckItem] | None:
        if not isinstance(obj, Check):
            return None
        instances = obj.collect_instances(
            self.sandbox.settings, self.executor_info.platform, self.executor_info.restrictions
        )
        return [
            CheckItem.from_parent(collector, name=instance.name, instance=instance, worker=self)
            for instance in instances
        ]

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.sort(key=lambda item: _get_sort_key(item.instance) if isinstance(item, CheckItem) else ())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(item, CheckItem) and call.when == "call" and item.run_result is not None:
            report.kernelproof = item.run_result.model_dump_json()  # xdist sends a report's extra attributes along
        return report
