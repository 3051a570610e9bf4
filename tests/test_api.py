import sys

import pytest
import torch
from torch.nn.functional import l1_loss

import kernelproof
from kernelproof.interpreter.cost import CostLimitExceeded
from support.command import run_command

SMALL = {"op": "l1_loss", "device": "cpu", "dtypes": torch.float32, "level": "smoke", "markers": "accuracy"}


def too_large(input, target, *, reduction="mean"):
    return l1_loss(input, target, reduction=reduction) * (1.05 if reduction == "sum" else 1)


def test_a_right_function_conforms_after_many_calls():
    calls = []

    def count_calls(*arguments, **keywords):
        calls.append(keywords)
        return l1_loss(*arguments, **keywords)

    kernelproof.assert_conforms(count_calls, **SMALL)
    assert len(calls) > 30


def test_a_wrong_function_raises_with_code_that_reproduces_it():
    with pytest.raises(AssertionError, match=r"options\.reduction=sum") as raised:
        kernelproof.assert_conforms(too_large, **SMALL)
    code = str(raised.value).split("To reproduce it:\n\n")[1].split("\n\n")[0]
    with pytest.raises(AssertionError, match="out of bounds"):
        exec(code, {})
    exec(code.replace(":too_large", ":l1_loss"), {})


def test_the_code_for_a_local_function_takes_it_as_an_argument():
    with pytest.raises(AssertionError) as raised:
        kernelproof.assert_conforms(lambda *tensors, **options: too_large(*tensors, **options), **SMALL)
    namespace = {}
    exec(str(raised.value).split("To reproduce it:\n\n")[1].split("\n\n")[0], namespace)
    with pytest.raises(AssertionError, match="out of bounds"):
        namespace["reproduce_with"](too_large)


def test_a_function_that_supports_nothing_raises():
    def decline_all(*arguments, **keywords):
        raise NotImplementedError

    with pytest.raises(AssertionError, match="supports no case"):
        kernelproof.assert_conforms(decline_all, **SMALL)


@pytest.mark.parametrize("mistake", [{"op": "l1_los"}, {"markers": "acuracy"}, {"dtypes": ["float33"]}])
def test_a_misspelt_argument_is_an_error(mistake):
    with pytest.raises(ValueError, match="did you mean"):
        kernelproof.assert_conforms(l1_loss, **SMALL | mistake)


def test_a_pass_warns_of_what_it_leaves_out():
    def small_only(input, target):
        if input.numel() > 64:
            raise NotImplementedError("at most 64 elements")
        return l1_loss(input, target)

    with pytest.warns(kernelproof.CoverageWarning) as warnings:
        kernelproof.assert_conforms(small_only, **SMALL)
    text = str(warnings.pop(kernelproof.CoverageWarning).message)
    assert "options.reduction: not in the signature" in text
    assert "columns above 64: at most 64 elements" in text
    assert "unsupported at run time: at most 64 elements" in text


KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def add_kernel(pointer):
    tl.store(pointer, tl.load(pointer))

def l1_loss(input, target):
    add_kernel[(1,)](torch.zeros(1))
    return (input - target).abs().mean()

import kernelproof
kernelproof.assert_conforms(l1_loss, op="l1_loss", device="cpu", dtypes="float32", level="smoke", markers="accuracy")
"""


@pytest.mark.skipif(torch.accelerator.is_available(), reason="with a GPU, Triton has a driver")
def test_kernels_defined_before_the_interpreter_is_enabled(tmp_path, file):
    path = file(KERNEL, "script.py")
    result = run_command(tmp_path, sys.executable, path, TRITON_INTERPRET="0")
    assert "UsageError" in result.output
    assert "kernelproof.interpreter.enable() before importing Triton" in result.output
    assert run_command(tmp_path, sys.executable, path, TRITON_INTERPRET="1").code == 0


def test_a_pass_warns_of_cases_that_were_not_run():
    def exceed_cost_limit(input, target, *, reduction="mean"):
        if input.numel() > 100000:
            raise CostLimitExceeded
        return l1_loss(input, target, reduction=reduction)

    with pytest.warns(kernelproof.CoverageWarning, match=r"\d+ cases not run: too costly for the interpreter"):
        kernelproof.assert_conforms(exceed_cost_limit, **SMALL)
