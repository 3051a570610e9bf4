"""Tests torch.func's transforms. Each sample of a batch must match the golden's result."""

import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from kernelproof.kernels import functional, nn

from .calls import (
    CLASS_COUNT,
    FEATURE_COUNT,
    HIDDEN_SIZE,
    OPERATOR_NAMES,
    TENSOR_ARGUMENTS,
    TensorFactory,
    assert_close,
    assert_matches_golden,
    get_leaves,
    make_arguments,
    make_upstream,
    name_outputs,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


def make_step(name, arguments):
    """Returns a function of the tensors that computes the output and every gradient, under the goldens' names."""
    function, trained = getattr(functional, name), get_leaves(arguments)
    [(output_name, upstream)] = make_upstream(name_outputs(name, function(**arguments))).items()

    def compute_objective(leaves, tensors):
        output = function(**tensors | leaves)
        return (output * upstream).sum(), output

    def run_step(tensors):
        gradients, output = func.grad(compute_objective, has_aux=True)({key: tensors[key] for key in trained}, tensors)
        return {output_name: output} | {f"grad_{key}": gradient for key, gradient in gradients.items()}

    return run_step


def make_first_argument_function(name, device):
    (key, first), *others = make_arguments(name, TensorFactory(device)).items()
    return lambda tensor: getattr(functional, name)(**{key: tensor}, **dict(others)).sum(), first.detach()


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_grad(name, device):
    arguments = make_arguments(name, TensorFactory(device))
    assert_matches_golden(name, arguments, make_step(name, arguments)(arguments))


@pytest.mark.parametrize(("name", "argument"), TENSOR_ARGUMENTS)
def test_per_sample_gradients_with_any_argument_batched(name, argument, device):
    arguments = make_arguments(name, TensorFactory(device))
    samples = [arguments[argument], arguments[argument].roll(1, -1)]
    dims = {key: -1 if key == argument else None for key in arguments}
    results = func.vmap(make_step(name, arguments), (dims,))(arguments | {argument: torch.stack(samples, -1)})
    for index, sample in enumerate(samples):
        assert_matches_golden(
            name, arguments | {argument: sample}, {key: value[index] for key, value in results.items()}
        )


@pytest.mark.parametrize("batch_shape", [(2,), (2, 2), (0,)], ids=str)
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_backward_through_vmap(name, batch_shape, device):
    function, first = make_first_argument_function(name, device)
    batch, mapped = TensorFactory(device).make_leaf(*batch_shape, *first.shape), function
    for _ in batch_shape:
        mapped = func.vmap(mapped)
    output = mapped(batch)
    [gradient] = torch.autograd.grad(output.sum(), batch)
    assert (output.shape, gradient.shape) == (batch_shape, batch.shape)
    for index, sample in enumerate(batch.flatten(0, len(batch_shape) - 1)):
        expected = function(sample)
        torch.testing.assert_close(output.flatten()[index], expected)
        torch.testing.assert_close(gradient.view(-1, *first.shape)[index], torch.autograd.grad(expected, sample)[0])


def test_vmap_over_a_traced_graph(device):
    batch = TensorFactory(device).make_normal(3, 2, 5)
    graph = make_fx(lambda input: functional.log_softmax(input))(batch[0])
    torch.testing.assert_close(func.vmap(graph)(batch), batch.log_softmax(-1))


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=str)
def test_jacobian_of_either_output(used, device):
    factory = TensorFactory(device)
    logits, target = factory.make_normal(2, 3), torch.tensor([2, 0], device=device)

    def compute_jacobian(function):
        return func.jacrev(lambda input: [function(input)[index] for index in used])(logits)

    torch.testing.assert_close(
        compute_jacobian(lambda input: functional.cross_entropy(input, target, return_log_probs=True)),
        compute_jacobian(lambda input: (F.cross_entropy(input, target), F.log_softmax(input, 1))),
    )


def test_vjp_may_be_called_after_the_transform_ends(device):
    arguments = make_arguments("silu_mul", TensorFactory(device))
    output, vjp_function = func.vjp(functional.silu_mul, *arguments.values())
    grad_gate, grad_up = vjp_function(make_upstream({"output": output})["output"])
    assert_matches_golden("silu_mul", arguments, {"output": output, "grad_gate": grad_gate, "grad_up": grad_up})


def test_vmap_over_the_backward_of_an_eager_forward(device):
    input, upstreams = TensorFactory(device).make_leaf(2, 5), TensorFactory(device).make_normal(3, 2, 5)

    def compute_gradients(output):
        return func.vmap(lambda upstream: torch.autograd.grad(output, input, upstream))(upstreams)

    torch.testing.assert_close(*(compute_gradients(package.log_softmax(input, 1)) for package in (functional, F)))


def test_per_sample_gradients_of_modules(device):
    torch.manual_seed(0)
    mlp, head = (
        nn.SwiGLU(FEATURE_COUNT, HIDDEN_SIZE, device=device),
        nn.LinearCrossEntropyLoss(FEATURE_COUNT, CLASS_COUNT, device=device),
    )
    parameters = [dict(module.named_parameters()) for module in (mlp, head)]
    inputs, targets = TensorFactory(device).make_normal(3, FEATURE_COUNT), torch.arange(3, device=device)

    def compute_loss(parameters, input, target):
        return func.functional_call(head, parameters[1], (func.functional_call(mlp, parameters[0], input), target))

    gradients = func.vmap(func.grad(compute_loss), (None, 0, 0))(parameters, inputs, targets)
    leaves, gradients = parameters[0] | parameters[1], gradients[0] | gradients[1]
    for index, (input, target) in enumerate(zip(inputs, targets, strict=True)):
        loss = F.cross_entropy(head.linear(mlp.w3(F.silu(mlp.w1(input)) * mlp.w2(input))), target)
        expected = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
        assert_close({key: gradient[index] for key, gradient in gradients.items()}, expected)


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_second_derivatives_and_forward_mode_are_rejected(name, device):
    function, first = make_first_argument_function(name, device)
    with pytest.raises(RuntimeError, match="second derivative"):
        func.grad(lambda tensor: func.grad(function)(tensor).sum())(first)
    with pytest.raises(RuntimeError, match="second derivative"):
        func.grad(function)(first.clone().requires_grad_()).sum().backward()
    for differentiated in (function, func.grad(function)):
        with pytest.raises(NotImplementedError, match="jvp"):
            func.jvp(differentiated, (first,), (first,))


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_batched_class_weights_that_require_a_gradient_are_rejected(name, device):
    arguments = make_arguments(name, TensorFactory(device))
    weights = arguments.pop("weight")[None].requires_grad_()
    with pytest.raises(ValueError, match="weight requires a gradient"):
        func.vmap(lambda weight: getattr(functional, name)(**arguments, weight=weight))(weights).sum().backward()


@pytest.mark.parametrize("transform", ["vmap", "grad", "vmap_of_grad"])
@pytest.mark.parametrize("name", ["cross_entropy", "swiglu"])
def test_transform_under_compile(name, transform, device):
    function, first = make_first_argument_function(name, device)
    if "grad" in transform:
        function = func.grad(function)
    if "vmap" in transform:
        function, first = func.vmap(function), torch.stack([first, 2 * first])
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(function, backend="aot_eager")(first), function(first))
