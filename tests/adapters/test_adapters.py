"""Tests the adapters with stub modules in place of the libraries."""

import importlib.util
import math
import os
import sys
from unittest.mock import Mock

import pytest
import torch

from kernelproof import implementation
from kernelproof.adapters import eager
from kernelproof.errors import UsageError
from kernelproof.operators.registry import load_registry
from kernelproof.signatures import get_keywords, read_restrictions
from support.command import run_kernelproof

LIBRARY_MODULES = [
    "cut_cross_entropy",
    "fla",
    "fla.modules",
    "fla.modules.fused_linear_cross_entropy",
    "liger_kernel",
    "liger_kernel.transformers",
]
FLA_MODULES_STUB = """\
activations = None

def FusedCrossEntropyLoss(**options):
    raise AssertionError("Only support CUDA/NPU/XPU tensors")
"""
TRANSFORMS = "function transforms and tensor subclasses"
needs_chunked_path = pytest.mark.skipif(
    not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="torch has no chunked linear_cross_entropy"
)


@pytest.fixture
def load_adapter(monkeypatch):
    """Imports an adapter again, as on a GPU, with a mock for each library."""

    def load_functions(name):
        spec = importlib.util.find_spec(implementation.ADAPTER_MODULES[name][0])
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return {operator: getattr(module, operator) for operator in load_registry() if hasattr(module, operator)}

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name in LIBRARY_MODULES:
        monkeypatch.setitem(sys.modules, name, Mock())
    return load_functions


def make_linear_arguments(dtype=torch.float32):
    return torch.zeros(3, 4, dtype=dtype), torch.zeros(5, 4, dtype=dtype), torch.zeros(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("adapter", "operator", "expected"),
    [
        ("liger", "cross_entropy", {"options.return_log_probs", "given.probabilities", "writes to input"}),
        ("liger", "linear_cross_entropy", set()),
        ("liger", "silu_mul", {"writes to gate", "writes to up", "columns above 65536"}),
        ("liger", "swiglu", {"hidden above 65536"}),
        ("fla", "cross_entropy", {"options.return_log_probs", "given.probabilities", "given.weight"}),
        ("fla", "linear_cross_entropy", {"options.z_loss", "options.reduction=none", "given.weight"}),
        ("fla", "silu_mul", set()),
        ("fla", "swiglu", set()),
        ("torch", "linear_cross_entropy", {"options.z_loss", "options.softcap"}),
        pytest.param(
            "torch-chunked",
            "linear_cross_entropy",
            {"options.z_loss", "options.softcap", "options.label_smoothing", TRANSFORMS},
            marks=needs_chunked_path,
        ),
    ],
)
def test_restrictions(load_adapter, adapter, operator, expected):
    function = load_adapter(adapter)[operator]
    assert set(map(str, read_restrictions(function, load_registry()[operator]))) == expected
    assert not get_keywords(function)[1], "**keywords would hide the unsupported options"


def test_cce_rejects_float32(load_adapter):
    function = load_adapter("cce")["linear_cross_entropy"]
    restrictions = set(map(str, read_restrictions(function, load_registry()["linear_cross_entropy"])))
    assert restrictions >= {"given.linear_bias", "given.weight", "options.label_smoothing", "options.z_loss"}
    with pytest.raises(NotImplementedError, match="float32"):
        function(*make_linear_arguments())


@pytest.mark.parametrize("adapter", ["liger", "fla", "cce"])
def test_tensors_are_passed_without_copies(load_adapter, adapter):
    arguments = [tensor[::2] for tensor in make_linear_arguments(torch.float16)]
    load_adapter(adapter)["linear_cross_entropy"](*arguments)
    (call,) = [call for name in LIBRARY_MODULES for call in sys.modules[name].mock_calls]
    assert set(map(id, arguments)) <= set(map(id, call.args))


def test_fla_cross_entropy_is_unsupported_on_the_cpu(tmp_path):
    package_directory = tmp_path / "fla/modules"
    package_directory.mkdir(parents=True)
    (tmp_path / "fla/__init__.py").touch()
    (package_directory / "__init__.py").write_text(FLA_MODULES_STUB)
    (package_directory / "fused_linear_cross_entropy.py").write_text("fused_linear_cross_entropy_loss = None\n")
    options = ["--impl=fla", "--op=cross_entropy", "--device=cpu", "--level=smoke", "--report=out", "-n0"]
    result = run_kernelproof(tmp_path, "run", *options, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert result.report["findings"] == []
    assert [verdict["verdict"] for verdict in result.report["verdicts"]] == ["incomplete"]


def test_fla_keeps_its_other_operators_on_the_cpu(load_adapter, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert load_adapter("fla").keys() == {"linear_cross_entropy", "silu_mul", "swiglu"}


def test_torch_calls_its_own_linear_loss(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "linear_cross_entropy", linear_loss := Mock(), raising=False)
    assert eager.linear_cross_entropy(*make_linear_arguments()) is linear_loss.return_value
    assert "options" not in linear_loss.call_args.kwargs


def test_torch_composes_the_linear_loss_if_it_is_absent(monkeypatch):
    monkeypatch.delattr(torch.nn.functional, "linear_cross_entropy", raising=False)
    loss = eager.linear_cross_entropy(*make_linear_arguments(), reduction="sum")
    assert loss.item() == pytest.approx(3 * math.log(5))


@needs_chunked_path
def test_torch_chunked_runs_the_chunked_operator(load_adapter):
    input, linear_weight, target = make_linear_arguments()
    loss = load_adapter("torch-chunked")["linear_cross_entropy"](input.requires_grad_(), linear_weight, target)
    assert "chunked" in loss.grad_fn.name()


def test_torch_chunked_is_a_usage_error_without_the_chunked_path(monkeypatch):
    monkeypatch.delattr(torch.nn, "LinearCrossEntropyOptions", raising=False)
    monkeypatch.delitem(sys.modules, "kernelproof.adapters.chunked", raising=False)
    with pytest.raises(UsageError, match="has no chunked linear_cross_entropy"):
        implementation.load_implementation("torch-chunked", [])
