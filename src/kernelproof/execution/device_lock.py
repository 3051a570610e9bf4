"""Locks a part of a device's memory for a large case, so that concurrent cases cannot exhaust it."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

# Half of a device's memory is split between the workers, and the other half between these slots.
SLOT_COUNT = 4

# For each device type, the variables that renumber its devices, from the innermost to the outermost.
VISIBILITY_VARIABLES: dict[str, list[tuple[str, ...]]] = {
    "cuda": [("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), ("ROCR_VISIBLE_DEVICES",)],
    "xpu": [("ZE_AFFINITY_MASK",)],
    "npu": [("ASCEND_RT_VISIBLE_DEVICES",)],
}


def resolve_device(device: str) -> str:
    """Replaces the visible index in a name such as `cuda:0` by the host's. Other identifiers are unchanged."""
    device_type, _, index = device.partition(":")
    for aliases in VISIBILITY_VARIABLES.get(device_type, ()):
        visible = next((os.environ[name].split(",") for name in aliases if os.environ.get(name)), [])
        if index.isdecimal() and int(index) < len(visible):
            index = visible[int(index)].strip()
    return f"{device_type}:{index}" if index else device


@contextmanager
def reserve_device_memory(device: str, fraction: float, worker_index: int, worker_count: int) -> Iterator[None]:
    """Waits until `fraction` of the device's memory is available. Other runs on the host use the same locks."""
    with ExitStack() as locks:
        if fraction > 1 / (2 * worker_count):
            slot_count = next((count for count in (1, 2) if fraction <= count / (2 * SLOT_COUNT)), SLOT_COUNT)
            first_slot = worker_index % SLOT_COUNT // slot_count * slot_count
            digest = hashlib.sha256(ascii(resolve_device(device)).encode()).hexdigest()[:16]  # safe in a file name
            for slot in range(first_slot, first_slot + slot_count):
                path = Path(tempfile.gettempdir()) / f"kernelproof-{os.getuid()}-{digest}-{slot}.lock"
                locks.enter_context(FileLock(path).acquire(poll_interval=0.005))
        yield
