import datetime
import random

import pytest

from kernelproof import implementation
from kernelproof.reports.html import render_html
from kernelproof.reports.junit import render_junit
from kernelproof.reports.snippets import format_waiver
from kernelproof.reports.terminal import render_sections
from kernelproof.runner.grouping import create_finding
from kernelproof.schema.case_result import CaseResult, make_failure
from kernelproof.schema.clause import Clause
from kernelproof.schema.waiver import Waiver, load_waivers
from support import fakes
from support.command import build_run_arguments, run_kernelproof
from support.fakes import (
    build_report,
    is_sum_reduction,
    make_fatal_result,
    make_measurement,
    make_result,
    measure_sums,
    return_when,
    scale_sum_error,
)

SUMS = '[[waiver]]\nreason = "Sums are off"\noperators = "l1_loss"\nclauses = 7\nwhen.options.reduction = "sum"\n'
SUM = fakes.make_case(options={"reduction": "sum"})


def make_waiver(**scope):
    return Waiver(**{"reason": "known", "operators": ["l1_loss"], "clauses": [1]} | scope)


@pytest.mark.parametrize(
    ("part", "inside", "outside"),
    [
        ("operators", ["mse_loss", "l1_loss"], ["mse_loss"]),
        ("symptoms", ["wrong"], ["not_finite"]),
        ("clauses", [1, 4], [4]),
        ("dtypes", ["float32"], ["float16"]),
        ("devices", ["CPU"], ["cuda"]),
        ("tensors", ["loss"], ["grad_input"]),
        ("when", {"options.reduction": ["sum"]}, {"options.reduction": ["none"]}),
        ("when", {"options.reduction": True}, {"options.reduction": False}),
        ("when", {"layouts.input": False}, {"layouts.input": True}),
        ("at_least", {"columns": 5}, {"columns": 6}),
        ("at_most", {"columns": 5}, {"columns": 4}),
        ("other_features", ["options.reduction"], []),
        ("messages", ["other", "loss * off"], ["off*loss"]),
        ("floor", 3, 3.1),
        ("ceiling", 3, 2.9),
        ("expires", datetime.date.today() + datetime.timedelta(1), datetime.date.today() - datetime.timedelta(1)),
    ],
)
def test_each_part_of_the_scope_narrows_it(part, inside, outside):
    assert make_waiver(**{part: inside}).matches_failure(SUM, Clause.VALUES, make_measurement(3), "cpu")
    assert not make_waiver(**{part: outside}).matches_failure(SUM, Clause.VALUES, make_measurement(3), "cpu")


def test_a_nan_is_above_any_ceiling():
    assert not make_waiver(ceiling=1e300).matches_failure(SUM, Clause.VALUES, make_failure("not_finite", "NaN"), "cpu")


@pytest.mark.parametrize("symptom", ["crash", "timeout"])
def test_crash_waiver_requires_explicit_symptom(symptom):
    assert not make_waiver().matches_failure(SUM, Clause.VALUES, make_failure(symptom, ""), "cpu")
    assert make_waiver(symptoms=[symptom]).matches_failure(SUM, Clause.VALUES, make_failure(symptom, ""), "cpu")


def test_a_waived_failure_is_listed_and_is_no_pass(file):
    report = build_report(scale_sum_error(3), waivers=file(SUMS))
    assert (report.failed, report.verdicts[0].verdict) == (False, "conforms_with_waivers")
    assert report.cases == {"passed": 93, "waived": 3}
    assert dict(render_sections(report))["waivers"] == "waived 3 cases: Sums are off (l1_loss; line 1)"


def test_a_second_failure_in_a_waived_case_still_fails(file):
    both = CaseResult(measurements=[make_measurement(3), make_measurement(3, "grad_input")])
    report = build_report(return_when(is_sum_reduction, both), waivers=file(SUMS + 'tensors = "loss"'))
    assert report.failed
    assert [finding.message for finding in report.findings] == ["grad_input is off"]


def test_an_expired_waiver_fails_a_run_that_has_no_failure(file):
    report = build_report(waivers=file(SUMS + "expires = 2020-01-01"))
    assert (report.failed, report.verdicts[0].verdict) == (True, "incomplete")
    assert dict(render_sections(report))["waivers"] == "expired on 2020-01-01: Sums are off (l1_loss; line 1)"


def test_a_waiver_that_matches_nothing_is_reported(file):
    report = build_report(waivers=file(SUMS))
    assert (report.failed, report.verdicts[0].verdict) == (False, "conforms")
    assert dict(render_sections(report))["waivers"] == "matched nothing: Sums are off (l1_loss; line 1)"


@pytest.mark.parametrize(
    "other",
    [
        scale_sum_error(300),
        measure_sums(make_measurement(3, "grad_input")),
        return_when(is_sum_reduction, make_fatal_result()),
        return_when(lambda case: case.options, make_result(3)),
    ],
    ids=["larger", "another tensor", "a crash", "another option"],
)
def test_a_printed_waiver_hides_no_other_failure(file, other):
    get_known_result = scale_sum_error(3)
    printed = write_printed_waivers(file, get_known_result)
    assert not build_report(get_known_result, waivers=printed).failed
    assert build_report(other, waivers=printed).failed


def test_a_printed_waiver_reads_back_the_same(file):
    full = make_waiver(reason='a "b" \\ é\n😀', when={"options.reduction": "sum"}, ceiling=1e22, expires="2030-01-02")
    assert load_waivers(file(format_waiver(full))) == [full]


