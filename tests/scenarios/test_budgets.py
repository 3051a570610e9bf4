"""The budgets are those of a fused kernel, so unfused programs must break them."""

import json
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("implementation", "operator", "expected", "outcome"),
    [
        ("torch.nn.functional", "cross_entropy", 1, "failed"),
        ("kernelproof.adapters.eager", "linear_cross_entropy", 1, "failed"),
        ("torch", "cross_entropy", 0, "waived"),
        ("kernelproof", "cross_entropy", 0, "passed"),
    ],
)
def test_peak_of_forward(implementation, operator, expected, outcome, tmp_path):
    options = [f"--impl={implementation}", f"--op={operator}", f"--report={tmp_path}", "--level=smoke", "-m=memory"]
    result = subprocess.run(
        [sys.executable, "-m", "kernelproof", "run", "-n0", *options], capture_output=True, text=True
    )
    assert result.returncode == expected, result.stdout + result.stderr
    checks = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert [check["outcome"] for check in checks if check["clause"] == 26] == [outcome]
    assert ("bytes, allowed" in result.stdout and "= outputs + " in result.stdout) == (outcome == "failed")
