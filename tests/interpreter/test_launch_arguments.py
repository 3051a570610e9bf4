"""A launch's arguments have their compiled types. On a GPU, these tests show that the compiler agrees."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton
import triton.language as tl


def make_typed_kernel(annotation):
    def kernel(out, scalar, DTYPE: tl.constexpr):
        tl.static_assert(scalar.dtype == DTYPE)
        tl.store(out, scalar.to(tl.float64))

    kernel.__annotations__["scalar"] = annotation
    return triton.jit(kernel)


@pytest.mark.parametrize(
    ("annotation", "value", "dtype", "expected"),
    [
        (tl.int64, 3, tl.int64, 3),
        (tl.int64, 1, tl.int64, 1),
        ("tl.int64", 3, tl.int64, 3),
        ("i64", 3, tl.int64, 3),
        (int, 3, tl.int32, 3),
        (tl.int32, -3, tl.int32, -3),
        (tl.uint32, 2**31, tl.uint32, 2**31),
        (tl.int1, True, tl.int1, 1),
        (tl.float32, 3, tl.float32, 3),
        (tl.float64, 0.1, tl.float64, 0.1),
        (tl.float16, 0.1, tl.float16, float(np.float16(0.1))),
        (tl.bfloat16, 1 + 3 * 2**-9, tl.bfloat16, 1),
        (tl.tensor, 2**32 - 1, tl.int64, 2**32 - 1),
        (tl.tensor, 2**63, tl.uint64, 2**63),
    ],
    ids=str,
)
def test_annotation_sets_dtype(annotation, value, dtype, expected, device):
    out = torch.zeros(1, dtype=torch.float64, device=device)
    make_typed_kernel(annotation)[(1,)](out, value, dtype)
    assert out.item() == expected


def test_annotated_stride_multiplies_in_64_bits(device):
    @triton.jit
    def kernel(out, int64_stride: tl.int64, int32_stride):
        row = tl.program_id(0) + 4
        tl.store(out, row * int64_stride)
        tl.store(out + 1, row * int32_stride)

    out = torch.zeros(2, dtype=torch.int64, device=device)
    kernel[(1,)](out, int32_stride=2**30 + 1, int64_stride=2**30 + 1)
    assert out.tolist() == [2**32 + 4, 4]


def test_pointer_annotation_reinterprets_tensor(device):
    @triton.jit
    def kernel(out: tl.pointer_type(tl.float32)):
        tl.store(out, 1.5)

    out = torch.zeros(1, dtype=torch.int32, device=device)
    kernel[(1,)](out)
    assert out.view(torch.float32).item() == 1.5


@pytest.mark.parametrize(("annotation", "value"), [(tl.int32, 1.5), (tl.tensor, np.int64(3)), (tl.tensor, "3")])
def test_invalid_argument_raises_type_error(annotation, value, device):
    with pytest.raises(TypeError):
        make_typed_kernel(annotation)[(1,)](torch.zeros(1, device=device), value, tl.int32)


def test_integer_1_is_specialized_unless_excluded(device):
    def kernel(out, stride):
        tl.store(out, stride.to(tl.int64))

    out = torch.zeros(1, device=device)
    with pytest.raises(triton.TritonError, match="has no attribute 'to'"):
        triton.jit(kernel)[(1,)](out, 1)
    for excluded in ("stride", 1):
        triton.jit(kernel, do_not_specialize=[excluded])[(1,)](out.zero_(), 1)
        assert out.item() == 1


def test_grid_function_receives_host_values_and_may_return_list(device):
    @triton.jit
    def kernel(out, count, VALUE: tl.constexpr = 7):
        tl.store(out + tl.program_id(0), VALUE)

    out = torch.zeros(4, device=device)
    kernel[lambda arguments: [arguments["out"].numel() - arguments["count"].bit_length()]](out, 2, num_warps=2)
    assert out.tolist() == [7, 7, 0, 0]


def test_concurrent_launches_from_two_threads(device):
    @triton.jit
    def kernel(out):
        tl.store(out + tl.program_id(0), tl.program_id(0) + tl.num_programs(0))

    def launch_kernel(count):
        out = torch.zeros(count, device=device)
        kernel[(count,)](out)
        return out.tolist()

    counts = range(500, 508)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(launch_kernel, counts)) == [list(range(count, 2 * count)) for count in counts]
