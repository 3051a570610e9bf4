"""Converts tensors to the float64 arrays that references and comparisons work on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

Rows = Sequence[int] | None  # indices into the first dimension, or None for all


def to_float64(tensor: "torch.Tensor", rows: Rows = None, device: "torch.device | None" = None) -> Any:
    """Returns `rows` of `tensor` as a float64 tensor on `device`, or as a numpy array if `device` is None.

    Integer and boolean tensors keep their dtype.
    """
    if rows is not None:
        tensor = tensor[rows.start : rows.stop] if isinstance(rows, range) else tensor[list(rows)]
    tensor = tensor.detach().to(device or "cpu")
    tensor = tensor.double() if tensor.is_floating_point() else tensor
    return tensor if device else tensor.numpy()
