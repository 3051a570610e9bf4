"""Cases are skipped after repeated crashes or timeouts, unless a similar case has completed."""

import pytest

from support.fakes import build_report, make_fatal_result, return_when

FATAL = pytest.mark.parametrize(("symptom", "outcome"), [("crash", "crashed"), ("timeout", "timed_out")])


@FATAL
def test_repeated_fatal_failures_skip_and_count_remaining_cases(symptom, outcome):
    report = build_report(lambda case: make_fatal_result(symptom))
    assert report.cases.keys() == {outcome, "not_run"}
    assert report.cases.total() == 96
    assert report.cases[outcome] <= 30


@FATAL
def test_fatal_failures_in_one_dtype_skip_no_other_dtype(symptom, outcome):
    (verdict,) = build_report(return_when(lambda case: case.dtype == "float32", make_fatal_result(symptom))).verdicts
    assert outcome in verdict.cases["float32"]
    assert verdict.cases["float16"] == verdict.cases["bfloat16"] == {"passed": 32}


@FATAL
def test_completed_cases_prevent_skipping(symptom, outcome):
    report = build_report(
        return_when(
            lambda case: case.sizes["columns"] % 5 > 0 and case.sizes["columns"] > 3, make_fatal_result(symptom)
        )
    )
    assert report.cases == {outcome: 63, "passed": 33}


@FATAL
def test_fatal_failures_at_large_sizes_skip_no_small_case(symptom, outcome):
    report = build_report(return_when(lambda case: case.sizes["columns"] > 8, make_fatal_result(symptom)))
    assert report.cases["passed"] == 30
    assert report.cases[outcome] < 66
