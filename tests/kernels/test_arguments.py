"""An invalid argument raises an error that names it. Arguments that the contract leaves unspecified are supported."""

import math

import pytest
import torch
from torch.nn import functional as F

from kernelproof.kernels import functional

from .calls import (
    CLASS_COUNT,
    FEATURE_COUNT,
    POINTWISE_LOSSES,
    TENSOR_ARGUMENTS,
    TensorFactory,
    assert_close,
    assert_matches_golden,
    make_arguments,
    run_operator,
)

FIRST_ARGUMENTS = {name: next(iter(make_arguments(name, TensorFactory("cpu")))) for name in functional.__all__}
CLASS_LOSSES = ("cross_entropy", "linear_cross_entropy")
LOSS_OPTIONS = {
    "reduction": ("average", None),
    "ignore_index": (1.5, None, 2**63),
    "label_smoothing": (-0.1, 1.1, math.nan, "0.1"),
    "z_loss": (-1.0, math.inf, math.nan, None),
    "softcap": (0.0, -1.0, math.inf, math.nan),
}
INVALID_OPTIONS = {
    "log_softmax": {"dim": (2, -3, 1.0, None)},
    "cross_entropy": LOSS_OPTIONS,
    "linear_cross_entropy": LOSS_OPTIONS
    | {"ignore_index": (1.5, 2**63), "workspace": (0, -1, 1.5, "1GB"), "options": ({},)},
    "smooth_l1_loss": {"reduction": ("average",), "beta": (-1.0, math.nan, math.inf, None)},
    "huber_loss": {"reduction": ("average",), "delta": (0.0, -1.0, math.nan, None)},
    "l1_loss": {"reduction": ("average",)},
    "mse_loss": {"reduction": ("average",)},
}


def assert_raises_for_argument(name, argument, change, device, error=ValueError):
    arguments = make_arguments(name, TensorFactory(device))
    arguments[argument] = change(arguments.get(argument))
    with pytest.raises(error, match=rf"\b{argument}\b"):
        getattr(functional, name)(**arguments)


@pytest.mark.parametrize(("name", "argument"), TENSOR_ARGUMENTS)
def test_not_a_tensor(name, argument, device):
    assert_raises_for_argument(name, argument, torch.Tensor.tolist, device, TypeError)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int16, torch.bool], ids=str)
@pytest.mark.parametrize(("name", "argument"), TENSOR_ARGUMENTS)
def test_unsupported_dtype(name, argument, dtype, device):
    assert_raises_for_argument(name, argument, lambda tensor: tensor.to(dtype), device, TypeError)


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        (name, argument)
        for name, argument in TENSOR_ARGUMENTS
        if name in ("linear_cross_entropy", "silu_mul", "swiglu") and argument not in (FIRST_ARGUMENTS[name], "weight")
    ],
)
def test_mixed_dtypes_outside_autocast(name, argument, device):
    assert_raises_for_argument(name, argument, torch.Tensor.half, device, TypeError)


@pytest.mark.parametrize(
    ("name", "argument"), [pair for pair in TENSOR_ARGUMENTS if pair[1] != FIRST_ARGUMENTS[pair[0]]]
)
def test_another_device(name, argument, device):
    assert_raises_for_argument(
        name, argument, lambda tensor: tensor.to("meta" if device.type == "cpu" else "cpu"), device
    )


@pytest.mark.parametrize("name", functional.__all__)
def test_cpu_tensors_without_the_interpreter(name, monkeypatch):
    monkeypatch.setattr("kernelproof.kernels.arguments.INTERPRETED", False)
    with pytest.raises(ValueError, match=rf"^{FIRST_ARGUMENTS[name]} is on the CPU.*enable\(\)"):
        getattr(functional, name)(**make_arguments(name, TensorFactory("cpu")))


@pytest.mark.parametrize("fault", ["narrower", "one more dimension"])
@pytest.mark.parametrize(
    ("name", "argument"), [pair for pair in TENSOR_ARGUMENTS if pair[1] != FIRST_ARGUMENTS[pair[0]]]
)
def test_mismatched_shape(name, argument, fault, device):
    changes = {"narrower": lambda t: t[..., 1:], "one more dimension": lambda t: torch.stack([t, t], -1)}
    assert_raises_for_argument(name, argument, changes[fault], device)


@pytest.mark.parametrize("name", [*CLASS_LOSSES, "swiglu"])
def test_scalar_where_a_row_is_needed(name, device):
    assert_raises_for_argument(name, FIRST_ARGUMENTS[name], torch.sum, device)


