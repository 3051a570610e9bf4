"""Implements libdevice. Triton's own front end checks the types and picks the symbol, which numpy then computes.

Results are computed in float64 and rounded once, so the `fast_` functions are more accurate than on a GPU.
"""

import math
import re
import sys
from collections.abc import Callable
from functools import cache, reduce
from importlib import import_module
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice as portable_libdevice
from triton.runtime import interpreter

from .builtin_cache import Handle, bind_builtin
from .cost import InterpreterLimitError

Function = Callable[..., Any]


def _wrap_special(name: str) -> Function:
    return lambda x: getattr(torch.special, name)(torch.from_numpy(x)).numpy()


def _round_half_away(x: Any) -> Any:
    return np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _compute_sinpi(x: Any) -> Any:
    nearest = np.rint(x)  # reducing before the multiplication keeps the zeros exact
    return np.sin(np.pi * (x - nearest)) * (1 - 2 * (nearest % 2))


def _compute_gamma(x: float) -> float:
    try:
        return math.gamma(x)
    except (OverflowError, ValueError):
        return math.nan if x < 0 else math.copysign(math.inf, x)


def _compute_logb(x: Any) -> Any:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(np.abs(x)))


def _compute_norm(*components: Any) -> Any:
    return reduce(np.hypot, components)


def _convert_to_integer(x: Any, dtype: Any) -> Any:
    """Converts `x` to `dtype` with saturation. NaN becomes 0."""
    limits = np.iinfo(dtype)
    return np.where(x >= limits.max, limits.max, np.maximum(np.nan_to_num(x), limits.min).astype(dtype))


NUMPY_NAMES = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "copysign", "cos", "cosh", "exp",
    "exp2", "expm1", "fabs", "floor", "fmod", "hypot", "isfinite", "isinf", "isnan", "ldexp", "log", "log10", "log1p",
    "log2", "pow", "rint", "signbit", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
ROUNDINGS: dict[str, Function] = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}
# The keys are symbols without the library prefix and the type suffix. These functions take floats as float64.
FLOAT64_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in NUMPY_NAMES},
    **{name: _wrap_special(name) for name in ("erf", "erfc", "erfcx", "erfinv", "i0", "i1")},
    **{f"cyl_bessel_{name}": _wrap_special(name) for name in ("i0", "i1")},
    **dict.fromkeys(("abs", "llabs", "iabs"), np.abs),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    **dict.fromkeys(("powi", "pown"), np.pow),
    **dict.fromkeys(("fdivide", "fdiv_rn", "ddiv_rn"), np.divide),
    **dict.fromkeys(("fadd_rn", "dadd_rn"), np.add),
    **dict.fromkeys(("fsub_rn", "dsub_rn"), np.subtract),
    **dict.fromkeys(("fmul_rn", "dmul_rn"), np.multiply),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), np.reciprocal),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), np.sqrt),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("fma", "fma_rn", "fmaf_rn"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("norm3d", "norm4d"), _compute_norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *components: 1 / _compute_norm(*components)),
    **{
        f"{source}2{target}_{mode}": rounding
        for source in ("float", "double")
        for target in ("int", "uint", "ll", "ull")
        for mode, rounding in ROUNDINGS.items()
    },
    **{
        f"{source}2{target}_rn": np.positive
        for source in ("int", "uint", "ll", "ull", "double")
        for target in ("float", "double")
    },
    "cospi": lambda x: _compute_sinpi(0.5 - np.abs(np.fmod(x, 2))),
    "erfcinv": lambda x: _wrap_special("ndtri")(x / 2) / -math.sqrt(2),
    "exp10": lambda x: 10**x,
    "fdim": lambda x, y: np.where(x <= y, 0.0, x - y),
    "finite": np.isfinite,
    "ilogb": lambda x: np.where(np.isnan(x), -np.inf, _compute_logb(x)),
    "lgamma": _wrap_special("gammaln"),
    "logb": _compute_logb,
    "normcdf": lambda x: _wrap_special("erfc")(x / -math.sqrt(2)) / 2,
    "normcdfinv": _wrap_special("ndtri"),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "remainder": np.vectorize(lambda x, y: math.remainder(x, y) if y and math.isfinite(x) else math.nan, [float]),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": np.ldexp,
    "sinpi": _compute_sinpi,
    "tgamma": np.vectorize(_compute_gamma, [float]),
}


