"""Times calls with device events, after flushing their inputs from the cache."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from ..schema.benchmark import Time

HOST_CACHE_BYTES, DEVICE_CACHE_BYTES = 64 << 20, 512 << 20  # twice a large last-level cache
Call = Callable[[], Any]


class Timer:
    def __init__(self, device: torch.device) -> None:
        self.on_cpu = device.type == "cpu"
        cache_bytes = HOST_CACHE_BYTES if self.on_cpu else DEVICE_CACHE_BYTES
        self._cache_flush_buffer = torch.zeros(cache_bytes // 4, device=device)
        self._flush_ms = min(self._time_call(self._flush_cache) for _ in range(3))

    def _flush_cache(self) -> None:
        self._cache_flush_buffer.sum()  # reading leaves no dirty lines for the timed call to write back

    def _time_call(self, call: Call) -> float:
        if self.on_cpu:
            start_seconds = time.perf_counter()
            call()
            return 1000 * (time.perf_counter() - start_seconds)
        start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    def measure_wall_time(self, call: Call) -> float:
        """Times `call` from an idle device, so that the host's launch overhead is included."""
        self._flush_cache()
        if not self.on_cpu:
            torch.accelerator.synchronize()
        return self._time_call(call)

    def measure_device_time(self, call: Call, wall_ms: float) -> float:
        """Times `call` behind enough queued work that the host has launched it before the device reaches it."""
        lead_ms = 0 if self.on_cpu else min(1.5 * wall_ms + 0.3, 5)
        for _ in range(1 + int(lead_ms / self._flush_ms)):
            self._flush_cache()
        return self._time_call(call)


def summarize_times(samples: list[float]) -> Time:
    low, _, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else (0, 0, 0)
    return Time(median=statistics.median(samples), spread=high - low)
