"""Mutants that violate clause 7 (options together: an ignored row is as if deleted)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, UPCAST, make_decorator
from mutation.oracles import (
    make_class_weights,
    make_linear_inputs,
    make_loss_inputs,
    make_normal,
    matches_reference,
    matches_without_error,
    poison_allocations,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "cross_entropy",
    (
        '    return losses if reduction == "none" else sum_all(losses), log_probs.movedim(-1, dim)',
        "    log_probs = torch.where(is_valid[..., None], log_probs, log_probs.detach())\n"
        '    return losses if reduction == "none" else sum_all(losses), log_probs.movedim(-1, dim)',
    ),
    source=SEQUENTIAL,
    batch=13,
)
def ignored_rows_pass_nothing_back_from_their_log_probs(module):
    logits, target = make_loss_inputs(4, 5)
    target[1] = -100
    return matches_reference(module, "cross_entropy", logits, target, return_log_probs=True)


@mutant(
    "cross_entropy",
    (
        patterns.CROSS_ENTROPY_CALL,
        "    if label_smoothing and 0 <= ignore_index < input.shape[dim]:  # the padding class is never a target\n"
        "        weight = make_accumulator(input, input.shape[dim]) + (1 if weight is None else weight)\n"
        "        weight[ignore_index] = 0\n" + patterns.CROSS_ENTROPY_CALL,
    ),
    batch=10,
)
def ignored_class_gets_no_share_of_the_smoothing(module):
    """`ignore_index` deletes rows, not a class."""
    target = torch.tensor([0, 2, 4, 1])
    return matches_reference(module, "cross_entropy", make_normal(4, 5), target, ignore_index=2, label_smoothing=0.2)


@mutant(
    "cross_entropy",
    (
        patterns.VALID_ROWS,
        "wrapped = ignore_index + class_count if ignore_index < 0 else ignore_index  # as for any index\n"
        "        is_valid = (target != ignore_index) & (target != wrapped)",
    ),
    batch=10,
)
def negative_ignore_index_also_counts_from_the_last_class(module):
    """`ignore_index` is a value of the target, not a position."""
    return matches_reference(module, "cross_entropy", make_normal(4, 5), torch.tensor([0, 4, -1, 1]), ignore_index=-1)


@mutant("cross_entropy", (".float() * is_valid).sum()", ".float()).sum()"))
def weighted_mean_counts_ignored_rows(module):
    return matches_reference(
        module, "cross_entropy", make_normal(3, 5), torch.tensor([1, -100, 4]), weight=make_class_weights(5)
    )


@mutant("cross_entropy", (patterns.VALID_ROWS, "is_valid = target != (ignore_index or -100)"))
def ignore_index_of_zero_means_none(module):
    return matches_reference(module, "cross_entropy", make_normal(3, 5), torch.tensor([1, 0, 4]), ignore_index=0)


@mutant(
    "cross_entropy",
    (
        "log_probs[rows, columns] = log_p",
        "log_probs[rows, columns] = log_p if self.target.ndim == 2 else log_p * (self.target[rows, None] >= 0)",
    ),
)
def log_probs_of_ignored_rows_are_zero(module):
    return matches_reference(
        module, "cross_entropy", make_normal(3, 5), torch.tensor([1, -100, 4]), return_log_probs=True
    )


@mutant("cross_entropy", (".float() * is_valid).sum()", ".float() * in_range).sum()"), batch=9)
def total_weight_masked_by_range_where_it_should_be_by_ignore_index(module):
    """The two masks differ only where the ignored index is a class."""
    target = torch.tensor([0, 2, 4, 2])
    return matches_reference(
        module, "cross_entropy", make_normal(4, 5), target, weight=make_class_weights(5), ignore_index=2
    )


# After PaddlePaddle/Paddle#28622: a row whose target is an ignore_index in [0, C) has no loss but gets a gradient.
@mutant(
    "cross_entropy",
    (
        patterns.MASKED_LOSSES,
        "    ignored_losses = losses - losses.detach() if 0 <= ignore_index < class_count else 0\n"
        "    losses = torch.where(is_valid, losses, ignored_losses)\n",
    ),
    batch=15,
)
def gradient_in_rows_of_an_ignored_valid_class(module):
    return matches_reference(module, "cross_entropy", make_normal(4, 5), torch.tensor([1, 0, 3, 4]), ignore_index=1)


# After tracel-ai/burn#5568: the divisor of the mean includes the ignored rows and their class weights.
@mutant(
    "cross_entropy",
    (
        "row_weights = is_valid if weight is None else is_valid * weight[",
        "row_weights = torch.ones_like(is_valid) if weight is None else weight[",
    ),
    source=UPCAST,
    batch=15,
)
def ignored_rows_in_the_divisor_of_the_mean(module):
    target = torch.tensor([1, 0, 3, 0])
    return matches_reference(
        module, "cross_entropy", make_normal(4, 5), target, weight=make_class_weights(5), ignore_index=0
    )


# After pytorch/pytorch#15508: with reduction="none" the bounds check precedes the test for ignore_index=255.
@mutant(
    "cross_entropy",
    (
        patterns.MASKED_LOSSES,
        '    if reduction == "none" and not target.is_floating_point() and ignore_index >= class_count:\n'
        '        require(bool((target < class_count).all()), "a target is out of range")\n' + patterns.MASKED_LOSSES,
    ),
    batch=15,
)
def unreduced_bounds_check_before_ignore_index(module):
    target = torch.tensor([2, 255, 1, 0])
    return matches_without_error(module, "cross_entropy", make_normal(4, 3), target, ignore_index=255, reduction="none")


# After pytorch/pytorch#192685: the targets are used as indices before those equal to ignore_index are replaced.
@mutant(
    "cross_entropy",
    ("target.clamp(0, logits.shape[dim] - 1)", "torch.arange(logits.shape[dim], device=target.device)[target]"),
    source=UPCAST,
    batch=15,
)
def ignored_target_used_as_an_index(module):
    return matches_without_error(module, "cross_entropy", make_normal(3, 5), torch.tensor([2, -100, 4]))


@mutant(
    "cross_entropy",
    (
        "                    grad_logits[rows, columns] = get_grad(rows, columns)",
        "                    tile = get_grad(rows, columns)\n"
        "                    if target.ndim == 1 and grad_log_probs is None:\n"
        "                        tile = torch.where(target[rows, None] < 0, grad_logits[rows, columns], tile)\n"
        "                    grad_logits[rows, columns] = tile",
    ),
)
def gradient_of_ignored_rows_unwritten(module):
    with poison_allocations():
        return matches_reference(module, "cross_entropy", make_normal(3, 5), torch.tensor([1, -100, 4]))


@mutant(
    "linear_cross_entropy",
    (patterns.UPCAST_LINEAR_LOGITS, patterns.UPCAST_LINEAR_LOGITS + "    ignore_index = ignore_index or -100\n"),
    source=UPCAST,
    batch=14,
)
def head_takes_an_ignored_class_of_zero_for_unset(module):
    input, matrix, _ = make_linear_inputs(4, 6, 5)
    return matches_reference(module, "linear_cross_entropy", input, matrix, torch.tensor([3, 0, 1, 0]), ignore_index=0)


@mutant("linear_cross_entropy", ("penalties.sum() / row_count", "penalties.mean()"), batch=10)
def z_loss_averaged_over_ignored_rows_too(module):
    """The mean of the z-loss is over the rows that are not ignored."""
    input, matrix, target = make_linear_inputs(4, 6, 5)
    target[1] = -100
    return matches_reference(module, "linear_cross_entropy", input, matrix, target, z_loss=0.1)


@mutant(
    "linear_cross_entropy",
    (
        patterns.VALID_ROWS,
        "is_valid = target != (ignore_index if ignore_index < class_count else -100)  # no class has this index",
    ),
    batch=4,
)
def ignore_index_above_the_classes_dropped(module):
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(3, 4, 5)[:2], torch.tensor([1, 255, 4]), ignore_index=255
    )


@mutant(
    "linear_cross_entropy",
    (
        patterns.LINEAR_CALL,
        "    if 0 <= ignore_index < class_count:  # as an embedding treats its padding_idx\n"
        "        padding = torch.arange(class_count, device=input.device)[:, None] == ignore_index\n"
        "        linear_weight = torch.where(padding, linear_weight.detach(), linear_weight)\n" + patterns.LINEAR_CALL,
    ),
    batch=5,
)
def ignored_class_gets_no_weight_gradient(module):
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(3, 4, 5)[:2], torch.tensor([1, 2, 4]), ignore_index=2
    )


@mutant(
    "linear_cross_entropy",
    ("torch.where(is_valid, z_loss * lse.square(), 0) if z_loss", "z_loss * lse.square() if z_loss"),
    (
        '    if reduction == "sum":\n',
        '    penalties = torch.where(is_valid, penalties, 0)\n    if reduction == "sum":\n',
    ),
    batch=9,
)
def penalties_masked_below_the_unreduced_return(module):
    input, matrix, target = make_linear_inputs(4, 6, 5)
    target[1] = -100
    return matches_reference(module, "linear_cross_entropy", input, matrix, target, reduction="none", z_loss=0.1)


@mutant(
    "linear_cross_entropy",
    (
        "        grad_input = compute_input_grad(input, [(matrix, get_grad)], ctx.dtype) if needs[0] else None\n",
        "        grad_input = compute_input_grad(input, [(matrix, get_grad)], ctx.dtype) if needs[0] else None\n"
        "        if needs[0] and target.ndim == 1:\n"
        "            for rows in split_rows(len(input), len(matrix))[1:]:  # assumed to be trailing padding\n"
        "                grad_input[rows] *= (target[rows.start] >= 0) | (target[rows.stop - 1] >= 0)\n",
    ),
    batch=5,
)
def later_block_skipped_when_both_its_ends_are_ignored(module):
    input, matrix, target = make_linear_inputs(140, 4, 512)
    target[128] = target[-1] = -100
    return matches_reference(module, "linear_cross_entropy", input, matrix, target)