def test_pasting_the_printed_waivers_makes_the_run_pass(failing, tmp_path, file):
    file(failing.output.split("would cover these findings")[1].split("\n", 1)[1].split("\n===")[0])
    extra = ("--impl", failing.directory / "mine.py", "--waivers", "file.toml")
    result = run_kernelproof(tmp_path, *build_run_arguments(*extra, tests="ordinary or drawn"))
    assert result.code == 0
    assert result.cases == {"passed": failing.cases["passed"], "waived": failing.cases["failed"]}
    assert len(result.report["waivers_sha256"]) == 64


def test_only_the_torch_adapter_brings_waivers_and_they_are_marked(file, monkeypatch):
    monkeypatch.setattr(implementation, "ADAPTER_DIRECTORY", file(SUMS, "torch-waivers.toml").parent)
    report = build_report(scale_sum_error(3), impl="torch", waivers=file(SUMS))
    assert [(use.bundled, use.cases) for use in report.waivers] == [(True, 3), (False, 0)]
    assert build_report(scale_sum_error(3), impl="torch.nn.functional").failed


def test_only_waivers_that_could_match_are_listed(file):
    unselected = [SUMS.replace("l1_loss", "mse_loss"), SUMS + 'dtypes = "float16"\n', SUMS + 'devices = "xpu"\n']
    report = build_report(dtype=["float32"], waivers=file("".join([*unselected, SUMS])))
    assert dict(render_sections(report))["waivers"] == "matched nothing: Sums are off (l1_loss; line 18)"
    assert render_html(report).count("matched nothing") == 1
    assert len(report.waivers) == 4


def test_a_waiver_fails_the_run_above_max_cases(file):
    assert not build_report(scale_sum_error(3), waivers=file(SUMS + "max_cases = 3")).failed
    report = build_report(scale_sum_error(3), waivers=file(SUMS + "max_cases = 2"))
    assert (report.failed, report.verdicts[0].verdict) == (True, "fails")
    for text in (dict(render_sections(report))["waivers"], render_html(report), render_junit(report)):
        assert "matched 3 cases, above max_cases = 2" in text


def write_printed_waivers(file, get_result, **options):
    return file(dict(render_sections(build_report(get_result, **options)))["waivers that would cover these findings"])


def drop_one_element(case):
    return make_result(6e5 / case.sizes["columns"] if case.sizes["columns"] % 4 == 3 else 0.1)


def raise_error(message):
    return CaseResult(measurements=[make_failure("error", message)])


@pytest.mark.parametrize(
    ("condition", "result"),
    [
        (lambda case: case.sizes["columns"] > 27, make_result(1e5)),
        (lambda case: case.sizes["columns"] == 20, make_result(1e5)),
        (lambda case: case.sizes["columns"] == 7, make_result(30)),
        (lambda case: case.sizes["columns"] == 7, CaseResult(measurements=[make_failure("not_finite", "NaN", "loss")])),
        (is_sum_reduction, make_result(1e5)),
    ],
    ids=["wider rows", "a size within the range", "a smaller error", "NaN", "an absent feature"],
)
def test_a_printed_waiver_for_scattered_sizes_covers_no_second_failure(file, condition, result):
    printed = write_printed_waivers(file, drop_one_element)
    assert len(load_waivers(printed)) == 1
    assert not build_report(drop_one_element, waivers=printed).failed
    assert build_report(lambda case: result if condition(case) else drop_one_element(case), waivers=printed).failed


def test_printed_waivers_separate_errors_of_different_magnitude(file):
    def get_result(case, half_precision_ratio=5):
        return make_result(1e5 if case.dtype == "float32" else half_precision_ratio)

    printed = write_printed_waivers(file, get_result)
    assert len(load_waivers(printed)) == 2
    assert not build_report(get_result, waivers=printed).failed
    assert build_report(lambda case: get_result(case, 1e4), waivers=printed).failed


def test_a_printed_waiver_names_the_error_and_the_device(file):
    def get_result(case):
        return raise_error(f"RuntimeError: width {case.sizes['columns']} at 0x7f3a\nis \x1b too large")

    printed = write_printed_waivers(file, get_result)
    assert [waiver.devices for waiver in load_waivers(printed)] == [["cuda"]]
    assert not build_report(get_result, waivers=printed).failed
    assert build_report(lambda case: raise_error("KeyError: 'width'"), waivers=printed).failed


def test_a_printed_waiver_covers_crashes_that_were_skipped(file):
    crash_always = return_when(lambda case: True, make_fatal_result())
    assert build_report(crash_always).cases["not_run"]
    assert not build_report(crash_always, waivers=write_printed_waivers(file, crash_always)).failed


@pytest.mark.parametrize("salt", range(12))
def test_printed_waivers_make_any_run_pass(file, salt):
    def get_result(case):
        generator = random.Random(f"{salt} {case}")
        measurements = [make_measurement(10 ** generator.uniform(0, 8), tensor) for tensor in ("loss", "grad_input")]
        measurements += [
            make_failure("not_finite", "NaN", "loss"),
            make_failure("error", f"{'Error ' * 9}{generator.choice('abcdef')}"),
        ]
        failures = [measurement for measurement in measurements if generator.random() < 0.2]
        return CaseResult(measurements=[make_measurement(0.1), *failures])

    assert not build_report(get_result, waivers=write_printed_waivers(file, get_result)).failed


def test_a_waiver_can_name_a_configuration():
    scope = create_finding(SUM.replace_fields(configuration=2), "values", Clause.VALUES, [make_measurement(3)]).scope
    assert scope.matches_failure(SUM.replace_fields(configuration=2), Clause.VALUES, make_measurement(3), "cpu")
    assert not scope.matches_failure(SUM.replace_fields(configuration=1), Clause.VALUES, make_measurement(3), "cpu")
