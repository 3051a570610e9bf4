"""Runs some of the suite's checks on a function, in the test's own process."""

from kernelproof.api import run_in_process
from kernelproof.execution.in_process import InProcessExecutor
from kernelproof.execution.probing import probe_restrictions
from kernelproof.settings import read_settings


def run_checks(function, operator, *names, dtypes=("float32",), level="ci", device="cpu", **options):
    """Returns the report of the checks whose names contain one of `names`, apart from those of torch.compile."""
    settings = read_settings(op=[operator], dtype=list(dtypes), level=level, device=str(device), **options)

    def is_selected(check):
        return any(name in check.generate.__name__ for name in names) and "compiled" not in check.generate.__name__

    return run_in_process(function, settings, is_selected)


def list_broken_clauses(report):
    return sorted({finding.clause.value for finding in report.findings})


def probe_function(function, operator):
    """Returns the settings, the executor info with the function's restrictions, and the executor."""
    settings = read_settings(op=[operator], device="cpu")
    executor = InProcessExecutor(settings, {operator: function})
    return settings, probe_restrictions(executor, settings, skip_launches=False), executor
