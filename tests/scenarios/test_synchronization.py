"""Clause 36 detects every type of explicit synchronization with the device."""

import pytest
import torch

from correct_implementations import upcast
from kernelproof.schema.clause import Clause
from support.in_process import list_broken_clauses, run_checks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
WAITS = {
    "nothing": lambda: None,
    "device": torch.cuda.synchronize,
    "accelerator": torch.accelerator.synchronize,
    "stream": lambda: torch.cuda.current_stream().synchronize(),
    "event": lambda: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("name", WAITS)
def test_an_explicit_wait_is_detected(name, in_backward):
    def silu_mul(gate, up):
        output = upcast.silu_mul(gate, up)
        if not in_backward:
            WAITS[name]()
        elif output.requires_grad:
            output.register_hook(lambda _: WAITS[name]())
        return output

    report = run_checks(silu_mul, "silu_mul", "host_synchronisation", device="cuda")
    assert report.cases.keys() == {"passed" if name == "nothing" else "failed"}
    assert list_broken_clauses(report) == [Clause.NO_SYNC] * (name != "nothing")
