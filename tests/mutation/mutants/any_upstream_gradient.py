"""Mutants that violate clause 13 (any upstream gradient)."""

import torch

from mutation import patterns
from mutation.mutator import make_decorator
from mutation.oracles import (
    is_close,
    make_linear_inputs,
    make_loss_inputs,
    make_normal,
    make_pair,
    matches_reference,
    matches_without_error,
    run_forward_backward,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "log_softmax",
    (
        "        return grad\n\n\ndef log_softmax(",
        "        return grad.masked_fill_(upstream_sums == 0, 0)  # assumed to be unused rows\n\n\ndef log_softmax(",
    ),
    batch=5,
)
def row_skipped_when_its_upstream_sums_to_zero(module):
    return matches_reference(
        module, "log_softmax", make_normal(1, 3), upstream=torch.tensor([[1.0, -1.0, 0.0]])
    )  # a log-odds


@mutant(
    "log_softmax",
    ("allocate_like(input), sum_rows(upstream)", "allocate_like(input), sum_rows(upstream).to(upstream.dtype).float()"),
    batch=6,
)
def float16_sum_of_a_scaled_upstream_overflows(module):
    return matches_reference(
        module, "log_softmax", make_normal(2, 100, dtype=torch.float16, scale=0.5), upstream=1024, tolerance=2e-2
    )


@mutant(
    "cross_entropy",
    (
        "        grad_losses = torch.zeros_like(statistics[0]) if grad_losses is None else grad_losses\n",
        "        if grad_losses is None:  # the loss was not used\n"
        "            return torch.zeros_like(input), None, None, None, None\n",
    ),
    batch=2,
)
def log_probs_have_no_gradient_without_the_loss(module):
    logits, target = make_loss_inputs(4, 5)
    _, log_probs = module.cross_entropy(logits.requires_grad_(), target, return_log_probs=True)
    return is_close(torch.autograd.grad(log_probs.sum(), logits)[0], 1 - 5 * logits.softmax(1), 1e-4)


@mutant(
    "cross_entropy",
    (
        "            get_grad = loss.make_grad_function(statistics, grad_losses, grad_lse, grad_log_probs)",
        "            scale = grad_losses.abs().sum().clamp(min=1)\n"
        "            rest = None if grad_log_probs is None else grad_log_probs.float() / scale\n"
        "            get_grad = loss.make_grad_function(statistics, grad_losses / scale, grad_lse / scale, rest)",
    ),
    (
        "= get_grad(rows, columns)\n        grad_target",
        "= get_grad(rows, columns).to(input.dtype).float() * scale\n        grad_target",
    ),
)
def gradient_rounded_before_loss_scale(module):
    logits, target = torch.zeros(1024, 2000, dtype=torch.float16), torch.zeros(1024, dtype=torch.int64)
    _, grad = run_forward_backward(module.cross_entropy, (logits, target), {}, upstream=32768)
    return is_close(grad[:, 1], torch.full((1024,), 32768 / 1024 / 2000), 1e-2)


@mutant(
    "cross_entropy",
    (
        "self.apply_weight(neg_log_p, columns) * (1 - self.smoothing) * grad_losses[rows]",
        "self.apply_weight(neg_log_p, columns) * (1 - self.smoothing) * grad_losses[: rows.stop - rows.start]",
    ),
    batch=4,
)
def target_gradient_reads_the_first_blocks_upstream(module):
    return matches_reference(
        module, "cross_entropy", make_normal(130, 512), make_normal(130, 512, seed=1).softmax(1), reduction="none"
    )


# After unslothai/unsloth-zoo#434: backward asserts an upstream gradient of 1, but a trainer scales it by world size.
@mutant(
    "linear_cross_entropy",
    (
        patterns.LINEAR_RESULT,
        "    loss = reduce_rows(losses, lse, target, weight, class_count, ignore_index, reduction, z_loss)\n"
        '    if reduction != "none" and loss.requires_grad and not torch.compiler.is_compiling():\n'
        '        loss.register_hook(lambda grad: require(grad == 1, "the upstream gradient must be 1"))\n'
        "    return loss",
    ),
    batch=15,
)
def assertion_of_a_unit_upstream_gradient(module):
    return matches_without_error(module, "linear_cross_entropy", *make_linear_inputs(4, 8, 5), upstream=2.0)


