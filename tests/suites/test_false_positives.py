"""No correct implementation fails. The four differ in summation order, blocking and where they round."""

import subprocess
import sys

import pytest
import torch

import kernelproof
from mutation.mutator import BLOCKED, CORRECT_IMPLEMENTATIONS, REPOSITORY

PATHS = sorted(CORRECT_IMPLEMENTATIONS.glob("[!_]*.py"))
SLOW = pytest.mark.slow
RUNS = [("smoke", seed) for seed in range(20)] + [("ci", seed) for seed in range(3)]


def run_expecting_pass(*options):
    command = [sys.executable, "-m", "kernelproof", "run", "-n0", "-q", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.rpartition(" cases: ")[2]


@pytest.mark.parametrize(
    ("path", "level", "seed"),
    [
        pytest.param(path, *run, id=f"{path.stem}-{run[0]}-{run[1]}", marks=[] if run == RUNS[index] else SLOW)
        for index, path in enumerate(PATHS)
        for run in RUNS
    ],
)
def test_no_false_positive(path, level, seed):
    summary = run_expecting_pass(f"--impl={path}", f"--level={level}", f"--seed={seed}", "-m", "accuracy or contract")
    assert " not run" not in summary


@SLOW
def test_source_of_memory_and_compile_mutants_passes():
    """A false positive in the source would count as killing its mutants."""
    assert " passed" in run_expecting_pass(f"--impl={REPOSITORY / BLOCKED}", "-m", "memory or compile")


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="needs PyTorch's chunked linear loss")
def test_the_two_terms_of_a_gradient_may_be_summed_separately():
    sizes = {"rows": 65539, "hidden": 1, "classes": 1}
    case = {"operator": "linear_cross_entropy", "dtype": "float16", "sizes": sizes, "given": ["linear_bias"]}
    kernelproof.reproduce(case | {"seed": 580739741}, impl="torch-chunked", device="cpu")
