"""Mutants of cross_entropy that violate clause 7 (options together)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, UPCAST, make_decorator
from mutation.oracles import (
    make_class_weights,
    make_labels,
    make_loss_inputs,
    make_normal,
    matches_reference,
    matches_without_error,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "cross_entropy",
    (
        "        softmax_scale = grad_losses * masses + grad_lse\n",
        "        if self.weight is not None and not self.target.is_floating_point():\n"
        "            masses = self.weight[self.target.clamp(0, self.class_count - 1), None].float()\n"
        "        softmax_scale = grad_losses * masses + grad_lse\n",
    ),
    batch=11,
)
def backward_takes_the_targets_weight_for_the_smoothed_total(module):
    """Correct with class weights alone, and with smoothing alone."""
    return matches_reference(
        module, "cross_entropy", *make_loss_inputs(4, 5), weight=make_class_weights(5), label_smoothing=0.2
    )


@mutant(
    "cross_entropy",
    (
        "    losses = torch.where(is_valid, losses + penalties, 0)",
        "    losses = torch.where(row_weights != 0, losses + penalties, 0)",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def row_of_a_weightless_class_loses_its_other_terms(module):
    weight = torch.tensor([1.0, 0.0, 2.0, 0.5])
    return matches_reference(
        module, "cross_entropy", make_normal(4, 4), torch.arange(4), weight=weight, label_smoothing=0.2
    )


@mutant(
    "cross_entropy",
    (
        "    weight = logits.new_ones(class_count) if weight is None else weight.float()\n",
        "    weight = logits.new_ones(class_count) if weight is None else weight.float()\n"
        "    if target.is_floating_point() and target.numel() and not target.requires_grad:\n"
        "        if bool((target.amax(dim) == 1).all()):  # one-hot rows use the fast path\n"
        "            target, ignore_index = target.argmax(dim), -100\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def one_hot_probabilities_averaged_as_indices(module):
    target = torch.eye(5)[make_labels(6, 5)]
    return matches_reference(
        module, "cross_entropy", make_normal(6, 5), target, weight=make_class_weights(5), frozen=[1]
    )


@mutant(
    "cross_entropy",
    (
        "        row_weights = is_valid\n",
        "        row_weights = is_valid if weight is None else (target.float().movedim(dim, -1) * weight).sum(-1)\n",
    ),
    source=UPCAST,
    batch=14,
)
def soft_mean_divides_by_the_weighted_mass_of_the_targets(module):
    return matches_reference(
        module, "cross_entropy", make_normal(4, 5), make_normal(4, 5, seed=1).softmax(1), weight=make_class_weights(5)
    )


@mutant(
    "cross_entropy",
    ("penalties.sum() / is_valid.sum(), logits", "penalties.sum() / (row_weights > 0).sum(), logits"),
    source=UPCAST,
    batch=14,
)
def penalty_mean_leaves_out_rows_of_weight_zero(module):
    target, weight = torch.tensor([0, 1, 2, 1]), torch.tensor([1.0, 0.0, 2.0])
    return matches_reference(module, "cross_entropy", make_normal(4, 3), target, weight=weight, z_loss=0.1)


@mutant(
    "cross_entropy",
    (
        patterns.CROSS_ENTROPY_CALL,
        "    row_weights = None\n"
        "    if weight is not None and target.is_floating_point():  # a row takes the weight of its argmax class\n"
        "        row_weights, weight = weight[targets.argmax(1), None].float(), None\n" + patterns.CROSS_ENTROPY_CALL,
    ),
    (
        "    loss = reduce_rows(*outputs[:2],",
        "    if row_weights is not None:\n"
        "        outputs = (outputs[0] * row_weights, *outputs[1:])\n"
        "    loss = reduce_rows(*outputs[:2],",
    ),
    batch=10,
)
def probability_targets_weighted_by_their_likeliest_class(module):
    """Each class's term takes that class's weight."""
    return matches_reference(
        module, "cross_entropy", make_normal(4, 5), make_normal(4, 5, seed=1).softmax(1), weight=make_class_weights(5)
    )


@mutant(
    "cross_entropy",
    ("reduction, z_loss):", "reduction, z_loss, smoothing=0.0):"),
    (
        "        divisor = (weight[target.clamp(0, class_count - 1)].float() * is_valid).sum()\n",
        "        divisor = (weight[target.clamp(0, class_count - 1)].float() * is_valid).sum()\n"
        "        if smoothing:  # a weighted mean divides by the weights that its terms were given\n"
        "            divisor = (1 - smoothing) * divisor + smoothing * weight.float().mean() * row_count\n",
    ),
    (
        "input.shape[dim], ignore_index, reduction, z_loss)",
        "input.shape[dim], ignore_index, reduction, z_loss, label_smoothing)",
    ),
    batch=10,
)
def weighted_mean_divides_by_the_smoothed_weights(module):
    """The divisor is the total weight of the targets, whatever the smoothing."""
    target = torch.tensor([0, 1, 0, 2])
    return matches_reference(
        module, "cross_entropy", make_normal(4, 5), target, weight=make_class_weights(5), label_smoothing=0.2
    )


@mutant("cross_entropy", ("target.clamp(0, class_count - 1)", "target.clamp(min=0)"), batch=12)
def lookup_of_class_weights_guarded_only_from_below(module):
    """An ignore_index of 255 indexes past the class weights."""
    arguments = make_normal(3, 5), torch.tensor([0, 255, 4])
    return matches_without_error(module, "cross_entropy", *arguments, weight=make_class_weights(5), ignore_index=255)


@mutant(
    "cross_entropy",
    ("        ctx.options = options\n", "        ctx.options, ctx.has_zero_loss = options, losses == 0\n"),
    (
        "        grad_target = loss.compute_target_grad(statistics, grad_losses) if ctx.needs_input_grad[1]",
        "            if grad_log_probs is None:\n"
        "                grad_logits.masked_fill_(ctx.has_zero_loss, 0)\n"
        "        grad_target = loss.compute_target_grad(statistics, grad_losses) if ctx.needs_input_grad[1]",
    ),
    batch=8,
)
def rows_already_learned_lose_their_z_loss_gradient(module):
    logits, target = make_loss_inputs(4, 5)
    logits[0, target[0]] = 30
    return matches_reference(module, "cross_entropy", logits, target, z_loss=0.01)


@mutant(
    "cross_entropy",
    (
        patterns.SMOOTHING,
        "return self.apply_weight(label_probs, columns) * (1 - self.smoothing) + self.smoothing / self.class_count",
    ),
)
def smoothing_skips_class_weights(module):
    return matches_reference(
        module, "cross_entropy", *make_loss_inputs(4, 5), weight=make_class_weights(5), label_smoothing=0.2
    )


@mutant("cross_entropy", ("penalties.sum() / row_count", "penalties.sum() / divisor"))
def z_loss_mean_divides_by_class_weights(module):
    return matches_reference(
        module, "cross_entropy", *make_loss_inputs(4, 5), weight=make_class_weights(5), z_loss=0.01
    )


@mutant(
    "cross_entropy",
    (
        "                grad = grad + load_tile(grad_log_probs, rows, columns)\n            if self.softcap",
        "                return grad + load_tile(grad_log_probs, rows, columns)\n            if self.softcap",
    ),
)
def log_probs_gradient_skips_softcap(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(4, 5), softcap=2.0, return_log_probs=True)


@mutant(
    "cross_entropy",
    ("self.apply_weight(neg_log_p, columns) * (1 - self.smoothing)", "self.apply_weight(neg_log_p, columns)"),
)
def target_gradient_skips_smoothing(module):
    return matches_reference(
        module, "cross_entropy", make_normal(4, 5), make_normal(4, 5, seed=1).softmax(1), label_smoothing=0.1
    )


@mutant(
    "cross_entropy",
    (
        "    penalties = torch.where(is_valid,",
        "    if weight is not None and not target.is_floating_point():\n"
        "        is_valid = is_valid & (weight[target.clamp(0, class_count - 1)] != 0)\n"
        "    penalties = torch.where(is_valid,",
    ),
    batch=2,
)
def rows_of_zero_weight_skip_z_loss(module):
    weight = torch.tensor([1.0, 0.0, 2.0])
    return matches_reference(module, "cross_entropy", make_normal(3, 3), torch.arange(3), weight=weight, z_loss=0.1)


@mutant(
    "cross_entropy",
    (
        patterns.MASKED_LOSSES,
        "    elif weight is not None:\n"
        "        divisor = sum(matmul(target[rows].detach(), weight).sum() for rows in split_range(len(target), "
        "16))\n" + patterns.MASKED_LOSSES,
    ),
    batch=4,
)
def mean_over_probability_targets_divides_by_class_weights(module):
    return matches_reference(
        module, "cross_entropy", make_normal(4, 5), make_normal(4, 5, seed=1).softmax(1), weight=make_class_weights(5)
    )


@mutant(
    "cross_entropy",
    ("(self.get_logits(rows, columns) - maxima[rows])", "(self.read_tile(rows, columns) - maxima[rows])"),
    batch=5,
)
def target_gradient_reads_uncapped_logits(module):
    return matches_reference(
        module, "cross_entropy", make_normal(4, 5), make_normal(4, 5, seed=1).softmax(1), softcap=2.0
    )


@mutant(
    "cross_entropy",
    (
        "        return losses, maxima + log_sums, (maxima,",
        "        if log_probs is not None:  # this path has normalised the logits already\n"
        "            return losses, log_sums.clone(), (maxima, log_sums, masses)\n"
        "        return losses, maxima + log_sums, (maxima,",
    ),
    batch=6,
)
def z_loss_beside_log_probs_leaves_out_the_maximum(module):
    return matches_reference(module, "cross_entropy", *make_loss_inputs(4, 5), z_loss=0.01, return_log_probs=True)


@mutant(
    "cross_entropy",
    (
        "        if self.smoothing:\n            label_probs = label_probs",
        "            if self.smoothing:\n                label_probs = label_probs",
    ),
    batch=9,
)
def smoothing_indented_into_the_branch_for_indices(module):
    return matches_reference(
        module, "cross_entropy", make_normal(4, 5), make_normal(4, 5, scale=3, seed=1).softmax(1), label_smoothing=0.2
    )


@mutant("cross_entropy", ("grad_losses * masses + grad_lse", "(grad_losses + grad_lse) * masses"), batch=9)
def masses_factored_out_over_the_z_loss_gradient(module):
    """Without class weights the mass of a row is 1."""
    return matches_reference(module, "cross_entropy", *make_loss_inputs(4, 5), weight=make_class_weights(5), z_loss=0.1)


@mutant(
    "cross_entropy",
    (
        "softmax_scale = softmax_scale - sum_rows(grad_log_probs)",
        "sums = sum_rows(grad_log_probs)\n"
        "            softmax_scale = softmax_scale - (sums if self.weight is None else sums * masses)",
    ),
    batch=5,
)
def class_weights_scale_the_log_probs_upstream(module):
    return matches_reference(
        module, "cross_entropy", *make_loss_inputs(4, 5), weight=make_class_weights(5), return_log_probs=True
    )
