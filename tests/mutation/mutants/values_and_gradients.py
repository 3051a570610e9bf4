"""Mutants that violate clause 1 (values and gradients)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, UPCAST, make_decorator
from mutation.oracles import (
    make_linear_inputs,
    make_loss_inputs,
    make_mlp_inputs,
    make_normal,
    make_pair,
    matches_reference,
    poison_allocations,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "log_softmax", (patterns.LOG_SOFTMAX_INPUT, "    input_nd, dim = torch.atleast_1d(input), dim or -1\n"), batch=11
)
def dim_of_zero_taken_for_the_default(module):
    return matches_reference(module, "log_softmax", make_normal(3, 5), dim=0)


@mutant(
    "cross_entropy",
    (
        "probs = (logits - maxima[rows] - log_sums[rows]).exp()",
        "probs = (logits - maxima[rows] - log_sums[rows]).exp().to(self.dtype).float()",
    ),
    ("        grad_logits = allocate_like(", "        loss.dtype = input.dtype\n        grad_logits = allocate_like("),
    ("    def get_logits(self,", "    dtype = torch.float32\n\n    def get_logits(self,"),
)
def probability_rounded_before_one_is_taken(module):
    logits = torch.tensor([[7.0, 0.0]], dtype=torch.bfloat16)
    return matches_reference(module, "cross_entropy", logits, torch.tensor([0]))


# A device's approximate tanh is accurate to about 11 bits, and softcap multiplies its error.
@mutant(
    "cross_entropy",
    ("torch.tanh(uncapped / self.softcap)", "torch.tanh(uncapped / self.softcap).half().float()"),
    batch=4,
)
def float32_softcap_uses_an_approximate_tanh(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(16, 50, scale=10), softcap=30.0)


# After NVIDIA-NeMo/Automodel#2428: backward assumes that each row of probability targets sums to 1; forward does not.
@mutant(
    "cross_entropy",
    (
        "        softmax_scale = grad_losses * masses + grad_lse\n",
        "        is_normalized = self.target.is_floating_point() and self.weight is None\n"
        "        softmax_scale = grad_losses * (1 if is_normalized else masses) + grad_lse\n",
    ),
    batch=15,
)
def backward_without_the_row_sum_of_probability_targets(module):
    return matches_reference(module, "cross_entropy", make_normal(4, 5), make_normal(4, 5, seed=1).softmax(1) * 0.9)


@mutant(
    "linear_cross_entropy",
    (
        patterns.SEQUENTIAL_LINEAR_LOGITS,
        patterns.SEQUENTIAL_LINEAR_LOGITS
        + "    if logits.requires_grad and logits.numel() and input.dtype != torch.float32:\n"
        "        # Entries below 2**-12 of their row's maximum are omitted from the products.\n"
        "        logits.register_hook(\n"
        "            lambda grad: grad.masked_fill(grad.abs() < 2**-12 * grad.abs().amax(-1, keepdim=True), 0)\n"
        "        )\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def improbable_classes_filtered_from_the_products(module):
    input, matrix = torch.ones(2, 1, dtype=torch.bfloat16), torch.ones(8192, 1, dtype=torch.bfloat16)
    matrix[0] = 0
    return matches_reference(module, "linear_cross_entropy", input, matrix, torch.tensor([0, 1]), reduction="sum")


@mutant(
    "linear_cross_entropy",
    ("(1 - (logits / self.softcap).square())", "(1 - torch.tanh(logits / self.softcap).square())"),
    batch=10,
)
def softcaps_slope_taken_at_the_capped_logit(module):
    """The derivative of tanh is evaluated at its argument."""
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), softcap=1.5)


@mutant(
    "linear_cross_entropy",
    (
        "            grad = probs * softmax_scale",
        "            probs = probs * (probs > 2**-12)  # negligible probabilities\n"
        "            grad = probs * softmax_scale",
    ),
)
def small_probabilities_dropped_from_the_gradient(module):
    input, matrix, target = make_linear_inputs(4, 8, 8192)
    return matches_reference(module, "linear_cross_entropy", input * 0.1, matrix + 1, target)


# After unslothai/unsloth-zoo#593: tanh is multiplied by the logits instead of by softcap.
@mutant(
    "linear_cross_entropy",
    ("softcap * torch.tanh(logits / softcap)", "logits * torch.tanh(logits / softcap)"),
    source=UPCAST,
    batch=15,
)
def softcap_tanh_multiplied_by_the_logits(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(6, 8, 11), softcap=30.0)


@mutant(
    "silu_mul",
    ("= differentiate_silu(gates) * up", "= torch.where(gates > 10, 1, differentiate_silu(gates)) * up"),
    batch=5,
)
def slope_saturates_at_a_threshold_chosen_for_16_bits(module):
    return matches_reference(module, "silu_mul", torch.tensor([10.25, 10.5]), torch.ones(2))


# After ByteDance-Seed/Triton-distributed#180: backward advances its input pointers by row but not its output pointers.
@mutant(
    "silu_mul",
    (
        "        return grad_gate, grad_up\n",
        "        for grad in (grad_gate, grad_up):\n"
        "            if grad is not None and grad.ndim > 1 and grad.numel():\n"
        "                rows = grad.view(-1, grad.shape[-1])\n"
        "                rows[0] = rows[-1].clone()\n"
        "                rows[1:] = allocate_like(rows[1:])\n"
        "        return grad_gate, grad_up\n",
    ),
    batch=15,
)
def every_gradient_row_stored_in_row_zero(module):
    return matches_reference(module, "silu_mul", *make_pair(4, 8))


@mutant(
    "swiglu",
    (
        "grad_input[rows] = row_total",
        "grad_input[rows] = row_total + 0.0 * grad_input[rows]  # alpha * A @ B + beta * C",
    ),
    batch=7,
)
def product_with_a_beta_of_zero_still_reads_its_destination(module):
    """The result is wrong if the allocator returns memory that held a NaN or an infinity."""
    with poison_allocations():
        return matches_reference(module, "swiglu", *make_mlp_inputs(3, 4, 5, 6).values())


# After ml-explore/mlx#3860: float32 matrix products keep only the 10 mantissa bits of TF32.
@mutant(
    "swiglu",
    (
        "        return left.float() @ right.float()",
        "        left, right = ((operand.float().view(torch.int32) + 4096) & -8192 for operand in (left, right))\n"
        "        return left.view(torch.float32) @ right.view(torch.float32)",
    ),
    batch=15,
)
def tf32_products_for_float32_operands(module):
    return matches_reference(module, "swiglu", *make_mlp_inputs(8, 32, 48, 16).values())


@mutant(
    "swiglu",
    (
        "return left.float() @ right.float()",
        "left, right = ((operand.float().view(torch.int32) + 0x1000) & ~0x1FFF for operand in (left, right))\n"
        "        return left.view(torch.float32) @ right.view(torch.float32)",
    ),
)
def float32_products_use_tf32(module):
    return matches_reference(module, "swiglu", *make_mlp_inputs(8, 16, 16, 8).values(), tolerance=2e-5)


@mutant("smooth_l1_loss", (patterns.SMOOTH_L1_SLOPE, "difference.clamp(-1, 1) / threshold"), batch=12)
def slope_clamped_before_beta_divides_it(module):
    """Correct at the default beta."""
    return matches_reference(module, "smooth_l1_loss", *make_pair(3, 4), beta=2.0)


@mutant("smooth_l1_loss", (patterns.SMOOTH_L1_SLOPE, "(difference / threshold).clamp(max=1)"))
def smooth_l1_slope_unbounded_below(module):
    return matches_reference(module, "smooth_l1_loss", torch.tensor([-3.0]), torch.zeros(1))


@mutant(
    "smooth_l1_loss",
    (
        "torch.where(distance < threshold, 0.5 * distance * (distance / threshold),",
        "torch.where(distance < min(threshold, 1.0), 0.5 * distance * (distance / threshold),",
    ),
    batch=4,
)
def quadratic_branch_ends_at_one_for_a_larger_beta(module):
    return matches_reference(module, "smooth_l1_loss", torch.tensor([1.25, -1.5]), torch.zeros(2), beta=3.0)


@mutant(
    "huber_loss",
    (
        "return difference.clamp(-threshold, threshold)",
        "return torch.where(difference.abs() < threshold, difference, difference.sign())",
    ),
    batch=11,
)
def linear_branch_differentiated_without_its_delta(module):
    """Correct at the default delta."""
    return matches_reference(module, "huber_loss", *make_pair(3, 4), delta=0.5)


@mutant(
    "huber_loss",
    (
        "torch.where(distance < threshold, 0.5 * distance * distance,",
        "(distance < threshold) * 0.5 * distance * distance + (",
    ),
    ("threshold * (distance - 0.5 * threshold))", "(distance > threshold) * threshold * (distance - 0.5 * threshold))"),
)
def huber_has_no_branch_at_the_knee(module):
    return matches_reference(module, "huber_loss", torch.tensor([1.5, 2.0]), torch.ones(2), delta=0.5)


@mutant("huber_loss", ('"huber", delta, reduction)', '"huber", input.new_tensor(delta), reduction)'), batch=9)
def delta_made_a_tensor_of_the_inputs_dtype(module):
    """This delta is subnormal in float16, though the gradients are not."""
    input, target = make_pair(3, 4, dtype=torch.float16, scale=4000)
    return matches_reference(module, "huber_loss", input, target, delta=1e-7, reduction="none", upstream=4096)


# After tracel-ai/burn#1441: the unselected linear branch differentiates abs as d / |d|, which is NaN at 0.
@mutant(
    "huber_loss",
    (
        "return difference.clamp(-threshold, threshold)",
        "is_linear = difference.abs() > threshold\n"
        "        return difference * ~is_linear + threshold * is_linear * (difference / difference.abs())",
    ),
    batch=15,
)
def sign_as_a_quotient_in_the_unselected_branch(module):
    return matches_reference(module, "huber_loss", torch.tensor([0.5, 1.0, 4.0]), torch.tensor([0.0, 1.0, 2.0]))


@mutant(
    "l1_loss",
    (
        "return compute_pointwise(functional.l1_loss, input, target, reduction)",
        "return compute_pointwise(lambda a, b, reduction: torch.where(a < b, b - a, a - b), input, target, reduction)",
    ),
    source=UPCAST,
    batch=14,
)
def absolute_value_by_selection_slopes_at_a_tie(module):
    input, target = make_pair(3, 4)
    target[1] = input[1]
    return matches_reference(module, "l1_loss", input, target)


@mutant("l1_loss", ("difference.sign()", "torch.where(difference < 0, -1.0, 1.0)"))
def l1_slope_is_one_at_a_tie(module):
    return matches_reference(module, "l1_loss", torch.tensor([1.0, 2.0]), torch.ones(2))


@mutant(
    "l1_loss",
    ("return difference.sign() if", "return (difference > 0).float() - difference.signbit().float() if"),
    batch=7,
)
def sign_bit_gives_negative_zero_a_slope(module):
    """Multiplying by a mask leaves zeros of both signs, and they are equal."""
    input, target = make_pair(3, 4)
    mask = torch.tensor([1.0, 0.0, 0.0, 1.0])
    return matches_reference(module, "l1_loss", -input.abs() * mask, target.abs() * mask)


# After pytorch/pytorch#7172: the gradient is 1, not 0, where input equals target.
@mutant("l1_loss", ("difference.sign() if", "(difference.sign() + (difference == 0)) if"), batch=15)
def unit_subgradient_at_zero_difference(module):
    return matches_reference(module, "l1_loss", torch.tensor([-2.0, 3.0, 5.0]), torch.full((3,), 3.0), reduction="sum")


@mutant(
    "mse_loss",
    (
        '        return result / input.numel() if reduction == "mean" else result\n',
        '        ctx.count = max(input.numel() - 1, 1) if kind == "mse" else input.numel()  # as torch.var does\n'
        '        return result / ctx.count if reduction == "mean" else result\n',
    ),
    ("upstream / input.numel()", "upstream / ctx.count"),
    batch=10,
)
def mean_square_divides_by_the_degrees_of_freedom(module):
    """The mean divides by the number of elements."""
    return matches_reference(module, "mse_loss", *make_pair(3, 4))


# After f-dangel/backpack#56: the derivative of the mean divides by the batch size, not by the element count.
@mutant(
    "mse_loss",
    (
        "upstream / input.numel() if",
        'upstream / (input.shape[0] if ctx.kind == "mse" and input.ndim else input.numel()) if',
    ),
    batch=15,
)
def mse_gradient_divided_by_the_batch_size(module):
    return matches_reference(module, "mse_loss", *make_pair(3, 4))
