import random

import pytest

from kernelproof import serialization
from kernelproof.reports.regression.changes import Change, render_changes
from kernelproof.reports.regression.compare import compare_reports
from kernelproof.reports.regression.coverage import OLD_DEFAULT_TOLERANCES_SHA256
from kernelproof.runner.checks import check
from kernelproof.schema.case_result import CaseResult, Measurement, make_failure
from kernelproof.schema.clause import Clause
from kernelproof.schema.report import Report
from kernelproof.schema.restriction import Restriction
from support import fakes
from support.command import FORMAT1_DIRECTORY, build_run_arguments, run_kernelproof
from support.fakes import (
    add_restrictions,
    build_report,
    downgrade_report,
    is_sum_reduction,
    make_fatal_result,
    make_measurement,
    make_result,
    make_unsupported_result,
    measure_sums,
    return_when,
    scale_sum_error,
)

WAIVER = '[[waiver]]\nreason = "known"\noperators = "l1_loss"\nclauses = [1, 7]\n'


def find_regressions(new, baseline=None):
    return {change.kind for change in compare_reports(baseline or build_report(), new) if change.is_regression}


def return_above(column_count, result):
    return return_when(lambda case: case.sizes["columns"] > column_count, result)


def build_memory_report(mebibytes):
    used = mebibytes << 20
    measurement = Measurement("over_budget", False, "", "", mebibytes / 100, Clause.FORWARD_PEAK, (used, 100 << 20))
    return build_report(measure_sums(make_measurement(0.1), measurement))


@pytest.mark.parametrize(
    ("run_options", "expected"),
    [
        ({}, set()),
        ({"seed": 1}, set()),
        ({"get_result": scale_sum_error(0.25)}, set()),
        ({"get_result": scale_sum_error(0.6)}, {"error grew"}),
        ({"get_result": scale_sum_error(0.6), "seed": 1}, set()),
        ({"get_result": scale_sum_error(3)}, {"new failure"}),
        ({"get_result": return_when(is_sum_reduction, make_fatal_result()), "seed": 1}, {"new failure"}),
        ({"get_result": return_above(29, make_unsupported_result())}, {"coverage lost"}),
        ({"get_result": return_above(8, make_unsupported_result()), "seed": 1}, {"coverage lost"}),
        ({"get_result": return_when(is_sum_reduction, CaseResult("not_run", note="too large"))}, {"coverage lost"}),
        ({"get_result": lambda case: make_unsupported_result(), "present": False}, {"coverage lost"}),
        ({"dtype": ["float32"]}, {"coverage lost"}),
        ({"op": ["mse_loss"]}, {"coverage lost"}),
        ({"skip": 1}, {"coverage lost"}),
        ({"finished": False}, {"incomplete"}),
    ],
)
def test_each_kind_of_regression(run_options, expected):
    assert find_regressions(build_report(**run_options)) == expected


def test_a_pass_that_became_waived_is_coverage_lost(file):
    assert find_regressions(build_report(scale_sum_error(3), waivers=file(WAIVER))) == {"coverage lost"}


def test_an_expired_waiver_is_a_regression(file):
    assert find_regressions(build_report(waivers=file(WAIVER + "expires = 2020-01-01"))) == {"expired waiver"}


def test_memory_must_grow_clearly():
    assert find_regressions(build_memory_report(21), build_memory_report(20)) == set()
    assert find_regressions(build_memory_report(40), build_memory_report(20)) == {"memory grew"}


def test_leaving_strict_is_coverage_lost():
    assert find_regressions(build_report(), build_report(profile="strict")) == {"coverage lost"}


def test_a_known_failure_is_a_regression_only_once_it_spreads():
    baseline = build_report(return_above(20, make_result(3)))
    assert find_regressions(baseline, baseline) == find_regressions(build_report(), baseline) == set()
    assert find_regressions(build_report(return_above(19, make_result(3))), baseline) == {"new failure"}


def test_unspecified_cases_do_not_hide_lost_coverage():
    baseline = build_report(return_above(29, CaseResult("unspecified")))
    new = build_report(return_above(28, make_unsupported_result()))
    assert new.cases_digest == baseline.cases_digest
    assert find_regressions(new, baseline) == {"coverage lost"}


def test_the_same_crashes_met_in_another_order_are_no_regression():
    first = build_report(lambda case: make_fatal_result())
    second = build_report(lambda case: make_fatal_result(), checks=(fakes.check_reductions, fakes.check_widths))
    assert first.checks != second.checks
    assert find_regressions(first, second) == find_regressions(second, first) == set()


