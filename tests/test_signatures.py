"""Options and declarations are read through the wrappers that kernels come in."""

from functools import partial, wraps

import pytest
import torch

from kernelproof import declare_capabilities
from kernelproof.errors import UsageError
from kernelproof.operators.registry import load_registry
from kernelproof.signatures import read_restrictions


def mse_loss(input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (input - target).square().mean()


def decorate(function):
    return wraps(function)(lambda *arguments, **keywords: function(*arguments, **keywords))


def make_module(function):
    return type("Loss", (torch.nn.Module,), {"forward": staticmethod(function)})()


def list_restrictions(function, operator="mse_loss"):
    return list(map(str, read_restrictions(function, load_registry()[operator])))


CUSTOM_OPERATOR = torch.library.custom_op("kernelproof_tests::mse_loss", mse_loss, mutates_args=())


@pytest.mark.parametrize(
    "function",
    [
        decorate(mse_loss),
        make_module(mse_loss),
        partial(mse_loss),
        CUSTOM_OPERATOR,
        torch.ops.kernelproof_tests.mse_loss,
    ],
    ids=["decorator", "module", "partial", "custom_op", "torch.ops"],
)
def test_a_wrapper_has_the_keywords_of_what_it_wraps(function):
    assert list_restrictions(function) == ["options.reduction"]


def test_a_wrapper_with_its_own_keywords_keeps_them():
    assert list_restrictions(wraps(mse_loss)(lambda input, target, reduction="mean": input)) == []


@pytest.mark.parametrize("wrap", [decorate, make_module, partial])
def test_a_wrapper_has_the_declaration_of_what_it_wraps(wrap):
    function = declare_capabilities(backward=False)(lambda input, target, reduction="mean": input)
    assert list_restrictions(wrap(function)) == ["backward"]


def test_declared_ranks():
    function = declare_capabilities(ranks=[1, 2])(lambda *tensors, **options: None)
    assert list_restrictions(function, "swiglu") == ["shape (rows, steps, in, hidden, out)"]
    with pytest.raises(UsageError, match="ranks must include one of"):
        list_restrictions(declare_capabilities(ranks=7)(lambda *tensors, **options: None), "swiglu")
