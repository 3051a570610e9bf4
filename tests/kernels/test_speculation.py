"""Forward writes the gradient for a predicted upstream gradient. The result must not depend on the prediction."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kernelproof import assert_conforms
from kernelproof.kernels import functional
from kernelproof.kernels.launch import kernel, speculation
from kernelproof.kernels.softmax import tiling


@pytest.fixture(autouse=True)
def _speculate_on_small_inputs(monkeypatch):
    monkeypatch.setattr(tiling, "MIN_CACHED_ELEMENTS", 0)
    monkeypatch.setattr(tiling, "MIN_CACHED_ROWS", 0)
    monkeypatch.setattr(tiling, "PIPELINE_LAG_BYTES", 1 << 19)
    monkeypatch.setattr(speculation, "MIN_ELEMENTS", 0)
    speculation.get_history.cache_clear()
    tiling.choose_tiling.cache_clear()
    yield
    tiling.choose_tiling.cache_clear()


def make_inputs(device, class_count=32003, dtype=torch.float32):
    torch.manual_seed(0)
    logits = torch.randn(4, class_count).to(device, dtype).requires_grad_()
    return logits, torch.tensor([0, -100, class_count - 1, 4096], device=device)


def get_prediction(loss):
    return loss.grad_fn.saved_tensors[-1].item()


@pytest.mark.parametrize(
    ("class_count", "reduction", "smoothing"),
    # 60000 float32 classes take the widest cached tile, and 70001 are pipelined.
    [(32003, "mean", 0), (32003, "sum", 0.1), (60000, "sum", 0), (5000, "mean", 0.1), (70001, "mean", 0)],
)
def test_correct_wrong_and_absent_predictions_give_identical_gradients(device, class_count, reduction, smoothing):
    logits, target = make_inputs(device, class_count)
    weight = torch.rand(class_count, device=device) + 0.5
    gradients = []
    for previous_upstream, hit_rate in ((0.3, 1.0), (2.0, 1.0), (0.3, 0.0)):
        speculation.get_history("cross_entropy", logits.device).copy_(torch.tensor([previous_upstream, hit_rate]))
        loss = functional.cross_entropy(
            logits, target, weight, reduction=reduction, z_loss=0.01, label_smoothing=smoothing
        )
        assert get_prediction(loss) == pytest.approx(previous_upstream if hit_rate else float("nan"), nan_ok=True)
        gradients += torch.autograd.grad(0.3 * loss, logits)
    assert all(torch.equal(gradients[0], other) for other in gradients[1:])

    exact = logits.detach().double().requires_grad_()
    penalty = 0.01 * exact[target >= 0].logsumexp(1).square()
    expected = torch.nn.functional.cross_entropy(
        exact, target, weight.double(), reduction=reduction, label_smoothing=smoothing
    )
    expected = expected + getattr(penalty, reduction)()
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(
        gradients[0],
        torch.autograd.grad(0.3 * expected, exact)[0].float(),
        rtol=2e-5,
        atol=1e-6 * smoothing / class_count,
    )


def run_pipelined_step(logits, target):
    loss = functional.cross_entropy(logits, target)
    return get_prediction(loss), loss, torch.autograd.grad(loss, logits)[0]


def test_a_timeout_invalidates_only_the_prediction(device, monkeypatch):
    logits, target = make_inputs(device, 66000)
    prediction, *expected = run_pipelined_step(logits, target)
    # With no lag the interpreter's first program times out, because programs run in sequence. On a GPU it does not.
    monkeypatch.setattr(tiling, "PIPELINE_LAG_BYTES", 0)
    timeout_prediction, *actual = run_pipelined_step(logits, target)
    assert prediction == 1
    assert timeout_prediction != timeout_prediction or device.type != "cpu"
    assert all(map(torch.equal, expected, actual))


@pytest.mark.parametrize(
    ("backend", "warp_size", "expected"),
    [("cuda", 32, True), ("cuda", 64, False), ("hip", 64, False), ("hip", 32, False), ("xpu", 32, False)],
)
def test_paths_that_assume_a_warp_size_are_for_nvidia_only(backend, warp_size, expected, monkeypatch):
    driver = SimpleNamespace(get_current_target=lambda: SimpleNamespace(backend=backend, warp_size=warp_size))
    compiler = SimpleNamespace(
        knobs=SimpleNamespace(runtime=SimpleNamespace(interpret=False)),
        runtime=SimpleNamespace(driver=SimpleNamespace(active=driver)),
    )
    monkeypatch.setattr(kernel, "triton", compiler)
    monkeypatch.setattr(tiling, "is_nvidia_target", kernel.is_nvidia_target.__wrapped__)  # without its cache
    assert (tiling.choose_pipeline(70001, 4) is not None) == expected
    assert (
        tiling.choose_tiling((1, 4, 32000), (0, 32000, 1), 4, True, (False,) * 3, reads_twice=True).is_cached
        == expected
    )


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # The interpreter emits it.
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_an_ignored_row_of_a_pipelined_call_may_be_non_finite(device, value):
    logits, target = torch.randn(3, 65541, device=device), torch.arange(3, device=device)
    target[1] = -100
    expected = run_pipelined_step(logits.clone().requires_grad_(), target)
    logits[1] = value
    assert all(map(torch.equal, expected[1:], run_pipelined_step(logits.requires_grad_(), target)[1:]))


@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True)])
def test_predictions_of_a_pointwise_loss_give_identical_gradients(device, trained):
    torch.manual_seed(0)
    pair = [torch.randn(9001).to(device).requires_grad_(requires_grad) for requires_grad in trained]
    leaves = [tensor for tensor in pair if tensor.requires_grad]
    expected, gradients = torch.nn.functional.smooth_l1_loss(*pair), []
    for previous_upstream, hit_rate in ((0.3, 1.0), (2.0, 1.0), (0.3, 0.0)):
        speculation.get_history("pointwise_loss", pair[0].device).copy_(torch.tensor([previous_upstream, hit_rate]))
        loss = functional.smooth_l1_loss(*pair)
        assert get_prediction(loss) == pytest.approx(previous_upstream if hit_rate else float("nan"), nan_ok=True)
        gradients.append(torch.stack(torch.autograd.grad(0.3 * loss, leaves)))
        torch.testing.assert_close(loss, expected)
    assert all(torch.equal(gradients[0], other) for other in gradients[1:])
    torch.testing.assert_close(
        gradients[0], torch.stack(torch.autograd.grad(0.3 * expected, leaves)), rtol=1e-6, atol=0
    )


def test_prediction_follows_a_constant_upstream_and_stops_for_a_changing_one(device):
    logits, target = make_inputs(device, dtype=torch.bfloat16)  # Backward partitions rows of this width.

    def iterate_predictions(upstreams):
        for upstream in upstreams:
            loss = functional.cross_entropy(logits, target)
            yield get_prediction(loss)
            torch.autograd.grad(upstream * loss, logits)

    assert list(iterate_predictions([0.25] * 3)) == [1.0, 0.25, 0.25]
    assert all(prediction != prediction for prediction in list(iterate_predictions([1, 2, 3, 4, 5, 5, 6, 6]))[2:])


def test_second_backward_does_not_modify_the_first_gradient(device):
    logits, target = make_inputs(device)
    loss = functional.cross_entropy(logits, target)
    [first] = torch.autograd.grad(loss, logits, retain_graph=True)
    [second] = torch.autograd.grad(2 * loss, logits)
    assert torch.equal(2 * first, second)


def test_gradient_reaches_the_leaf_without_a_copy(device):
    logits, target = make_inputs(device)
    loss = functional.cross_entropy(logits, target)
    address = loss.grad_fn.saved_tensors[-2].data_ptr()
    loss.backward()
    assert logits.grad.data_ptr() == address


def test_checkpointing_gives_the_same_gradient(device):
    logits, target = make_inputs(device)
    losses = (
        checkpoint(functional.cross_entropy, logits, target, use_reentrant=False),
        functional.cross_entropy(logits, target),
    )
    assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in losses))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_pipelined"),
    [("cross_entropy", False), ("cross_entropy", True), ("log_softmax", False), ("smooth_l1_loss", False)],
)
def test_the_paths_of_large_inputs_pass_the_suite_on_small_ones(name, is_pipelined, device, monkeypatch):
    if is_pipelined:
        monkeypatch.setattr(tiling, "MIN_PIPELINE_ROW_BYTES", 64)
        monkeypatch.setattr(tiling, "PIPELINE_LAG_BYTES", 1)
    monkeypatch.setattr(tiling, "MIN_SPECIALIZED_ELEMENTS", 0)
    assert_conforms(getattr(functional, name), op=name, device=device.type, level="smoke", profile="strict")
