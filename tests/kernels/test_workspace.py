"""The linear loss allocates no more than its gradients and an eighth of the logits, at production sizes."""

import pytest
import torch

from kernelproof.interpreter.cost import cost_counter
from kernelproof.kernels import functional, linear_cross_entropy
from kernelproof.scenarios.memory_tracker import MemoryTracker


@pytest.mark.parametrize(
    ("token_count", "hidden_size", "class_count", "weight_dtype"),
    [
        (8192, 768, 50257, torch.bfloat16),
        (8192, 4096, 128256, torch.bfloat16),
        (8192, 2304, 256000, torch.bfloat16),
        (16384, 512, 128256, torch.float32),
    ],
)
def test_peak_memory(token_count, hidden_size, class_count, weight_dtype, device, monkeypatch):
    if device.type == "cpu":  # The allocations are the same, but the arithmetic would take hours.
        monkeypatch.setattr(linear_cross_entropy, "matmul_into", lambda left, right, out, addend=None: out)
        monkeypatch.setattr(cost_counter, "limit", 0)
        monkeypatch.setattr(cost_counter, "skips_launches", True)
    input = torch.empty(token_count, hidden_size, dtype=torch.bfloat16, device=device, requires_grad=True)
    weight = torch.empty(class_count, hidden_size, dtype=weight_dtype, device=device, requires_grad=True)
    target = torch.zeros(token_count, dtype=torch.int64, device=device)

    def run_step():
        with torch.autocast(device.type, torch.bfloat16, enabled=weight_dtype == torch.float32):
            loss = functional.linear_cross_entropy(input, weight, target)
        torch.autograd.grad(loss, (input, weight))

    with MemoryTracker(device).record_allocations() as tracker:
        run_step()
        tracker.take_snapshot("warm")  # The BLAS library allocates its own workspace in the first step.
        run_step()
        tracker.take_snapshot("step")
    gradient_bytes, logit_bytes = input.nbytes + weight.nbytes, token_count * class_count * input.element_size()
    assert gradient_bytes < tracker["step"].peak - tracker["warm"].allocated_bytes <= gradient_bytes + logit_bytes / 8
