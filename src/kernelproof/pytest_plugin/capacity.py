"""Computes the default number of workers from the machine's resources."""

import math
import os
from pathlib import Path

import psutil

BYTES_PER_WORKER = 3 << 30
WORKERS_PER_DEVICE = 16  # additional workers would only wait for the device
CGROUP = Path("/sys/fs/cgroup")


def _read_limit(path: Path) -> list[int]:
    """Returns the numbers in a cgroup limit file, or an empty list if it sets no limit."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []


def get_host_resources(cgroup: Path = CGROUP) -> tuple[int, int]:
    """Returns the core count and the bytes of memory that this process may use, within its cgroup's limits."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if quota := _read_limit(cgroup / "cpu.max"):
        core_count = min(core_count, math.ceil(quota[0] / quota[1]))
    return core_count, min([psutil.virtual_memory().total, *_read_limit(cgroup / "memory.max")])


def count_workers(core_count: int, host_bytes: int, device_count: int, device_bytes: int, device: str) -> int:
    per_device = min(device_bytes // BYTES_PER_WORKER, WORKERS_PER_DEVICE)
    device_worker_limit = core_count if device == "cpu" else device_count * per_device
    return max(min(core_count, host_bytes // BYTES_PER_WORKER, device_worker_limit), 1)
