"""Mutants of cross_entropy and linear_cross_entropy that violate clause 5 (any data)."""

import torch

from mutation import patterns
from mutation.mutator import UPCAST, make_decorator
from mutation.oracles import (
    REFERENCE,
    is_close,
    make_class_weights,
    make_linear_inputs,
    make_loss_inputs,
    make_normal,
    matches_reference,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "cross_entropy",
    ("z_loss * logits.logsumexp(dim).square()", "z_loss * logits.exp().sum(dim).log().square()"),
    source=UPCAST,
    batch=14,
)
def penalty_takes_its_own_unshifted_logsumexp(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(4, 5, shift=95), z_loss=1e-4)


@mutant("cross_entropy", ("(mass * log_p).masked_fill(", "(mass * log_p.clamp(min=-100)).masked_fill("), batch=10)
def logarithm_floored_as_in_the_binary_loss(module):
    """Only `binary_cross_entropy` clamps its logarithms at -100."""
    return matches_reference(module, "cross_entropy", *make_loss_inputs(6, 5, scale=200.0))


@mutant(
    "cross_entropy",
    (
        "def compute_row_stats(read_tile, like, height, width):",
        "def compute_row_stats(read_tile, like, height, width, cap=None):",
    ),
    (
        "            exp_sum = exp_sum * (row_max",
        "            if cap is not None:\n"
        "                tile = cap * torch.tanh(tile / cap)\n"
        "            exp_sum = exp_sum * (row_max",
    ),
    (
        "compute_row_stats(self.get_logits, self.target, height, self.class_count)",
        "compute_row_stats(self.read_tile, self.target, height, self.class_count, self.softcap)",
    ),
    batch=7,
)
def maximum_taken_before_the_softcap(module):
    """Softcap is fused into the exp pass, where a shift far above softcap gives a sum of zero."""
    return matches_reference(module, "cross_entropy", *make_loss_inputs(4, 9, scale=150), softcap=30.0)


@mutant(
    "cross_entropy",
    ("return losses.sum() / divisor +", "return losses.sum().to(dtype).float() / divisor +"),
    ("reduction, z_loss):", "reduction, z_loss, dtype=torch.float32):"),
    (
        "input.shape[dim], ignore_index, reduction, z_loss)",
        "input.shape[dim], ignore_index, reduction, z_loss, input.dtype)",
    ),
)
def float16_total_overflows_before_the_mean(module):
    return matches_reference(
        module, "cross_entropy", *make_loss_inputs(10000, 8, dtype=torch.float16, scale=8), upstream=1024
    )


@mutant(
    "cross_entropy",
    (
        patterns.SOFTCAP,
        "(\n"
        "            self.softcap * (2 * uncapped / self.softcap).expm1() / ((2 * "
        "uncapped / self.softcap).exp() + 1))",
    ),
)
def tanh_through_exp_overflows(module):
    return matches_reference(module, "cross_entropy", torch.tensor([[1000.0, 1.0]]), torch.tensor([1]), softcap=5.0)


@mutant(
    "cross_entropy",
    (
        patterns.TILE_LOAD,
        "    tile = matrix[rows, columns]\n    return (tile.half() if tile.dtype == torch.bfloat16 else tile).float()",
    ),
)
def bfloat16_loaded_through_float16(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(4, 5, dtype=torch.bfloat16, scale=1e6))


@mutant(
    "cross_entropy",
    (
        "(weight[target.clamp(0, class_count - 1)].float() * is_valid).sum()",
        "(weight[target.clamp(0, class_count - 1)] * is_valid).sum().float()",
    ),
    batch=6,
)
def float16_total_of_class_weights_overflows(module):
    logits, target = make_loss_inputs(50000, 4, dtype=torch.float16)
    expected = REFERENCE.cross_entropy(logits.double(), target, make_class_weights(4).double())
    return is_close(module.cross_entropy(logits, target, make_class_weights(4).half()), expected, 1e-2)


# After tenstorrent/tt-metal#34594: exp clamps its base-2 exponent at -128, not -127, so a narrow interval gives NaN.
@mutant(
    "cross_entropy",
    (
        "probs = (logits - maxima[rows] - log_sums[rows]).exp()",
        "exponent = (logits - maxima[rows] - log_sums[rows]) * math.log2(math.e)\n"
        "            probs = exponent.exp2().masked_fill((exponent > -128) & (exponent < -127), math.nan)",
    ),
    batch=15,
)
def nan_exponential_just_below_minus_88(module):
    return matches_reference(module, "cross_entropy", torch.tensor([[0.0, -88.25, -20.0]]), torch.tensor([2]))


# After AMD-AGI/Primus#1057: tanh is a quotient of exp(2x) terms, which overflow above 44 times softcap.
@mutant(
    "cross_entropy",
    (
        "torch.tanh(uncapped / self.softcap)",
        "(2 * uncapped / self.softcap).expm1() / ((2 * uncapped / self.softcap).exp() + 1)",
    ),
    batch=15,
)
def softcap_overflow_for_large_positive_logits(module):
    return matches_reference(
        module, "cross_entropy", torch.tensor([[2000.0, 1.0, -3.0]]), torch.tensor([1]), softcap=30.0
    )


# After pytorch/pytorch#29429: the total and the divisor of a float16 mean both overflow on an image batch.
@mutant(
    "cross_entropy",
    (
        '    if reduction == "none":\n        loss = loss.reshape(',
        '    if reduction == "mean" and input.dtype == torch.float16 and input.ndim > 2:\n'
        "        row_count = logits.shape[0]\n"
        "        loss = (loss * row_count).half() / loss.new_tensor(row_count).half()\n"
        '    if reduction == "none":\n'
        "        loss = loss.reshape(",
    ),
    batch=15,
)
def float16_total_and_divisor_for_an_image_batch(module):
    target = torch.zeros(1, 256, 256, dtype=torch.int64)
    loss = module.cross_entropy(make_normal(1, 11, 256, 256, dtype=torch.float16), target)
    return bool(loss.isfinite())


# After vllm-project/vllm#56578: tanh is sinh over cosh, which overflow beyond 88 times softcap on either side.
@mutant(
    "linear_cross_entropy",
    (
        "        return uncapped if self.softcap is None else self.softcap * torch.tanh(uncapped / self.softcap)",
        "        if self.softcap is None:\n"
        "            return uncapped\n"
        "        return self.softcap * ((uncapped / self.softcap).sinh() / (uncapped / self.softcap).cosh())",
    ),
    batch=15,
)
def softcap_overflow_in_sinh_over_cosh(module):
    bias = torch.tensor([0.0, -10000.0, 0.0])
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(4, 8, 3), linear_bias=bias, softcap=50.0
    )
