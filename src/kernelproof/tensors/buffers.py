"""Stores tensors in device memory between guard bands, and detects writes to either."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..schema.layouts import CONTIGUOUS, LARGE_OFFSET_LAYOUTS, LAYOUTS, count_spanned_elements

GUARD_ELEMENTS = 256  # a multiple of every alignment, so that the guard band preserves it
ELEMENTS_OVERWRITTEN, GUARD_OVERWRITTEN = "was overwritten", "had the memory around it overwritten"
INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    bits = INTEGER_DTYPES[first.element_size()]
    return first.dtype == second.dtype and torch.equal(first.detach().view(bits), second.detach().view(bits))


def select_distinct_elements(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Returns the elements that do not share an address under these strides."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)] if 0 in strides else tensor


class GuardedBuffer:
    """One allocation that holds one or two tensors, and a snapshot of it that the kernel cannot access."""

    def __init__(self, parts: Sequence[Tensor], layout: str | None, device: torch.device, guard: float = math.nan):
        shape, dtype, tensor_layout = parts[0].shape, parts[0].dtype, LAYOUTS[layout] if layout else CONTIGUOUS
        layouts = [tensor_layout.partner or tensor_layout, tensor_layout][-len(parts) :]
        self.strides_and_offsets = [(part.strides(shape), part.offset(shape)) for part in layouts]
        self.has_large_offsets = layout in LARGE_OFFSET_LAYOUTS
        length = max(offset + count_spanned_elements(shape, strides) for strides, offset in self.strides_and_offsets)
        self.guard = guard if dtype.is_floating_point else 0
        # torch.empty would poison the memory, which pages in a large buffer and launches a kernel for any other.
        uninitialized = torch.UntypedStorage(
            (length + 2 * GUARD_ELEMENTS * (not self.has_large_offsets)) * dtype.itemsize, device=device
        )
        self.memory = storage = torch.empty(0, dtype=dtype, device=device).set_(uninitialized)
        if not self.has_large_offsets:
            # A contiguous tensor's storage has no spare elements, so the interpreter detects even an unused load.
            storage = self.memory[GUARD_ELEMENTS:] if layout else self.memory[GUARD_ELEMENTS : GUARD_ELEMENTS + length]
        start = storage.storage_offset() * dtype.itemsize
        bounded_storage = self.memory.untyped_storage()[start : start + storage.numel() * dtype.itemsize]
        self.tensors = [
            self.memory.new_empty(0).set_(bounded_storage, offset, shape, strides)
            for strides, offset in self.strides_and_offsets
        ]
        self.metadata = self._get_metadata()
        self.fill_values(parts)

    def _get_metadata(self) -> list[object]:
        return [(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr()) for tensor in self.tensors]

    def _get_contents(self) -> Tensor:
        return (
            self.memory.as_strided(self.tensors[0].shape, self.strides_and_offsets[0][0])
            if self.has_large_offsets
            else self.memory
        )

    def fill_values(self, parts: Sequence[Tensor]) -> None:
        """Writes `parts` without incrementing the version counters, as an optimizer or a graph replay does."""
        if self.has_large_offsets:
            self.snapshot = parts[0].to(self.memory.device)
        else:
            # A small snapshot stays on the host, since a device time-slices the workers' kernels but not their copies.
            self.snapshot = parts[0].new_full(self.memory.shape, self.guard)
            for part, (strides, offset) in zip(parts, self.strides_and_offsets, strict=True):
                view = self.snapshot.as_strided(part.shape, strides, GUARD_ELEMENTS + offset)
                select_distinct_elements(view, strides).copy_(select_distinct_elements(part, strides))
        self.restore_snapshot()

    def restore_snapshot(self) -> None:
        self._get_contents().copy_(self.snapshot, non_blocking=True)

    def contains_tensor(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self.memory.data_ptr() < self.memory.nbytes

    def describe_corruption(self, writable: Sequence[bool] = ()) -> str | None:
        """Describes what has changed, apart from the elements of each tensor that is `writable`."""
        if self._get_metadata() != self.metadata:
            return "had its shape, strides or storage changed"
        contents = self._get_contents().to(self.snapshot.device, copy=any(writable))
        for index in (index for index, is_writable in enumerate(writable) if is_writable):
            self._get_view(contents, index).copy_(self._get_view(self.snapshot, index))
        if have_same_bits(contents, self.snapshot):
            return None
        for index in range(len(self.tensors)):
            if not have_same_bits(self._get_view(contents, index), self._get_view(self.snapshot, index)):
                return ELEMENTS_OVERWRITTEN
        return GUARD_OVERWRITTEN

    def _get_view(self, contents: Tensor, index: int) -> Tensor:
        strides, offset = self.strides_and_offsets[index]
        return (
            contents
            if self.has_large_offsets
            else contents.as_strided(self.tensors[index].shape, strides, GUARD_ELEMENTS + offset)
        )