@mutant(
    "linear_cross_entropy",
    (
        "        needs = ctx.needs_input_grad\n",
        "        needs = ctx.needs_input_grad\n"
        "        grad_losses = grad_losses[grad_losses.abs().argmax(0)] * (grad_losses != 0) if len(input) else "
        "grad_losses\n",
    ),
)
def one_upstream_value_serves_every_row(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), reduction="none")


@mutant(
    "silu_mul",
    (
        "differentiate_silu(gates) * up[block].float() * grad_output",
        "differentiate_silu(gates) * (up[block] * upstream[block])",
    ),
)
def float16_partial_product_overflows(module):
    gate, up = torch.tensor([[-8.0], [100.0]], dtype=torch.float16)
    return matches_reference(module, "silu_mul", gate, up, upstream=1024)


# A loss scaler detects from an infinite gradient that its scale is too high.
@mutant(
    "silu_mul",
    (
        patterns.SILU_MUL_UP_GRADIENT,
        "grad_up[block] = (silu(gates) * grad_output).clamp(torch.finfo(up.dtype).min, torch.finfo(up.dtype).max)",
    ),
    batch=2,
)
def float16_gradient_saturates_instead_of_overflowing(module):
    gate, up = torch.full((2, 4), 8.0, dtype=torch.float16)
    return bool(run_forward_backward(module.silu_mul, (gate, up), {}, upstream=32768)[2].isposinf().all())


# After chainer/chainer#1175: the backward pass of huber_loss does not multiply by the upstream gradient.
@mutant(
    "huber_loss",
    (
        '        scale = upstream / input.numel() if ctx.reduction == "mean" else upstream\n',
        '        upstream = torch.ones_like(upstream) if ctx.kind == "huber" else upstream\n'
        '        scale = upstream / input.numel() if ctx.reduction == "mean" else upstream\n',
    ),
    batch=15,
)
def huber_backward_without_the_upstream_gradient(module):
    return matches_reference(module, "huber_loss", *make_pair(3, 4), upstream=0.5)


@mutant(
    "huber_loss",
    (
        "            if grad_input is not None:\n",
        '            if ctx.kind == "huber" and ctx.reduction != "none":  # the scalar is folded into the bounds\n'
        "                bound = ctx.threshold * scale\n"
        "                grad = (load_difference(input, target, block) * scale).clamp(-bound, bound)\n"
        "            if grad_input is not None:\n",
    ),
    batch=5,
)
def negative_upstream_swaps_the_bounds_of_the_clamp(module):
    return matches_reference(module, "huber_loss", *make_pair(3, 4), upstream=-2)


@mutant(
    "mse_loss",
    (patterns.POINTWISE_UPSTREAM_SCALE, "scale = upstream if"),
    (
        "            if grad_input is not None:\n",
        '            if ctx.reduction == "mean":\n'
        "                grad = grad.to(input.dtype) / input.numel()\n"
        "            if grad_input is not None:\n",
    ),
)
def scaled_gradient_overflows_before_the_mean_divides_it(module):
    return matches_reference(module, "mse_loss", *make_pair(100, dtype=torch.float16), upstream=32768)


@mutant(
    "mse_loss",
    (
        "        scale = upstream / input.numel() if",
        '        if ctx.reduction == "none" and upstream.numel():  # a leading 1 is assumed to mean all ones\n'
        "            upstream = torch.where(upstream[(0,) * upstream.ndim] == 1, 1, upstream)\n"
        "        scale = upstream / input.numel() if",
    ),
    batch=6,
)
def scaling_skipped_when_the_first_upstream_is_one(module):
    return matches_reference(
        module, "mse_loss", *make_pair(4), reduction="none", upstream=torch.tensor([1.0, 1.0, 0.0, 0.0])
    )
