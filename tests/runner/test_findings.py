import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelproof.generation.shrinking import shrink_case
from kernelproof.operators.registry import load_registry
from kernelproof.reports.matrix import index_findings
from kernelproof.reports.snippets import format_suggested_waivers
from kernelproof.reports.terminal import describe_finding
from kernelproof.runner.checks import check
from kernelproof.runner.grouping import create_finding, deduplicate_findings
from kernelproof.scenarios.registry import get_scenario_specs
from kernelproof.schema.case_result import make_failure
from kernelproof.schema.clause import Clause
from support import fakes
from support.fakes import build_report, is_sum_reduction, make_fatal_result, make_measurement, make_result, return_when

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
cases = st.builds(
    fakes.make_case,
    dtype=st.sampled_from(["float32", "float16"]),
    sizes=st.fixed_dictionaries({"rows": st.integers(1, 200), "columns": st.integers(1, 200)}),
    options=st.sampled_from([{}, {"reduction": "sum"}, {"reduction": "none"}]),
    layouts=st.sampled_from([{}, {"input": "padded"}, {"input": "transposed"}]),
)
measurements = st.builds(make_measurement, st.floats(1.01, 1e30), st.sampled_from(["loss", "grad_input", ""]))
failures = st.lists(
    st.tuples(cases, st.sampled_from([Clause.VALUES, Clause.SIZES]), measurements, st.booleans()), max_size=8
)


def make_findings(failed):
    return [
        create_finding(case, "values", clause, [measurement], shrunk=shrunk)
        for case, clause, measurement, shrunk in failed
    ]


@seeded
@given(failures)
def test_merging_loses_no_failure_and_its_waivers_cover_each(failed):
    merged = [
        finding
        for cause in deduplicate_findings(make_findings(failed), get_scenario_specs())
        for finding in cause.self_and_related
    ]
    assert sum(finding.failures for finding in merged) == len(failed)
    for case, clause, measurement, _ in failed:
        assert any(finding.scope.matches_failure(case, clause, measurement, "cpu") for finding in merged)


@seeded
@given(st.integers(1, 300), st.integers(0, 3000), st.integers(1, 50))
def test_shrinking_finds_the_threshold_and_keeps_only_the_cause(threshold, excess, rows):
    sizes = {"rows": rows, "columns": threshold + excess}
    large = fakes.make_case(sizes=sizes, options={"reduction": "sum"}, layouts={"input": "padded"}, frozen=("target",))
    operator = load_registry()["l1_loss"]
    small = shrink_case(large, operator, lambda case: is_sum_reduction(case) and case.sizes["columns"] >= threshold, 80)
    assert small == fakes.make_case(sizes={"rows": 1, "columns": threshold}, options={"reduction": "sum"})


def test_shrinking_stops_after_its_attempts():
    attempted_cases = []
    large = fakes.make_case(sizes={"rows": 1000, "columns": 1000})
    assert shrink_case(large, load_registry()["l1_loss"], attempted_cases.append, 5) == large
    assert len(attempted_cases) == 5


def test_one_cause_is_one_finding_across_dtypes():
    (finding,) = build_report(return_when(lambda case: case.sizes["columns"] > 10, make_result(50))).findings
    assert (finding.case.sizes, finding.failures) == ({"rows": 1, "columns": 11}, 60)
    assert len(finding.scope.dtypes) == 3


def test_two_causes_are_two_findings():
    def get_result(case):
        return make_fatal_result() if is_sum_reduction(case) else make_result(50 if case.sizes["columns"] > 10 else 0)

    report = build_report(get_result)
    assert [(finding.symptom, finding.case.options) for finding in report.findings] == [
        ("wrong", {}),
        ("crash", {"reduction": "sum"}),
    ]


def test_failures_caused_by_an_overwritten_input_are_grouped_with_it():
    plain, wrong = fakes.make_case(), [make_failure("wrong", "far off", "grad_input")]
    overwritten = [make_failure("overwritten", "input was overwritten", "input", Clause.INPUTS_UNCHANGED)]
    failed = [
        (plain, "checkpoint", Clause.CHECKPOINT, wrong),
        (plain.replace_fields(layouts={"input": "one_row"}), "values", Clause.LAYOUTS, wrong),
        (plain, "values", Clause.VALUES, overwritten),
        (plain.replace_fields(options={"reduction": "sum"}), "values", Clause.OPTIONS, wrong),
    ]
    other, cause = deduplicate_findings((create_finding(*entry, shrunk=True) for entry in failed), get_scenario_specs())
    assert [entry.clause for entry in other.self_and_related] == [Clause.OPTIONS]
    clauses = {entry.clause for entry in cause.self_and_related}
    assert clauses == {Clause.INPUTS_UNCHANGED, Clause.LAYOUTS, Clause.CHECKPOINT}
    report = build_report().model_copy(update={"findings": [other, cause]})
    assert index_findings(report)["l1_loss", plain.dtype, Clause.CHECKPOINT] == [1]
    assert cause.scope.symptoms == ["overwritten"]  # so its own waiver hides no wrong value
    assert format_suggested_waivers(cause).count("[[waiver]]") == 3
    assert "layouts.input=one_row" in describe_finding(cause, "mine.py", "cpu", "standard")


@check(Clause.MASKED)
def check_masked_rows(context):
    yield context.make_case({"rows": 4, "classes": 70000}, data={"input": "masked_head"})


@pytest.mark.parametrize(
    ("is_wrong", "clause"),
    [(lambda case: case.sizes["classes"] > 32768, Clause.SIZES), (lambda case: case.data, Clause.MASKED)],
)
def test_a_finding_has_the_clause_of_its_shrunk_case(is_wrong, clause):
    report = build_report(return_when(is_wrong, make_result(50)), checks=[check_masked_rows], op=["log_softmax"])
    assert [finding.clause for finding in report.findings] == [clause]
    assert report.verdicts[0].reasons[0] == f"breaks {clause}"
