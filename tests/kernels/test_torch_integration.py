"""Tests the kernels' integration with torch.library, torch.compile, autocast and autograd."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from kernelproof.kernels import functional

from .calls import (
    CLASS_COUNT,
    OPERATOR_NAMES,
    TensorFactory,
    assert_matches_golden,
    compute_results,
    get_leaves,
    make_arguments,
    name_outputs,
    run_operator,
)

LOSS_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0, "reduction": "none"}
# Together, these variants call each operator with each of its optional tensors and results both present and absent.
VARIANTS = {name: (name, lambda factory, row_count: {}) for name in OPERATOR_NAMES} | {
    "log_softmax-transposed": (
        "log_softmax",
        lambda factory, row_count: {"input": factory.make_leaf(5, row_count).T, "dim": 0},
    ),
    "cross_entropy-options": ("cross_entropy", lambda factory, row_count: LOSS_OPTIONS | {"weight": None}),
    "cross_entropy-probabilities": (
        "cross_entropy",
        lambda factory, row_count: {
            "input": factory.make_leaf(row_count, CLASS_COUNT, 3),
            "target": factory.make_normal(row_count, CLASS_COUNT, 3).softmax(1).requires_grad_(),
            "return_log_probs": True,
        },
    ),
    "linear_cross_entropy-options": (
        "linear_cross_entropy",
        lambda factory, row_count: LOSS_OPTIONS | {"linear_bias": None, "weight": None, "workspace": 1},
    ),
    "swiglu-no-bias": ("swiglu", lambda factory, row_count: {"b1": None, "b2": None, "b3": None}),
    "smooth_l1_loss-none": ("smooth_l1_loss", lambda factory, row_count: {"beta": 0.5, "reduction": "none"}),
}


def make_variant(variant, device, row_count=6):
    name, changes = VARIANTS[variant]
    factory = TensorFactory(device)
    arguments = make_arguments(name, factory, row_count) | changes(factory, row_count)
    return name, arguments | {
        key: make_leaf.detach().requires_grad_() for key, make_leaf in get_leaves(arguments).items()
    }


@pytest.fixture
def compile_with_reset():
    def compile_function(function, **keywords):
        return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | keywords)

    torch.compiler.reset()
    yield compile_function
    torch.compiler.reset()


class OperatorCallRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "kernelproof":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


class Subclass(torch.nn.Parameter):
    """Tensor subclasses go through the custom operators, as traced tensors do."""


def record_operator_calls(name, arguments):
    """Returns the forward and the backward operator of a traced call, each with its arguments."""
    key, first = next(iter(arguments.items()))
    with OperatorCallRecorder() as recorder:
        run_operator(name, arguments | {key: Subclass(first)})
    (forward, (_, *others)), (backward, (saved, *rest)) = recorder.calls
    saved = [None if tensor is None else tensor.detach() for tensor in saved]
    return (forward, (first, *others)), (backward, (saved, *rest))


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant not in ("huber_loss", "l1_loss")])
def test_opcheck(variant, device):
    for operator, arguments in record_operator_calls(*make_variant(variant, device)):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("variant", VARIANTS)
def test_operators_write_all_of_their_results(variant, device):
    """opcheck compares residuals too, so a partly uninitialized one would make it fail nondeterministically."""
    calls = record_operator_calls(*make_variant(variant, device))
    torch.use_deterministic_algorithms(True, warn_only=True)  # New tensors are then filled with NaN.
    try:
        results = [result for operator, arguments in calls for result in operator(*arguments)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert [int(result.isnan().sum()) for result in results] == [0] * len(results)


@pytest.mark.parametrize("variant", VARIANTS)
def test_compiles_as_one_static_graph(variant, device, compile_with_reset):
    name, arguments = make_variant(variant, device)
    assert_matches_golden(
        name, arguments, run_operator(name, arguments, compile_with_reset(getattr(functional, name), dynamic=False))
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_dynamic_graph_supports_every_row_count(variant, device, compile_with_reset):
    compiled = compile_with_reset(getattr(functional, VARIANTS[variant][0]), dynamic=True)
    for row_count, stance in ((6, "default"), (11, "fail_on_recompile")):
        name, arguments = make_variant(variant, device, row_count)
        with torch.compiler.set_stance(stance):
            assert_matches_golden(name, arguments, run_operator(name, arguments, compiled))


@pytest.mark.parametrize("dynamic", [None, True], ids=["automatic", "dynamic"])
@pytest.mark.parametrize(
    ("name", "option", "values"),
    [
        ("log_softmax", "dim", (1, 0)),
        ("cross_entropy", "ignore_index", (-100, 1, 2)),
        ("cross_entropy", "label_smoothing", (0.1, 0.3, 0.0)),
        ("cross_entropy", "softcap", (1.5, 3.0)),
        ("linear_cross_entropy", "z_loss", (0.01, 0.1)),
        ("linear_cross_entropy", "workspace", (1, 2**40)),
        ("smooth_l1_loss", "beta", (0.5, 2.0, 0.0)),
        ("huber_loss", "delta", (0.5, 0.7, 2.0)),
    ],
)
def test_compiled_code_follows_an_option_that_changes(name, option, values, dynamic, device, compile_with_reset):
    compiled, arguments = (
        compile_with_reset(getattr(functional, name), dynamic=dynamic),
        make_arguments(name, TensorFactory(device)),
    )
    if name == "cross_entropy":
        arguments["target"] = torch.arange(6, device=device)
    for value in values:
        arguments[option] = value
        assert_matches_golden(name, arguments, run_operator(name, arguments, compiled))


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_inductor(variant, device, compile_with_reset):
    """Unlike aot_eager, Inductor asserts that each result has the strides that were recorded during tracing."""
    name, arguments = make_variant(variant, device)
    compiled = compile_with_reset(getattr(functional, name), backend="inductor", dynamic=True)
    assert_matches_golden(name, arguments, run_operator(name, arguments, compiled))


def test_compiled_code_rejects_invalid_arguments(device, compile_with_reset):
    arguments = make_arguments("cross_entropy", TensorFactory(device))
    with pytest.raises(ValueError, match="label_smoothing"):
        compile_with_reset(functional.cross_entropy, fullgraph=False)(**arguments, label_smoothing=2.0)


def run_under_autocast(name, arguments, dtype, device, function=None):
    with torch.autocast(device.type, dtype):
        outputs = name_outputs(name, (function or getattr(functional, name))(**arguments))
    return compute_results(outputs, arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("narrow_input", [False, True])
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_autocast(name, narrow_input, dtype, device):
    arguments = make_arguments(name, TensorFactory(device))
    first = next(iter(arguments))
    if narrow_input:  # An earlier layer's output has 16 bits, while the parameters are float32.
        arguments[first] = arguments[first].detach().to(dtype).requires_grad_()
    results = run_under_autocast(name, arguments, dtype, device)
    assert next(iter(results.values())).dtype == (dtype if name == "swiglu" else torch.float32)
    narrowed = narrow_input or name in ("swiglu", "linear_cross_entropy")
    assert_matches_golden(name, arguments, results, dtype if narrowed else torch.float32)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "swiglu"])
def test_autocast_under_compile(name, device, compile_with_reset):
    arguments = make_arguments(name, TensorFactory(device))
    eager = run_under_autocast(name, arguments, torch.bfloat16, device)
    compiled = compile_with_reset(getattr(functional, name))
    actual = run_under_autocast(name, arguments, torch.bfloat16, device, compiled)
    torch.testing.assert_close(actual, eager, rtol=0, atol=0)


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_activation_checkpointing(name, device):
    def call_with_checkpoint(**arguments):
        return checkpoint(getattr(functional, name), use_reentrant=False, **arguments)

    arguments = make_arguments(name, TensorFactory(device))
    assert_matches_golden(name, arguments, run_operator(name, arguments, call_with_checkpoint))


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_inference_mode(name, device):
    with torch.inference_mode():
        arguments = make_arguments(name, TensorFactory(device))
        outputs = name_outputs(name, getattr(functional, name)(**arguments))
    assert_matches_golden(name, arguments, outputs)


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_meta_tensors_give_the_real_shapes_and_dtypes(name, device):
    def describe_results(device):
        results = run_operator(name, make_arguments(name, TensorFactory(device, torch.float16)))
        return {key: (result.shape, result.dtype) for key, result in results.items()}

    assert describe_results("meta") == describe_results(device)


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_second_derivatives_are_rejected(name, device):
    arguments = make_arguments(name, TensorFactory(device))
    outputs = name_outputs(name, getattr(functional, name)(**arguments))
    with pytest.raises(RuntimeError, match="second derivative"):
        compute_results(outputs, arguments, create_graph=True)


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_an_input_modified_before_backward_raises(name, device):
    arguments = make_arguments(name, TensorFactory(device))
    outputs = name_outputs(name, getattr(functional, name)(**arguments))
    next(iter(arguments.values())).detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        compute_results(outputs, arguments)


@pytest.mark.parametrize("used", ["loss", "log_probs"])
def test_one_of_two_outputs_may_be_unused(used, device):
    name, arguments = make_variant("cross_entropy-probabilities", device)
    outputs = name_outputs(name, functional.cross_entropy(**arguments))
    upstream = {used: TensorFactory(device).make_normal(*outputs[used].shape)}
    assert_matches_golden(name, arguments, compute_results(outputs, arguments, upstream), upstream=upstream)


def test_forward_mode_is_rejected_and_not_dropped(device):
    logits = torch.randn(2, 5, device=device)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        functional.log_softmax(torch.autograd.forward_ad.make_dual(logits, logits))


def test_saved_tensors_may_be_unpacked_as_views_of_a_pool(device):
    def copy_to_pool(tensor):
        return tensor.new_zeros(tensor.numel() + 64)[64:].view(tensor.shape).copy_(tensor.detach())

    input, weight = (torch.randn(row_count, 8, device=device, requires_grad=True) for row_count in (4, 20))
    target = torch.arange(4, device=device)
    with torch.autograd.graph.saved_tensors_hooks(copy_to_pool, lambda tensor: tensor):
        loss = functional.linear_cross_entropy(input, weight, target)
    expected = torch.nn.functional.cross_entropy(input @ weight.T, target)
    torch.testing.assert_close(*(torch.autograd.grad(output, (input, weight)) for output in (loss, expected)))


@pytest.mark.parametrize("softcap", [30.0, 1e3, 1e9])
def test_a_large_softcap_preserves_the_precision_of_the_logits(softcap, device):
    logits, target = torch.linspace(-9, 9, 80, device=device).view(4, 20), torch.arange(4, device=device)
    expected = torch.nn.functional.cross_entropy(softcap * torch.tanh(logits.double() / softcap), target)
    torch.testing.assert_close(functional.cross_entropy(logits, target, softcap=softcap), expected.float())