@pytest.mark.parametrize(
    ("name", "argument", "change"),
    [
        ("linear_cross_entropy", "input", lambda input: input[:, 1:]),
        ("swiglu", "x", lambda x: x[:, 1:]),
        ("cross_entropy", "input", lambda input: input[:, :0]),
        ("cross_entropy", "target", torch.Tensor.float),
        *((name, "weight", torch.Tensor.requires_grad_) for name in CLASS_LOSSES),
    ],
)
def test_other_invalid_tensors(name, argument, change, device):
    assert_raises_for_argument(name, argument, change, device)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        (name, option, value)
        for name, invalid in INVALID_OPTIONS.items()
        for option in invalid
        for value in invalid[option]
    ],
)
def test_invalid_option(name, option, value, device):
    assert_raises_for_argument(name, option, lambda _: value, device, (TypeError, ValueError, IndexError))


def test_probability_targets_have_no_index_to_ignore(device):
    logits = TensorFactory(device).make_normal(3, 4)
    with pytest.raises(ValueError, match="ignore_index"):
        functional.cross_entropy(logits, logits.softmax(1), ignore_index=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CLASS_LOSSES)
def test_float32_class_weights_keep_their_range(name, dtype, device):
    arguments = make_arguments(name, TensorFactory(device, dtype)) | {"label_smoothing": 0.1}
    arguments["weight"] = 1e6 * TensorFactory(device).make_class_weights(
        CLASS_COUNT
    )  # This overflows float16, but cancels in a mean.
    assert_matches_golden(name, arguments, run_operator(name, arguments), dtype)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8], ids=str)
@pytest.mark.parametrize("name", CLASS_LOSSES)
def test_narrow_targets(name, dtype, device):
    arguments = make_arguments(name, TensorFactory(device))
    if dtype == torch.uint8:
        arguments |= {"target": arguments["target"].where(arguments["target"] >= 0, 255), "ignore_index": 255}
    arguments["target"] = arguments["target"].to(dtype)
    assert_matches_golden(name, arguments, run_operator(name, arguments))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("leading_shape", [(), (2, 3), (2, 1, 3), (2, 0)], ids=str)
def test_linear_loss_takes_any_leading_dimensions(leading_shape, reduction, device):
    def compute_unfused_loss(input, linear_weight, target, linear_bias, **options):
        logits = F.linear(input, linear_weight, linear_bias).reshape(-1, CLASS_COUNT)
        loss = F.cross_entropy(logits, target.reshape(-1), **options)
        return loss.view(leading_shape) if reduction == "none" else loss

    factory, name = TensorFactory(device), "linear_cross_entropy"
    arguments = make_arguments(name, factory) | {"reduction": reduction}
    arguments |= {
        "input": factory.make_leaf(*leading_shape, FEATURE_COUNT),
        "target": factory.make_labels(CLASS_COUNT, *leading_shape),
    }
    torch.testing.assert_close(
        run_operator(name, arguments), run_operator(name, arguments, compute_unfused_loss), equal_nan=True
    )


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "shapes", [((4, 5), (5,)), ((4, 1), (1, 5)), ((), (4, 5)), ((4, 5), ()), ((2, 1, 4, 1), (3, 1, 5))], ids=str
)
@pytest.mark.parametrize("name", POINTWISE_LOSSES)
def test_pointwise_losses_broadcast_as_pytorch_does(name, shapes, reduction, device):
    factory = TensorFactory(device)
    arguments = {
        "input": factory.make_leaf(*shapes[0]),
        "target": factory.make_leaf(*shapes[1]),
        "reduction": reduction,
    }
    assert_close(run_operator(name, arguments), run_operator(name, arguments, getattr(F, name)))


@pytest.mark.parametrize("dtypes", [(torch.float16, torch.float32), (torch.float32, torch.bfloat16)], ids=str)
def test_pointwise_losses_take_mixed_dtypes(dtypes, device):
    factory = TensorFactory(device)
    input, target = (factory.make_normal(70, 70).to(dtype).requires_grad_() for dtype in dtypes)
    arguments = {"input": input, "target": target, "reduction": "none"}
    results = run_operator("mse_loss", arguments)
    assert results["loss"].dtype == torch.float32
    assert_matches_golden("mse_loss", arguments, results, max(dtypes, key=lambda dtype: torch.finfo(dtype).eps))


def test_log_softmax_of_a_scalar(device):
    arguments = {"input": TensorFactory(device).make_leaf(), "dim": 0}
    torch.testing.assert_close(
        run_operator("log_softmax", arguments), run_operator("log_softmax", arguments, F.log_softmax)
    )
