"""Mutants of the built-in Triton kernels: the softmax kernels and their operators."""

import torch

from mutation.mutator import make_decorator
from mutation.oracles import (
    make_class_weights,
    make_labels,
    make_linear_inputs,
    make_loss_inputs,
    make_normal,
    matches_reference,
    measure_memory,
    poison_allocations,
)

MUTANTS = []
in_cross_entropy = make_decorator(MUTANTS, "kernels/cross_entropy.py")
in_launcher = make_decorator(MUTANTS, "kernels/softmax/launcher.py")
in_linear_cross_entropy = make_decorator(MUTANTS, "kernels/linear_cross_entropy.py")
in_summaries = make_decorator(MUTANTS, "kernels/softmax/summaries.py")
in_terms = make_decorator(MUTANTS, "kernels/softmax/terms.py")
in_tiles = make_decorator(MUTANTS, "kernels/softmax/tiles.py")
in_tiling = make_decorator(MUTANTS, "kernels/softmax/tiling.py")

PARTITION_SIZE = 16384  # the classes in one partition of a row
TWO_CHUNK_CLASS_COUNT = 1050  # classes: the last few of an odd vocabulary get a chunk to themselves


@in_tiling("cross_entropy", ("(column_count | inner_stride | outer_stride)", "(column_count | inner_stride)"), batch=3)
def ragged_test_forgets_the_outer_stride(module):
    logits = make_normal(2, 75)[:, :72].view(2, 3, 24).transpose(1, 2)
    return matches_reference(module, "cross_entropy", logits, make_labels(6, 24).view(2, 3))


@in_launcher(
    "log_softmax",
    ("has_upstream_sums = grad_log_probs is not None and tiling.partition_count > 1", "has_upstream_sums = False"),
    batch=3,
)
def upstream_summed_over_one_part_of_a_split_row(module):
    return matches_reference(module, "log_softmax", make_normal(1, PARTITION_SIZE + 4096), dim=-1, upstream=1.0)


@in_launcher(
    "log_softmax", ("logits.ndim == 2 and logits.stride(0) == 1", "logits.ndim >= 2 and logits.stride(0) == 1"), batch=3
)
def permuted_result_written_to_a_reshaped_copy(module):
    with poison_allocations():
        return matches_reference(module, "log_softmax", make_normal(5, 4, 3).permute(2, 1, 0), dim=-1)


@in_tiles("log_softmax", ("has_unaligned_ends & (partition == 0):", "has_unaligned_ends:"), batch=3)
def row_ends_counted_by_every_part(module):
    input = make_normal(1, PARTITION_SIZE + 3)
    input[0, -1] = 10
    return matches_reference(module, "log_softmax", input, dim=-1)


@in_tiles("cross_entropy", ("tl.arange(0, 2 * VECTOR_LENGTH)", "tl.arange(0, VECTOR_LENGTH)"), batch=3)
def both_row_ends_given_one_vector(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(8, 21))


@in_launcher("cross_entropy", ("*others, self.probabilities))", "*others))"), batch=3)
def probability_targets_left_out_of_the_density_test(module):
    return matches_reference(module, "cross_entropy", make_normal(3, 24), make_normal(24, 3, seed=1).softmax(0).T)


@in_summaries(
    "cross_entropy",
    (
        "merge_statistics(total, block, True)",
        "merge_statistics("
        "Statistics(total.row_max, total.sum_exp, total.target_sum, total.weighted_distance * 0), block, True)",
    ),
    batch=3,
)
def target_logit_kept_from_the_last_merged_block_alone(module):
    logits = make_normal(1, 8 * PARTITION_SIZE + 8)
    logits[0, 7] = -5
    return matches_reference(module, "cross_entropy", logits, torch.tensor([7]))


@in_summaries("cross_entropy", ("distance += correction + reduce_to_lanes(", "distance += reduce_to_lanes("), batch=3)
def smoothing_sum_not_moved_to_a_new_maximum(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(3, 136), label_smoothing=0.2)


@in_tiling("cross_entropy", ("is_vectorized, *features)", "is_vectorized, *features[:2], features[0])"), batch=3)
def wide_variant_caps_only_when_it_smooths(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(2, 2056), softcap=2.0)


@in_launcher("cross_entropy", ("self.statistics.new_empty(4 * tile_count)", "loss.new_empty(4 * tile_count)"), batch=3)
def sums_of_tiles_stored_in_the_dtype_of_the_loss(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(600, 10, dtype=torch.float16, scale=1000))


@in_cross_entropy(
    "cross_entropy",
    ("allocate_like(tensors[0], tensors[index].dtype)", "allocate_like(tensors[0], torch.float32)"),
    marker="memory",
    batch=3,
)
def float32_gradient_left_for_autograd_to_round(module):
    logits, target = make_loss_inputs(32, 512, dtype=torch.bfloat16)
    loss = module.cross_entropy(logits.requires_grad_(), target)
    return measure_memory(lambda: torch.autograd.grad(loss, logits)).peak_bytes < 2 * logits.nbytes


@in_terms(
    "linear_cross_entropy",
    ("targets.first_class + columns.start + columns.lanes", "columns.start + columns.lanes"),
    batch=3,
)
def smoothing_reads_the_first_chunks_class_weights(module):
    options = {"weight": make_class_weights(TWO_CHUNK_CLASS_COUNT), "label_smoothing": 0.5}
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(3, 4, TWO_CHUNK_CLASS_COUNT), **options
    )


@in_linear_cross_entropy(
    "linear_cross_entropy", ("classes.start * self.token_count, classes)", "classes.start, classes)"), batch=3
)
def kept_chunks_of_logits_overlap(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(3, 4, TWO_CHUNK_CLASS_COUNT))
