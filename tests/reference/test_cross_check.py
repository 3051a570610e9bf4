"""numpy checks a sample of a golden that ran on the device. These tests use torch's CPU as the device."""

import pytest
import torch

from kernelproof.adapters import eager
from kernelproof.comparison.comparator import Comparator
from kernelproof.errors import PlatformLimitError
from kernelproof.operators.registry import load_registry
from kernelproof.scenarios.calls import run_forward_backward
from kernelproof.scenarios.context import create_reference
from kernelproof.schema.case import Case
from kernelproof.schema.tolerances import load_tolerances
from kernelproof.tensors.case_tensors import CaseTensors

COMPARATOR = Comparator(load_tolerances(), "standard")


@pytest.fixture
def golden_and_results():
    case = Case(operator="log_softmax", dtype="float32", sizes={"rows": 20, "classes": 50}, data={"upstream": "random"})
    case_tensors = CaseTensors(load_registry()[case.operator], case, torch.device("cpu"))
    golden = create_reference(case_tensors.values, case_tensors.used_upstreams)
    golden.device = case_tensors.device
    return golden, run_forward_backward(eager.log_softmax, case_tensors)


def test_each_result_set_is_cross_checked_unless_it_already_failed(golden_and_results):
    golden, correct = golden_and_results
    passed, failed = COMPARATOR.compare_all(
        golden, "float32", [correct, {name: 2 * tensor for name, tensor in correct.items()}]
    )
    assert [measurement.failed for measurement in passed] == [False] * 2 * len(correct)
    assert [measurement.failed for measurement in failed] == [True] * len(correct)


def test_inaccurate_device_float64_is_a_platform_limit(golden_and_results, monkeypatch):
    original_exp = torch.exp
    monkeypatch.setattr("array_api_compat.torch.exp", lambda x: original_exp(x) * (1 + 1e-6))
    with pytest.raises(PlatformLimitError, match="disagrees with numpy"):
        COMPARATOR.compare_results(golden_and_results[0], "float32", golden_and_results[1])
