"""Tests the chunked linear loss. Logits are cached in the weight gradient's buffer, so the size ratios matter."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from kernelproof.kernels import functional

from .calls import (
    TensorFactory,
    assert_matches_golden,
    compute_golden,
    compute_results,
    make_linear_loss_arguments,
    run_operator,
)

NAME = "linear_cross_entropy"
DIFFERENTIABLE = ("input", "linear_weight", "linear_bias")
TRAINED = [subset for size in range(4) for subset in itertools.combinations(DIFFERENTIABLE, size)]
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 4.0, "reduction": "none"}
MIN_WORKSPACE, FULL_WORKSPACE = 1, 2**30
# token_count is below hidden_size, equal to it, above it, and above twice hidden_size.
SIZES = [(5, 24), (12, 12), (13, 9), (16, 3)]


def set_trained_inputs(arguments, trained):
    return arguments | {name: arguments[name].detach().requires_grad_(name in trained) for name in DIFFERENTIABLE}


@pytest.mark.parametrize("fraction", [0.001, 0.4, 0.7, 1.0, 2.0])
@pytest.mark.parametrize(("token_count", "hidden_size"), SIZES)
def test_any_workspace(token_count, hidden_size, fraction, device):
    arguments = make_linear_loss_arguments(TensorFactory(device), token_count, hidden_size, 331) | OPTIONS
    arguments["workspace"] = int(fraction * token_count * 331 * 4)
    assert_matches_golden(NAME, arguments, run_operator(NAME, arguments))


@pytest.mark.parametrize("class_count", [1, 63, 64, 65, 129, 1025, 1087, 4099])
@pytest.mark.parametrize("fraction", [0.4, None])
def test_odd_class_counts(class_count, fraction, device):
    arguments = make_linear_loss_arguments(TensorFactory(device), 7, 5, class_count)
    arguments["target"][0] = class_count - 1
    arguments["workspace"] = fraction and int(fraction * 7 * class_count * 4)
    assert_matches_golden(NAME, arguments, run_operator(NAME, arguments))


@pytest.mark.parametrize("workspace", [MIN_WORKSPACE, FULL_WORKSPACE])
@pytest.mark.parametrize(("token_count", "hidden_size"), [(5, 24), (13, 9)])
@pytest.mark.parametrize("trained", TRAINED, ids="+".join)
def test_every_subset_of_frozen_inputs(trained, token_count, hidden_size, workspace, device):
    arguments = set_trained_inputs(
        make_linear_loss_arguments(TensorFactory(device), token_count, hidden_size, 150), trained
    )
    arguments["workspace"] = workspace
    assert_matches_golden(NAME, arguments, run_operator(NAME, arguments))


@pytest.mark.parametrize("trained", TRAINED, ids="+".join)
def test_full_workspace_computes_only_the_required_products(trained, device):
    token_count, hidden_size, class_count = 6, 10, 150
    arguments = set_trained_inputs(
        make_linear_loss_arguments(TensorFactory(device), token_count, hidden_size, class_count), trained
    )
    with FlopCounterMode(display=False) as counter:
        run_operator(NAME, arguments | {"workspace": FULL_WORKSPACE})
    product_count = 1 + ("input" in trained) + ("linear_weight" in trained)
    assert counter.get_total_flops() // (2 * token_count * hidden_size * class_count) == product_count


@pytest.mark.parametrize("fraction", [0.7, 0.2])
def test_all_logits_that_fit_the_weight_gradient_are_computed_once(fraction, device):
    token_count, hidden_size, class_count = 8, 2, 8192
    arguments = set_trained_inputs(
        make_linear_loss_arguments(TensorFactory(device), token_count, hidden_size, class_count), DIFFERENTIABLE[:2]
    )
    arguments["workspace"] = int(fraction * token_count * class_count * 4)
    with FlopCounterMode(display=False) as counter:
        results = run_operator(NAME, arguments)
    assert_matches_golden(NAME, arguments, results)
    assert counter.get_total_flops() == 2 * token_count * hidden_size * class_count * (4 - hidden_size / token_count)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("token_count", "hidden_size"), SIZES)
def test_chunks_in_16_bits(token_count, hidden_size, dtype, autocast, device):
    arguments = make_linear_loss_arguments(
        TensorFactory(device, torch.float32 if autocast else dtype), token_count, hidden_size, 201
    )
    arguments |= {"workspace": MIN_WORKSPACE, "reduction": "none"}
    with torch.autocast(device.type, dtype, enabled=autocast):
        loss = functional.linear_cross_entropy(**arguments)
    assert_matches_golden(NAME, arguments, compute_results({"loss": loss}, arguments), dtype)


@pytest.mark.parametrize("workspace", [MIN_WORKSPACE, FULL_WORKSPACE])
def test_float16_loss_scaling_prevents_gradient_underflow(workspace, device):
    arguments = make_linear_loss_arguments(TensorFactory(device), 8, 8, 130) | {
        "reduction": "sum",
        "workspace": workspace,
    }
    arguments["weight"] *= 2**-22  # Without scaling, the logits' gradient would underflow in float16.
    with torch.autocast(device.type, torch.float16):
        loss = functional.linear_cross_entropy(**arguments)
    upstream = {"loss": torch.tensor(2.0**22, device=device)}
    assert_matches_golden(
        NAME, arguments, compute_results({"loss": loss}, arguments, upstream), torch.float16, upstream
    )


@pytest.mark.parametrize("workspace", [MIN_WORKSPACE, FULL_WORKSPACE])
@pytest.mark.parametrize(("token_count", "hidden_size"), [(5, 24), (13, 9)])
def test_second_backward_is_correct_and_does_not_modify_the_first(token_count, hidden_size, workspace, device):
    arguments = (
        make_linear_loss_arguments(TensorFactory(device), token_count, hidden_size, 201)
        | OPTIONS
        | {"workspace": workspace}
    )
    outputs, factory = {"loss": functional.linear_cross_entropy(**arguments)}, TensorFactory(device)
    upstreams = [{"loss": factory.make_normal(token_count)} for _ in range(2)]
    passes = [compute_results(outputs, arguments, upstream, retain_graph=True) for upstream in upstreams]
    for results, upstream in zip(passes, upstreams, strict=True):
        assert_matches_golden(NAME, arguments, results, upstream=upstream)


def test_transposed_weights_in_chunks(device):
    arguments = make_linear_loss_arguments(TensorFactory(device), 5, 24, 201) | {"workspace": MIN_WORKSPACE}
    for name in ("input", "linear_weight"):
        arguments[name] = arguments[name].detach().T.contiguous().T.requires_grad_()
    assert_matches_golden(NAME, arguments, run_operator(NAME, arguments))


@pytest.mark.parametrize("workspace", [MIN_WORKSPACE, FULL_WORKSPACE])
@pytest.mark.parametrize(("token_count", "hidden_size"), [(0, 8), (5, 0)])
def test_no_tokens_or_no_features(token_count, hidden_size, workspace, device):
    arguments = make_linear_loss_arguments(TensorFactory(device), token_count, hidden_size, 150) | {
        "reduction": "sum",
        "workspace": workspace,
    }
    assert_matches_golden(NAME, arguments, run_operator(NAME, arguments))


def test_a_chunk_of_masked_classes(device):
    arguments = make_linear_loss_arguments(TensorFactory(device), 5, 8, 256) | {"workspace": MIN_WORKSPACE}
    arguments["linear_bias"].detach()[:128] = -torch.inf
    arguments["target"] = torch.tensor([128, -100, 255, 200, 191], device=device)
    assert_matches_golden(NAME, arguments, run_operator(NAME, arguments))


@pytest.mark.parametrize("label", [-1, 150, 191])
def test_a_label_in_no_chunk_gives_nan(label, device):
    arguments = make_linear_loss_arguments(TensorFactory(device), 5, 8, 150) | {
        "workspace": MIN_WORKSPACE,
        "reduction": "none",
    }
    arguments["target"][2] = label
    assert functional.linear_cross_entropy(**arguments).isnan().tolist() == [False, False, True, False, False]


def test_errors_do_not_grow_with_the_number_of_chunks(device):
    arguments = make_linear_loss_arguments(TensorFactory(device, torch.bfloat16), 32, 32, 2048)
    upstream = {"loss": torch.ones((), dtype=torch.bfloat16, device=device)}
    exact = compute_golden(NAME, arguments, upstream)

    def compute_errors(workspace):
        loss = functional.linear_cross_entropy(**arguments, workspace=workspace)
        results = compute_results({"loss": loss}, arguments, upstream)
        return {name: (results[name].cpu() - exact[name]).norm() for name in ("grad_linear_weight", "grad_input")}

    single_chunk_errors, chunked_errors = compute_errors(FULL_WORKSPACE), compute_errors(MIN_WORKSPACE)
    for name, error in chunked_errors.items():  # A bfloat16 accumulator would double the errors over 32 chunks.
        assert error <= 1.1 * single_chunk_errors[name], name
