import pytest

from kernelproof.schema.case_result import CaseResult
from support.fakes import (
    build_report,
    is_sum_reduction,
    make_fatal_result,
    make_result,
    make_unsupported_result,
    return_when,
)

TOO_LARGE = CaseResult("not_run", note="needs 1,000 bytes")


def test_complete_acceptance_run_conforms_and_lists_coverage():
    (verdict,) = build_report().verdicts
    assert (verdict.verdict, verdict.reasons) == ("conforms", [])
    assert verdict.covers == {dtype: ["reduction"] for dtype in ("float32", "float16", "bfloat16")}


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ({"level": "ci"}, "the level is ci"),
        ({"dtype": ["float32"]}, "not every dtype"),
        ({"skip": 1}, "1 of its tests did not run"),
        ({"get_result": lambda case: make_result(cost=1)}, "interpreter"),
        ({"get_result": return_when(is_sum_reduction, TOO_LARGE)}, "3 of its cases were not run"),
        ({"get_result": return_when(lambda case: case.options, make_unsupported_result())}, "clauses [7]"),
        ({"get_result": lambda case: make_unsupported_result(), "present": False}, "no such function"),
    ],
)
def test_partial_run_is_incomplete(run, reason):
    report = build_report(**run)
    assert report.verdicts[0].verdict == "incomplete"
    assert reason in report.verdicts[0].reasons[0]
    assert not report.failed


def test_only_default_limits_can_conform(file):
    assert build_report(tolerances=file("[typical]\nrms = 2")).verdicts[0].verdict == "incomplete"
    assert build_report(tolerances=file("[typical]\nrms = 1")).verdicts[0].verdict == "conforms"


@pytest.mark.parametrize(
    ("result", "outcome"),
    [(make_result(3), "failed"), (make_fatal_result(), "crashed"), (make_fatal_result("timeout"), "timed_out")],
)
def test_one_bad_case_fails_the_operator_under_its_own_outcome(result, outcome):
    report = build_report(return_when(lambda case: is_sum_reduction(case) and case.dtype == "float16", result))
    assert (report.verdicts[0].verdict, report.failed) == ("fails", True)
    assert report.cases == {"passed": 95, outcome: 1}


def test_an_unsupported_dtype_is_neither_passed_nor_covered():
    report = build_report(return_when(lambda case: case.dtype == "float16", make_unsupported_result()))
    assert report.cases == {"passed": 64, "unsupported": 32}
    assert list(report.verdicts[0].covers) == ["float32", "bfloat16"]


@pytest.mark.parametrize("other", [make_unsupported_result(), TOO_LARGE])
def test_an_operator_that_supports_nothing_fails(other):
    (verdict,) = build_report(lambda case: other if is_sum_reduction(case) else make_unsupported_result()).verdicts
    assert (verdict.verdict, verdict.reasons) == ("fails", ["is present, but supports no case"])


def test_missing_strict_is_reported_without_failing():
    (verdict,) = build_report(return_when(is_sum_reduction, make_result(meets_strict=False))).verdicts
    assert (verdict.verdict, verdict.meets_strict) == ("conforms", False)
