"""Atomics, reductions and scans in bfloat16 and float16. These tests also run on a GPU."""

import math

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.parametrize(
    ("divisor", "totals", "previous"),
    [(1, [1.5] * 6 + [1] * 2, [1] * 6), (3, [2.5] * 2 + [1] * 6, [1, 1, 1.5, 1.5, 2, 2])],
    ids=["distinct addresses", "shared addresses"],
)
def test_atomic_add(divisor, totals, previous, dtype, device):
    @triton.jit
    def kernel(out, old, DIVISOR: tl.constexpr):
        lanes = tl.arange(0, 8)
        tl.store(old + lanes, tl.atomic_add(out + lanes // DIVISOR, 0.5, lanes < 6), lanes < 6)

    out, old = torch.ones(8, dtype=dtype, device=device), torch.zeros(6, dtype=dtype, device=device)
    kernel[(1,)](out, old, divisor)
    assert (out.tolist(), sorted(old.tolist())) == (totals, previous)


def test_atomic_add_rounds_each_addition(dtype, device):
    @triton.jit
    def kernel(out):
        tl.atomic_add(out, 0.5)

    out = torch.full([1], 2048, dtype=dtype, device=device)
    kernel[(64,)](out)
    assert out.item() == 2048


def test_atomic_cas(dtype, device):
    @triton.jit
    def kernel(out):
        dtype = out.dtype.element_ty
        tl.atomic_cas(out + tl.program_id(0), tl.full([], 1.5, dtype), tl.full([], -3, dtype))

    out = torch.tensor([1.5, 2], dtype=dtype, device=device)
    kernel[(2,)](out)
    assert out.tolist() == [-3, 2]


@triton.jit
def add_pair(left, right):
    return left + right


@triton.jit
def formula_kernel(source, out, NAME: tl.constexpr):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(source + offsets)
    if NAME == "cumsum":
        result = tl.cumsum(x, 1, reverse=True)
    elif NAME == "cumprod":
        result = tl.cumprod(tl.where(x < 0, -1, 1).to(x.dtype), 0)
    elif NAME == "argmax":
        result = tl.argmax(x, 1, keep_dims=True)
    elif NAME == "argmin":
        result = tl.argmin(x, 0, keep_dims=True)
    elif NAME == "max":
        result = tl.max(x, 1, keep_dims=True)
    elif NAME == "reduce":
        result = tl.reduce(x, 1, add_pair, keep_dims=True)
    elif NAME == "scan":
        result = tl.associative_scan(x, 1, add_pair)
    elif NAME == "dot":
        result = tl.dot(x, tl.trans(x), tl.full([16, 16], 1, tl.float32))
    elif NAME == "fma":
        result = tl.fma(x, x, -tl.abs(x))
    elif NAME == "clamp":
        result = tl.clamp(x, -1.0, 2.0)
    elif NAME == "sort":
        result = tl.flip(tl.sort(x), 1)
    elif NAME == "divide":
        result = x / 4 + x % 2
    else:
        result = x.to(tl.float16).to(tl.bfloat16).to(tl.int64).to(x.dtype).to(tl.float64)
    tl.store(out + offsets, result)


FORMULAS = {
    "cumsum": lambda x: x.flip(1).cumsum(1).flip(1),
    "cumprod": lambda x: torch.where(x < 0, -1, 1).cumprod(0),
    "argmax": lambda x: x.argmax(1, keepdim=True),
    "argmin": lambda x: x.argmin(0, keepdim=True),
    "max": lambda x: x.amax(1, keepdim=True),
    "reduce": lambda x: x.sum(1, keepdim=True),
    "scan": lambda x: x.cumsum(1),
    "dot": lambda x: x @ x.T + 1,
    "fma": lambda x: x * x - x.abs(),
    "clamp": lambda x: x.clamp(-1, 2),
    "sort": lambda x: x.sort(descending=True).values,
    "divide": lambda x: x / 4 + x.fmod(2),
    "convert": torch.trunc,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_operation_is_exact_on_small_multiples_of_one_half(name, dtype, device):
    values = torch.randint(-8, 9, (16, 16), generator=torch.Generator().manual_seed(0)) / 2
    out = torch.empty(16, 16, device=device)
    formula_kernel[(1,)](values.to(device, dtype), out, name)
    assert torch.equal(out.cpu(), FORMULAS[name](values).float().expand(16, 16))


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_argmax_of_nan_returns_valid_index(dtype, device):
    out = torch.full([16, 16], -1, device=device)
    formula_kernel[(1,)](torch.full([16, 16], math.nan, dtype=dtype, device=device), out, "argmax")
    assert ((out >= 0) & (out < 16)).all()


def test_first_axis_sum_and_cumsum_of_ones_exceed_2048(dtype, device):
    @triton.jit
    def kernel(out):
        ones = tl.full([4096, 2], 1, out.dtype.element_ty)
        tl.store(out + tl.arange(0, 2), tl.sum(ones, 0))
        tl.store(out + 2, tl.max(tl.cumsum(ones, 0)))

    out = torch.zeros(3, dtype=dtype, device=device)
    kernel[(1,)](out)
    assert out.tolist() == pytest.approx([4096] * 3, rel=0.01)
