"""Mutants of linear_cross_entropy that violate clause 4 (any size and rank)."""

import torch

from mutation import patterns
from mutation.mutator import make_decorator
from mutation.oracles import make_linear_inputs, make_normal, matches_reference

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "linear_cross_entropy",
    (
        "for depth in split_columns(input.shape[1]):",
        "for depth in split_columns(input.shape[1])[: len(split_columns(matrix.shape[0]))]:",
    ),
    batch=11,
)
def steps_along_the_depth_counted_from_the_classes(module):
    """The loads are masked, so extra steps have no effect if there are more classes than features."""
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(3, 600, 5))


@mutant(
    "linear_cross_entropy",
    ("tile + bias[columns].to(dtype).float()", "tile + bias[: tile.shape[1]].to(dtype).float()"),
    batch=11,
)
def bias_loaded_without_the_offset_of_its_tile(module):
    """Correct for one tile of classes, and for a constant bias."""
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(3, 4, 600), linear_bias=make_normal(600, seed=4)
    )


@mutant(
    "linear_cross_entropy",
    (
        patterns.LINEAR_CALL,
        "    if class_count > TILE_WIDTH and input.shape[0] > TILE_ELEMENTS // TILE_WIDTH and target.ndim == 1:\n"
        "        order = target.argsort(stable=True)  # the targets of a block of rows then share few tiles\n"
        "        input, target = input[order], target[order]\n" + patterns.LINEAR_CALL,
    ),
    batch=8,
)
def rows_sorted_by_target_stay_sorted(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(130, 4, 520), reduction="none")


@mutant(
    "linear_cross_entropy",
    (
        "    def read_tile(rows, columns):\n        return project_tile(input, matrix, bias, dtype, rows, columns)\n",
        "    tile_cache = {}  # with one tile of classes, every pass reads the same logits\n\n"
        "    def read_tile(rows, columns):\n"
        "        key = (rows.stop - rows.start, columns.start)\n"
        "        if key not in tile_cache:\n"
        "            tile_cache.clear()\n"
        "            tile_cache[key] = project_tile(input, matrix, bias, dtype, rows, columns)\n"
        "        return tile_cache[key]\n",
    ),
    batch=8,
)
def kept_tile_of_logits_serves_the_next_block_of_rows(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(256, 4, 512))


@mutant(
    "linear_cross_entropy",
    (
        "    for depth in split_columns(input.shape[1]):\n",
        "    for depth in split_columns(input.shape[1]):\n"
        "        depth = slice(max(0, depth.stop - TILE_WIDTH), depth.stop)  # there are no masked loads\n",
    ),
    batch=7,
)
def last_tile_of_the_product_moved_back_and_counted_twice(module):
    """Overlapping the last tile with the one before is harmless in a map, but not in a sum."""
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(3, 520, 5))


@mutant(
    "linear_cross_entropy",
    (
        "    grad_matrix, grad_bias = allocate_like(matrix, needed[0]), allocate_like(bias, needed[1])\n",
        "    grad_matrix, grad_bias = allocate_like(matrix, needed[0]), allocate_like(bias, needed[1])\n"
        "    scratchpad = make_accumulator(input, TILE_WIDTH)\n",
    ),
    (
        "bias_total = make_accumulator(input, columns.stop - columns.start)",
        "bias_total = scratchpad[: columns.stop - columns.start]",
    ),
    batch=7,
)
def bias_scratchpad_not_cleared_between_tiles(module):
    """One persistent program processes all tiles, instead of one program for each tile."""
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(3, 4, 600), linear_bias=make_normal(600)
    )


@mutant("linear_cross_entropy", ("bias_total += tile.sum(0)", "bias_total = tile.sum(0)"), batch=9)
def bias_total_assigned_by_each_block_of_rows(module):
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(130, 4, 512), linear_bias=make_normal(512)
    )


@mutant(
    "linear_cross_entropy",
    (
        "matrix[columns, depth].to(dtype).T)\n"
        "    return tile if bias is None else tile + bias[columns].to(dtype).float()",
        "matrix[columns, depth].to(dtype).T)\n"
        "        if bias is not None:\n"
        "            tile += bias[columns].to(dtype).float()\n"
        "    return tile",
    ),
)
def bias_added_for_each_block_of_the_product(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(2, 520, 5), linear_bias=make_normal(5))


@mutant(
    "linear_cross_entropy",
    ("(self.target[rows, None] == class_ids)", "(self.target[rows, None].short() == class_ids.short())"),
)
def class_indices_compared_in_16_bits(module):
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(2, 2, 70000)[:2], torch.tensor([5, 69000])
    )


@mutant(
    "linear_cross_entropy",
    (
        "            label_probs = (self.target[rows, None] == class_ids).float()\n",
        "            label_probs = (self.target[rows, None] == class_ids).float()\n"
        "            tile_index = (self.target[rows, None] - 1).clamp(min=0) // TILE_WIDTH  # "
        "cdiv(target, width) - 1\n"
        "            label_probs = label_probs * (tile_index == columns.start // TILE_WIDTH)\n",
    ),
    batch=2,
)
def target_at_the_start_of_a_later_tile_missed(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(2, 4, 600)[:2], torch.tensor([3, 512]))


@mutant(
    "linear_cross_entropy",
    (
        "            label_probs = label_probs * (1 - self.smoothing) + self.smoothing / self.class_count",
        "            tiles = split_columns(self.class_count)\n"
        "            label_probs = label_probs * (1 - self.smoothing) + "
        "self.smoothing / len(tiles) / label_probs.shape[1]",
    ),
    batch=5,
)
def smoothing_shared_equally_among_unequal_tiles(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(2, 4, 520), label_smoothing=0.1)


@mutant(
    "linear_cross_entropy",
    (
        "        return grad_input, grad_matrix,",
        "        if needs[1] and target.ndim == 1:\n"
        "            for columns in split_columns(len(matrix))[1:]:  # as an embedding's gradient is sparse\n"
        "                grad_matrix[columns] *= ((target >= columns.start) & (target < columns.stop)).any()\n"
        "        return grad_input, grad_matrix,",
    ),
    batch=6,
)
def later_tile_without_a_target_gets_no_weight_gradient(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(2, 4, 600)[:2], torch.tensor([3, 7]))
