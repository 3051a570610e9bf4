"""An implementation gets cases within what it supports, and every clause that applies to it."""

import pytest
import torch
from torch.autograd.function import once_differentiable

from correct_implementations import upcast
from kernelproof import declare_capabilities
from kernelproof.errors import UsageError
from kernelproof.runner.checks import collect_check_instances
from kernelproof.schema.clause import Clause
from support.in_process import list_broken_clauses, probe_function, run_checks


def run_with_two_options(input, target, *, ignore_index=-100, reduction="mean"):
    return upcast.cross_entropy(input, target, ignore_index=ignore_index, reduction=reduction)


def decline_if(condition, function=upcast.cross_entropy):
    def call_or_decline(*tensors, **options):
        if condition(*tensors, **options):
            raise NotImplementedError("declined")
        return function(*tensors, **options)

    return call_or_decline


def needs_gradient(input, target, **_):
    return input.requires_grad or target.requires_grad


def list_restrictions(function, operator="cross_entropy"):
    return {str(restriction) for restriction in probe_function(function, operator)[1].restrictions[operator]}


def test_options_are_read_from_the_signature():
    absent_options = {f"options.{name}" for name in ("label_smoothing", "z_loss", "softcap", "return_log_probs")}
    assert list_restrictions(run_with_two_options) == {*absent_options, "given.weight"}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (lambda *_, **__: False, set()),
        (needs_gradient, {"backward"}),
        (lambda input, *_, **__: input.dtype != torch.bfloat16, {"float32", "float16"}),
        (lambda *_, reduction="mean", **__: reduction == "none", {"options.reduction=none"}),
        (lambda *_, reduction="mean", **__: reduction != "none", {"options.reduction=mean", "options.reduction=sum"}),
        (lambda *_, softcap=None, **__: softcap is not None, {"options.softcap"}),
        (lambda _, target, **__: target.is_floating_point(), {"given.probabilities"}),
        (lambda input, *_, **__: input.ndim > 4, {"shape (rows, classes, d1, d2, d3)"}),
        (lambda input, *_, **__: not input.is_contiguous(), {"non-contiguous input"}),
        (lambda input, *_, **__: input.storage_offset() % 8, {"layouts.input=offset"}),
        (lambda input, *_, **__: not input.numel(), {"empty"}),
        (lambda input, *_, **__: input.shape[min(1, input.ndim - 1)] > 5000, {"classes above 5000"}),
        (lambda input, *_, **__: input.shape[min(1, input.ndim - 1)] % 8, {"classes not divisible by 8"}),
        (lambda input, *_, **__: input.shape[min(1, input.ndim - 1)].bit_count() > 1, {"classes not a power of two"}),
        # A feature that is declined in one dtype or with one reduction only must still be checked in the others.
        (lambda input, *_, z_loss=0, **__: z_loss and input.dtype == torch.float32, set()),
        (lambda *_, z_loss=0, reduction="mean", **__: z_loss and reduction == "mean", set()),
    ],
)
def test_probing_finds_declined_features(condition, expected):
    assert list_restrictions(decline_if(condition)) == expected


def test_probing_finds_a_gradient_that_is_declined():
    function = decline_if(lambda input, target, **_: target.requires_grad, upcast.mse_loss)
    assert list_restrictions(function, "mse_loss") == {"the gradient of target"}


@pytest.mark.parametrize(
    "function", [run_with_two_options, decline_if(needs_gradient)], ids=["two options", "forward only"]
)
def test_restrictions_do_not_reduce_the_case_count(function):
    settings, executor_info, _ = probe_function(function, "cross_entropy")
    restricted, unrestricted = (
        [
            (instance.context.domain, request.case)
            for instance in instances
            if instance.context.dtype == "bfloat16"
            for request in instance.generate_requests()
        ]
        for instances in (
            collect_check_instances(settings, executor_info.platform, restrictions)
            for restrictions in (executor_info.restrictions, {})
        )
    )
    assert len(restricted) >= len(unrestricted)
    assert all(domain.contains_case(case) for domain, case in restricted)


def test_two_options_with_nan_gradients_when_every_row_is_ignored():
    def run_faulty(input, target, *, ignore_index=-100, reduction="mean"):
        total = run_with_two_options(input, target, ignore_index=ignore_index, reduction="sum")
        count = (target != ignore_index).sum() if not target.is_floating_point() else target.numel() // input.shape[1]
        mean = (total + 0 * input.sum()) / count
        return (
            mean
            if reduction == "mean"
            else run_with_two_options(input, target, ignore_index=ignore_index, reduction=reduction)
        )

    for function, expected in ((run_with_two_options, []), (run_faulty, [Clause.EMPTY])):
        report = run_checks(function, "cross_entropy", "empty_reduction", level="smoke", dtypes=["bfloat16"])
        assert (list_broken_clauses(report), report.cases["unsupported"]) == (expected, 0)


def test_two_options_with_more_labels_than_rows():
    def run_faulty(input, target, *, ignore_index=-100, reduction="mean"):
        return run_with_two_options(input, target[: len(input)] if target.ndim == 1 else target, reduction=reduction)

    assert list_broken_clauses(run_checks(run_faulty, "cross_entropy", "test_bad_arguments")) == [
        Clause.INVALID_ARGUMENTS
    ]


