"""A deliberate NotImplementedError makes a case unsupported. Any other exception is a failure."""

import pytest
import torch

from kernelproof.execution.executor import ExecutionRequest
from kernelproof.execution.in_process import InProcessExecutor
from kernelproof.schema.case import Case
from kernelproof.settings import read_settings

CASE = Case(operator="mse_loss", dtype="float32", sizes={"rows": 6, "columns": 5}, options={"reduction": "none"})


def execute_scenario(function, scenario="values", case=CASE):
    executor = InProcessExecutor(read_settings(device="cpu"), {"mse_loss": function})
    return executor.execute(ExecutionRequest(scenario, case))


def test_a_missing_keyword_is_unsupported():
    assert execute_scenario(lambda input, target: input).status == "unsupported"


def test_a_wrong_keyword_inside_the_implementation_is_a_failure():
    result = execute_scenario(lambda input, target, reduction: (lambda: input)(block=4))
    assert [measurement.symptom for measurement in result.failures] == ["error"]


@pytest.mark.parametrize("scenario", ["interleaved", "traced_dynamic"])
def test_a_later_call_with_an_unsupported_option_is_not_a_failure(scenario):
    def run_unreduced_only(input, target, reduction="mean"):
        if reduction != "none":
            raise NotImplementedError
        return (input - target).square()

    result = execute_scenario(run_unreduced_only, scenario)
    assert (result.status, result.failures) == ("completed", [])


class MisspeltBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, target):
        return (input - target).square()

    @staticmethod
    def backwards(ctx, upstream):
        return upstream, upstream


class DeclinedBackward(MisspeltBackward):
    @staticmethod
    def backward(ctx, upstream):
        raise NotImplementedError("forward only")


def pass_keyword_to_a_callee_without_it(input, target, reduction):
    return (lambda: input)(reduction=reduction)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda input, target, reduction: MisspeltBackward.apply(input, target), "You must implement"),
        (lambda input, target, reduction: input & target, "not implemented for 'Float'"),
        (pass_keyword_to_a_callee_without_it, "unexpected keyword argument 'reduction'"),
    ],
)
def test_an_exception_that_the_author_did_not_raise_is_a_failure(function, message):
    (measurement,) = execute_scenario(function).failures
    assert (measurement.symptom, message in measurement.message) == ("error", True)


def test_the_authors_own_exception_in_backward_is_unsupported():
    result = execute_scenario(lambda input, target, reduction: DeclinedBackward.apply(input, target))
    assert (result.status, result.note) == ("unsupported", "forward only")


def test_declining_an_invalid_argument_is_a_rejection():
    def run_loss(input, target, reduction="mean"):
        if reduction not in ("mean", "none", "sum"):
            raise NotImplementedError(reduction)
        return torch.nn.functional.mse_loss(input, target, reduction=reduction)

    result = execute_scenario(run_loss, "refusal", CASE.replace_fields(misuse="unknown_reduction"))
    assert (result.status, result.failures) == ("completed", [])


def test_an_error_gives_the_implementations_file_and_line():
    def run_loss(input, target, reduction):
        exec(compile("assert False", "<generated>", "exec"), {"__name__": "torch.generated"})

    (measurement,) = execute_scenario(run_loss).failures
    assert measurement.message.startswith("AssertionError: exec(compile(")
    assert f"at {__file__}:{run_loss.__code__.co_firstlineno + 1}, in run_loss" in measurement.message
