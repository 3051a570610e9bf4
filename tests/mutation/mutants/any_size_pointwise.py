"""Mutants of the point-wise losses that violate clause 4 (any size and rank)."""

import torch

from mutation import patterns
from mutation.mutator import UPCAST, make_decorator
from mutation.oracles import is_close, make_pair, matches_reference, poison_allocations

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "smooth_l1_loss",
    (
        "        return result / input.numel() if",
        "        count = input.numel()\n"
        "        if count > TILE_ELEMENTS:  # the second pass counts the lanes of the first, padding included\n"
        "            count += -count % TILE_WIDTH\n"
        "        return result / count if",
    ),
    batch=6,
)
def two_pass_mean_counts_padding_lanes(module):
    return matches_reference(module, "smooth_l1_loss", *make_pair(65600))


@mutant(
    "huber_loss",
    (
        "            if grad_target is not None:\n                grad_target[block] = -grad",
        "        if grad_target is not None:\n            grad_target[block] = -grad",
    ),
    batch=9,
)
def store_of_the_target_gradient_dedented_out_of_the_loop(module):
    with poison_allocations():
        return matches_reference(module, "huber_loss", *make_pair(130, 512))


@mutant(
    "huber_loss",
    (
        patterns.POINTWISE_ACCUMULATION,
        "mean_block_size = input.numel() / len(split_elements(input.shape))\n"
        '                uses_sum = reduction == "sum" or not values.numel()\n'
        "                result = result + (values.sum() if uses_sum else values.mean() * mean_block_size)",
    ),
)
def mean_of_unequal_blocks_means(module):
    return matches_reference(module, "huber_loss", torch.linspace(0, 5, 70000), torch.zeros(70000))


@mutant(
    "l1_loss",
    (
        "for index in range(shape[0]) for rest in split_elements(shape[1:])]",
        "for index, rest in zip(range(shape[0]), split_elements(shape[1:]))]",
    ),
    batch=12,
)
def wide_rows_zipped_with_their_blocks(module):
    """Each row wider than a block gets one of its blocks."""
    return matches_reference(module, "l1_loss", *make_pair(2, 66000), reduction="sum")


@mutant(
    "l1_loss",
    (
        "        return [(span,) for span in split_range(shape[0], TILE_ELEMENTS // inner)]",
        "        step, last = TILE_ELEMENTS // inner, shape[0] - 1\n"
        "        return [(slice(start, start + step),) for start in range(0, last, step)]",
    ),
    batch=9,
)
def blocks_stop_before_one_that_starts_at_the_last_row(module):
    return matches_reference(module, "l1_loss", *make_pair(129, 512), reduction="sum")


@mutant(
    "mse_loss",
    (
        'losses = losses.mean() if reduction == "mean" else losses.sum()',
        "blocks = losses.flatten().split(4096)\n"
        '        losses = sum(block.mean() for block in blocks) / len(blocks) if reduction == "mean" else '
        "losses.sum()",
    ),
    source=UPCAST,
    batch=14,
)
def short_last_block_weighs_as_much_as_a_full_one(module):
    return matches_reference(module, "mse_loss", *make_pair(41, 101))


@mutant(
    "mse_loss",
    (
        '        result = allocate_like(input) if reduction == "none" else make_accumulator(input)\n',
        '        result, partials = allocate_like(input) if reduction == "none" else make_accumulator(input), []\n',
    ),
    (
        "                result = result + values.sum()\n",
        "                partials.append(values.sum())\n"
        "        while len(partials) > 1:  # a tree reduction instead of sequential additions\n"
        "            half = len(partials) // 2\n"
        "            partials = [partials[index] + partials[index + half] for index in range(half)]\n"
        "        result = partials[0] if partials else result\n",
    ),
    batch=8,
)
def tree_of_partial_sums_drops_the_odd_one(module):
    return matches_reference(module, "mse_loss", *make_pair(3, 40000))


@mutant("mse_loss", (patterns.POINTWISE_UPSTREAM_SCALE, "scale = upstream / math.prod(input.shape[-4:]) if"), batch=4)
def backward_counts_the_elements_of_four_dimensions(module):
    return matches_reference(module, "mse_loss", *make_pair(2, 3, 2, 2, 2))


@mutant(
    "mse_loss",
    ("in split_range(shape[0], TILE_ELEMENTS // inner)]", "in split_range(shape[0], TILE_ELEMENTS // inner)][:15]"),
)
def elements_past_the_last_program_dropped(module):
    input = torch.zeros(10**6)
    input[-3] = 1000
    return is_close(module.mse_loss(input, torch.zeros_like(input)), torch.tensor(1.0), 1e-4)
