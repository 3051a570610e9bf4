"""No case changes the outcome of a later one, or the state of the caller's process."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from correct_implementations import upcast
from kernelproof.execution.executor import ExecutionRequest
from kernelproof.execution.global_state import get_global_settings
from kernelproof.schema.case import Case
from kernelproof.schema.clause import Clause
from support.in_process import probe_function, run_checks

CASE = Case(operator="mse_loss", dtype="float32", sizes={"rows": 6, "columns": 5})
SUMMED_CASE = CASE.replace_fields(options={"reduction": "sum"}, seed=1)
CPU = torch.device("cpu")


class PassThroughMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **keywords or {})


def read_state():
    precisions = (torch.backends.mkldnn.matmul.fp32_precision, torch.get_float32_matmul_precision())
    return precisions, {name: setting.get() for name, setting in get_global_settings(CPU).items()}


def observe_with_side_effect(side_effect, scenario="values"):
    """Returns the result of a case that has the side effect, and of a later case that does not."""
    pending = []

    def function(input, target, *, reduction="mean"):
        if pending:
            pending.pop()()
        return upcast.mse_loss(input, target, reduction=reduction)

    executor = probe_function(function, "mse_loss")[2]
    pending.append(side_effect)
    return executor.execute(ExecutionRequest(scenario, SUMMED_CASE)), executor.execute(ExecutionRequest("values", CASE))


@pytest.mark.parametrize(
    "side_effect",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: torch.set_autocast_dtype("cpu", torch.float16),
        lambda: setattr(torch.utils.deterministic, "fill_uninitialized_memory", False),
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone).__enter__(),
        lambda: PassThroughMode().__enter__(),
    ],
)
def test_changed_state_is_reported_and_restored(side_effect):
    before = read_state()
    first, later = observe_with_side_effect(side_effect)
    assert read_state() == before
    assert {measurement.clause for measurement in first.failures} == {Clause.INDEPENDENT_CALLS}
    assert (later.status, later.failures) == ("completed", [])


def test_a_precision_that_is_set_and_reset_is_no_fault():
    first, _ = observe_with_side_effect(lambda: list(map(torch.set_float32_matmul_precision, ("high", "highest"))))
    assert first.failures == []


def test_an_exception_inside_a_checkpoint_affects_no_later_case():
    def decline():
        raise NotImplementedError("declined")

    first, later = observe_with_side_effect(decline, "checkpoint")
    assert (first.status, first.failures, later.status, later.failures) == ("unsupported", [], "completed", [])


@pytest.mark.parametrize(("profile", "expected"), [("standard", False), ("strict", True)])
def test_reduced_precision_reduction_is_disabled_only_during_standard_cases(profile, expected):
    values = set()

    def function(input, target):
        values.add(torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction)
        return upcast.mse_loss(input, target)

    run_checks(function, "mse_loss", "ordinary", profile=profile)
    assert values == {expected}
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
