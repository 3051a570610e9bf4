"""Matrix products accumulate in float32 whatever torch's settings are, and restore those settings."""

import threading

import pytest
import torch

from kernelproof.kernels import functional
from kernelproof.kernels.launch.accumulation import BFLOAT16_REDUCTION

from .calls import CLASS_COUNT, TensorFactory, make_arguments, run_operator

MATMUL = torch.backends.cuda.matmul
REDUCTIONS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
DEFAULTS = ((True, True), (True, True), False)
FLOAT32 = ((False, True), (False, True), False)


def get_settings():
    reductions = ((getattr(MATMUL, name), getattr(MATMUL, f"{name}_split_k")) for name in REDUCTIONS)
    return *reductions, MATMUL.allow_fp16_accumulation


def set_settings(settings):
    for name, value in zip((*REDUCTIONS, "allow_fp16_accumulation"), settings, strict=True):
        setattr(MATMUL, name, value)


@pytest.fixture(autouse=True)
def _use_default_settings():
    original_settings = get_settings()
    set_settings(DEFAULTS)
    yield
    set_settings(original_settings)


@pytest.mark.parametrize(
    ("dtype", "settings", "expected"),
    [
        (torch.bfloat16, DEFAULTS, ((True, True), (False, True), False)),
        (torch.float16, DEFAULTS, ((False, True), (True, True), False)),
        (torch.float16, ((False, True), (False, True), True), FLOAT32),
        (torch.bfloat16, ((True, True), (False, False), False), ((True, True), (False, False), False)),
    ],
)
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("variant", ["swiglu", "linear_cross_entropy", "linear_cross_entropy-probabilities"])
def test_every_product_runs_without_reduced_precision(variant, traced, dtype, settings, expected, device, monkeypatch):
    observed_settings, name, factory = set(), variant.partition("-")[0], TensorFactory(device, dtype)
    arguments = make_arguments(name, factory)
    if variant != name:
        arguments["target"] = factory.make_normal(6, CLASS_COUNT).softmax(1)
    if traced:
        key, first = next(iter(arguments.items()))
        arguments[key] = torch._neg_view(first)  # A negative-bit view selects the custom operators.

    def record_settings(product):
        return lambda *args, **kwargs: observed_settings.add(get_settings()) or product(*args, **kwargs)

    for product in ("mm", "addmm"):
        monkeypatch.setattr(torch, product, record_settings(getattr(torch, product)))
    if device.type == "cuda" and settings[1] == (False, False):
        pytest.skip("torch disallows split-K only with the cuBLASLt backend")
    set_settings(settings)
    run_operator(name, arguments)
    assert observed_settings == {expected}
    assert get_settings() == settings


def test_settings_are_restored_after_an_error(device, monkeypatch):
    monkeypatch.setattr(torch, "addmm", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        functional.swiglu(**make_arguments("swiglu", TensorFactory(device, torch.float16)))
    assert get_settings() == DEFAULTS


def test_overlapping_threads_restore_a_setting_once():
    entered, may_exit = threading.Event(), threading.Event()

    def wait_in_scope():
        with BFLOAT16_REDUCTION:
            entered.set()
            may_exit.wait(timeout=60)

    thread = threading.Thread(target=wait_in_scope)
    thread.start()
    assert entered.wait(timeout=60)
    with BFLOAT16_REDUCTION:
        may_exit.set()
        thread.join()
        assert not MATMUL.allow_bf16_reduced_precision_reduction
    assert get_settings() == DEFAULTS


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("row_count", [4096, 65536])
def test_default_settings_change_no_bit_of_a_long_sum(row_count, dtype, device):
    """Many rows and few features make cuBLAS split the sums of the weight gradients."""
    if device.type != "cuda":
        pytest.skip("only cuBLAS has these settings")
    for name in ("swiglu", "linear_cross_entropy"):
        arguments = make_arguments(name, TensorFactory(device, dtype), row_count)
        set_settings(FLOAT32)
        expected = run_operator(name, arguments)
        set_settings(DEFAULTS)
        torch.testing.assert_close(run_operator(name, arguments), expected, rtol=0, atol=0)
