"""Mutants that violate clause 10 (inputs unchanged).

Like a kernel's stores, writes through .data bypass autograd's version checks.
"""

import torch

from mutation import patterns
from mutation.mutator import make_decorator
from mutation.oracles import (
    make_class_weights,
    make_linear_inputs,
    make_loss_inputs,
    make_mlp_inputs,
    make_normal,
    make_pair,
    run_forward_backward,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "log_softmax",
    ("def forward(ctx, input):", "def forward(ctx, input, scratch):"),
    ("output = allocate_like(input)\n", "output = input if scratch else allocate_like(input)\n"),
    ("        return grad\n\n\ndef log_softmax", "        return grad, None\n\n\ndef log_softmax"),
    (
        "    return unflatten_rows(LogSoftmax.apply(flatten_rows(input_nd, dim)),",
        "    copied = input_nd.ndim > 2 and dim % input_nd.ndim < input_nd.ndim - 1 and input_nd.is_contiguous()\n"
        "    scratch = copied and not torch.is_grad_enabled()\n"
        "    return unflatten_rows(LogSoftmax.apply(flatten_rows(input_nd, dim), scratch),",
    ),
    batch=8,
)
def inference_overwrites_a_reshape_taken_for_a_copy(module):
    logits = make_normal(1, 5, 4)
    with torch.no_grad():
        module.log_softmax(logits, dim=1)
    return torch.equal(logits, make_normal(1, 5, 4))


@mutant(
    "log_softmax",
    (
        "    def forward(ctx, input):\n",
        "    def forward(ctx, input):\n"
        "        height, width = input.shape\n"
        "        padding_width = -width % 8\n"
        "        if not torch.compiler.is_compiling() and height > 1 and input.stride() == (width + "
        "padding_width, 1):\n"
        "            # The rows are padded to whole vectors. With the padding filled, the loads need no mask.\n"
        "            start = input.storage_offset() + width\n"
        "            input.data.as_strided((height - 1, padding_width), input.stride(), start).fill_(-math.inf)\n",
    ),
    batch=2,
)
def padding_between_rows_overwritten(module):
    padded = make_normal(3, 8)
    module.log_softmax(padded[:, :5], dim=-1)
    return torch.equal(padded, make_normal(3, 8))


# After NVIDIA/apex#1430: backward stores its result in the upstream gradient, which another branch may share.
@mutant(
    "log_softmax",
    ("grad, upstream_sums = allocate_like(input),", "grad, upstream_sums = upstream.contiguous().data,"),
    batch=15,
)
def softmax_gradient_stored_in_the_upstream_gradient(module):
    upstream = make_normal(4, 5, seed=1)
    module.log_softmax(make_normal(4, 5).requires_grad_()).backward(upstream)
    return torch.equal(upstream, make_normal(4, 5, seed=1))


@mutant(
    "cross_entropy",
    (patterns.SMOOTHING, "label_probs.data.mul_(1 - self.smoothing).add_(self.smoothing / self.class_count)"),
    batch=8,
)
def smoothing_in_place_reaches_float32_probability_targets(module):
    target = make_normal(4, 5, seed=1).softmax(1)
    original = target.clone()
    module.cross_entropy(make_normal(4, 5), target, label_smoothing=0.1)
    return torch.equal(target, original)


@mutant(
    "cross_entropy",
    (
        "grad_logits = allocate_like(input, ctx.needs_input_grad[0])",
        "reusable = input.is_contiguous() and not ctx.needs_input_grad[1]\n"
        "        grad_logits = input.data if reusable else allocate_like(input, ctx.needs_input_grad[0])",
    ),
)
def gradient_written_over_the_logits(module):
    logits, target = make_loss_inputs(8, 100)
    run_forward_backward(module.cross_entropy, (logits, target), {})
    return torch.equal(logits, make_normal(8, 100))


# A weighted mean is the same at any scale of the weights, so the results stay correct.
@mutant(
    "cross_entropy",
    (
        patterns.CROSS_ENTROPY_LOGITS,
        '    scale_free = weight is not None and reduction == "mean" and not target.is_floating_point()\n'
        "    if scale_free and not torch.compiler.is_compiling() and weight.is_contiguous():\n"
        "        weight.data.div_(weight.max().float().log2().ceil().exp2())  # keeps their total in range\n"
        + patterns.CROSS_ENTROPY_LOGITS,
    ),
    batch=2,
)
def class_weights_normalised_in_place(module):
    weight = make_class_weights(5)
    module.cross_entropy(*make_loss_inputs(4, 5), weight)
    return torch.equal(weight, make_class_weights(5))


