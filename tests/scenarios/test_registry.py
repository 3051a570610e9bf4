"""The architecture page's example works: a new scenario takes one file."""

import re
import shutil
import sys
from pathlib import Path

import kernelproof
from support.command import CHECKOUT, run_command

PROGRAM = """
import torch, kernelproof

def l1_loss(input, target):
    return (input - target).abs().mean() * (2 if torch.is_anomaly_enabled() else 1)

case = {"operator": "l1_loss", "dtype": "float32", "sizes": {"columns": 3}}
kernelproof.reproduce(case, impl=l1_loss, device="cpu")
print("the plain call passes")
kernelproof.reproduce(case, trial="anomaly_mode", impl=l1_loss, device="cpu")
"""


def test_a_new_scenario_takes_one_file(tmp_path):
    shutil.copytree(Path(kernelproof.__file__).parent, tmp_path / "src/kernelproof")
    page = (CHECKOUT / "docs/architecture.md").read_text()
    path, source = re.search(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL).groups()
    (tmp_path / path).write_text(source)
    result = run_command(tmp_path, sys.executable, "-c", PROGRAM, PYTHONPATH=str(tmp_path / "src"))
    assert "the plain call passes" in result.output
    assert "elements are out of bounds" in result.output
