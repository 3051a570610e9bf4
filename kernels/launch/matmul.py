"""Matrix products, which use the platform's BLAS through torch. Call them under `accumulate_in_float32`."""

import torch
from torch import Tensor


def _copy_if_large_strides(matrix: Tensor) -> Tensor:
    """On a GPU, torch's addmm drops the bias if a small matrix has strides that span 2^31 elements."""
    (row_count, column_count), (row_stride, column_stride) = matrix.shape, matrix.stride()
    max_offset = (row_count - 1) * row_stride + (column_count - 1) * column_stride
    return matrix.contiguous() if max_offset >= 2**31 > 2 * row_count * column_count else matrix


def matmul_into(left: Tensor, right: Tensor, out: Tensor, addend: Tensor | None = None) -> Tensor:
    """Writes `left @ right + addend` to `out`, which has the operands' dtype or float32."""
    if addend is not None:
        left, right = _copy_if_large_strides(left), _copy_if_large_strides(right)
    if out.is_cpu:  # The CPU backend has no product whose result is wider than its operands.
        left, right = left.to(out.dtype), right.to(out.dtype)
    if out.dtype == left.dtype:
        return torch.mm(left, right, out=out) if addend is None else torch.addmm(addend, left, right, out=out)
    if addend is None:
        return torch.mm(left, right, out.dtype, out=out)
    return torch.addmm(addend, left, right, out.dtype, out=out)


def sum_columns_into(matrix: Tensor, out: Tensor) -> Tensor:
    return matmul_into(matrix.new_ones(1, len(matrix)), matrix, out[None])


def write_parameter_gradients(
    input: Tensor, grad_output: Tensor, grad_weight: Tensor | None, grad_bias: Tensor | None
) -> None:
    """Writes those gradients of a linear layer's parameters that are not None."""
    if grad_weight is not None:
        matmul_into(grad_output.T, input, grad_weight)
    if grad_bias is not None:
        sum_columns_into(grad_output, grad_bias)
