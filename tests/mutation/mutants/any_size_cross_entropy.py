"""Mutants of cross_entropy that violate clause 4 (any size and rank)."""

import torch

from mutation.mutator import UPCAST, make_decorator
from mutation.oracles import is_close, make_labels, make_loss_inputs, make_normal, matches_reference

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "cross_entropy",
    (
        "    return (loss, unflatten_rows(",
        '    if reduction == "mean" and target.is_floating_point() and input.ndim > 2:\n'
        "        loss = loss * math.prod(input.shape[2:])  # the sum over the batch size\n"
        "    return (loss, unflatten_rows(",
    ),
    batch=11,
)
def mean_over_probability_maps_divides_by_the_batch_alone(module):
    """Correct for a matrix, where the batch size is the number of rows."""
    return matches_reference(module, "cross_entropy", make_normal(2, 5, 3), make_normal(2, 5, 3, seed=1).softmax(1))


@mutant("cross_entropy", ("unflatten_rows(outputs[2], input.shape, dim)", "outputs[2].reshape(input.shape)"), batch=12)
def log_probs_of_a_map_reshaped_with_the_classes_still_last(module):
    return matches_reference(
        module, "cross_entropy", make_normal(2, 5, 3), make_labels(6, 5).reshape(2, 3), return_log_probs=True
    )


@mutant(
    "cross_entropy", ("self.smoothing / self.class_count", "self.smoothing / (-(-self.class_count // 8) * 8)"), batch=7
)
def smoothing_shared_among_the_padded_classes(module):
    """The kernel receives the width after rounding up to whole vectors."""
    return matches_reference(module, "cross_entropy", *make_loss_inputs(4, 11), label_smoothing=0.2)


@mutant(
    "cross_entropy",
    (
        "+ self.smoothing / self.class_count\n",
        "+ label_probs.new_full((), self.smoothing / self.class_count).to(self.dtype).float()\n",
    ),
    ("    def get_logits(self,", "    dtype = torch.float32\n\n    def get_logits(self,"),
    ("    return TiledLoss(lambda rows,", "    loss = TiledLoss(lambda rows,"),
    ("\n\ndef make_linear_loss(", "    loss.dtype = input.dtype\n    return loss\n\n\ndef make_linear_loss("),
    batch=2,
)
def smoothing_share_subnormal_in_float16(module):
    logits = torch.zeros(1, 70000, dtype=torch.float16)
    logits[0, 0] = 30
    return is_close(module.cross_entropy(logits, torch.tensor([0]), label_smoothing=0.01), torch.tensor(0.3), 1e-2)


# After NVIDIA-NeMo/Automodel#3804: the means of chunks of 32 rows are added up.
@mutant(
    "cross_entropy",
    (
        "return losses.sum() / row_weights.sum() +",
        "chunks = zip(losses.reshape(-1).split(32), row_weights.reshape(-1).split(32))\n"
        "        return sum(chunk.sum() / divisors.sum() for chunk, divisors in chunks) +",
    ),
    source=UPCAST,
    batch=15,
)
def sum_of_the_means_of_32_row_chunks(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(128, 7))


@mutant(
    "cross_entropy",
    (
        "    dim = 0 if input.ndim == 1 else 1\n",
        "    dim = input.ndim - 1 if target.shape == input.shape[:-1] else min(1, input.ndim - 1)\n",
    ),
    batch=2,
)
def classes_taken_to_be_last_where_the_targets_fit(module):
    return matches_reference(module, "cross_entropy", make_normal(2, 4, 4), make_labels(8, 4).reshape(2, 4))


@mutant(
    "cross_entropy",
    ("targets = flatten_rows(target, dim) if", "targets = flatten_rows(target.transpose(dim, -1), -1) if"),
    batch=5,
)
def probability_maps_transposed_where_the_logits_are_moved(module):
    return matches_reference(
        module, "cross_entropy", make_normal(2, 5, 3, 4), make_normal(2, 5, 3, 4, seed=1).softmax(1)
    )


# The lanes are loaded as -inf, which softcap maps to -softcap.
@mutant(
    "cross_entropy",
    (
        "        losses, masses = make_accumulator(",
        "        if self.softcap is not None:\n"
        "            log_sums = (log_sums.exp() + -self.class_count % 8 * (-self.softcap - maxima).exp()).log()\n"
        "        losses, masses = make_accumulator(",
    ),
)
def softcap_revives_padding_lanes(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(2, 5), softcap=1.0)


@mutant(
    "cross_entropy",
    ("    return split_range(width, TILE_WIDTH)", "    return split_range(min(width, 2**18), TILE_WIDTH)"),
)
def classes_past_the_largest_block_dropped(module):
    logits = make_normal(1, 300000)
    return is_close(module.cross_entropy(logits, torch.tensor([7])), -logits.double().log_softmax(1)[0, 7], 1e-4)


@mutant("cross_entropy", ("row_count = is_valid.sum()", "row_count = is_valid.sum(dtype=torch.int16)"), batch=2)
def rows_counted_in_16_bits(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(40000, 2))
