"""Makes the interpreter of Triton 3.6 to 3.9 compute what compiled code does.

Each patch replaces private names of Triton, so each has a test in tests/interpreter/.
"""

from importlib import import_module
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import autotuner, interpreter

from .builtin_cache import Handle
from .cost import DriverUnavailableError

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALF_DTYPES = (np.dtype(np.float16), BFLOAT16)
Builder = interpreter.InterpreterBuilder


def apply_patches() -> None:
    _patch_16_bit_atomics()
    _compute_in_bfloat16()
    _accumulate_in_float32()
    _patch_argmax_of_nan()
    _ignore_nan_in_min_max()
    _patch_comparison_dtype()
    _patch_scalar_arguments()
    _report_driver_queries()
    _skip_autotuning()
    _raise_compile_time_assertions()


def _patch_16_bit_atomics() -> None:
    """Adds 16-bit float atomics as a load and a store, which is atomic because each launch holds a lock."""
    native = interpreter._interpreter
    load, store, original_rmw, original_cas = native.load, native.store, native.atomic_rmw, native.atomic_cas

    def update_atomically(operation: Any, pointers: Any, values: Any, mask: Any, semantic: Any) -> Any:
        if values.dtype not in HALF_DTYPES:
            return original_rmw(operation, pointers, values, mask, semantic)
        if operation != native.RMW_OP.FADD:
            raise ValueError(f"only atomic_add supports {values.dtype}")
        addresses, indices = np.unique(pointers[mask], return_inverse=True)
        enabled, bits = np.ones(addresses.shape, bool), np.zeros(addresses.shape, np.uint16)
        totals, addends = load(addresses, enabled, bits, bits.dtype).view(values.dtype), values[mask]
        previous = totals[indices]
        if len(addresses) == len(indices):
            totals[indices] += addends
        else:  # lanes that share an address add sequentially, and each addition is rounded
            for lane, index in enumerate(indices):
                previous[lane] = totals[index]
                totals[index] += addends[lane]
        store(addresses, totals.view(np.uint16), enabled)
        result = np.zeros(pointers.shape, values.dtype)
        result[mask] = previous
        return result

    def compare_and_swap(pointers: Any, expected: Any, values: Any, semantic: Any) -> Any:
        if values.dtype not in HALF_DTYPES:
            return original_cas(pointers, expected, values, semantic)
        return original_cas(pointers, expected.view(np.uint16), values.view(np.uint16), semantic).view(values.dtype)

    native.atomic_rmw, native.atomic_cas = update_atomically, compare_and_swap


def _compute_in_bfloat16() -> None:
    """Triton's interpreter stores bfloat16 as uint16, so it truncates conversions and uses integer arithmetic."""
    original_get_dtype, native = interpreter._get_np_dtype, interpreter._interpreter
    load, store = native.load, native.store

    def get_numpy_dtype(dtype: Any) -> Any:
        return BFLOAT16 if dtype.scalar.name == "bf16" else original_get_dtype(dtype)

    def view_bits(array: Any) -> Any:  # the native code takes numpy's built-in dtypes only
        return array.view(np.uint16) if array.dtype == BFLOAT16 else array

    def load_bits(pointers: Any, mask: Any, other: Any, dtype: Any) -> Any:
        return load(pointers, mask, view_bits(other), view_bits(other).dtype if dtype == BFLOAT16 else dtype).view(
            dtype
        )

    interpreter._get_np_dtype = get_numpy_dtype
    Builder.cast_impl = lambda _, value, to: Handle(value.data.astype(interpreter._get_np_dtype(to)), to.scalar)
    Builder.get_bf16 = lambda _, value: Handle(np.array([value], BFLOAT16), tl.bfloat16)
    native.load = load_bits
    native.store = lambda pointers, values, mask: store(pointers, view_bits(values), mask)


