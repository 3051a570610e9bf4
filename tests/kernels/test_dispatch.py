"""Tests tensors whose memory does not hold their values, and tracers and modes that intercept every call."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from kernelproof.kernels import functional

from .calls import (
    OPERATOR_NAMES,
    TENSOR_ARGUMENTS,
    TensorFactory,
    assert_close,
    assert_matches_golden,
    compute_results,
    get_leaves,
    make_arguments,
    make_upstream,
    name_outputs,
    run_operator,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore:Converting a tensor to a Python boolean")

DIFFERENTIABLE = [
    (name, argument) for name in OPERATOR_NAMES for argument in get_leaves(make_arguments(name, TensorFactory("cpu")))
]


class Subclass(torch.Tensor):
    pass


def make_zero_tensor(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


CONVERSIONS = {
    "negative_bit": lambda tensor: torch._neg_view(-tensor),
    "zero_tensor": make_zero_tensor,
    "async_collective": AsyncCollectiveTensor,
    "wrapper_subclass": lambda tensor: TwoTensor(tensor, tensor.clone()),
    "plain_subclass": lambda tensor: tensor.as_subclass(Subclass),
}


def unwrap_tensors(tensors):
    def unwrap_tensor(tensor):
        if isinstance(tensor, TwoTensor):
            return tensor.b
        return tensor.trigger_wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor.as_subclass(torch.Tensor)

    return {key: unwrap_tensor(tensor.detach()) for key, tensor in tensors.items()}


@pytest.mark.parametrize("kind", CONVERSIONS)
@pytest.mark.parametrize(("name", "argument"), TENSOR_ARGUMENTS)
def test_special_tensor_as_any_argument(name, argument, kind, device):
    plain = make_arguments(name, TensorFactory(device)) | ({"reduction": "sum"} if "cross_entropy" in name else {})
    if kind == "zero_tensor":
        plain[argument].detach().zero_()
    special = CONVERSIONS[kind](plain[argument].detach()).requires_grad_(plain[argument].requires_grad)
    arguments = plain | {argument: special}
    expected = run_operator(name, plain)
    assert_close(unwrap_tensors(run_operator(name, arguments)), expected)
    with torch.no_grad():
        assert_close(unwrap_tensors(name_outputs(name, getattr(functional, name)(**arguments))), expected)


@pytest.mark.parametrize("kind", CONVERSIONS)
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_special_tensor_as_the_upstream_gradient(name, kind, device):
    arguments = make_arguments(name, TensorFactory(device))
    outputs = name_outputs(name, getattr(functional, name)(**arguments))
    upstream = {key: value * (kind != "zero_tensor") for key, value in make_upstream(outputs).items()}
    results = compute_results(outputs, arguments, {key: CONVERSIONS[kind](value) for key, value in upstream.items()})
    assert_matches_golden(name, arguments, unwrap_tensors(results), upstream=upstream)


@pytest.mark.parametrize("kind", ["negative_bit", "async_collective"])
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_special_tensor_from_a_saved_tensor_hook(name, kind, device):
    arguments = make_arguments(name, TensorFactory(device))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, CONVERSIONS[kind]):
        results = run_operator(name, arguments)
    assert_matches_golden(name, arguments, unwrap_tensors(results))


def test_imaginary_part_of_a_conjugate(device):
    input = torch.tensor([1 + 2j], device=device).conj().imag
    assert functional.mse_loss(input, torch.ones(1, device=device)).item() == 9


def test_gradient_through_sgn_is_zero(device):
    gate, up = make_arguments("silu_mul", TensorFactory(device)).values()
    functional.silu_mul(gate, up).sgn().sum().backward()
    assert (gate.grad.count_nonzero(), up.grad.count_nonzero()) == (0, 0)


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_absent_upstream_gradient_gives_no_gradient(name, device):
    class DropGradient(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    (key, first), *others = make_arguments(name, TensorFactory(device)).items()
    output = getattr(functional, name)(**{key: torch._neg_view(first)}, **dict(others))
    DropGradient.apply(output).sum().backward()
    assert first.grad is None


def make_other_arguments(name, device):
    factory = TensorFactory(device)
    factory.generator.manual_seed(1)
    return make_arguments(name, factory)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_make_fx_records_forward_and_backward(name, mode, device):
    def run_step(arguments, upstream):
        return compute_results(name_outputs(name, getattr(functional, name)(**arguments)), arguments, upstream)

    example, arguments = make_arguments(name, TensorFactory(device)), make_other_arguments(name, device)
    upstream = make_upstream(name_outputs(name, getattr(functional, name)(**example)))
    graph = make_fx(run_step, tracing_mode=mode)(example, upstream)
    assert_matches_golden(name, arguments, graph(arguments, upstream))


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_make_fx_records_the_backward_of_an_eager_forward(name, device):
    arguments = make_arguments(name, TensorFactory(device))
    outputs = name_outputs(name, getattr(functional, name)(**arguments))
    upstream = make_upstream(outputs)
    graph = make_fx(lambda upstream: compute_results(outputs, arguments, upstream))(upstream)
    upstream = {key: 3 * value for key, value in upstream.items()}
    assert_matches_golden(name, arguments, graph(upstream), upstream=upstream)


@pytest.mark.parametrize("tracer", ["pre_dispatch", "jit"])
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_other_tracers_record_a_differentiable_call(name, tracer, device):
    example, arguments = make_arguments(name, TensorFactory(device)), make_other_arguments(name, device)

    def call_operator(*tensors):
        return getattr(functional, name)(**dict(zip(example, tensors, strict=True)))

    if tracer == "jit":
        if not hasattr(torch.jit, "trace"):
            pytest.skip("this version of torch has no torch.jit.trace")
        graph = torch.jit.trace(call_operator, tuple(example.values()))
    else:
        graph = make_fx(call_operator, pre_dispatch=True)(*example.values())
    assert_matches_golden(name, arguments, compute_results(name_outputs(name, graph(*arguments.values())), arguments))


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE], ids=str)
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_selective_checkpointing(name, policy, device):
    contexts = partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: policy)
    function = partial(checkpoint, getattr(functional, name), use_reentrant=False, context_fn=contexts)
    arguments = make_arguments(name, TensorFactory(device))
    assert_matches_golden(name, arguments, run_operator(name, arguments, function))


@pytest.mark.parametrize("kind", ["plain", "plain_subclass", "wrapper_subclass"])
@pytest.mark.parametrize(("name", "argument"), DIFFERENTIABLE)
def test_tangent_of_any_argument_is_rejected(name, argument, kind, device):
    arguments = {key: value.detach() for key, value in make_arguments(name, TensorFactory(device)).items()}
    primal = CONVERSIONS.get(kind, torch.clone)(arguments[argument])
    with forward_ad.dual_level():
        arguments[argument] = forward_ad.make_dual(primal, torch.ones_like(primal))
        with pytest.raises(NotImplementedError, match="jvp"):
            getattr(functional, name)(**arguments)


def test_tangent_is_rejected_by_compiled_code(device):
    input = TensorFactory(device).make_normal(2, 5)
    torch.compiler.reset()
    compiled = torch.compile(functional.log_softmax, backend="aot_eager")
    compiled(input)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        compiled(forward_ad.make_dual(input, input))


@pytest.mark.parametrize("kind", ["plain", "plain_subclass"])
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_tangent_of_the_upstream_gradient_is_rejected(name, kind, device):
    arguments = make_arguments(name, TensorFactory(device))
    outputs = name_outputs(name, getattr(functional, name)(**arguments))
    [(key, primal)] = make_upstream(outputs).items()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(CONVERSIONS.get(kind, torch.clone)(primal), primal)
        with pytest.raises(NotImplementedError, match="jvp"):
            compute_results(outputs, arguments, {key: dual})


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_plain_tensors_bypass_the_dispatcher(name, device):
    with torch.autograd.profiler.profile() as profile:
        run_operator(name, make_arguments(name, TensorFactory(device)))
    assert [event.name for event in profile.function_events if event.name.startswith("kernelproof::")] == []
