"""The linear loss takes the arguments of PyTorch's function and module."""

import inspect
import pickle

import pytest
import torch
from torch.nn import functional as F

from kernelproof.kernels import functional, nn

from .calls import (
    CLASS_COUNT,
    FEATURE_COUNT,
    TensorFactory,
    assert_close,
    assert_matches_golden,
    compute_results,
    make_arguments,
    run_operator,
)

NAME = "linear_cross_entropy"
needs_torch_loss = pytest.mark.skipif(not hasattr(F, NAME), reason="this version of torch has no linear cross entropy")
# (leading dimensions, out_features)
SHAPES = [((), ()), ((5,), ()), ((5,), (3,)), ((2,), (3, 2))]


def make_loss_arguments(factory, leading_shape, out_features, has_probabilities):
    probabilities = (
        factory.make_normal(*leading_shape, CLASS_COUNT, *out_features).softmax(len(leading_shape)).requires_grad_()
    )
    return {
        "input": factory.make_leaf(*leading_shape, FEATURE_COUNT),
        "linear_weight": factory.make_leaf(CLASS_COUNT, *out_features, FEATURE_COUNT, scale=0.3),
        "target": probabilities
        if has_probabilities
        else factory.make_labels(CLASS_COUNT, *leading_shape, *out_features),
        "linear_bias": factory.make_leaf(CLASS_COUNT, *out_features),
        "weight": factory.make_class_weights(CLASS_COUNT),
    }


def compute_unfused_loss(input, linear_weight, target, linear_bias, **options):
    logits = F.linear(input, linear_weight.flatten(0, -2), linear_bias.flatten())
    return F.cross_entropy(logits.unflatten(-1, linear_bias.shape), target, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize(("leading_shape", "out_features"), SHAPES, ids=str)
def test_function_takes_every_shape_and_target(leading_shape, out_features, has_probabilities, reduction, device):
    arguments = make_loss_arguments(TensorFactory(device), leading_shape, out_features, has_probabilities) | {
        "reduction": reduction,
        "label_smoothing": 0.1,
    }
    assert_close(run_operator(NAME, arguments), run_operator(NAME, arguments, getattr(F, NAME, compute_unfused_loss)))


def test_full_logits_under_compile_and_autocast(device):
    arguments = make_loss_arguments(TensorFactory(device), (5,), (3,), has_probabilities=True)
    torch.compiler.reset()
    compiled = torch.compile(functional.linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True)
    expected = run_operator(NAME, arguments, compute_unfused_loss)
    for function in (functional.linear_cross_entropy, compiled):
        with torch.autocast(device.type, torch.bfloat16):
            loss = function(**arguments)
        assert loss.dtype == torch.float32
        assert_close(compute_results({"loss": loss}, arguments), expected, torch.bfloat16)


def test_ignore_index_of_none_is_minus_100(device):
    arguments = make_arguments(NAME, TensorFactory(device))
    assert_matches_golden(NAME, arguments, run_operator(NAME, arguments | {"ignore_index": None}))


def test_probability_targets_have_no_index_to_ignore(device):
    with pytest.raises(ValueError, match="ignore_index"):
        functional.linear_cross_entropy(
            **make_loss_arguments(TensorFactory(device), (5,), (), has_probabilities=True), ignore_index=-100
        )


@needs_torch_loss
def test_every_parameter_of_torch_is_accepted_with_its_default():
    pairs = (
        (functional.linear_cross_entropy, F.linear_cross_entropy),
        (nn.LinearCrossEntropyLoss, torch.nn.LinearCrossEntropyLoss),
    )
    for pair in pairs:
        actual, expected = (inspect.signature(function).parameters for function in pair)
        for name, parameter in expected.items():
            assert actual[name].kind == parameter.kind
            assert parameter.default in (parameter.empty, actual[name].default)


@needs_torch_loss
def test_chunking_options_are_accepted(device):
    arguments = make_arguments(NAME, TensorFactory(device))
    assert_matches_golden(
        NAME, arguments, run_operator(NAME, arguments | {"options": torch.nn.LinearCrossEntropyOptions()})
    )


@needs_torch_loss
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize(("leading_shape", "out_features"), SHAPES, ids=str)
def test_module_is_a_drop_in(leading_shape, out_features, has_probabilities, bias, hooked, device):
    input, _, target, _, weight = make_loss_arguments(
        TensorFactory(device), leading_shape, out_features, has_probabilities
    ).values()
    options = {"out_features": out_features, "bias": bias, "weight": weight, "reduction": "none", "device": device}
    modules, results = [], []
    for package in (nn, torch.nn):
        torch.manual_seed(0)
        module = pickle.loads(pickle.dumps(package.LinearCrossEntropyLoss(FEATURE_COUNT, CLASS_COUNT, **options)))
        if hooked:
            module.linear.register_forward_hook(lambda *_: None)
        modules.append(module)
        leaves = dict(module.named_parameters(), input=input)
        results.append(compute_results({"loss": module(input, target=target)}, leaves))
    assert isinstance(modules[0], type(modules[1]))
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict())
    assert_close(*results)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_module_without_sizes_takes_the_layer_in_its_call(by_keyword, device):
    arguments = make_arguments(NAME, TensorFactory(device))
    *tensors, weight = arguments.values()
    module = nn.LinearCrossEntropyLoss(weight=weight) if by_keyword else nn.LinearCrossEntropyLoss(weight)
    assert (list(module.state_dict()), module.ignore_index) == (["weight"], -100)
    assert repr(module).startswith("LinearCrossEntropyLoss(")
    assert_matches_golden(NAME, arguments, compute_results({"loss": module(*tensors)}, arguments))


@pytest.mark.parametrize(
    ("positional", "keywords", "message"),
    [
        ((4,), {}, "num_classes"),
        ((), {"num_classes": 4}, "in_features"),
        ((), {"bias": True}, "bias"),
        ((4, 5), {"weight": torch.ones(4)}, "weight"),
        ((4, 5), {"label_smoothing": 2.0}, "label_smoothing"),
    ],
)
def test_module_rejects_invalid_arguments(positional, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.LinearCrossEntropyLoss(*positional, **keywords)
