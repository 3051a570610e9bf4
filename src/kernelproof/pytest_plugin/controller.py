"""The pytest hooks of the process that collects the results, writes the report and sets the exit code."""

import sys
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest
from pydantic import TypeAdapter

from ..errors import UsageError, escape_unprintable
from ..execution.executor import ExecutorInfo
from ..reports import terminal
from ..reports.directory import remove_report, write_directory
from ..runner.aggregation import ResultAggregator
from ..runner.check_result import CheckRunResult
from ..runner.checks import collect_check_instances
from ..settings import Settings

WORKER_CONFIG_ADAPTER = TypeAdapter(tuple[Settings, ExecutorInfo])


class Controller:
    def __init__(self, config: pytest.Config, settings: Settings, executor_info: ExecutorInfo) -> None:
        self.settings, self.executor_info = settings, executor_info
        instances = collect_check_instances(settings, executor_info.platform, executor_info.restrictions)
        self.aggregator = ResultAggregator(settings, executor_info, instances)
        self.report = self.aggregator.build_report(finished=False)
        self.worker_counts: Counter[str] = Counter()  # by host
        self.directory = None if config.option.collectonly else config.option.report
        self.write_error: str | None = None
        if self.directory:  # written now, so that a killed run leaves a report marked as unfinished
            write_directory(self.directory, self.report, keep_stale=True)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # The device is named, so that a host without one fails instead of running on its CPU.
        resolved = {
            "device": self.settings.device or self.executor_info.platform.device,
            "profile": self.executor_info.profile,
        }
        worker_config = (self.settings.model_copy(update=resolved), self.executor_info)
        node.workerinput["kernelproof"] = WORKER_CONFIG_ADAPTER.dump_json(worker_config).decode()
        spec = node.gateway.spec
        host = spec.via or spec.ssh or (spec.socket or "").rpartition(":")[0]
        node.workerinput["kernelproof_worker_index"] = self.worker_counts[host]  # the index selects the worker's device
        self.worker_counts[host] += 1

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error:
            self.aggregator.errors.append(f"worker {node.gateway.id} was lost: {str(error)[-2000:]}")

    def pytest_report_header(self) -> str:
        return terminal.format_header(self.report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "kernelproof"):
            run_result = CheckRunResult.model_validate_json(report.kernelproof)
            self.aggregator.results[run_result.instance] = run_result
        elif report.failed:
            self.aggregator.errors.append(f"{report.nodeid}: {report.longreprtext[-2000:]}")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.config.option.collectonly:
            return
        codes = pytest.ExitCode
        stopped = 0 < (session.config.option.maxfail or 0) <= session.testsfailed
        ended = session.exitstatus in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED)
        self.report = self.aggregator.build_report(finished=ended and not stopped)
        if self.directory and session.exitstatus != codes.USAGE_ERROR:
            try:
                write_directory(self.directory, self.report)
            except UsageError as error:  # raising here would skip the terminal summary, and so the findings
                self.write_error = escape_unprintable(f"the report was not written: {error}")
                session.exitstatus = codes.USAGE_ERROR
        if self.directory and session.exitstatus == codes.USAGE_ERROR:
            remove_report(self.directory)
            self.directory = None
        elif stopped or (ended and self.report.failed):
            session.exitstatus = codes.TESTS_FAILED
        elif session.exitstatus == codes.OK and not (self.report.cases["passed"] or self.report.cases["waived"]):
            session.exitstatus = codes.NO_TESTS_COLLECTED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> Generator[None, Any, Any]:
        """Shows the findings instead of the failed tests, since one bug can fail hundreds of tests."""
        failed = terminalreporter.stats.get("failed", [])
        all_failed = failed.copy()
        failed[:] = [report for report in failed if not hasattr(report, "kernelproof")]
        result = yield
        failed[:] = all_failed
        if not config.option.collectonly:
            for title, body in terminal.render_sections(self.report, self.directory):
                terminalreporter.write_sep("=", title)
                terminalreporter.write_line(body)
        return result

    def pytest_unconfigure(self) -> None:
        if self.write_error:
            print(f"kernelproof: {self.write_error}", file=sys.stderr)