def test_unfinished_baseline_is_a_regression():
    assert find_regressions(build_report(), build_report(skip=6, finished=False)) == {"incomplete"}


def test_markdown_shows_markup_as_text():
    lines = render_changes([Change(True, "new failure", "a|b", "<b>*x*</b>\n@all [y](z)")], markdown=True).splitlines()
    assert lines[0] == "### kernelproof: 1 regression"
    assert lines[-1] == r"| new failure | a\|b | \<b\>\*x\*\</b\> \@all \[y\]\(z\) |"


def test_compare_exits_with_1_only_for_a_regression(passing, failing, tmp_path):
    passing_path, failing_path = (result.directory / "out/report.json" for result in (passing, failing))
    worse = run_kernelproof(tmp_path, "compare", passing_path, failing_path, "--markdown")
    better = run_kernelproof(tmp_path, "compare", failing_path, passing_path)
    assert (worse.code, better.code) == (1, 0)
    assert "| new failure | l1\\_loss float32 clause 1" in worse.output
    assert "now passes" in better.output


@check(Clause.VALUES)
def check_narrow_rows(context):
    return (context.make_case({"rows": 1, "columns": columns}) for columns in range(1, 8))


@pytest.mark.parametrize("convert", [lambda report: report, downgrade_report], ids=["current", "older release"])
@pytest.mark.parametrize("seed", [0, 1])
def test_skipping_the_failing_tests_is_coverage_lost(convert, seed):
    options = {"get_result": return_above(20, make_result(3)), "checks": (fakes.check_widths, check_narrow_rows)}
    baseline, new = convert(build_report(**options)), build_report(**options, skip=3, seed=seed)
    assert not new.failed
    assert {change.kind for change in compare_reports(baseline, new)} - {"not compared"} == {"coverage lost"}
    assert find_regressions(new, convert(new)) == set()


def test_deselecting_through_pytest_addopts_is_coverage_lost(failing, tmp_path):
    arguments = build_run_arguments("--impl", failing.directory / "mine.py", "--seed", "1")
    arguments = [argument for argument in arguments if argument not in ("-k", "ordinary")]
    run_kernelproof(tmp_path, *arguments, PYTEST_ADDOPTS="-k ordinary")
    result = run_kernelproof(tmp_path, "compare", failing.directory / "out/report.json", "out/report.json")
    assert result.code == 1
    assert "no longer ran: test_drawn" in result.output


def test_a_lower_level_or_the_interpreter_is_coverage_lost():
    assert find_regressions(build_report(level="ci", seed=1)) == {"coverage lost"}
    assert find_regressions(build_report(), build_report(level="ci", seed=1)) == set()
    assert find_regressions(build_report(lambda case: make_result(cost=1))) == {"coverage lost"}


@pytest.mark.parametrize(
    ("name", "looser", "tighter"),
    [
        ("rtol.standard.float16.result", 0.1, 1e-9),
        ("typical.least_elements", 9999, 10),
        ("bias.widest_bound", 2.0, 99.0),
        ("memory.slack", 2**30, 0),
        ("memory.budgets.l1_loss.forward", "'outputs + input + 64 * rows + slack'", "'outputs + slack'"),
        ("memory.budgets.default.leak", "'1'", "'0 * rows'"),
    ],
)
def test_only_looser_tolerances_are_coverage_lost(file, name, looser, tighter):
    loose, tight = (build_report(tolerances=file(f"{name} = {value}")) for value in (looser, tighter))
    assert find_regressions(loose) == {"coverage lost"}
    assert find_regressions(tight) == find_regressions(loose, loose) == set()
    assert find_regressions(build_report(), loose) == set()
    assert find_regressions(tight, downgrade_report(build_report())) == {"coverage lost"}


def test_limits_that_the_run_does_not_use_are_not_compared(file):
    unused = file("rtol.strict.float16.result = 0.1\nmemory.budgets.swiglu.leak = 'slack'")
    assert find_regressions(build_report(tolerances=unused)) == set()


def fail_reductions(*names, ratio=50):
    return return_when(lambda case: case.options.get("reduction") in names, make_result(ratio))


NAN = CaseResult(measurements=[make_failure("not_finite", "NaN", "loss")])
WORSENED = {
    "another option": (fail_reductions("none"), fail_reductions("none", "sum"), "new failure"),
    "another option instead": (fail_reductions("none"), fail_reductions("sum"), "new failure"),
    "NaN": (return_above(20, make_result(50)), return_above(20, NAN), "new failure"),
    "a larger error": (return_above(20, make_result(50)), return_above(20, make_result(5e7)), "error grew"),
    "a larger error in one case": (fail_reductions("sum"), fail_reductions("sum", ratio=5e7), "error grew"),
    "a larger rate": (return_above(23, make_result(50)), return_above(2, make_result(50)), "new failure"),
    "another tensor": (scale_sum_error(50), measure_sums(make_measurement(50, "grad_input")), "new failure"),
    "another exception": (
        *(measure_sums(make_failure("error", text)) for text in ("KeyError", "TypeError")),
        "new failure",
    ),
}


