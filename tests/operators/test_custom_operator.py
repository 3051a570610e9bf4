"""Every generic check applies to an operator from its declaration alone."""

from dataclasses import replace

import pytest
import torch
from operators.masked_scale import DEFAULT_SLOPES, MASKED_SCALE, make_sizes

from kernelproof.api import run_in_process
from kernelproof.errors import UsageError
from kernelproof.generation.context import GenerationContext
from kernelproof.generation.domain import Domain
from kernelproof.generation.shrinking import shrink_case
from kernelproof.operators.constraints import AtLeast, MultipleOf, satisfy_constraints
from kernelproof.operators.parameters import Output
from kernelproof.operators.registry import load_registry
from kernelproof.reports.directory import write_directory
from kernelproof.runner.checks import CheckInstance, _load_checks
from kernelproof.scenarios.multi_call import increase_sizes
from kernelproof.schema.case import Case
from kernelproof.schema.clause import Clause
from kernelproof.schema.finding import SavedCase
from kernelproof.schema.restriction import Restriction
from kernelproof.serialization import load_model
from kernelproof.settings import read_settings
from support.in_process import list_broken_clauses, run_checks

MODULES = ("operators.masked_scale",)
CASE = Case(operator="masked_scale", dtype="float32", sizes=make_sizes(6, 15, 3))


