"""Each faulty implementation is correct for a single call, and fails in a training loop."""

import pytest
import torch
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor
from torch.nn import functional

from correct_implementations import upcast
from kernelproof import declare_capabilities
from kernelproof.schema.clause import Clause
from kernelproof.suites import test_training_loop
from support.in_process import list_broken_clauses, probe_function, run_checks


def make_fused(
    function,
    transform_loss=lambda loss: loss,
    decorate=once_differentiable,
    transform_gradient=lambda _, gradient: gradient,
):
    """Returns `function` as an autograd.Function. The two transforms change its loss and its gradients."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, options, *inputs):
            ctx.inputs = inputs
            ctx.copies = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
            with torch.enable_grad():
                ctx.loss = function(*ctx.copies, **options)
            return transform_loss(ctx.loss.detach().clone())

        @staticmethod
        @decorate
        def backward(ctx, upstream):
            leaves = [tensor for tensor in ctx.copies if tensor.requires_grad]
            gradients = iter(torch.autograd.grad(ctx.loss, leaves, upstream, retain_graph=True))
            return None, *(
                transform_gradient(tensor, next(gradients)) if tensor.is_floating_point() else None
                for tensor in ctx.inputs
            )

    return lambda *inputs, reduction="mean": Fused.apply({"reduction": reduction}, *inputs)


def overwrite_grad(tensor, gradient):
    if not isinstance(tensor, torch.nn.Parameter):
        return gradient
    tensor.grad = gradient


def run_nested_backward(tensor, gradient):
    if not isinstance(tensor, torch.nn.Parameter):
        return gradient
    tensor.backward(gradient)
    return torch.zeros_like(gradient)


def lose_gradient_of_copy(input, linear_weight, target, **options):
    with torch.set_grad_enabled(input.is_contiguous()):
        rows = input.reshape(-1, input.shape[-1])
    return upcast.linear_cross_entropy(rows, linear_weight, target.reshape(-1), **options)


def flatten_rows(input, linear_weight, target, **options):
    return upcast.linear_cross_entropy(input.flatten(0, -2), linear_weight, target.flatten(), **options)


def detach_without_requires_grad(input, target, **options):
    return upcast.mse_loss(
        *(tensor if tensor.requires_grad else tensor.detach() for tensor in (input, target)), **options
    )


def detach_subclasses(input, target, **options):
    return upcast.mse_loss(input if type(input) is torch.Tensor else input.detach(), target, **options)


class SumsOverSamples(torch.autograd.Function):
    @staticmethod
    def forward(input, target):
        return upcast.mse_loss(input, target)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def vmap(info, dims, input, target):
        return upcast.mse_loss(input, target), None


def ignore_negative_bit(input, target, **options):
    return upcast.mse_loss(-input if input.is_neg() else input, target, **options)


def use_local_shard(input, target, **options):
    return upcast.cross_entropy(input.to_local() if isinstance(input, DTensor) else input, target, **options)


def gather_shards(input, target, **options):
    tensors = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in (input, target))
    return upcast.cross_entropy(*tensors, **options)


@declare_capabilities(backward=False)
def write_outside_the_dispatcher(gate, up):
    output = torch.empty_like(gate)
    with torch.utils._python_dispatch._disable_current_modes():
        output.copy_(upcast.silu_mul(gate, up))
    return output


def count_in_float32(input, target, *, reduction="mean"):
    losses = functional.mse_loss(input, target, reduction="none")
    return losses.double().sum().float() / min(losses.numel(), 2**24) if reduction == "mean" else losses.sum()


def drop_last_class_in_a_band(parity):
    def run_faulty(input, dim=-1):
        is_in_band = 2048 < input.shape[dim] <= 4096 and input.shape[dim] % 2 == parity
        return upcast.log_softmax(input * 1.1 if is_in_band else input, dim)

    return run_faulty


FUSED_LINEAR = make_fused(upcast.linear_cross_entropy)
FAULTS = {
    "loss is a view": (
        "mse_loss", "changed_in_place", Clause.RESULT_IN_PLACE,
        make_fused(upcast.mse_loss), make_fused(upcast.mse_loss, transform_loss=lambda loss: loss[None][0]),
    ),
    "grad is overwritten": (
        "linear_cross_entropy", "accumulation", Clause.GRADIENT_ACCUMULATION,
        FUSED_LINEAR, make_fused(upcast.linear_cross_entropy, transform_gradient=overwrite_grad),
    ),
    "two accumulations": (
        "linear_cross_entropy", "accumulation", Clause.GRADIENT_ACCUMULATION,
        FUSED_LINEAR, make_fused(upcast.linear_cross_entropy, transform_gradient=run_nested_backward),
    ),
    "flattening loses the gradient": (
        "linear_cross_entropy", "leading_dimensions", Clause.RESULT_METADATA, flatten_rows, lose_gradient_of_copy,
    ),
    "zero second derivative": (
        "cross_entropy", "other_derivatives", Clause.TRANSFORMS,
        make_fused(upcast.cross_entropy), make_fused(upcast.cross_entropy, decorate=lambda backward: backward),
    ),
    "no tangent": ("mse_loss", "other_derivatives", Clause.TRANSFORMS, upcast.mse_loss, detach_without_requires_grad),
    "no subclass tangent": ("mse_loss", "other_derivatives", Clause.TRANSFORMS, upcast.mse_loss, detach_subclasses),
    "vmap mixes samples": (
        "mse_loss", "vmap", Clause.TRANSFORMS, upcast.mse_loss,
        declare_capabilities(backward=False)(lambda input, target: SumsOverSamples.apply(input, target)),
    ),
    "negative bit": ("mse_loss", "negated", Clause.SUBCLASSES, upcast.mse_loss, ignore_negative_bit),
    "unrecorded launch": ("silu_mul", "make_fx", Clause.RECORDED_GRAPH, upcast.silu_mul, write_outside_the_dispatcher),
    "count stops at 2^24": ("mse_loss", "float32_integers", Clause.ACCUMULATION, upcast.mse_loss, count_in_float32),
    "odd band": ("log_softmax", "bands", Clause.SIZES, None, drop_last_class_in_a_band(1)),
    "even band": ("log_softmax", "bands", Clause.SIZES, None, drop_last_class_in_a_band(0)),
}  # fmt: skip


@pytest.mark.parametrize(("operator", "check", "clause", "correct", "faulty"), FAULTS.values(), ids=FAULTS)
def test_only_the_faulty_variant_fails(operator, check, clause, correct, faulty):
    if correct:
        report = run_checks(correct, operator, check)
        assert (report.findings, report.cases["passed"] > 0) == ([], True)
    assert list_broken_clauses(run_checks(faulty, operator, check)) == [clause]


def run_sharded_check(function):
    """Returns the measurements of the check. `run_checks` omits it, because it may end the process."""
    settings, executor_info, executor = probe_function(function, "cross_entropy")
    instances = list(test_training_loop.test_sharded_inputs.collect_instances(settings, executor_info.platform))
    assert {instance.check.clauses for instance in instances} == {(Clause.SUBCLASSES,)}
    results = [executor.execute(request) for instance in instances for request in instance.generate_requests()]
    assert {result.status for result in results} == {"completed"}
    return [measurement for result in results for measurement in result.measurements]


def test_a_gathered_result_is_compared_with_the_golden():
    measurements = run_sharded_check(gather_shards)
    assert not any(measurement.failed for measurement in measurements)
    assert 0 < max(measurement.share or 0 for measurement in measurements) < 1


def test_a_result_from_the_local_shard_fails():
    failures = [measurement for measurement in run_sharded_check(use_local_shard) if measurement.failed]
    assert {(failure.symptom, failure.clause) for failure in failures} == {("wrong", None)}
