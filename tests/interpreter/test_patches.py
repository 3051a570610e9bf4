"""Tests the interpreter's patches and checks, which replace private names that a new Triton may move.

The tests of the correctness patches also run on a GPU, where they confirm the behaviour of compiled code.
"""

import gc
import inspect
import itertools
import math
import os
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

import kernelproof
from kernelproof.interpreter import UntestedTritonError, builtin_cache, check_triton_version, enable
from kernelproof.interpreter.cost import CostCounter, CostLimitExceeded, OutOfBoundsAccessError, cost_counter

needs_interpreter = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="kernels are compiled here")


@triton.jit
def apply_kernel(left, right, out, FORMULA: tl.constexpr, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(out + lanes, FORMULA(tl.load(left + lanes), tl.load(right + lanes)))


def apply_formula(formula, left, right=None, dtype=None):
    out = torch.empty_like(left, dtype=dtype)
    apply_kernel[(1,)](left, left if right is None else right, out, formula, len(left))
    return out


@triton.jit
def select_left(left, right):
    return left


@triton.jit
def add_blocks(left, right):
    return left + right


@triton.jit
def multiply_blocks(left, right):
    return left * right


@triton.jit
def copy_kernel(source, out, source_start, out_start, count, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(out + out_start + lanes, tl.load(source + source_start + lanes, lanes < count), lanes < count)


def make_normal(device, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def test_bfloat16_stores_round_to_nearest_even(device):
    values = make_normal(device, 256)
    values[:2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # ties
    assert torch.equal(apply_formula(select_left, values, dtype=torch.bfloat16), values.bfloat16())


@pytest.mark.parametrize(
    ("formula", "expected"), [(add_blocks, torch.add), (multiply_blocks, torch.mul)], ids=["plus", "times"]
)
def test_bfloat16_arithmetic(formula, expected, device):
    left, right = make_normal(device, 2, 256, dtype=torch.bfloat16)
    assert torch.equal(apply_formula(formula, left, right), expected(left, right))


def test_bfloat16_constants_and_masked_loads(device):
    @triton.jit
    def kernel(source, out):
        lanes = tl.arange(0, 4)
        tl.store(out + lanes, tl.load(source + lanes, lanes < 2, other=-1.5) + tl.full([4], 0.25, tl.bfloat16))

    out = torch.zeros(4, dtype=torch.bfloat16, device=device)
    kernel[(1,)](torch.ones_like(out), out)
    assert out.tolist() == [1.25, 1.25, -1.25, -1.25]


def test_bfloat16_sum_of_ones_exceeds_256(device):
    @triton.jit
    def sum_left(left, right):
        return tl.sum(left)

    assert apply_formula(sum_left, torch.ones(1024, dtype=torch.bfloat16, device=device))[0] == 1024


def test_bfloat16_dot(device):
    @triton.jit
    def kernel(left, right, out):
        square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tl.store(out + square, tl.dot(tl.load(left + square), tl.load(right + square)))

    left, right = make_normal(device, 2, 16, 16, dtype=torch.bfloat16)
    out = torch.empty(16, 16, device=device)
    kernel[(1,)](left, right, out)
    torch.testing.assert_close(out, (left.double() @ right.double()).float())


@triton.jit
def compute_maximum(left, right):
    return tl.maximum(left, right)


@triton.jit
def compute_minimum(left, right):
    return tl.minimum(left, right)


@pytest.mark.parametrize("formula", [compute_maximum, compute_minimum], ids=["maximum", "minimum"])
def test_maximum_and_minimum_ignore_nan(formula, device):
    left, right = torch.tensor([[math.nan, 1.0], [2.0, math.nan]], device=device)
    assert apply_formula(formula, left, right).tolist() == [2.0, 1.0]


@pytest.mark.parametrize(("scalar", "expected"), [(1.5, [1, 1, 0, 0]), (-1.5, [0, 0, 0, 0]), (2, [1, 1, 0, 0])])
def test_scalar_comparison_broadcasts_as_boolean(scalar, expected, device):
    @triton.jit
    def kernel(out, scalar):
        lanes = tl.arange(0, 4)
        tl.store(out + lanes, ((lanes < 2) & (scalar > 0)).to(tl.int32))

    out = torch.empty(4, dtype=torch.int32, device=device)
    kernel[(1,)](out, scalar)
    assert out.tolist() == expected


@pytest.mark.parametrize(
    ("scalar", "dtype"), [(0.1, tl.float32), (True, tl.int1), (2**31 - 1, tl.int32), (2**31, tl.int64)], ids=str
)
def test_scalar_arguments_have_compiled_types(scalar, dtype, device):
    @triton.jit(do_not_specialize=["scalar"])
    def kernel(out, scalar, DTYPE: tl.constexpr):
        tl.store(out, scalar.to(tl.float64) if scalar.dtype == DTYPE else -1.0)

    out = torch.empty((), dtype=torch.float64, device=device)
    kernel[(1,)](out, scalar, dtype)
    assert out.item() == torch.tensor(scalar).item()


def test_scalar_argument_bounds_loop(device):
    @triton.jit
    def kernel(out, count):
        for index in range(count):
            tl.store(out + index, 1.0)

    out = torch.zeros(4, device=device)
    kernel[(1,)](out, 3)
    assert out.tolist() == [1, 1, 1, 0]


@needs_interpreter
def test_launch_releases_tensors():
    tensor = torch.ones(4)
    storage = weakref.ref(tensor.untyped_storage())
    gc.disable()
    try:
        apply_formula(select_left, tensor)
        del tensor
        assert storage() is None
    finally:
        gc.enable()


@needs_interpreter
def test_language_is_patched_once(monkeypatch):
    @triton.jit
    def call_nested(left, right):
        return add_blocks(multiply_blocks(left, right), select_left(left, right))

    apply_formula(select_left, torch.ones(4))
    monkeypatch.delattr("triton.runtime.interpreter._patch_lang_core")
    assert apply_formula(call_nested, torch.full([4], 3.0)).tolist() == [12] * 4


DTYPES = (tl.int1, tl.uint8, tl.int32, tl.uint32, tl.int64, tl.float16, tl.bfloat16, tl.float32)
SHAPES = [([], []), ([4], []), ([2, 1], [1, 4]), ([4], [2, 4])]
BINARY = (*builtin_cache.OPERATORS, "floordiv", "mod", "lshift", "rshift", "rtruediv")
CALLS = {
    **{name: lambda left, right, dtype: (left, right) for name in (*BINARY, "maximum", "minimum")},
    **{name: lambda left, right, dtype: (left,) for name in ("neg", "invert", "abs", "exp", "exp2", "log")},
    **{name: lambda left, right, dtype: (left, dtype) for name in ("cast", "to")},
    "arange": lambda left, right, dtype: (0, dtype.primitive_bitwidth),
    "broadcast_to": lambda left, right, dtype: (left, 2, 4),
    "fma": lambda left, right, dtype: (left, right, left if dtype.is_fp32() else 2.0),
    "full": lambda left, right, dtype: ([2, 4], right, dtype),
    "getitem": lambda left, right, dtype: (left, (None, slice(None))),
    "reshape": lambda left, right, dtype: (left, 2, 2),
    "where": lambda left, right, dtype: (left != 0, right, left if dtype.is_int() else 1),
}


def test_every_cached_builtin_is_tested():
    assert {*CALLS, "load", "store", "program_id"} == set(
        builtin_cache.CACHED_BUILTINS
    )  # every kernel calls these three


@needs_interpreter
@pytest.mark.parametrize("name", CALLS)
def test_cached_builtin_matches_original(name):
    apply_formula(select_left, torch.ones(4))  # a launch patches triton.language
    random = np.random.default_rng(0)
    cached_builtin = getattr(tl.tensor, f"__{name}__", None) or getattr(tl, name, None) or getattr(tl.tensor, name)
    closure = inspect.getclosurevars(cached_builtin).nonlocals
    original_builtin = closure.get("operator") or closure["builtin"]

    def make_operand(dtype, shape):
        # A float outside an integer's range has no defined conversion.
        values = random.uniform(0, 255, shape or 1) if dtype.is_floating() else random.integers(-9000, 9000, shape or 1)
        data = (values * random.integers(0, 2, shape or 1)).astype(interpreter._get_np_dtype(dtype))
        return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, shape) if shape else dtype)

    def get_outcome(call, arguments):
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                result = call(*arguments)
        except Exception as error:
            return type(error)
        return result.type.name, result.handle.data.dtype, result.handle.data.shape, result.handle.data.tobytes()

    outcomes = []
    for left, right, shapes in itertools.product(DTYPES, DTYPES, SHAPES):
        for number in (None, None, 3, 3, -0.0, 0.0, 2**31, 2**31):
            other = make_operand(right, shapes[1]) if number is None else number
            arguments = CALLS[name](make_operand(left, shapes[0]), other, right)
            outcomes.append(get_outcome(cached_builtin, arguments))
            assert outcomes[-1] == get_outcome(original_builtin, arguments)
    assert any(isinstance(result, tuple) for result in outcomes)


@needs_interpreter
def test_call_with_repeated_tensor_is_not_cached():
    @triton.jit
    def compute_maximum_twice(left, right):
        return tl.maximum(left, left) * 0 + tl.maximum(left, right)

    left, right = torch.tensor([1, 5] * 32, dtype=torch.int16), torch.tensor([4, 2] * 32, dtype=torch.int16)
    assert apply_formula(compute_maximum_twice, left, right).tolist() == [4, 5] * 32


@needs_interpreter
def test_descriptor_accesses_mostly_masked_tile():
    @triton.jit
    def kernel(source, out):
        tile = tl.make_tensor_descriptor(source, [3, 8], [8, 1], [64, 32]).load([0, 0])
        tl.make_tensor_descriptor(out, [3, 8], [8, 1], [64, 32]).store([0, 0], tile + tl.sum(tile))

    source, out = torch.arange(24.0), torch.zeros(24)
    kernel[(1,)](source, out)
    assert torch.equal(source + source.sum(), out)


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="later versions drop block pointers")
def test_block_pointer_load_is_not_cached(device):
    @triton.jit
    def kernel(source, out):
        start = 4 * tl.program_id(0)
        block = tl.load(tl.make_block_ptr(source, (12,), (1,), (start,), (4,), (0,)))
        tl.store(tl.make_block_ptr(out, (12,), (1,), (start,), (4,), (0,)), block.reshape(2, 2).reshape(block.shape))

    source, out = torch.arange(12.0, device=device), torch.zeros(12, device=device)
    kernel[(3,)](source, out)
    assert torch.equal(source, out)


@needs_interpreter
def test_8_bit_floats_and_pointers_are_not_replayed_as_integers():
    @triton.jit
    def kernel(source, out):
        lanes = tl.arange(0, 4)
        tl.store(out + lanes, tl.load(source + 3 - lanes.to(tl.uint64)).to(tl.float8e5) * tl.load(source))

    for _ in range(2):
        out = torch.empty(4)
        kernel[(1,)](torch.tensor([2.0, 1.0, -3.0, 96.0]), out)
        assert out.tolist() == [192, -6, 2, 4]


def test_overflow_does_not_warn(device):
    values = torch.full([4], 3e38, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert apply_formula(multiply_blocks, values).isinf().all()


@needs_interpreter
def test_autotuning_selects_first_configuration():
    @triton.autotune([triton.Config({"CHOICE": choice}) for choice in (5, 3, 7)], key=[])
    @triton.jit
    def kernel(out, CHOICE: tl.constexpr):
        tl.store(out, CHOICE)

    out = torch.zeros((), dtype=torch.int32)
    kernel[(1,)](out)
    assert out == 5


@needs_interpreter
class TestAccessChecks:
    @pytest.mark.parametrize("start", [-1, 1])
    def test_out_of_bounds_load_raises(self, start):
        with pytest.raises(OutOfBoundsAccessError, match=r"loads outside.*\n1 elements"):
            copy_kernel[(1,)](torch.ones(4), torch.zeros(4), start, 0, 4, 4)

    @pytest.mark.parametrize("start", [-1, 1])
    def test_out_of_bounds_store_raises_before_writing(self, start):
        memory = bytearray(24)
        out = torch.frombuffer(memory, dtype=torch.float32, count=4, offset=4)
        with pytest.raises(OutOfBoundsAccessError, match=r"stores outside.*\n1 elements"):
            copy_kernel[(1,)](torch.ones(4), out, 0, start, 4, 4)
        assert not any(memory)

    def test_masked_lanes_may_point_anywhere(self):
        out = torch.zeros(3)
        copy_kernel[(1,)](torch.ones(3), out, 0, 0, 3, 64)
        assert out.tolist() == [1, 1, 1]

    def test_view_gives_access_to_whole_storage(self):
        out = torch.zeros(4)
        copy_kernel[(1,)](torch.arange(4.0)[2:], out, -2, 0, 4, 4)
        assert out.tolist() == [0, 1, 2, 3]

    def test_tuple_keyword_and_reinterpreted_tensors_are_registered(self):
        @triton.jit
        def kernel(pair, out):
            lanes = tl.arange(0, 2)
            tl.store(out + lanes, tl.load(tl.where(lanes == 0, pair[0], pair[1])))

        out = torch.zeros(2, dtype=torch.int32)
        kernel[(1,)]((torch.tensor(1.0), torch.tensor(2.0)), out=triton.reinterpret(out, tl.float32))
        assert out.view(torch.float32).tolist() == [1, 2]

    @pytest.mark.parametrize("grid", [(2**31,), (1, 65536), (1, 1, 65536)], ids=str)
    def test_grid_above_gpu_limit_raises(self, grid, counter):
        counter.limit = 100  # so that a missing check fails instead of running for hours
        with pytest.raises(RuntimeError, match="exceeds a GPU's limit"):
            count_programs(grid)

    @pytest.mark.parametrize("grid", [(2**31 - 1,), (1, 65535), (1, 1, 65535)], ids=str)
    def test_grid_above_cost_limit_aborts_after_one_program(self, grid, counter):
        counter.limit, program_count = 100, torch.zeros(())
        with pytest.raises(CostLimitExceeded):
            count_programs(grid, program_count)
        assert program_count == 1

    def test_cost_is_deterministic_and_grows_with_grid_and_block_size(self, counter):
        def measure_cost(program_count, size):
            counter.total_cost = 0.0
            copy_kernel[(program_count,)](torch.ones(size), torch.ones(size), 0, 0, size, size)
            return counter.total_cost

        assert (
            0
            < measure_cost(0, 4)
            < measure_cost(1, 4)
            == measure_cost(1, 4)
            < measure_cost(2, 4)
            < measure_cost(2, 2**14)
        )

    def test_launch_exactly_at_cost_limit_runs(self, counter):
        count_programs((2, 3, 2))
        counter.total_cost, counter.limit = 0.0, counter.total_cost
        assert count_programs((2, 3, 2)) == 12

    def test_skipped_launch_does_not_affect_next_launch(self, counter):
        counter.limit, counter.skips_launches = 100, True
        assert count_programs((1000,)) == 1
        assert count_programs((3,)) == 3


@triton.jit
def count_kernel(count):
    tl.store(count, tl.load(count) + 1)


def count_programs(grid, count=None):
    count = torch.zeros(()) if count is None else count
    count_kernel[grid](count)
    return count


@pytest.fixture
def counter(monkeypatch):
    for name, value in vars(CostCounter()).items():
        monkeypatch.setattr(cost_counter, name, value)
    return cost_counter


def test_counter_raises_above_limit_and_does_not_add_projected_cost():
    counter = CostCounter(limit=10)
    counter.add_cost(6)
    counter.check_projected_cost(4)
    with pytest.raises(CostLimitExceeded):
        counter.check_projected_cost(5)
    counter.add_cost(4)
    assert counter.total_cost == 10
    with pytest.raises(CostLimitExceeded):
        counter.add_cost(1)


def test_cost_limit_exceeded_is_not_an_exception():
    assert not issubclass(CostLimitExceeded, Exception)


@pytest.mark.parametrize(
    ("setup_code", "message"),
    [("import triton", "before Triton is imported"), ("import sys; sys.modules['triton'] = None", "pip install")],
    ids=["already imported", "not installed"],
)
def test_enable_explains_failure(setup_code, message):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", f"{setup_code}; from kernelproof import interpreter; interpreter.enable()"]
    source = Path(kernelproof.__file__).parents[1]
    process = subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    assert message in process.stderr.splitlines()[-1]


@pytest.fixture
def install_triton_stub(tmp_path, monkeypatch):
    def install_source(source):
        (tmp_path / "triton.py").write_text(f"{source}\nraise AssertionError('Triton must not be imported')")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "triton")
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    return install_source


@pytest.mark.parametrize("version", ["3.6.0", "3.9.1+git1234"])
def test_tested_triton_version_is_accepted(version, install_triton_stub):
    install_triton_stub(f"__version__ = {version!r}")
    check_triton_version()


@pytest.mark.parametrize(
    ("version", "expected"), [("3.5.1", "3.5"), ("3.10.0", "3.10"), ("4.6.0", "4.6"), (None, "of an unknown version")]
)
def test_enable_rejects_untested_triton_version(version, expected, install_triton_stub):
    install_triton_stub(f"__version__ = {version!r}")
    with pytest.raises(UntestedTritonError, match=f"Triton {expected} is installed.* needs Triton 3.6 to 3.9"):
        enable.__wrapped__()  # `enable` caches the call that conftest.py made
    assert "TRITON_INTERPRET" not in os.environ