@pytest.mark.parametrize(
    ("change_input", "check", "clause"),
    [
        (lambda input: input.index_fill(-1, torch.arange(input.shape[-1])[32768:], -1e4), "edge_sizes", Clause.SIZES),
        (
            lambda input: input.as_strided(input.shape, (*input.stride()[:-1], min(input.stride(-1), 1))),
            "layout_of_all",
            Clause.LAYOUTS,
        ),
    ],
    ids=["classes past 32768", "column stride"],
)
def test_forward_only_faults(change_input, check, clause):
    def run_faulty(input, target, **options):
        return upcast.cross_entropy(change_input(input), target, **options)

    report = run_checks(decline_if(needs_gradient, run_faulty), "cross_entropy", check, level="smoke")
    assert clause in list_broken_clauses(report)
    assert report.cases["unsupported"] == 0
    assert {Clause.UPSTREAM, Clause.SECOND_BACKWARD} <= set(report.verdicts[0].excluded_clauses)


def test_log_softmax_without_a_dim_parameter():
    report = run_checks(lambda input: upcast.log_softmax(input), "log_softmax", "ordinary", "ranks")
    assert list(report.cases) == ["passed"]


def make_in_place_silu_mul(scale=1.0):
    class InPlaceSiluMul(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            return upcast.silu_mul(gate, up)

        @staticmethod
        @once_differentiable
        def backward(ctx, upstream):
            gate, up = ctx.saved_tensors
            sigmoid = gate.float().sigmoid()
            grad_gate = upstream.float() * up.float() * (sigmoid * (1 + gate.float() * (-gate.float()).sigmoid()))
            grad_up = upstream.float() * (gate.float() * sigmoid) * scale
            return gate.copy_(grad_gate), up.copy_(grad_up)

    return InPlaceSiluMul.apply


def test_an_in_place_kernel_passes_with_one_declaration():
    function = declare_capabilities(mutates=["gate", "up"])(make_in_place_silu_mul())
    checks = (
        "ordinary",
        "layout",
        "storage",
        "non_leaf",
        "second_backward",
        "independent",
        "checkpoint",
        "accumulation",
    )
    report = run_checks(function, "silu_mul", *checks, "derivatives", "vmap", "negated", dtypes=["bfloat16"])
    assert (report.findings, list(report.cases)) == ([], ["passed"])
    assert max(check.share or 0 for check in report.checks) <= 1


@pytest.mark.parametrize(
    ("mutates", "scale", "clause"), [(["gate"], 1.0, Clause.INPUTS_UNCHANGED), (["gate", "up"], 1.05, Clause.VALUES)]
)
def test_an_in_place_kernel_is_still_checked(mutates, scale, clause):
    function = declare_capabilities(mutates=mutates)(make_in_place_silu_mul(scale))
    assert list_broken_clauses(run_checks(function, "silu_mul", "ordinary")) == [clause]


def test_a_mutated_tensor_keeps_its_guard_bands():
    @declare_capabilities(mutates="input", backward=False)
    def overwrite_row_padding(input, dim=-1):
        output = upcast.log_softmax(input, dim)
        if input.ndim == 2 and len(input) > 1 and input.stride() == (input.shape[1] + 3, 1):
            input.as_strided([1], [1], input.shape[1]).fill_(1)
        return output

    (finding,) = run_checks(overwrite_row_padding, "log_softmax", "layout_of_all").findings
    assert "memory around it" in finding.message


def test_declared_limits_are_never_exceeded():
    @declare_capabilities(
        backward=["input"], dtypes=[torch.bfloat16], contiguous_only=True, max_sizes={"columns": 4096},
        size_multiples={"columns": 4}, excludes={"options.reduction": "sum"},
    )  # fmt: skip
    def run_limited(input, target, *, reduction="mean"):
        assert (input.dtype, target.dtype, target.requires_grad) == (torch.bfloat16, torch.bfloat16, False)
        assert (input.is_contiguous(), target.is_contiguous(), reduction != "sum") == (True, True, True)
        assert input.ndim == 0 or (input.shape[-1] % 4 == 0 and input.shape[-1] <= 4096)
        return upcast.mse_loss(input, target, reduction=reduction)

    checks = ("drawn_cases", "edge", "layout", "large_offsets", "non_leaf", "independent", "autocast", "options")
    report = run_checks(run_limited, "mse_loss", *checks, level="smoke", dtypes=["float32", "bfloat16"])
    assert (report.findings, list(report.cases)) == ([], ["passed"])


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"mutates": ["inputs"]}, "did you mean 'input'"),
        ({"dtypes": ["bfloat"]}, "did you mean 'bfloat16'"),
        ({"dtypes": []}, "dtypes is empty"),
        ({"max_sizes": {"class": 5}}, "did you mean 'classes'"),
        ({"size_multiples": {"classes": 0}}, "positive integer"),
        ({"excludes": {"options.reduction": "all"}}, "has no value 'all'"),
    ],
)
def test_an_invalid_declaration_is_a_usage_error(declaration, message):
    function = declare_capabilities(**declaration)(lambda input, target: input)
    with pytest.raises(UsageError, match=f"declare_capabilities of cross_entropy: .*{message}"):
        probe_function(function, "cross_entropy")


@pytest.mark.parametrize("operator", ["log_softmax", "linear_cross_entropy"])
def test_declining_every_call_passes_no_case(operator):
    checks = ("changed_in_place", "leading_dimensions", "negated", "derivatives", "vmap", "make_fx")
    report = run_checks(decline_if(lambda *_, **__: True), operator, *checks)
    assert (list(report.cases), report.failed) == (["unsupported"], True)


@pytest.mark.parametrize(
    "declaration", [{"excludes": {"given.probabilities": True}}, {"ranks": [1]}], ids=["index targets", "one row"]
)
def test_fitted_cases_are_valid(declaration):
    function = declare_capabilities(**declaration)(decline_if(lambda *_, **__: False))
    report = run_checks(function, "cross_entropy", "nan_propagation", "empty_reduction")
    assert (report.findings, list(report.cases)) == ([], ["passed"])
