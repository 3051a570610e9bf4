"""Probing excludes nothing that an implementation supports."""

import pytest
import torch

from kernelproof.adapters import eager
from support.in_process import probe_function


def list_restrictions(operator, is_declined):
    def function(*tensors, **options):
        if is_declined(*tensors, **options):
            raise NotImplementedError("declined")
        return getattr(eager, operator)(*tensors, **options)

    return set(map(str, probe_function(function, operator)[1].restrictions[operator]))


def test_large_sizes_that_must_be_aligned_are_kept():
    def is_declined(input, dim):
        return input.shape[dim] > 49152 or (input.shape[dim] > 1024 and input.shape[dim] % 1024)

    assert list_restrictions("log_softmax", is_declined) == {"classes above 49152"}


@pytest.mark.parametrize("multiple", [128, 256, 1024])
def test_a_large_multiple_is_found(multiple):
    restrictions = list_restrictions("log_softmax", lambda input, dim: input.shape[dim] % multiple)
    assert restrictions == {f"classes not divisible by {multiple}"}


def test_optional_tensors_that_need_each_other_are_kept():
    assert list_restrictions("swiglu", lambda x, w1, b1, w2, b2, w3, b3: (b1 is None) != (b2 is None)) == set()


def test_a_gradient_that_needs_another_is_kept():
    def is_declined(input, linear_weight, target, linear_bias=None, z_loss=None, softcap=None, **_):
        needs_bias_gradient = isinstance(linear_bias, torch.Tensor) and linear_bias.requires_grad
        return z_loss or softcap or (needs_bias_gradient and not linear_weight.requires_grad)

    assert list_restrictions("linear_cross_entropy", is_declined) == {"options.z_loss", "options.softcap"}