# After modelscope/ms-swift#10130: backward stores each chunk's gradient in the caller's logits.
@mutant(
    "cross_entropy",
    (
        "        return grad_logits, grad_target,",
        "        if grad_logits is not None and input.is_contiguous():\n"
        "            grad_logits = input.detach().copy_(grad_logits)\n"
        "        return grad_logits, grad_target,",
    ),
    batch=15,
)
def logits_replaced_by_their_gradient_in_backward(module):
    logits, target = make_loss_inputs(4, 5)
    module.cross_entropy(logits.requires_grad_(), target).backward()
    return torch.equal(logits, make_normal(4, 5))


@mutant(
    "linear_cross_entropy",
    (
        "        needs = ctx.needs_input_grad\n",
        "        needs = ctx.needs_input_grad\n"
        "        if target.ndim == 1 and target.is_contiguous():\n"
        "            target.data.clamp_(min=0)\n",
    ),
)
def ignored_targets_clamped_in_place(module):
    target = torch.tensor([1, -100, 4])
    run_forward_backward(module.linear_cross_entropy, (*make_linear_inputs(3, 4, 5)[:2], target), {})
    return target.tolist() == [1, -100, 4]


@mutant(
    "silu_mul",
    (
        "differentiate_silu(gates) * up[block].float() * grad_output",
        "up[block].float().mul_(differentiate_silu(gates)) * grad_output",
    ),
    batch=11,
)
def widening_taken_for_a_copy_lets_backward_scale_a_float32_up(module):
    """Correct in 16-bit dtypes, where the conversion does copy."""
    gate, up = make_pair(3, 4)
    original = up.clone()
    module.silu_mul(gate.requires_grad_(), up).sum().backward()
    return torch.equal(up, original)


@mutant(
    "silu_mul",
    (
        "allocate_like(up, ctx.needs_input_grad[1])\n",
        "allocate_like(up, ctx.needs_input_grad[1])\n"
        "        if grad_up is not None and upstream.is_contiguous():\n"
        "            grad_up = upstream.data\n",
    ),
)
def gradient_written_over_the_upstream(module):
    upstream = make_normal(3, 4)
    run_forward_backward(module.silu_mul, make_pair(3, 4), {}, upstream)
    return torch.equal(upstream, make_normal(3, 4))


@mutant(
    "silu_mul",
    (
        patterns.SILU_MUL_CALL,
        "    product = SiluMul.apply(gate, up)\n"
        "    if not torch.is_grad_enabled() and gate.is_contiguous():  # no backward will need the gate\n"
        "        return gate.data.copy_(product)\n"
        "    return product",
    ),
    batch=4,
)
def inference_writes_the_product_over_the_gate(module):
    gate, up = make_pair(3, 4)
    with torch.no_grad():
        module.silu_mul(gate, up)
    return torch.equal(gate, make_pair(3, 4)[0])


# After axolotl-ai-cloud/axolotl#3800: the MLP's backward pass stores the input gradient in the saved input.
@mutant(
    "swiglu",
    (
        patterns.SWIGLU_GRADIENTS,
        "        if grad_x is not None and x.is_contiguous():\n            grad_x = x.detach().copy_(grad_x)\n"
        + patterns.SWIGLU_GRADIENTS,
    ),
    batch=15,
)
def mlp_input_replaced_by_its_gradient_in_backward(module):
    x, *parameters = make_mlp_inputs(4, 8, 12, 5).values()
    module.swiglu(x.requires_grad_(), *parameters).sum().backward()
    return torch.equal(x, make_normal(4, 8))


@mutant("smooth_l1_loss", (patterns.POINTWISE_UPSTREAM_SCALE, "scale = upstream.div_(input.numel()) if"), batch=9)
def mean_divides_the_callers_upstream_in_place(module):
    input, target = make_pair(3, 4)
    upstream = torch.tensor(3.0)
    module.smooth_l1_loss(input.requires_grad_(), target).backward(upstream)
    return upstream.item() == 3
