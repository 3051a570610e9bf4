"""Compares libdevice's functions with torch's. On a GPU, these tests confirm the expected values."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.cuda.libdevice import tanh as cuda_tanh
from triton.language.extra.libdevice import tanh

pytestmark = pytest.mark.skipif(torch.version.hip is not None, reason="AMD's libdevice has fewer functions")


@triton.jit
def libdevice_kernel(out, first, second, third, NAME: tl.constexpr):
    index = tl.program_id(0) + tl.arange(0, 1)
    if second is None:
        result = getattr(libdevice, NAME)(tl.load(first + index))
    elif third is None:
        result = getattr(libdevice, NAME)(tl.load(first + index), tl.load(second + index))
    else:
        result = getattr(libdevice, NAME)(tl.load(first + index), tl.load(second + index), tl.load(third + index))
    tl.store(out + index, result)


def call_libdevice(name, device, *operands):
    out = torch.empty(len(operands[0]), dtype=torch.float64, device=device)
    libdevice_kernel[(len(out),)](out, *[x.to(device) for x in operands], *[None] * (3 - len(operands)), name)
    return out.cpu()


TORCH_NAMES = (
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "erfc", "erfinv", "exp",
    "exp2", "expm1", "floor", "isinf", "isnan", "lgamma", "log", "log10", "log1p", "log2", "rsqrt", "signbit", "sin",
    "sinh", "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
UNARY = {
    **{name: getattr(torch, name) for name in TORCH_NAMES},
    "cospi": lambda x: torch.cos(math.pi * x),
    "sinpi": lambda x: torch.sin(math.pi * x),
    "erfcinv": lambda x: torch.erfinv(1 - x),
    "erfcx": torch.special.erfcx,
    "exp10": lambda x: 10**x,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "rcp_rn": torch.reciprocal,
    "rint": torch.round,
    "logb": lambda x: x.abs().log2().floor(),
}
BINARY = {
    **{name: getattr(torch, name) for name in ("atan2", "copysign", "fmod", "hypot", "pow")},
    **{f"{name}_rn": getattr(torch, name) for name in ("add", "sub", "mul", "div")},
}
VALUES = torch.tensor([-2.5, -0.75, 0.0, 0.3, 1.0, 2.5, math.inf, math.nan])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", UNARY | BINARY)
def test_function_matches_torch(name, dtype, device):
    operands = [VALUES.to(dtype), VALUES.to(dtype).roll(3)][: 1 + (name in BINARY)]
    expected = (UNARY | BINARY)[name](*(operand.double() for operand in operands)).to(dtype)
    torch.testing.assert_close(call_libdevice(name, device, *operands).to(dtype), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("fast_expf", [[0.0, 1.0]], [1, math.e]),
        ("fast_logf", [[math.e]], [1]),
        ("fast_log2f", [[8.0]], [3]),
        ("fast_powf", [[2.0], [3.0]], [8]),
        ("fast_dividef", [[1.0], [4.0]], [0.25]),
        ("nextafter", [[2.0**23], [0.0]], [2**23 - 0.5]),
        ("fma", [[2.0], [3.0], [1.0]], [7]),
        ("pow", [[-2.0], [3]], [-8]),
        ("ldexp", [[3.0], [-1]], [1.5]),
        ("round", [[2.5, -0.5, 0.4]], [3, -1, 0]),
        ("llrint", [[2.5, -3.5]], [2, -4]),
        ("remainder", [[5.0], [3.0]], [-1]),
        ("tgamma", [[5.0, 0.0]], [24, math.inf]),
        ("saturatef", [[-1.0, 2.0, math.nan]], [0, 1, 0]),
        ("finitef", [[1.0, math.inf]], [1, 0]),
        ("ilogb", [[9.0, 0.0]], [3, -(2**31)]),
        ("float2int_rd", [[-1.5, 1e20, math.nan]], [-2, 2**31 - 1, 0]),
        ("float_as_int", [[-2.0]], [-(2**30)]),
        ("int_as_float", [[2**30]], [2]),
        ("popc", [[5, -1]], [2, 32]),
        ("clz", [[1, 0]], [31, 32]),
        ("ffs", [[8, 0]], [4, 0]),
        ("brev", [[1]], [-(2**31)]),
        ("mulhi", [[-(2**30)], [8]], [-2]),
        ("hadd", [[2**31 - 1], [1]], [2**30]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_function_returns_known_values(name, operands, expected, device):
    tensors = [torch.tensor(row, dtype=torch.int32 if type(row[0]) is int else torch.float32) for row in operands]
    assert call_libdevice(name, device, *tensors).tolist() == pytest.approx(
        expected, 1e-6 if "fast" in name or name == "tgamma" else 0
    )


def test_every_import_path_gives_float32_results(device):
    @triton.jit
    def kernel(out):
        x = tl.load(out)
        total = libdevice.tanh(x) + cuda_libdevice.tanh(x) + tl.extra.cuda.libdevice.tanh(x) + tanh(x) + cuda_tanh(x)
        total += tl.extra.libdevice.pow(x, 2.0) + tl.math.erf(x)
        tl.static_assert(total.dtype == tl.float32)
        tl.store(out, total)

    out = torch.full([1], 0.5, device=device)
    kernel[(1,)](out)
    assert out.item() == pytest.approx(5 * math.tanh(0.5) + 0.25 + math.erf(0.5))


def test_unsupported_dtype_raises_triton_error(device):
    with pytest.raises(triton.TritonError, match=r"bfloat16|bf16"):
        call_libdevice("tanh", device, torch.ones(1, dtype=torch.bfloat16))