def masked_scale(x, keep, scales, *, slopes=DEFAULT_SLOPES):
    scaled = torch.where(keep, x.float() * scales.float().repeat_interleave(x.shape[1] // len(scales)), 0.0)
    return keep.sum(1), *((slope * scaled).to(x.dtype) for slope in slopes)


class SwapGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        return left.clone(), right.clone()

    @staticmethod
    def backward(ctx, grad_left, grad_right):
        return grad_right, grad_left


def swap_upstream_gradients(x, keep, scales, **options):
    count, *outputs = masked_scale(x, keep, scales, **options)
    return count, *SwapGradients.apply(*outputs)


def ignore_mask(x, keep, scales, **options):
    return keep.sum(1), *masked_scale(x, torch.ones_like(keep), scales, **options)[1:]


def miscount_long_rows(x, keep, scales, **options):
    """The error of 1 in a count above 500 is within the rounding tolerance of bfloat16."""
    count, *outputs = masked_scale(x, keep, scales, **options)
    return count + (count > 500), *outputs


def return_float_count(x, keep, scales, **options):
    count, *outputs = masked_scale(x, keep, scales, **options)
    return count.float(), *outputs


def run_smoke_checks(function, *names, **options):
    options = {"dtypes": ["bfloat16"], "level": "smoke", "operator_modules": MODULES} | options
    return run_checks(function, "masked_scale", *names, **options)


def test_correct_implementation_passes_accuracy_and_contract():
    settings = read_settings(
        operator_modules=MODULES, op=["masked_scale"], dtype=["bfloat16"], level="smoke", device="cpu"
    )
    report = run_in_process(masked_scale, settings, lambda check: check.clauses[0].marker in ("accuracy", "contract"))
    assert [(finding.message, str(finding.case)) for finding in report.findings] == []
    assert list(report.cases) == ["passed"]
    passed_clauses = {check.clause for check in report.checks if check.outcome == "passed"}
    assert passed_clauses >= {1, 2, 3, 4, 5, 7, 9, 10, 11, 12, 13, 14, 15, 16, 18, 19, 20, 21, 22, 23, 39, 40, 42, 43}


@pytest.mark.parametrize(
    ("function", "clause", "result_name"),
    [
        (swap_upstream_gradients, Clause.VALUES, "grad_x"),
        (ignore_mask, Clause.VALUES, "left"),
        (miscount_long_rows, Clause.VALUES, "count"),
        (return_float_count, Clause.RESULT_METADATA, "count"),
    ],
)
def test_faulty_implementation_fails(function, clause, result_name):
    report = run_smoke_checks(function, "ordinary")
    assert list_broken_clauses(report) == [clause]
    assert any(result_name in finding.message for finding in report.findings)


@pytest.mark.parametrize("check_name", ["vmap", "other_derivatives"])
def test_transforms_compare_gradients_beside_a_non_differentiable_output(check_name):
    def double_gradient(x, keep, scales, **options):
        return masked_scale(x + (x - x.detach()), keep, scales, **options)

    report = run_smoke_checks(double_gradient, check_name)
    assert {finding.symptom for finding in report.findings} == {"wrong"}


def test_tuple_option_round_trips_through_a_saved_case(tmp_path):
    def ignore_slopes(x, keep, scales, slopes=DEFAULT_SLOPES):
        return masked_scale(x, keep, scales)

    report = run_smoke_checks(ignore_slopes, "ordinary")
    write_directory(tmp_path, report)
    finding = report.findings[0]
    path = tmp_path / "cases" / finding.file_name
    case = load_registry(MODULES).parse_case(load_model(SavedCase, path).case)
    assert (case, case.options) == (finding.case, {"slopes": (0.5, 2.0)})
    assert finding.scope.when == {"options.slopes": ["(0.5, 2.0)"]}


def test_unsupported_tuple_value_is_replaced():
    restriction = Restriction(kind="feature", name="options.slopes", value=(0.5, 2.0), reason="")
    fitted = Domain(MASKED_SCALE, (restriction,)).fit_case(CASE.replace_fields(options={"slopes": (0.5, 2.0)}))
    assert fitted.options == {"slopes": (2, 0.25)}


@pytest.mark.parametrize("batch_axis", ["tokens", None])
def test_every_generated_case_is_valid(batch_axis):
    operator = replace(MASKED_SCALE, batch_axis=batch_axis)
    context = GenerationContext(Domain(operator), "bfloat16", ("bfloat16",), "ci", 0, "cuda", 1)
    for check in (check for check in _load_checks() if check.applies_to(context)):
        requests = CheckInstance(check, context).generate_requests()
        assert requests, check.generate.__name__
        for request in requests:
            operator.validate_case(request.case)


def test_derived_sizes_satisfy_the_constraints():
    assert increase_sizes(MASKED_SCALE, CASE).sizes == make_sizes(10, 25, 5)

    def fails(case):
        MASKED_SCALE.validate_case(case)
        return case.sizes["groups"] > 2

    assert shrink_case(CASE, MASKED_SCALE, fails, 80).sizes == make_sizes(1, 3, 3)


def test_chained_and_cyclic_constraints():
    chain = [MultipleOf("a", "b"), MultipleOf("a", 4), AtLeast("b", "c")]
    assert satisfy_constraints(chain, {"a": 1, "b": 1, "c": 3}) == {"a": 12, "b": 3, "c": 3}
    cycle = [MultipleOf("a", "b"), MultipleOf("b", "a"), MultipleOf("a", 4), MultipleOf("b", 3)]
    assert satisfy_constraints(cycle, {"a": 1, "b": 1}) == {"a": 12, "b": 12}
    assert satisfy_constraints([MultipleOf("a", "b"), AtLeast("a", 1)], {"a": 1, "b": 0}) == {"a": 1, "b": 0}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sizes": {"token": 1}}, "unknown axis 'token': did you mean 'tokens'"),
        ({"options": {"slope": (1, 2)}}, "unknown option 'slope'"),
        ({"given": ("bias",)}, "unknown optional tensor 'bias'"),
        ({"data": {"input": "zeros"}}, "unknown tensor 'input'"),
        ({"data": {"x": "peaked"}}, "unknown distribution of x 'peaked'"),
        ({"data": {"keep": "nan"}}, "unknown distribution of keep 'nan'"),
        ({"data": {"upstream_count": "random"}}, "unknown tensor 'upstream_count'"),
        ({"layouts": {"x": "transpose"}}, "did you mean 'transposed'"),
        ({"frozen": ("X",)}, "did you mean 'x'"),
        ({"misuse": "label_negative"}, "unknown invalid argument"),
    ],
)
def test_unknown_name_in_a_case_raises(fields, message):
    with pytest.raises(UsageError, match=message):
        MASKED_SCALE.normalize_case(CASE.replace_fields(**fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sizes": make_sizes(2, 7, 3)}, "channels must be a multiple of groups"),
        ({"options": {"slopes": 2}}, "options.slopes cannot be 2"),
    ],
)
def test_invalid_case_is_rejected(fields, message):
    with pytest.raises(UsageError, match=message):
        MASKED_SCALE.validate_case(CASE.replace_fields(**fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"batch_axis": "rows"}, "unknown axis 'rows'"),
        ({"batch_axis": "channels"}, "must be dimension 0 of x"),
        ({"constraints": [MultipleOf("channels", "group")]}, "did you mean 'groups'"),
        ({"constraints": [MultipleOf("channels", 2)]}, "channels must be a multiple of 2"),
        ({"reduction_option": "reduction"}, "unknown option 'reduction'"),
        ({"outputs": [Output("loss", ("tokens",), is_loss=True)]}, "requires reduction_option"),
        ({"outputs": [Output("Y", ("tokens",))]}, "'Y' must be lowercase"),
    ],
)
def test_invalid_declaration_raises(fields, message):
    with pytest.raises(UsageError, match=f"the declaration of masked_scale: .*{message}"):
        replace(MASKED_SCALE, **fields)
