"""The command line. Each command imports what it needs, so that none but `bench` imports torch here."""

import argparse
import io
import os
import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from . import __version__, serialization
from .errors import UsageError, escape_line, escape_unprintable
from .settings import add_options, read_settings

FAILED, INTERRUPTED, USAGE_ERROR, NOTHING_CHECKED = 1, 2, 4, 5


class StoreOnce(argparse.Action):
    """Rejects a repeated option. argparse's default action would drop all but the last value."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        parsed_options = vars(namespace).setdefault("parsed_options", set())
        if self.dest in parsed_options:
            raise argparse.ArgumentError(self, "given more than once, but it takes one value")
        parsed_options.add(self.dest)
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.register("action", None, StoreOnce)

    def error(self, message: str) -> None:  # type: ignore[override]
        raise UsageError(f"{message} (see {self.prog} --help)")


def run_suite(arguments: list[str]) -> int:
    import pytest

    from .command_line import reject_positionals

    class PositionalCheck:
        """Rejects positional arguments. Only pytest's parser can tell one from the value of a pytest option."""

        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
            config = yield
            positionals = list(config.args)
            if tests[-1] in positionals:
                positionals.remove(tests[-1])
            reject_positionals(positionals)
            return config

    # Neither the configuration nor the conftest.py of the project that it is run from applies.
    options = [f"--config-file={os.devnull}", "--noconftest", "-p", "no:cacheprovider", "--import-mode=importlib"]
    options.append("--assert=plain")  # the suites assert nothing, and every worker would rewrite all of Hypothesis
    options += ["-p", "kernelproof.pytest_plugin.hooks"]
    if any(argument.startswith("--tx") for argument in arguments):
        tests = ["--pyargs", "kernelproof.suites"]  # a module name, since the path may differ between hosts
    else:
        suites = Path(__file__).with_name("suites")
        tests = ["-n", "auto", f"--rootdir={suites}", str(suites)]
    return int(pytest.main([*options, *tests, *arguments], [PositionalCheck()]))


def compare_files(options: argparse.Namespace) -> int:
    from .benchmark.results import compare_results
    from .reports.regression.changes import render_changes
    from .reports.regression.compare import compare_reports
    from .schema.benchmark import Results
    from .schema.report import Report

    paths = (options.baseline, options.new)
    is_benchmark = ["timings" in serialization.read_document(path) for path in paths]
    if is_benchmark[0] != is_benchmark[1]:
        raise UsageError(f"{paths[is_benchmark[1]]} is a benchmark and {paths[is_benchmark[0]]} is not")
    if is_benchmark[0]:
        changes = compare_results(*(serialization.load_model(Results, path) for path in paths))
    else:
        changes = compare_reports(*(serialization.load_model(Report, path) for path in paths))
    print(render_changes(changes, markdown=options.markdown))
    return FAILED if any(change.is_regression for change in changes) else 0


def replay_case(options: argparse.Namespace) -> int:
    from .execution.executor import ExecutionRequest, execute_case
    from .execution.sandbox import Sandbox
    from .schema.finding import SavedCase

    saved = serialization.load_model(SavedCase, options.case)
    settings = read_settings(**vars(options) | {"profile": options.profile or saved.profile})
    with serialization.convert_to_usage_error(f"{options.case}: case"):
        case = settings.registry.parse_case(saved.case)
    with closing(Sandbox(settings)) as sandbox:
        device = sandbox.info.device
        print(escape_line(str(case)))
        print(escape_line(f"{settings.implementation} on {device}, profile {settings.profile}"))
        if options.impl is None and saved.found_with != settings.implementation:
            print(f"It was found with {saved.found_with!r}, which is loaded only if you name it with --impl.")
        result = execute_case(sandbox, ExecutionRequest(saved.trial, case))
    for measurement in result.failures:
        print(f"breaks {measurement.clause or saved.clause}: {escape_unprintable(measurement.message)}")
    if result.failures:
        return FAILED
    if result.status != "completed":
        print(f"{result.status.replace('_', ' ')}: {escape_unprintable(result.note)}")
        return NOTHING_CHECKED
    print("passed")
    return 0


def run_benchmark(options: argparse.Namespace) -> int:
    from .benchmark.command import run_benchmark_command

    return run_benchmark_command(options)


def build_parser() -> Parser:
    parser = Parser(prog="kernelproof", description="A conformance suite for training kernels.")
    parser.add_argument("--version", action="version", version=f"kernelproof {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    epilog = "Other arguments go to pytest: -m accuracy|contract|memory|compile, -k TEXT, -x, -n WORKERS, --tx GATEWAY."
    command = commands.add_parser("run", help="run the suite", epilog=epilog, allow_abbrev=False)
    add_options(command.add_argument)

    command = commands.add_parser("compare", help="exit with 1 if a report or benchmark is worse than a baseline")
    command.add_argument("baseline", type=Path, metavar="BASELINE.json")
    command.add_argument("new", type=Path, metavar="NEW.json")
    command.add_argument("--markdown", action="store_true", help="print Markdown for a pull request")
    command.set_defaults(handler=compare_files)

    command = commands.add_parser("replay", help="run a saved case again")
    command.add_argument("case", type=Path, metavar="CASE.json")
    add_options(command.add_argument, ("--impl", "--device", "--profile", "--tolerances", "--case-timeout"))
    command.set_defaults(handler=replay_case)

    command = commands.add_parser("bench", help="time implementations side by side")
    command.add_argument(
        "--impl", action="append", metavar="NAME|MODULE|FILE.py", help="repeatable (default: kernelproof, torch)"
    )
    add_options(command.add_argument, ("--op", "--device"))
    command.add_argument("--dtype", action="append", metavar="NAME", help="repeatable (default: bfloat16)")
    command.add_argument("--size", action="append", metavar="AxB", help="such as 8192x32000; repeatable")
    command.add_argument(
        "--with",
        action="append",
        dest="features",
        metavar="FEATURE[,FEATURE]",
        help="time a variant: bias, autocast, plain, label_smoothing=0.1, layouts.input=padded; repeatable",
    )
    command.add_argument("--repeats", type=int, default=20, metavar="N", help="timed calls per row (default: 20)")
    command.add_argument("--json", type=Path, metavar="FILE", help="write the results")
    command.add_argument("--plot", type=Path, metavar="FILE", help="write a plot, as PNG, SVG or PDF")
    command.add_argument("--trace", type=Path, metavar="DIR", help="write a profiler trace of each row")
    command.set_defaults(handler=run_benchmark)
    return parser


def _invalidate_reports(arguments: list[str]) -> None:
    from .command_line import find_report_directories
    from .reports.directory import invalidate_report

    for directory in find_report_directories(arguments):
        invalidate_report(directory)


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack some characters
    try:
        if arguments[:1] == ["run"]:
            build_parser().parse_known_args(arguments)  # handles --help, and errors in kernelproof's own options
            return run_suite(arguments[1:])
        options = build_parser().parse_args(arguments)
        return int(options.handler(options))
    except UsageError as error:
        print(f"kernelproof: {escape_unprintable(str(error))}", file=sys.stderr)
        _invalidate_reports(arguments)
        return USAGE_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED
