"""Mutants that violate clause 18 (NaN reaches the result)."""

import math

import torch

from mutation import patterns
from mutation.mutator import UPCAST, make_decorator
from mutation.oracles import make_loss_inputs, make_normal, make_pair

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "cross_entropy",
    (
        "losses = torch.where(is_valid, losses, 0)",
        "losses = torch.where(is_valid, losses, math.nan)  # marks a row to skip",
    ),
    ("return losses + penalties", "return torch.where(is_valid, losses, 0) + penalties"),
    ("return losses.sum() + penalties.sum()", "return losses.nansum() + penalties.sum()"),
    ("return losses.sum() / divisor", "return losses.nansum() / divisor"),
    batch=7,
)
def reduction_that_skips_ignored_rows_skips_nan_too(module):
    """A sum that skips NaN replaces a masked sum."""
    logits, target = make_loss_inputs(4, 5)
    logits[2, 1] = math.nan
    return bool(module.cross_entropy(logits, target).isnan())


@mutant(
    "cross_entropy",
    (
        patterns.SOFTCAP,
        "(\n            self.softcap * torch.tanh((uncapped / self.softcap).fmin(uncapped.new_full((), 20))))",
    ),
)
def softcap_clamp_swallows_nan(module):
    return bool(module.cross_entropy(torch.tensor([[1.0, math.nan]]), torch.tensor([0]), softcap=30.0).isnan())


@mutant("cross_entropy", ("masked = (mass == 0) & log_p.isneginf()", "masked = ~(mass > 0) & ~log_p.isnan()"), batch=2)
def nan_probability_taken_for_zero(module):
    return bool(module.cross_entropy(make_normal(1, 3), torch.tensor([[0.5, math.nan, 0.5]])).isnan())


@mutant(
    "silu_mul",
    (
        "            product[block] = silu(gate[block].float()) * up[block].float()\n",
        "            activated = silu(gate[block].float())\n"
        "            product[block] = activated * torch.where(activated == 0, 0, up[block].float())  # "
        "a masked load\n",
    ),
    batch=8,
)
def up_not_loaded_behind_a_closed_gate_hides_its_nan(module):
    gate, up = torch.tensor([1.0, 0.0, -200.0]), torch.tensor([1.0, math.nan, math.nan])
    return module.silu_mul(gate, up).isnan().tolist() == [False, True, True]


# A device's min and max return the operand that is not NaN.
@mutant(
    "smooth_l1_loss",
    (
        "    distance = difference.abs()\n",
        "    distance = torch.fmax(difference, -difference).fmax(difference.new_zeros(()))\n",
    ),
)
def maximum_swallows_nan_difference(module):
    return bool(module.smooth_l1_loss(torch.tensor([1.0, math.nan]), torch.zeros(2)).isnan())


@mutant(
    "huber_loss",
    (
        patterns.POINTWISE_ACCUMULATION,
        "lanes = torch.arange(-(-values.numel() // 32) * 32, device=values.device)\n"
        "                loaded = values.reshape(-1)[lanes.clamp(max=values.numel() - 1)]\n"
        "                result = result + (loaded * (lanes < values.numel())).sum()",
    ),
    batch=11,
)
def clamped_lanes_masked_by_multiplying_with_zero(module):
    """Lanes past the end repeat the last element, and zero times infinity is NaN."""
    input, target = make_pair(3, 4)
    input[-1, -1] = math.inf
    return bool(module.huber_loss(input, target).isposinf())


@mutant(
    "huber_loss",
    (
        'losses = losses.mean() if reduction == "mean" else losses.sum()',
        'losses = losses.nanmean() if reduction == "mean" else losses.sum()',
    ),
    source=UPCAST,
    batch=14,
)
def mean_guarded_against_nan_hides_a_diverged_input(module):
    input, target = make_pair(3, 4)
    input[1, 2] = math.nan
    return bool(module.huber_loss(input, target).isnan())


@mutant(
    "huber_loss",
    (
        patterns.HUBER_VALUE,
        "torch.where(distance <= threshold, 0.5 * distance * distance, 0) + torch.where(\n"
        "            distance > threshold, threshold * (distance - 0.5 * threshold), 0)",
    ),
    batch=4,
)
def nan_takes_neither_branch(module):
    return bool(module.huber_loss(torch.zeros(2), torch.tensor([1.0, math.nan])).isnan())


@mutant(
    "l1_loss",
    (
        patterns.POINTWISE_DIFFERENCE,
        "    missing = target[block].isnan()  # no label\n"
        "    return (input[block].float() - target[block].float()).masked_fill(missing, 0)",
    ),
    batch=10,
)
def nan_target_taken_for_a_missing_label(module):
    """Every element of the target contributes to the loss."""
    input, target = make_pair(3, 4)
    target[1, 2] = math.nan
    return bool(module.l1_loss(input, target).isnan())


@mutant(
    "l1_loss",
    (
        "        for block in split_elements(input.shape):\n            values =",
        "        compensation = 0.0\n        for block in split_elements(input.shape):\n            values =",
    ),
    (
        "                result = result + values.sum()",
        "                term = values.sum() - compensation  # Kahan's summation\n"
        "                total = result + term\n"
        "                compensation, result = (total - result) - term, total",
    ),
    batch=6,
)
def compensated_sum_turns_infinity_into_nan(module):
    input, target = make_pair(70000)
    input[0] = math.inf
    return bool(module.l1_loss(input, target).isposinf())


# A block whose partial sum is 0 skips the atomic add.
@mutant(
    "l1_loss",
    (
        "                result = result + values.sum()",
        "                partial = values.sum()\n"
        "                single = input.numel() <= TILE_ELEMENTS\n"
        "                result = partial if single else torch.where(partial > 0, result + partial, result)",
    ),
    batch=5,
)
def nan_partial_sum_never_added(module):
    input, target = make_pair(70000)
    input[-1] = math.nan
    return bool(module.l1_loss(input, target).isnan())


@mutant(
    "mse_loss", ("result[block] = values", "result[block] = values.clamp(max=torch.finfo(input.dtype).max)"), batch=12
)
def unreduced_loss_clamped_to_the_largest_finite_value(module):
    input, target = make_pair(3, 4)
    input[1, 2] = math.inf
    return bool(module.mse_loss(input, target, reduction="none")[1, 2].isinf())
