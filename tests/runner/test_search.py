"""The search for the largest error, on simulated results."""

import sys
from dataclasses import replace
from random import Random
from types import ModuleType

import pytest

from kernelproof.generation.domain import Domain
from kernelproof.generation.sampling import draw_cases
from kernelproof.reports.junit import render_junit
from kernelproof.reports.regression.compare import compare_reports
from kernelproof.reports.snippets import format_suggested_waivers
from kernelproof.runner.search import maximize_score
from kernelproof.schema.restriction import Restriction
from kernelproof.settings import read_settings
from kernelproof.suites import test_search as search_suite
from support import fakes

MAX_CASES = 60
AMPLIFYING_FEATURES = {"options.softcap", "options.z_loss", "options.label_smoothing", "layouts.input", "given.weight"}
WAIVER = """
format = 1

[[waiver]]
reason = "Known"
operators = ["l1_loss"]
symptoms = ["wrong"]
ceiling = 10.0
"""


def get_search_check(max_cases=MAX_CASES):
    return replace(search_suite.test_search_for_largest_error, max_search_cases=max_cases)


def make_context(op="l1_loss", seed=0):
    settings = read_settings(op=[op], dtype=["float32"], level="acceptance", seed=seed)
    return next(get_search_check().collect_instances(settings, fakes.PLATFORM)).context


def run_search(get_result, *checks, max_cases=MAX_CASES, **options):
    return fakes.build_report(get_result, checks=(*checks, get_search_check(max_cases)), dtype=["float32"], **options)


def list_searched_cases(context, max_cases=MAX_CASES):
    searched = []

    def score_case(case):
        searched.append(case)
        return len(case.get_features())

    maximize_score(context, max_cases, score_case)
    return searched


def compute_amplified_error(case):
    """Exceeds the limit only with all five features and the reduction "sum"."""
    scale = 0.11 if case.options.get("reduction") == "sum" else 0.08
    return scale * 1.6 ** len(AMPLIFYING_FEATURES & case.get_features().keys())


@pytest.mark.parametrize(("level", "expected_count"), [("smoke", 0), ("ci", 0), ("acceptance", 3)])
def test_only_acceptance_searches(level, expected_count):
    settings = read_settings(op=["l1_loss"], level=level)
    assert len(list(get_search_check().collect_instances(settings, fakes.PLATFORM))) == expected_count


def test_the_search_finds_a_growing_error_more_often_than_random_cases():
    search_hits = random_hits = 0
    for seed in range(5):
        context, errors = make_context("cross_entropy", seed), []

        def score_case(case, errors=errors):
            errors.append(compute_amplified_error(case))
            return None if errors[-1] > 1 else errors[-1]

        maximize_score(context, search_suite.MAX_SEARCH_CASES, score_case)
        search_hits += max(errors) > 1
        drawn = draw_cases(context.operator, context.dtype, search_suite.MAX_SEARCH_CASES, str(seed))
        random_hits += max(map(compute_amplified_error, drawn)) > 1
    assert search_hits > random_hits


def test_cases_are_distinct_bounded_and_supported():
    context = make_context()
    domain = Domain(context.operator, (Restriction(kind="size_multiple", name="columns", value=8, reason=""),))
    searched = list_searched_cases(replace(context, domain=domain))
    assert len(set(map(repr, searched))) == len(searched) <= MAX_CASES
    assert len(searched) > MAX_CASES // 2
    assert all(map(domain.contains_case, searched))


def test_cases_depend_on_the_seed_but_not_on_imported_literals(monkeypatch, tmp_path_factory, capfd):
    expected = list_searched_cases(make_context())
    module = ModuleType("edited_kernel")
    path = tmp_path_factory.mktemp("source") / "edited_kernel.py"
    path.write_text(f"SIZES = {list(range(101, 300))}")
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert list_searched_cases(make_context()) == expected != list_searched_cases(make_context(seed=1))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("result", [fakes.make_result(3), fakes.make_fatal_result()], ids=["wrong", "crash"])
def test_a_failure_is_shrunk_and_fails_the_run_and_the_comparison(result):
    report = run_search(fakes.return_when(fakes.is_sum_reduction, result))
    [finding] = report.findings
    assert (finding.shrunk, finding.case.get_features()) == (True, {"options.reduction": "sum"})
    assert report.failed
    assert "<failure" in render_junit(report)
    assert "[[waiver]]" in format_suggested_waivers(finding)
    assert [change.kind for change in compare_reports(run_search(lambda case: fakes.make_result()), report)] == [
        "new failure"
    ]


@pytest.mark.parametrize("fault", ["none", "unwaived", "waived", "waived with max_cases"])
def test_another_search_path_on_the_same_seed_is_no_difference(fault, file):
    waivers = file(WAIVER + "max_cases = 1" * ("max_cases" in fault)) if fault.startswith("waived") else None
    reports, executed_cases = [], []
    for noise_seed in range(2):
        executed_cases.append(set())

        def get_result(case, noise_seed=noise_seed):
            executed_cases[-1].add(repr(case))
            # In the unwaived runs, one search meets the known fault at once and the other does not.
            if (
                fault != "none"
                and fakes.is_sum_reduction(case)
                and (waivers or noise_seed or case.sizes.get("columns") == 5)
            ):
                return fakes.make_result(3)
            if noise_seed and case.layouts:
                return fakes.make_unsupported_result()
            return fakes.make_result(Random(f"{noise_seed} {case!r}").random() if case.frozen else 0.1)

        reports.append(
            run_search(get_result, fakes.check_reductions, max_cases=search_suite.MAX_SEARCH_CASES, waivers=waivers)
        )
    first, second = reports
    assert executed_cases[0] != executed_cases[1]
    assert (first.cases_digest, first.checks, first.faults) == (second.cases_digest, second.checks, second.faults)
    assert compare_reports(first, second) == compare_reports(second, first) == []
    assert first.failed == second.failed == (fault == "unwaived")


def test_a_waived_failure_is_counted_and_does_not_end_the_search(file):
    report = run_search(fakes.return_when(fakes.is_sum_reduction, fakes.make_result(3)), waivers=file(WAIVER))
    assert not report.failed
    assert report.waivers[0].cases == report.cases["waived"] > 1


def test_an_error_of_the_executor_propagates():
    def score_case(case):
        raise OSError("broken pipe")

    with pytest.raises(OSError, match="broken pipe"):
        maximize_score(make_context(), MAX_CASES, score_case)
