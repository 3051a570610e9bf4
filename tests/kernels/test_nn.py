import copy
import pickle

import pytest
import torch
from torch.nn import functional as F

from kernelproof.kernels import nn

from .calls import (
    CLASS_COUNT,
    FEATURE_COUNT,
    HIDDEN_SIZE,
    TensorFactory,
    assert_close,
    assert_matches_golden,
    compute_results,
    make_arguments,
    run_operator,
)

WEIGHT = TensorFactory("cpu").make_class_weights(CLASS_COUNT)
LOSS_OPTIONS = {"ignore_index": 3, "reduction": "sum", "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 2.0}
DROP_INS = [
    ("LogSoftmax", "log_softmax", (0,), {}),
    ("LogSoftmax", "log_softmax", (), {"dim": -1}),
    ("CrossEntropyLoss", "cross_entropy", (), {}),
    ("CrossEntropyLoss", "cross_entropy", (WEIGHT,), {"reduction": "none", "label_smoothing": 0.1}),
    ("SmoothL1Loss", "smooth_l1_loss", (), {}),
    ("SmoothL1Loss", "smooth_l1_loss", (), {"reduction": "sum", "beta": 0.3}),
    ("HuberLoss", "huber_loss", (), {}),
    ("HuberLoss", "huber_loss", ("none", 0.3), {}),
    ("L1Loss", "l1_loss", (), {"reduction": "sum"}),
    ("MSELoss", "mse_loss", (), {"reduction": "none"}),
]


@pytest.mark.parametrize(("module_name", "name", "positional", "keywords"), DROP_INS)
def test_drop_in_for_torch_nn(module_name, name, positional, keywords, device):
    module, torch_module = (
        getattr(package, module_name)(*positional, **keywords).to(device) for package in (nn, torch.nn)
    )
    arguments = make_arguments(name, TensorFactory(device))
    arguments.pop("weight", None)
    assert isinstance(module, type(torch_module))
    torch.testing.assert_close(module.state_dict(), torch_module.state_dict())
    actual, expected = run_operator(name, arguments, module), run_operator(name, arguments, torch_module)
    assert_close(actual, expected)
    # An inherited forward would give the same numbers.
    assert next(iter(actual.values())).grad_fn.name() != next(iter(expected.values())).grad_fn.name()


@pytest.mark.parametrize(
    ("module_name", "name", "options"),
    [
        ("CrossEntropyLoss", "cross_entropy", LOSS_OPTIONS | {"return_log_probs": True}),
        ("LinearCrossEntropyLoss", "linear_cross_entropy", LOSS_OPTIONS | {"workspace": 1}),
        ("SiLUMul", "silu_mul", {}),
    ],
)
def test_extra_options_reach_the_kernel_after_pickling(module_name, name, options, device):
    arguments = make_arguments(name, TensorFactory(device))
    if "weight" in arguments:
        options = options | {"weight": arguments.pop("weight")}
        arguments["target"] = torch.arange(6, device=device)
    loaded = pickle.loads(pickle.dumps(getattr(nn, module_name)(**options)))
    assert_matches_golden(name, arguments | options, run_operator(name, arguments, loaded))


def test_linear_loss_forwards_its_workspace(device):
    arguments = make_arguments("linear_cross_entropy", TensorFactory(device))
    with pytest.raises(ValueError, match="workspace"):
        nn.LinearCrossEntropyLoss(arguments.pop("weight"), workspace=-1)(**arguments)


def test_linear_loss_keeps_class_weights_as_a_buffer():
    assert nn.LinearCrossEntropyLoss(WEIGHT).half().state_dict()["weight"].dtype == torch.float16


@pytest.mark.parametrize("out_features", [None, 7])
@pytest.mark.parametrize("bias", [False, True])
def test_swiglu_matches_its_three_layers(bias, out_features, device):
    torch.manual_seed(0)
    module = copy.deepcopy(nn.SwiGLU(FEATURE_COUNT, HIDDEN_SIZE, out_features, bias, device))
    x = TensorFactory(device).make_leaf(2, 3, FEATURE_COUNT)
    leaves = dict(module.named_parameters(), x=x)
    actual = compute_results({"output": module(x)}, leaves)
    assert actual["output"].shape == (2, 3, out_features or FEATURE_COUNT)
    assert len(leaves) == (7 if bias else 4)
    assert_close(actual, compute_results({"output": module.w3(F.silu(module.w1(x)) * module.w2(x))}, leaves))
