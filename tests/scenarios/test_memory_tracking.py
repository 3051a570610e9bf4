"""A budget passes only where the memory was measured."""

import numpy as np
import pytest
import torch

from kernelproof import declare_capabilities
from kernelproof.errors import PlatformLimitError
from kernelproof.execution.in_process import release_device
from kernelproof.scenarios.memory_tracker import MemoryTracker
from support.in_process import run_checks


def raise_no_allocator(*_):
    raise RuntimeError("Allocator for privateuseone is not a DeviceAllocator.")


def test_results_that_are_allocated_outside_torch_are_not_run():
    @declare_capabilities(backward=False)
    def silu_mul(gate, up):
        return torch.from_numpy(gate.numpy() / (1 + np.exp(-gate.numpy())) * up.numpy())

    report = run_checks(silu_mul, "silu_mul", "budgets", level="smoke")
    assert list(report.cases) == ["not_run"]
    assert any("outside torch" in note for check in report.checks for note in check.notes)


def test_an_allocator_that_counts_no_requested_bytes_is_read_by_allocated_bytes(monkeypatch):
    counters = {"requested_bytes": 0, "allocated_bytes": 512}
    statistics = {f"{name}.all.{field}": count for name, count in counters.items() for field in ("current", "peak")}
    monkeypatch.setattr(torch.accelerator, "memory_stats", lambda _: statistics)
    monkeypatch.setattr(torch.accelerator, "reset_peak_memory_stats", lambda _: None)
    assert MemoryTracker(torch.device("cuda"))._read_device() == (512, 512)


def test_a_backend_without_a_device_allocator_loses_only_the_budgets(monkeypatch):
    for name in ("memory_stats", "memory_reserved"):
        monkeypatch.setattr(torch.accelerator, name, raise_no_allocator)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda _: None)
    device = torch.device("privateuseone", 0)
    assert release_device(device)
    with pytest.raises(PlatformLimitError, match="no memory statistics"):
        MemoryTracker(device)._read_device()
