"""Reads the options of `kernelproof bench`, benchmarks each case, and writes the results."""

import argparse
import datetime
import os
import sys

import torch

from .. import __version__, implementation, serialization
from ..comparison.comparator import Comparator
from ..errors import PlatformLimitError, UsageError, parse_choice
from ..execution import devices
from ..goldens.precision import UnspecifiedResultError
from ..interpreter.cost import cost_counter
from ..schema.benchmark import Results, Timing
from ..schema.case import Case
from ..settings import read_settings
from .results import render_timings
from .runner import benchmark_case
from .selection import select_cases


def _validate_options(options: argparse.Namespace) -> None:
    """Validates the options and creates the output directories, so that no error discards the measurements."""
    if options.repeats < 1:
        raise UsageError(f"--repeats must be at least 1, not {options.repeats}")
    if options.plot:
        parse_choice("kind of plot", options.plot.suffix[1:], ("png", "svg", "pdf"))
    paths = [path for path in (options.json, options.plot) if path]
    for path in paths:
        if path.is_dir():
            raise UsageError(f"{path} is a directory")
    for directory in filter(None, (*(path.parent for path in paths), options.trace)):
        with serialization.convert_to_usage_error(directory):
            directory.mkdir(parents=True, exist_ok=True)


def run_benchmark_command(options: argparse.Namespace) -> int:
    _validate_options(options)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints a line each time it starts and stops
    settings = read_settings(op=options.op, dtype=options.dtype or ["bfloat16"])
    device_name = options.device or devices.get_default_device_type()
    device_type = devices.parse_device_type(device_name)
    cases: list[Case] = []
    for name in settings.operators:
        cases += select_cases(settings.registry[name], settings.dtypes, options.size, options.features, device_type)
    devices.prepare_triton(device_type)
    names = map(implementation.resolve_implementation_name, options.impl or ["kernelproof", "torch"])
    modules = {name: implementation.load_implementation(name, settings.operators) for name in names}
    device, comparator = devices.open_device(device_name, 0), Comparator(settings.tolerances, "standard")
    platform = devices.describe_platform(device, *(module.library for module in modules.values()))
    started = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
    print(f"{platform.device_name}: median of {options.repeats} calls ± half their interquartile range\n")

    timings: list[Timing] = []
    for case in cases:
        operator = settings.registry[case.operator]
        functions = {
            name: module.functions[operator.name]
            for name, module in modules.items()
            if operator.name in module.functions
        }
        required_bytes = operator.estimate_peak_bytes(case)
        try:
            if required_bytes > platform.device_bytes:
                raise MemoryError(f"needs about {required_bytes:,} bytes")
            if not functions:
                continue
            case_timings = benchmark_case(functions, operator, case, device, comparator, options.repeats, options.trace)
        except (MemoryError, torch.OutOfMemoryError, UnspecifiedResultError, PlatformLimitError) as reason:
            print(f"{case}\n  not run: {str(reason)[:200]}\n", file=sys.stderr)
            continue
        print(render_timings(case_timings), flush=True)
        timings += case_timings
    if cost_counter.total_cost:
        print("Triton's interpreter ran some of these kernels, so their times say nothing of a GPU.")

    metadata = {"format": 1, "suite_version": __version__, "started": started, "repeats": options.repeats}
    metadata |= {"platform": platform, "interpreter": cost_counter.total_cost > 0}
    results = Results.model_validate(metadata | {"timings": timings})
    if options.json:
        serialization.write_text_atomically(options.json, results.model_dump_json(indent=1))
    if options.plot:
        from .plot import plot_results

        plot_results(results, options.plot)
    return 0 if any(timing.peak_bytes is not None for timing in timings) else 5
