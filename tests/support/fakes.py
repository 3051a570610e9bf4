"""Builds reports in this process with the real runner and aggregator, from fake case results."""

from types import SimpleNamespace

from kernelproof.execution.executor import ExecutorInfo
from kernelproof.runner.aggregation import ResultAggregator
from kernelproof.runner.check_runner import CheckRunner
from kernelproof.runner.checks import check
from kernelproof.scenarios.registry import get_scenario_specs
from kernelproof.schema.case import Case
from kernelproof.schema.case_result import CaseResult, Measurement, make_failure
from kernelproof.schema.clause import Clause
from kernelproof.schema.report import Platform
from kernelproof.settings import read_settings

PLATFORM = Platform(
    device="cuda", device_name="Fake", device_count=1, device_bytes=2**36, driver=None, system="", versions={}, tf32={}
)


@check(Clause.VALUES)
def check_widths(context):
    return (context.make_case({"rows": 3, "columns": columns}) for columns in range(1, 31))


@check(Clause.OPTIONS)
def check_reductions(context):
    return (context.make_case({"rows": 3, "columns": 5}, options={"reduction": name}) for name in ("sum", "none"))


DEFAULT_CHECKS = (check_widths, check_reductions)


def make_case(**fields):
    return Case(**{"operator": "l1_loss", "dtype": "float32", "sizes": {"rows": 3, "columns": 5}} | fields)


def make_measurement(ratio, tensor="loss"):
    return Measurement("wrong", ratio > 1, tensor, f"{tensor} is off", ratio)


def make_result(ratio=0.1, **fields):
    return CaseResult(measurements=[make_measurement(ratio)], **fields)


def make_fatal_result(symptom="crash"):
    return CaseResult(measurements=[make_failure(symptom, "the process ended")])


def make_unsupported_result():
    return CaseResult("unsupported", note="Not Here")


def build_report(get_result=None, *, checks=DEFAULT_CHECKS, present=True, skip=0, finished=True, **options):
    """Returns the report of a run in which `get_result` gives each result and the first `skip` checks do not run."""
    get_result = get_result or (lambda case: make_result())
    settings = read_settings(**{"op": ["l1_loss"], "level": "acceptance", "seed": 0} | options)
    operators, profile = settings.operators * present, settings.profile or "standard"
    info = ExecutorInfo("cuda:0", PLATFORM, operators, profile, get_scenario_specs(), {})
    instances = [instance for definition in checks for instance in definition.collect_instances(settings, PLATFORM)]
    aggregator = ResultAggregator(settings, info, instances)
    runner = CheckRunner(SimpleNamespace(info=info, execute=lambda request: get_result(request.case)), settings)
    aggregator.results = {instance.name: runner.run_check(instance) for instance in aggregator.instances[skip:]}
    return aggregator.build_report(finished=finished)


def return_when(condition, result):
    return lambda case: result if condition(case) else make_result()


def is_sum_reduction(case):
    return case.options.get("reduction") == "sum"


def measure_sums(*measurements):
    return return_when(is_sum_reduction, CaseResult(measurements=list(measurements)))


def scale_sum_error(ratio):
    return measure_sums(make_measurement(ratio))


def add_restrictions(report, *restrictions, excluded_clauses=()):
    changes = {"restrictions": list(restrictions), "excluded_clauses": list(excluded_clauses)}
    return report.model_copy(update={"verdicts": [verdict.model_copy(update=changes) for verdict in report.verdicts]})


def downgrade_report(report):
    """Removes the fields that release 0.1.0 does not write."""
    return report.model_copy(update={"tests": None, "limits": None, "faults": None})
