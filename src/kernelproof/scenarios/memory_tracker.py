"""Counts the bytes that torch allocates in this process, regardless of other processes on the device."""

import gc
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .. import torch_compat
from ..errors import PlatformLimitError
from .calls import synchronize_device

SNAPSHOT_PREFIX = "kernelproof snapshot: "


class MemorySnapshot(NamedTuple):
    allocated_bytes: int
    peak: int  # the maximum since the previous snapshot


class MemoryTracker(dict[str, MemorySnapshot]):
    """Snapshots by name, relative to the memory in use when recording began. They are valid after it has ended."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._start = device, 0

    def take_snapshot(self, name: str) -> None:
        gc.collect()
        synchronize_device(self.device)
        if self.device.type == "cpu":
            with torch.profiler.record_function(SNAPSHOT_PREFIX + name):
                return
        allocated_bytes, peak = self._read_device()
        self[name] = MemorySnapshot(allocated_bytes - self._start, peak - self._start)

    def _read_device(self) -> MemorySnapshot:
        try:
            statistics = torch.accelerator.memory_stats(self.device)
        except RuntimeError:  # the backend has no DeviceAllocator
            statistics = OrderedDict()
        # The requested size is preferred, because an allocator may return a larger block from its cache.
        # cudaMallocAsync leaves that counter at 0, although the inputs are allocated.
        counter = "requested_bytes" if statistics.get("requested_bytes.all.peak") else "allocated_bytes"
        if not statistics.get(f"{counter}.all.peak"):
            raise PlatformLimitError(f"torch keeps no memory statistics for {self.device.type}")
        torch.accelerator.reset_peak_memory_stats(self.device)
        return MemorySnapshot(statistics[f"{counter}.all.current"], statistics[f"{counter}.all.peak"])

    @contextmanager
    def record_allocations(self) -> Iterator["MemoryTracker"]:
        gc.collect()
        if self.device.type != "cpu":
            self._start = self._read_device().allocated_bytes
            # Autograd's own thread releases the gradients shortly after backward returns, which would be a race.
            with torch.autograd.set_multithreading_enabled(False):
                yield self
            return
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            yield self
        allocated_bytes = peak = 0
        for event in torch_compat.list_profiler_events(profile):
            if event.name() == "[memory]":
                allocated_bytes += event.nbytes()
                peak = max(peak, allocated_bytes)
            elif event.name().startswith(SNAPSHOT_PREFIX):
                self[event.name().removeprefix(SNAPSHOT_PREFIX)], peak = (
                    MemorySnapshot(allocated_bytes, peak),
                    allocated_bytes,
                )
