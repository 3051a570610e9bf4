"""A fault in any autotune configuration is found, and the finding names that configuration."""

import pytest
import torch
import triton
import triton.language as tl

import kernelproof
from kernelproof.reports.terminal import render_sections
from support.in_process import run_checks


def make_silu_mul(configuration_count, faulty_index):
    configurations = [
        triton.Config({"BLOCK": 2048, "SHORTFALL": int(index == faulty_index), "VARIANT": index})
        for index in range(configuration_count)
    ]

    @triton.autotune(configurations, key=["count"])
    @triton.jit
    def gate_kernel(gate, up, output, count, BLOCK: tl.constexpr, SHORTFALL: tl.constexpr, VARIANT: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        mask = offsets < count - SHORTFALL
        values = tl.load(gate + offsets, mask)
        tl.store(output + offsets, values * tl.sigmoid(values) * tl.load(up + offsets, mask), mask)

    @kernelproof.declare_capabilities(backward=False, contiguous_only=True)
    def silu_mul(gate, up):
        output = torch.zeros_like(gate)
        gate_kernel[lambda meta: (triton.cdiv(gate.numel(), meta["BLOCK"]),)](gate, up, output, gate.numel())
        return output

    return silu_mul


def test_correct_configurations_pass(device):
    assert list(run_checks(make_silu_mul(3, None), "silu_mul", "ordinary", device=device).cases) == ["passed"]


@pytest.mark.parametrize(("configuration_count", "faulty_index"), [(2, 0), (2, 1), (9, 7)])
def test_the_faulty_configuration_is_named_reproduced_and_waivable(device, tmp_path, configuration_count, faulty_index):
    function = make_silu_mul(configuration_count, faulty_index)
    report = run_checks(function, "silu_mul", "ordinary", device=device)
    (finding,) = report.findings
    assert f"autotune configuration {faulty_index} of `gate_kernel` (BLOCK: 2048, SHORTFALL: 1" in finding.message
    with pytest.raises(AssertionError, match="out of bounds"):
        kernelproof.reproduce(finding.case.to_dict(), impl=function, device=str(device))
    (waivers := tmp_path / "waivers.toml").write_text(
        dict(render_sections(report))["waivers that would cover these findings"]
    )
    assert not run_checks(function, "silu_mul", "ordinary", device=device, waivers=waivers).failed
