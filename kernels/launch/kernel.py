"""The `Kernel` decorator, which compiles one variant for all sizes, and the definitions that all kernels share."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import triton
import triton.language as tl

from .signature import flatten_signature

Value: TypeAlias = tl.tensor  # a scalar, block or pointer in a kernel, or a tuple of them
Size: TypeAlias = tl.int64  # Triton gives a parameter that is annotated `int` only 32 bits.
Flag: TypeAlias = tl.int1

VECTOR_LENGTH = tl.constexpr(8)  # elements in one 16-byte access of a 16-bit tensor
VECTOR_BYTES = tl.constexpr(16)
# Without a limit, NVIDIA's compiler gives a large program so many registers that a multiprocessor runs only one.
LARGE_PROGRAM_WARPS, MAX_REGISTERS = 8, 64
SINGLE_PROGRAM_GRID = (1, 1, 1)
SUM_BLOCK_SIZE, SUM_WARPS = tl.constexpr(4096), 16


@cache
def is_nvidia_target() -> bool:
    """Returns whether Triton compiles for NVIDIA's 32-thread warps, or interprets the same code paths."""
    if triton.knobs.runtime.interpret:
        return True
    target = triton.runtime.driver.active.get_current_target()
    return (target.backend, target.warp_size) == ("cuda", 32)


def _get_compiler_options(warp_count: int) -> dict[str, Any]:
    """Only explicit multiply-adds are fused, so that two kernels round the same formula identically."""
    register_limit = {"maxnreg": MAX_REGISTERS} if warp_count >= LARGE_PROGRAM_WARPS and is_nvidia_target() else {}
    return {"num_warps": warp_count, "enable_fp_fusion": False, **register_limit}


class Kernel:
    """Replaces `triton.jit`, without its specialization on integers that are 1 or a multiple of 16 and on alignment.

    The host checks alignment once for a launch, and the kernel declares it with `tl.multiple_of`. A variant then
    depends only on dtypes and constants, and a lookup by those takes a fraction of the time of Triton's own lookup.

    A parameter that is annotated with a NamedTuple is a group. Its fields are annotated like parameters, and the caller
    passes any sequence of their values. If one field of a group is a constant, all must be.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._jit_function, self._flatten_arguments = flatten_signature(function)
        self._variants: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: tuple[int, int, int], warp_count: int, *arguments: Any) -> None:
        """Launches the kernel. The first argument, or its first field, must be a tensor on the current device."""
        flat_arguments, specialization = self._flatten_arguments(*arguments)
        key = (flat_arguments[0].get_device(), warp_count, specialization)
        if (variant := self._variants.get(key)) is None:  # The interpreter returns no variant to cache.
            self._variants[key] = self._jit_function[grid](*flat_arguments, **_get_compiler_options(warp_count))
        else:
            variant[grid](*flat_arguments)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)  # triton.cdiv costs microseconds on the host.


@triton.jit
def reduce_partial_sums(pointer: Value, count: Value, ARRAY_COUNT: tl.constexpr) -> Value:
    """Sums each of ARRAY_COUNT consecutive arrays of `count` floats, in an order that depends only on `count`."""
    lanes, arrays = tl.arange(0, SUM_BLOCK_SIZE)[None, :], tl.arange(0, ARRAY_COUNT)[:, None]
    totals = tl.zeros([ARRAY_COUNT, SUM_BLOCK_SIZE], tl.float32)
    for start in range(0, count, SUM_BLOCK_SIZE):
        totals += tl.load(pointer + arrays * count.to(tl.int64) + start + lanes, start + lanes < count, other=0.0)
    return tl.sum(totals, 1)