def _accumulate_in_float32() -> None:
    """A GPU sums in a tree, whereas a sequential sum of ones stalls at 256 in bfloat16 and at 2048 in float16."""

    def add_elements(reduction: Any, block: Any) -> Any:
        data = block.handle.data
        total = data.sum(reduction.axis, get_accumulator_dtype(data), keepdims=reduction.keep_dims)
        return reduction.to_tensor(total, block.dtype)

    def add_prefixes(scan: Any, block: Any) -> Any:
        data = block.handle.data
        return [scan.to_tensor(data.cumsum(scan.axis, get_accumulator_dtype(data)), block.dtype)]

    def get_accumulator_dtype(data: Any) -> Any:
        return np.float32 if data.dtype in HALF_DTYPES else None

    interpreter.ReduceOps.sum, interpreter.ScanOps.cumsum = add_elements, add_prefixes


def _patch_argmax_of_nan() -> None:
    """Triton 3.9's argmax and argmin raise for a slice that is all NaN, where compiled code returns some index."""
    original_reduce = interpreter.ReduceOps.min_max

    def reduce_min_max(reduction: Any, block: Any, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
        def find_index(data: Any, axis: int | None, keepdims: bool) -> Any:
            return idx_reduce_op(np.where(np.isnan(data).all(axis, keepdims=True), 0, data), axis, keepdims=keepdims)

        return original_reduce(reduction, block, val_reduce_op, idx_reduce_op and find_index)

    interpreter.ReduceOps.min_max = reduce_min_max


def _ignore_nan_in_min_max() -> None:
    """Compiled tl.maximum and tl.minimum ignore a NaN operand. The interpreter before 3.8 does not."""
    Builder.create_maxnumf = lambda builder, left, right: builder.binary_op(left, right, np.fmax)
    Builder.create_minnumf = lambda builder, left, right: builder.binary_op(left, right, np.fmin)


def _patch_comparison_dtype() -> None:
    """The interpreter gives a comparison its operands' dtype, so it broadcasts a scalar one as integers or floats."""
    original_binary_op = Builder.binary_op

    def apply_operation(builder: Any, left: Any, right: Any, operation: Any) -> Any:
        result = original_binary_op(builder, left, right, operation)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    Builder.binary_op = apply_operation


def _patch_scalar_arguments() -> None:
    """Passes a float as float32, a bool as int1 and an int from 2^31 on as int64, and lets a scalar bound a loop."""
    original_convert, original_patch = interpreter._implicit_cvt, interpreter._patch_lang_tensor

    def convert_argument(argument: Any) -> Any:
        if isinstance(argument, (bool, float)):
            dtype = tl.int1 if isinstance(argument, bool) else tl.float32
        elif isinstance(argument, int) and 2**31 <= argument < 2**63:
            dtype = tl.int64
        else:
            return original_convert(argument)
        return tl.tensor(Handle(np.array([argument], interpreter._get_np_dtype(dtype)), dtype), dtype)

    def patch_tensor(tensor: Any, scope: Any) -> None:
        original_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._implicit_cvt, interpreter._patch_lang_tensor = convert_argument, patch_tensor


def _report_driver_queries() -> None:
    """Without a GPU, Triton raises a RuntimeError ("0 active drivers") that resembles an implementation's bug."""
    module: Any = import_module("triton.runtime.driver")  # the attribute of that name is not the module
    original_create = module._create_driver

    def create_driver() -> Any:
        try:
            return original_create()
        except RuntimeError as error:
            raise DriverUnavailableError("Triton's interpreter does not support querying the GPU driver") from error

    module._create_driver = create_driver


def _skip_autotuning() -> None:
    """Timing needs a GPU driver. Equal times make the autotuner select the first configuration."""
    autotuner.Autotuner._bench = lambda *_, **__: [0.0, 0.0, 0.0]


def _raise_compile_time_assertions() -> None:
    """The autotuner discards a configuration that fails tl.static_assert, and identifies that by the error's class."""
    original_patch = interpreter._patch_lang_core

    def static_assert(cond: Any, msg: str = "") -> None:  # the parameter names are Triton's
        if not cond:
            raise CompileTimeAssertionFailure("tl.static_assert failed", None, msg)

    def patch_core(language: Any, scope: Any) -> None:
        original_patch(language, scope)
        scope.set_attr(language, "static_assert", static_assert)

    interpreter._patch_lang_core = patch_core
