"""Mutants that violate clause 17 (masked classes)."""

import math

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, make_decorator
from mutation.oracles import make_linear_inputs, make_normal, matches_reference

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "log_softmax",
    (
        "grad[rows, columns] = load_tile(upstream, rows, columns) - softmax * upstream_sums[rows]",
        "tile = load_tile(upstream, rows, columns) - softmax * upstream_sums[rows]\n"
        "                grad[rows, columns] = tile.masked_fill(load_tile(input, rows, columns).isneginf(), 0)",
    ),
    batch=11,
)
def masked_logits_taken_for_padding_lanes_in_backward(module):
    """Padding is loaded as -inf and then recognised by that value."""
    logits = make_normal(3, 5)
    logits[:, 1] = -math.inf
    return matches_reference(module, "log_softmax", logits)


@mutant(
    "log_softmax",
    (
        "        lse = row_max + torch.log2(sum_sequentially(exp(logits - row_max[..., None]).movedim(-1, 0))) * "
        "LN_2\n",
        "        partial_sums = []\n"
        "        for tile in logits.split(512, -1):\n"
        "            tile_max = tile.amax(-1) if tile.shape[-1] else row_max\n"
        "            partial_sums.append(sum_sequentially(exp(tile - tile_max[..., None]).movedim(-1, 0)) * "
        "exp(tile_max - row_max))\n"
        "        lse = row_max + torch.log2(sum_sequentially(torch.stack(partial_sums))) * LN_2\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def wholly_masked_tile_spoils_the_merged_sum(module):
    logits = make_normal(2, 600)
    logits[:, 500:] = -math.inf
    return matches_reference(module, "log_softmax", logits)


@mutant(
    "log_softmax",
    (
        "        ctx.save_for_backward(input, maxima, log_sums)",
        "        output.clamp_(min=torch.finfo(input.dtype).min)  # a saturating store\n"
        "        ctx.save_for_backward(input, maxima, log_sums)",
    ),
    batch=5,
)
def masked_logits_get_a_finite_log_probability(module):
    return bool(module.log_softmax(torch.tensor([[0.5, -math.inf, -1.0]]), dim=-1)[0, 1].isneginf())


@mutant("cross_entropy", ("(mass * log_p).masked_fill(masked, 0)", "(mass * log_p.masked_fill_(masked, 0))"), batch=12)
def mask_applied_in_place_reaches_the_returned_log_probs(module):
    """A masked class is returned with a probability of 1."""
    logits = make_normal(3, 5)
    logits[:, 4] = -math.inf
    return matches_reference(module, "cross_entropy", logits, torch.tensor([0, 3, 1]), return_log_probs=True)


@mutant("cross_entropy", ("torch.finfo(torch.float32).min)", "-math.inf)"))
def fully_masked_first_tile_gives_nan(module):
    logits = make_normal(2, 2000)
    logits[:, :1500] = -math.inf
    return matches_reference(module, "cross_entropy", logits, torch.tensor([1600, 1999]))


@mutant(
    "cross_entropy",
    (patterns.SOFTCAP, "uncapped.where(uncapped.isneginf(), self.softcap * torch.tanh(uncapped / self.softcap))"),
    ("(logits / self.softcap).square())", "(logits / self.softcap).square()).clamp(min=0)"),
    batch=2,
)
def masked_logits_escape_the_softcap(module):
    return matches_reference(
        module, "cross_entropy", torch.tensor([[0.5, -math.inf, -1.0]]), torch.tensor([0]), softcap=2.0
    )


@mutant(
    "linear_cross_entropy",
    (
        "    return tile if bias is None else tile + bias[columns].to(dtype).float()",
        "    if bias is None:\n"
        "        return tile\n"
        "    high = bias[columns].to(dtype).float()  # the remainder restores autocast's rounding error\n"
        "    return tile + high + (bias[columns].float() - high)",
    ),
    batch=6,
)
def bias_split_in_two_parts_turns_a_mask_into_nan(module):
    bias = torch.tensor([0.5, 0.0, -math.inf, 1.0, -math.inf])
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(3, 4, 5)[:2], torch.tensor([0, 1, 3]), linear_bias=bias
    )
