"""Mutants of log_softmax that violate clause 4 (any size and rank)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, UPCAST, make_decorator
from mutation.oracles import make_normal, matches_reference, poison_allocations

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "log_softmax",
    ("(tile - new_max).exp().sum(1, keepdim=True)", "(tile - tile_max).exp().sum(1, keepdim=True)"),
    (
        "new_max = torch.maximum(row_max, tile.amax(1, keepdim=True))",
        "tile_max = tile.amax(1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)\n"
        "            new_max = torch.maximum(row_max, tile_max)",
    ),
    batch=11,
)
def merge_rescales_the_running_sum_but_not_the_tiles(module):
    """Correct for one tile, and for increasing rows."""
    return matches_reference(module, "log_softmax", torch.linspace(3, -3, 600)[None])


@mutant(
    "log_softmax",
    ("log_probs.movedim(-1, dim).reshape(input.shape)", "log_probs.transpose(-1, dim).reshape(input.shape)"),
    source=SEQUENTIAL,
    batch=13,
)
def moved_dimension_put_back_by_a_swap(module):
    return matches_reference(module, "log_softmax", make_normal(2, 3, 4), dim=0)


@mutant(
    "log_softmax",
    (
        patterns.UPCAST_LOG_SOFTMAX_RESULT,
        "return input.float().transpose(dim, -1).log_softmax(-1).movedim(-1, dim).to(input.dtype)",
    ),
    source=UPCAST,
    batch=14,
)
def swapped_dimension_is_moved_back_instead_of_swapped(module):
    return matches_reference(module, "log_softmax", make_normal(3, 4, 4), dim=0)


@mutant(
    "log_softmax",
    (
        patterns.LOG_SOFTMAX_INPUT,
        "    input_nd = torch.atleast_1d(input).flatten(dim)  # the classes begin at dim\n    dim = -1\n",
    ),
    batch=10,
)
def dimensions_after_dim_normalised_with_it(module):
    """`dim` names one dimension."""
    return matches_reference(module, "log_softmax", make_normal(2, 3, 4), dim=1)


@mutant("log_softmax", ("(row_max - new_max).exp()", "(row_max - new_max).exp2()"), batch=12)
def running_sum_rescaled_in_base_two(module):
    """The result is wrong only if the maximum increases after the first tile."""
    logits = make_normal(2, 600)
    logits[:, -1] = 6
    return matches_reference(module, "log_softmax", logits)


@mutant("log_softmax", (".movedim(-1, dim)", ".movedim(dim, -1)"), batch=9)
def dimension_moved_back_with_source_and_destination_swapped(module):
    """The two movedim calls are equivalent for either of the last two dimensions."""
    return matches_reference(module, "log_softmax", make_normal(3, 4, 5), dim=0)


# After flagos-ai/FlagGems#4995: the kernel for short rows assumes that dim is the innermost dimension.
@mutant(
    "log_softmax",
    (
        "    return functional.log_softmax(",
        "    if input.ndim and input.numel() and input.shape[dim] <= 1024:\n"
        "        return input.float().reshape(-1, "
        "input.shape[dim]).log_softmax(1).view(input.shape).to(input.dtype)\n"
        "    return functional.log_softmax(",
    ),
    source=UPCAST,
    batch=15,
)
def innermost_dim_assumed_for_short_rows(module):
    return matches_reference(module, "log_softmax", make_normal(32, 64), dim=0)


# After flagos-ai/FlagGems#6251: a masked load has no fill value, so the lanes past the last column enter a row sum.
@mutant(
    "log_softmax",
    (
        "            sums[rows] += load_tile(matrix, rows, columns).sum(1, keepdim=True)",
        "            tile = load_tile(matrix, rows, columns)\n"
        "            lanes = tile.new_empty(tile.shape[0], min(TILE_WIDTH, 1 << (matrix.shape[1] - "
        "1).bit_length()))\n"
        "            lanes[:, : tile.shape[1]] = tile\n"
        "            sums[rows] += lanes.sum(1, keepdim=True)",
    ),
    batch=15,
)
def undefined_tail_lanes_in_a_row_sum(module):
    with poison_allocations():
        return matches_reference(module, "log_softmax", make_normal(4, 100))


# After PaddlePaddle/Paddle#53654: the path for more than 100000 columns applies one logarithm too many.
@mutant(
    "log_softmax",
    (
        patterns.LOG_SOFTMAX_OUTPUT,
        "        log_sums = log_sums.log() if input.shape[1] > 100_000 else log_sums\n" + patterns.LOG_SOFTMAX_OUTPUT,
    ),
    batch=15,
)
def second_logarithm_above_100000_columns(module):
    return matches_reference(module, "log_softmax", make_normal(1, 100_001))


@mutant(
    "log_softmax",
    (
        patterns.LOG_SOFTMAX_INPUT,
        patterns.LOG_SOFTMAX_INPUT + "    if input_nd.shape[dim] == input_nd.shape[-1] and input_nd.ndim > 2:  # "
        "assumed to be the last dimension\n"
        "        dim = -1\n",
    ),
    batch=4,
)
def last_dimension_recognised_by_its_size(module):
    return matches_reference(module, "log_softmax", make_normal(2, 4, 4), dim=1)


@mutant(
    "log_softmax",
    (
        patterns.LOG_SOFTMAX_INPUT,
        patterns.LOG_SOFTMAX_INPUT + "    if input_nd.shape[dim] == 1:  # a single logit is its own maximum\n"
        "        return input - input.detach()\n",
    ),
    batch=5,
)
def shortcut_for_one_class_passes_the_upstream_through(module):
    return matches_reference(module, "log_softmax", make_normal(3, 1))


@mutant(
    "log_softmax",
    (
        patterns.LOG_SOFTMAX_INPUT,
        patterns.LOG_SOFTMAX_INPUT + "    dim = max(dim, -2)  # the kernels reduce either rows or columns\n",
    ),
    batch=6,
)
def negative_dim_reaches_only_the_last_two(module):
    return matches_reference(module, "log_softmax", make_normal(2, 3, 4), dim=-3)


@mutant(
    "log_softmax",
    (
        "            tile = read_tile(rows, columns)\n",
        "            tile = read_tile(rows, columns)\n"
        "            tile = torch.nn.functional.pad(tile, (0, -tile.shape[1] % 8), value=-100.0)\n",
    ),
)
def padding_lanes_hold_a_finite_value(module):
    return matches_reference(module, "log_softmax", make_normal(2, 5, shift=-200))


@mutant("log_softmax", ("    return split_range(height, TILE", "    return split_range(min(height, 65535), TILE"))
def rows_past_the_grid_limit_unwritten(module):
    return matches_reference(module, "log_softmax", make_normal(70000, 2))


@mutant(
    "log_softmax",
    (
        "        for columns in split_columns(matrix.shape[1]):\n            sums[rows] +=",
        "        tiles = split_columns(matrix.shape[1])\n"
        "        for columns in tiles[:-1] if len(tiles) > 1 and matrix.shape[1] % TILE_WIDTH == 0 else tiles:\n"
        "            sums[rows] +=",
    ),
    batch=2,
)
def remainder_of_zero_masks_a_full_last_tile(module):
    return matches_reference(module, "log_softmax", make_normal(2, 1024), upstream=1)
