"""Tests the errors that a launch raises for a bug in the kernel and for a feature that the interpreter lacks."""

import inspect

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.errors import InterpreterError

from kernelproof.interpreter.cost import InterpreterLimitError, OutOfBoundsAccessError

pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="kernels are compiled here")


def format_location(function, text):
    lines, first_number = inspect.getsourcelines(function.fn)
    number, line = next((number, line) for number, line in enumerate(lines, first_number) if text in line)
    return f"{__file__}:{number}: {line.strip()}"


@triton.jit
def load_row(pointer, row):
    lanes = tl.arange(0, 4)
    return tl.load(pointer + row * 4 + lanes)


@triton.jit
def row_sum_kernel(out, source):
    tl.store(out, tl.sum(load_row(source, tl.program_id(1))))


def test_out_of_bounds_load_names_kernel_tensor_offset_program_and_line():
    memory = bytearray(4096)
    out = torch.frombuffer(memory, dtype=torch.float32, count=1)
    source = torch.frombuffer(memory, dtype=torch.float16, count=10, offset=1024)
    with pytest.raises(OutOfBoundsAccessError) as raised:
        row_sum_kernel[(1, 3)](out, source)
    assert str(raised.value).splitlines() == [
        "kernel `row_sum_kernel` loads outside all of its tensors",
        "2 elements, the first at offset 10 from the nearest tensor, `source` of shape (10,); "
        f"program id (0, 2, 0) at {format_location(load_row, 'tl.load')}",
    ]


@triton.jit
def atomic_kernel(out, NAME: tl.constexpr, ACTIVE: tl.constexpr):
    lanes = tl.arange(0, 4)
    values = tl.full([4], 1, out.dtype.element_ty)
    if NAME == "atomic_cas":
        tl.atomic_cas(out + lanes, tl.zeros_like(values), values)
    else:
        getattr(tl, NAME)(out + lanes, values, lanes < ACTIVE)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.int32) for name in ("add", "max", "min", "and", "or", "xor", "xchg", "cas")),
        *(("add", dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
        ("max", torch.float32),
    ],
    ids=str,
)
def test_out_of_bounds_atomic_raises_before_writing(name, dtype):
    memory = bytearray(16)
    with pytest.raises(
        OutOfBoundsAccessError, match=r"atomically updates memory outside.*\n1 elements, the first at offset 3 "
    ):
        atomic_kernel[(1,)](torch.frombuffer(memory, dtype=dtype, count=3), f"atomic_{name}", 4)
    assert not any(memory)


def test_masked_lanes_of_an_atomic_may_point_anywhere():
    out = torch.zeros(3)
    atomic_kernel[(1,)](out, "atomic_add", 3)
    assert out.tolist() == [1, 1, 1]


@triton.jit
def assertion_kernel(NAME: tl.constexpr):
    limit = 4 - tl.program_id(0)
    if NAME == "assert limit":
        assert limit == 4
    elif NAME == "assert tl.arange":
        assert tl.arange(0, 4) < limit, "past the limit"
    else:
        tl.device_assert(tl.arange(0, 4) < limit, "past the limit")


@pytest.mark.parametrize(
    ("name", "debug", "suffix"),
    [
        ("assert limit", False, ""),
        ("assert tl.arange", True, ": past the limit"),
        ("device_assert", True, ": past the limit"),
    ],
)
def test_failed_assertion_names_kernel_program_and_line(name, debug, suffix):
    with pytest.raises(InterpreterError) as raised:
        assertion_kernel[(2,)](name, debug=debug)
    assert str(raised.value).splitlines() == [
        f"an assertion failed in kernel `assertion_kernel`{suffix}",
        f"program id (1, 0, 0) at {format_location(assertion_kernel, f'  {name}'.replace('device', 'tl.device'))}",
    ]


def test_device_assert_is_checked_only_in_debug_mode_as_when_compiled():
    with pytest.raises(InterpreterError, match="past the limit"):
        triton.jit(assertion_kernel.fn, debug=True)[(2,)]("device_assert")
    assert assertion_kernel[(2,)]("device_assert") is None


@triton.jit
def feature_kernel(out, FEATURE: tl.constexpr):
    x = tl.load(out + tl.arange(0, 4))
    if FEATURE == "inline assembly":
        tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    elif FEATURE == "__nv_fadd_rz":
        libdevice.add_rz(x, x)
    elif FEATURE == "create_descriptor_reduce":
        tl.make_tensor_descriptor(out, [4], [1], [4]).atomic_add([0], x)
    elif FEATURE == "num_warps":
        tl.extra.cuda.num_warps()
    elif FEATURE == "AttributeError":
        tl.no_such_function(x)
    elif FEATURE == "NotImplementedError":
        raise NotImplementedError
    else:
        tl.sum(tl.arange(0, 3))


@pytest.mark.parametrize("feature", ["inline assembly", "__nv_fadd_rz", "create_descriptor_reduce", "num_warps"])
def test_unsupported_feature_raises_limit_error(feature):
    with pytest.raises(InterpreterLimitError, match=f"does not support .*{feature}.*feature_kernel") as raised:
        feature_kernel[(1,)](torch.ones(4), feature)
    assert not isinstance(raised.value, Exception)


@pytest.mark.parametrize("name", ["AttributeError", "NotImplementedError", "ValueError"])
def test_kernel_bug_raises_interpreter_error(name):
    with pytest.raises(InterpreterError, match=f"^kernel `feature_kernel` raised {name}.*\n.*test_diagnostics.py"):
        feature_kernel[(1,)](torch.ones(4), name)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_driver_query_raises_limit_error_that_only_host_code_can_catch():
    with pytest.raises(RuntimeError, match="GPU driver") as raised:
        triton.runtime.driver.active.get_current_target()
    assert isinstance(raised.value, InterpreterLimitError)
    with pytest.raises(InterpreterLimitError, match="GPU driver") as raised:
        assertion_kernel[lambda _: (triton.runtime.driver.active.get_current_device(),)]("")
    assert not isinstance(raised.value, Exception)


def test_compiled_kernel_property_raises_limit_error():
    with pytest.raises(InterpreterLimitError, match="n_regs"):
        print(assertion_kernel.warmup("", grid=(1,)).n_regs)
