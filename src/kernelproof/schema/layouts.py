"""The memory layouts of a tensor, each defined by its strides and storage offset."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

Shape = Sequence[int]
INT32_OFFSET_LIMIT = 2**31  # an offset that 32-bit arithmetic cannot represent


def _get_dense_strides(shape: Shape, order: Sequence[int] | None = None) -> list[int]:
    """Returns dense strides, with the dimensions in `order` from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return strides


def _get_padded_strides(shape: Shape, width: int) -> list[int]:
    return _get_dense_strides((*shape[:-1], width))


def _get_broadcast_strides(shape: Shape, dim: int) -> list[int]:
    strides = _get_dense_strides([1 if d == dim % len(shape) else size for d, size in enumerate(shape)])
    strides[dim] = 0
    return strides


def _get_large_strides(shape: Shape, dim: int) -> list[int]:
    """Returns strides whose last offset exceeds 2^31. For a size of 3 or more, the stride itself fits 32 bits."""
    strides = _get_broadcast_strides(shape, dim)
    strides[dim] = (INT32_OFFSET_LIMIT // max(shape[dim] - 1, 1) + math.prod(shape)) // 8 * 8 + 8
    return strides


def _get_reversed_strides(shape: Shape) -> list[int]:
    return _get_dense_strides(shape, range(len(shape))[::-1])


def _get_channels_last_strides(shape: Shape) -> list[int]:
    return _get_dense_strides(shape, (0, *range(2, len(shape)), 1))


def _add_outer_gap(strides: list[int]) -> list[int]:
    """Returns `strides` with an odd amount of padding after each index of the first dimension."""
    return [strides[0] + 3, *strides[1:]]


def _get_packed_strides(shape: Shape) -> list[int]:
    return _get_padded_strides(shape, 2 * shape[-1])


class Layout(NamedTuple):
    min_ndim: int
    strides: Callable[[Shape], list[int]]
    offset: Callable[[Shape], int] = lambda shape: 0
    partner: "Layout | None" = None  # the layout of the earlier argument that shares the storage


CONTIGUOUS = Layout(0, _get_dense_strides)
SMALL_OFFSET_LAYOUTS = {
    "offset": Layout(0, _get_dense_strides, lambda shape: 1),
    "stepped": Layout(1, lambda shape: [2 * stride for stride in _get_dense_strides(shape)]),
    "broadcast": Layout(1, lambda shape: [0] * len(shape)),
    "padded": Layout(2, lambda shape: _get_padded_strides(shape, shape[-1] + 3)),
    "padded_evenly": Layout(2, lambda shape: _get_padded_strides(shape, shape[-1] // 16 * 16 + 16)),
    "transposed": Layout(2, _get_reversed_strides),
    "one_row": Layout(2, lambda shape: _get_broadcast_strides(shape, 0)),
    "one_column": Layout(2, lambda shape: _get_broadcast_strides(shape, -1)),
    "permuted": Layout(3, lambda shape: _get_dense_strides(shape, (1, 0, *range(2, len(shape))))),
    "channels_last": Layout(3, _get_channels_last_strides),
    "channels_last_spaced": Layout(3, lambda shape: _add_outer_gap(_get_channels_last_strides(shape))),
    "spaced": Layout(3, lambda shape: _add_outer_gap(_get_dense_strides(shape))),
    "sliced": Layout(3, lambda shape: _get_dense_strides((shape[0], shape[1] + 1, *shape[2:]))),
    "overlapping": Layout(2, lambda shape: _get_padded_strides(shape, (shape[-1] + 1) // 2)),
    # These layouts pack two tensors into one storage, along the last or the first dimension, in either order.
    "half": Layout(1, _get_packed_strides, lambda shape: shape[-1], Layout(1, _get_packed_strides)),
    "first_half": Layout(1, _get_packed_strides, partner=Layout(1, _get_packed_strides, lambda shape: shape[-1])),
    "stacked": Layout(
        1, _get_dense_strides, lambda shape: 2 * math.prod(shape), Layout(1, _get_dense_strides, math.prod)
    ),
    "stacked_first": Layout(1, _get_dense_strides, partner=Layout(1, _get_dense_strides, math.prod)),
    # These layouts make two arguments views of the same elements.
    "same": Layout(0, _get_dense_strides, partner=CONTIGUOUS),
    "mirrored": Layout(2, _get_reversed_strides, partner=CONTIGUOUS),
    "twice": Layout(0, _get_dense_strides, partner=CONTIGUOUS),  # both arguments are one tensor, so the gradients add
}
LARGE_OFFSET_LAYOUTS = {
    "far_rows": Layout(1, lambda shape: _get_large_strides(shape, 0)),
    "far_columns": Layout(2, lambda shape: _get_large_strides(shape, -1)),
}
LAYOUTS = SMALL_OFFSET_LAYOUTS | LARGE_OFFSET_LAYOUTS
REPEATING = ("broadcast", "one_row", "one_column", "overlapping")
ALIASING = ("same", "mirrored", "twice")


def is_contiguous(shape: Shape, strides: Sequence[int]) -> bool:
    """As in torch, the stride of a dimension of size 1 does not matter."""
    dense_strides = _get_dense_strides(shape)
    return 0 in shape or all(size == 1 or strides[dim] == dense_strides[dim] for dim, size in enumerate(shape))


def count_spanned_elements(shape: Shape, strides: Sequence[int]) -> int:
    """Returns the number of storage elements from the first element of a tensor to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
