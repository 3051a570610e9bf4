"""The code blocks and commands of the guides work as written."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import kernelproof

DOCS = Path(__file__).parents[1] / "docs"
STUB_SOURCE = """
import torch

def npu_cross_entropy_loss(input, target, weight=None, reduction="mean", ignore_index=-100, label_smoothing=0.0):
    logits, weight = input.double(), None if weight is None else weight.double()
    options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": label_smoothing}
    loss = torch.nn.functional.cross_entropy(logits, target, weight, **options)
    return loss.reshape(-1).float(), logits.log_softmax(1).float(), None, None
"""


def apply_guide(page, directory):
    """Appends each block that begins with a file's name to that file. Returns the arguments of the first command."""
    text = (DOCS / page).read_text()
    for name, code in re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", text, re.DOTALL):
        with (directory / name).open("a") as file:
            file.write(f"\n{code}")
    return shlex.split(re.search(r"^kernelproof run (.*)$", text, re.MULTILINE)[1])


def run_suite(directory, *arguments, source=Path(kernelproof.__file__).parents[1]):
    command = [sys.executable, "-m", "kernelproof", "run", *arguments, "-n0", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), os.environ.get("PYTHONPATH", "")])}
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def read_passed_clauses(directory):
    checks = json.loads((directory / "out" / "report.json").read_text())["checks"]
    return {check["clause"] for check in checks if check["outcome"] == "passed"}


def test_vendor_guide_produces_a_report(tmp_path):
    result = run_suite(tmp_path, *apply_guide("vendors.md", tmp_path))
    assert result.returncode == 0, result.stdout + result.stderr
    assert "mse_loss" in (tmp_path / "out" / "report.html").read_text()


def test_vendor_guide_maps_an_npu_call(tmp_path):
    apply_guide("vendors.md", tmp_path)
    (tmp_path / "torch_npu.py").write_text(STUB_SOURCE)
    result = run_suite(tmp_path, "--impl=npu.py", "--op=cross_entropy", "--dtype=float32", "-k=options", "--report=out")
    assert result.returncode == 0, result.stdout + result.stderr
    [verdict] = json.loads((tmp_path / "out" / "report.json").read_text())["verdicts"]
    assert verdict["covers"]["float32"] == [
        "ignore_index",
        "label_smoothing",
        "reduction",
        "return_log_probs",
        "weight",
    ]
    assert ("options.softcap", "no keyword softcap") in [
        (entry["name"], entry["reason"]) for entry in verdict["restrictions"]
    ]


def test_operator_guide_needs_no_change_to_the_harness(tmp_path):
    package = shutil.copytree(Path(kernelproof.__file__).parent, tmp_path / "src" / "kernelproof")
    for name in ("goldens", "tolerances.toml"):
        (tmp_path / name).symlink_to(package / name)
    arguments = apply_guide("operators.md", tmp_path)

    result = run_suite(tmp_path, *arguments, "--report=out", source=package.parent)
    assert result.returncode == 0, result.stdout + result.stderr
    assert read_passed_clauses(tmp_path) >= {1, 2, 3, 4, 5, 9, 10, 11, 12, 13, 14, 15, 16, 18, 19, 20, 21, 22}

    result = run_suite(tmp_path, *arguments, "-m=memory", source=package.parent)
    assert result.returncode == 1
    assert "squared_relu breaks clause 26" in result.stdout or "squared_relu breaks clause 27" in result.stdout

    implementation_path = tmp_path / "mine.py"
    implementation_path.write_text(implementation_path.read_text().replace("torch.relu(input)", "input"))
    result = run_suite(tmp_path, *arguments, "-x", source=package.parent)
    assert result.returncode == 1
    assert "squared_relu breaks clause 1 " in result.stdout