@pytest.mark.parametrize("waived", [False, True])
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", WORSENED)
def test_a_known_failure_does_not_hide_a_worse_one(file, name, seed, waived):
    before, after, expected = WORSENED[name]
    options = {"waivers": file(WAIVER)} if waived else {}
    baseline = build_report(before, **options)
    assert expected in find_regressions(build_report(after, seed=seed, **options), baseline)
    assert find_regressions(build_report(before, seed=seed, **options), baseline) == set()


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", ["another option instead", "NaN", "a larger error", "a larger rate"])
def test_a_baseline_from_an_older_release_does_not_hide_a_worse_failure(name, seed):
    before, after, expected = WORSENED[name]
    baseline = downgrade_report(build_report(before))
    assert expected in find_regressions(build_report(after, seed=seed), baseline)
    assert find_regressions(build_report(before, seed=seed), baseline) == set()


@pytest.mark.parametrize("waived", [False, True])
@pytest.mark.parametrize("rate", [0.1, 0.3, 0.9])
def test_data_dependent_failure_is_no_regression_on_another_seed(file, rate, waived):
    def get_result(case):
        generator = random.Random(case.seed)
        ratio = 100 * generator.lognormvariate(0, 1) if generator.random() < rate and not case.options else 0.1
        return make_result(ratio)

    options = {"waivers": file(WAIVER)} if waived else {}
    baseline = build_report(get_result, **options)
    for seed in range(1, 12):
        new = build_report(get_result, seed=seed, **options)
        assert find_regressions(new, baseline) == set()
        assert waived or find_regressions(new, downgrade_report(baseline)) == set()


def limit_columns(size):
    return Restriction(kind="max_size", name="columns", value=size, reason="declared")


def test_a_restriction_is_coverage_lost_unless_the_baseline_implies_it():
    report = build_report()
    narrow, wide = (add_restrictions(report, limit_columns(size)) for size in (64, 128))
    assert find_regressions(wide) == find_regressions(narrow, wide) == {"coverage lost"}
    assert find_regressions(wide, narrow) == find_regressions(report, wide) == set()
    assert "columns above 64: declared" in render_changes(compare_reports(wide, narrow))


@pytest.mark.parametrize(
    ("restriction", "condition"),
    [
        (Restriction(kind="dtype", name="float16", reason="declared"), lambda case: case.dtype == "float16"),
        (Restriction(kind="feature", name="options.reduction", reason="declared"), lambda case: case.options),
        (limit_columns(20), lambda case: case.sizes["columns"] > 20),
    ],
    ids=["dtype", "option", "size"],
)
def test_a_restriction_is_not_new_if_an_older_baseline_shows_it(restriction, condition):
    report = build_report(return_when(condition, make_unsupported_result()))
    assert find_regressions(add_restrictions(report, restriction), downgrade_report(report)) == set()
    complete = build_report()
    assert find_regressions(add_restrictions(complete, restriction), downgrade_report(complete)) == {"coverage lost"}


def test_errors_are_compared_with_an_older_baseline_on_the_default_tolerances():
    old_hash = {"tolerances_sha256": OLD_DEFAULT_TOLERANCES_SHA256}
    baseline = downgrade_report(build_report()).model_copy(update=old_hash)
    new = build_report(scale_sum_error(0.6))
    assert find_regressions(new, baseline) == {"error grew"}


def test_the_stored_report_works_as_a_baseline():
    baseline = serialization.load_model(Report, FORMAT1_DIRECTORY / "report.json")
    assert compare_reports(baseline, baseline) == []


def test_a_known_cause_that_needs_one_more_option_on_another_seed_is_no_regression():
    @check(Clause.LAYOUTS)
    def check_padded_inputs(context):
        options = {"reduction": "sum"} if context.seed else {}
        yield context.make_case({"rows": 3, "columns": 5}, layouts={"input": "padded"}, options=options)

    def build_seeded_report(seed):
        get_result = return_when(lambda case: case.layouts and (is_sum_reduction(case) or not seed), make_result(50))
        return build_report(get_result, checks=(fakes.check_widths, check_padded_inputs), seed=seed, dtype=["float16"])

    assert find_regressions(build_seeded_report(1), build_seeded_report(0)) == set()
