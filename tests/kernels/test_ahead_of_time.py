"""Every kernel compiles for each supported GPU, which need not be installed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kernelproof

SOURCE = Path(kernelproof.__file__).parent
SCRIPT = Path(__file__).with_name("ahead_of_time.py")
TARGETS = ("sm80", "sm90", "sm100", "gfx942")
UNUSED = {"gfx942": {"prepare_speculation_kernel", "pipelined_kernel", "collect_statistics_kernel"}}
DTYPES = ["bfloat16", *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in ("float16", "float32"))]


def find_kernel_names():
    """Reads the source files, so that a new kernel fails the test until the script calls it."""
    text = "\n".join(path.read_text() for path in (SOURCE / "kernels").rglob("*.py"))
    return {definition.partition("(")[0] for definition in text.split("@Kernel\ndef ")[1:]}


def compile_variants(target, dtype):
    """Runs the script in a subprocess, because a process that has enabled the interpreter cannot compile."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(SOURCE.parent), os.environ.get("PYTHONPATH"))))
    process = subprocess.run([sys.executable, SCRIPT, target, dtype], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_with_vector_loads(target, dtype):
    variants = compile_variants(target, dtype)
    assert {variant["name"] for variant in variants} == find_kernel_names() - UNUSED.get(target, set())
    assert all(variant["bytes"] for variant in variants)
    # If the compiler drops an alignment hint, the results stay correct and only the bandwidth falls.
    assert [variant for variant in variants if variant["is_vectorized"] and not variant["vector_loads"]] == []
    assert any(variant["is_vectorized"] for variant in variants)
    # Programs of this kernel read each other's packed statistics, so a weak store to them would be a data race.
    for variant in variants:
        if variant["name"] == "pipelined_kernel":
            assert (variant["atomic_exchanges"] >= 2, variant["weak_64_bit_stores"]) == (True, 0)
