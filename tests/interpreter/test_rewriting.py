"""Python constructs and free names have their compiled meaning. These tests also run on a GPU."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language import static_range
from triton.language.math import rsqrt

exp2 = tl.exp2


@pytest.mark.parametrize(("start", "expected"), [(2**30, 0), (2**31, 2**33)])
def test_loop_variable_has_dtype_of_bounds(start, expected, device):
    @triton.jit
    def kernel(out, start):
        for index in range(start, start + 1):
            tl.store(out, (index * 4).to(tl.int64))
        for index in tl.range(3, 0, step=-2, num_stages=1):
            tl.store(out + 1, index.to(tl.int64))

    out = torch.full([2], -1, device=device)
    kernel[(1,)](out, start)
    assert out.tolist() == [expected, 1]


def test_augmented_assignment_converts_constant_to_tensor(device):
    @triton.jit
    def kernel(out, count):
        count += 1
        tl.store(out, count.to(tl.float32))

    out = torch.zeros(1, device=device)
    kernel[(1,)](out, 1)
    assert out.item() == 2


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_boolean_operators_min_and_max_are_elementwise(device):
    @triton.jit
    def kernel(out, optional_pointer, ENABLED: tl.constexpr):
        lanes = tl.arange(0, 4)
        tl.store(out + lanes, lanes > 0 and lanes < 3 and ENABLED)
        tl.store(out + 4 + lanes, lanes < 1 or not ENABLED or lanes > 2)
        tl.store(out + 8 + lanes, not lanes < 1)
        tl.store(out + 12 + lanes, min(max(lanes, 1), 2))
        if optional_pointer is not None and tl.load(optional_pointer) > 0:
            tl.store(out, -1)

    out = torch.zeros(4, 4, dtype=torch.int32, device=device)
    kernel[(1,)](out, None, True)
    assert out.tolist() == [[0, 1, 1, 0], [1, 0, 0, 1], [0, 1, 1, 1], [1, 1, 2, 2]]


def test_builtins_may_be_imported_by_name(device):
    @triton.jit
    def kernel(out):
        for index in static_range(2):
            tl.store(out + index, exp2(rsqrt(tl.load(out + index))))

    out = torch.tensor([0.25, 1.0], device=device)
    kernel[(1,)](out)
    assert out.tolist() == pytest.approx([4, 2])


def test_kernel_resolves_closure_variables(device):
    @triton.jit
    def scale_value(value, FACTOR: tl.constexpr = 3):
        return value * FACTOR

    @triton.jit
    def kernel(out):
        tl.store(out, scale_value(tl.load(out)))

    out = torch.ones(1, device=device)
    kernel[(1,)](out)
    assert out.item() == 3