def _map_bits(function: Callable[[str], int]) -> Function:
    """Applies `function` to the binary digits of each element, most significant first."""
    return lambda x: np.vectorize(lambda item: function(np.binary_repr(item, 8 * x.itemsize)), [np.uint64])(x)


# These functions depend on the bit width of their arguments, which therefore keep their dtype.
BIT_FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(("popc", "popcll", "popcount"), _map_bits(lambda bits: bits.count("1"))),
    **dict.fromkeys(("clz", "clzll"), _map_bits(lambda bits: len(bits) - len(bits.lstrip("0")))),
    **dict.fromkeys(("ffs", "ffsll"), _map_bits(lambda bits: bits[::-1].find("1") + 1)),
    **dict.fromkeys(("brev", "brevll"), _map_bits(lambda bits: int(bits[::-1], 2))),
    **dict.fromkeys(("mulhi", "umulhi"), lambda x, y: np.multiply(x, y, dtype=f"{x.dtype.kind}8") >> 32),
    **dict.fromkeys(("hadd", "uhadd"), lambda x, y: (x & y) + ((x ^ y) >> 1)),
    **dict.fromkeys(("rhadd", "urhadd"), lambda x, y: (x | y) - ((x ^ y) >> 1)),
    **dict.fromkeys(("float_as_int", "float_as_uint", "double_as_longlong"), lambda x: x.view(f"i{x.itemsize}")),
    **dict.fromkeys(("int_as_float", "uint_as_float", "longlong_as_double"), lambda x: x.view(f"f{x.itemsize}")),
    "nextafter": np.nextafter,
}


@cache
def _find_function(symbol: str) -> str:
    match = re.fullmatch(r"__(?:nv|ocml|ockl|triton_hip)_(?:fast_)?(\w+?)(?:_[fu](?:32|64))?", symbol)
    for name in (match[1], match[1].removesuffix("f"), match[1].removesuffix("d")) if match else ():
        if name in FLOAT64_FUNCTIONS or name in BIT_FUNCTIONS:
            return name
    raise InterpreterLimitError(f"Triton's interpreter does not support the extern function `{symbol}`")


def _call_extern(builder: Any, library: str, path: str, symbol: str, handles: Any, result_type: Any, _: bool) -> Any:
    name, arrays = _find_function(symbol), [handle.data for handle in handles]
    if name in BIT_FUNCTIONS:
        result = BIT_FUNCTIONS[name](*arrays)
    else:
        arrays = [array.astype(np.float64) if array.dtype.kind == "f" else array for array in arrays]
        result = FLOAT64_FUNCTIONS[name](*arrays)
    dtype = interpreter._get_np_dtype(result_type)
    if result.dtype.kind == "f" and dtype.kind in "iu":
        result = _convert_to_integer(result, dtype)
    return Handle(result.astype(dtype), result_type.scalar)


def _make_unsupported(name: str) -> Function:
    def raise_limit(*_: Any, **__: Any) -> None:
        raise InterpreterLimitError(f"Triton's interpreter does not support `libdevice.{name}`")

    return raise_limit


def apply_patches() -> None:
    interpreter.InterpreterBuilder.create_extern_elementwise = _call_extern
    # The portable module holds stubs, which the compiler maps to a backend's functions. NVIDIA's take precedence.
    implementations: dict[str, Any] = {}
    for backend in ("hip", "cuda"):
        if (package := sys.modules.get(f"triton.language.extra.{backend}")) is None:  # a vendor's build may lack it
            continue
        library = import_module(".libdevice", package.__name__)
        for module in (package, getattr(tl.extra, backend, package), library):  # Triton executes the package twice
            vars(module).update({name: bind_builtin(f) for name, f in vars(module).items() if tl.core.is_builtin(f)})
        implementations |= vars(library)
    for name in [name for name in vars(portable_libdevice) if not name.startswith("_")]:
        setattr(portable_libdevice, name, implementations.get(name) or _make_unsupported(name))
