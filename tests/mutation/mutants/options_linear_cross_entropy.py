"""Mutants of linear_cross_entropy that violate clause 7 (options together)."""

from mutation import patterns
from mutation.mutator import SEQUENTIAL, UPCAST, make_decorator
from mutation.oracles import make_class_weights, make_linear_inputs, make_normal, matches_reference

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "linear_cross_entropy",
    (
        patterns.SEQUENTIAL_LINEAR_LOGITS,
        patterns.SEQUENTIAL_LINEAR_LOGITS
        + "    if logits.shape[-1] > 64 and weight is None and not label_smoothing:  # whole tiles, masked\n"
        "        class_count = logits.shape[-1]\n"
        "        logits = torch.nn.functional.pad(logits, (0, -class_count % 64), value=-math.inf)\n"
        "        target = torch.where((target >= class_count) & (target != ignore_index), "
        "logits.shape[-1], target)\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def softcap_unmasks_the_padding_of_the_vocabulary(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(3, 4, 70), softcap=2.0)


@mutant(
    "linear_cross_entropy",
    (
        patterns.SEQUENTIAL_LINEAR_LOGITS,
        patterns.SEQUENTIAL_LINEAR_LOGITS
        + '    if reduction == "mean" and len(logits) > 256 and target.shape == logits.shape[:1]:\n'
        "        options = (weight, ignore_index, reduction, label_smoothing, z_loss, softcap)\n"
        "        valid_count = (target != ignore_index).sum().clamp(min=1)\n"
        "        means = [\n"
        "            get_loss(rows, chunk_target, *options)[0] * "
        "((chunk_target != ignore_index).sum().float() / valid_count)\n"
        "            for rows, chunk_target in zip(logits.split(256), target.split(256))\n"
        "        ]\n"
        "        return sum_all(torch.stack(means))\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def chunk_means_merged_by_rows_and_not_by_class_weight(module):
    input, matrix, target = make_linear_inputs(300, 4, 5)
    return matches_reference(
        module, "linear_cross_entropy", input, matrix, target.sort().values, weight=make_class_weights(5)
    )


@mutant(
    "linear_cross_entropy",
    (
        patterns.UPCAST_LINEAR_LOGITS,
        patterns.UPCAST_LINEAR_LOGITS
        + "    if weight is None and not label_smoothing:  # align the rows with masked classes\n"
        "        logits = functional.pad(logits, (0, -logits.shape[1] % 8), value=-math.inf)\n",
    ),
    source=UPCAST,
    batch=14,
)
def cap_unmasks_the_classes_added_for_alignment(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), softcap=2.0)


@mutant(
    "linear_cross_entropy",
    (
        "        return project_tile(input, matrix, bias, dtype, rows, columns)\n\n"
        "    return TiledLoss(read_tile, matrix.shape[0], target, weight, *options)\n",
        "        return project_tile(input, matrix, bias, dtype, rows, columns)\n\n"
        "    def get_capped_logits(rows, columns):  # the product's own scale factor does the division\n"
        "        tile = project_tile(input, matrix, None, dtype, rows, columns) / loss.softcap\n"
        "        return loss.softcap * torch.tanh(tile if bias is None else tile + bias[columns].to(dtype))\n\n"
        "    loss = TiledLoss(read_tile, matrix.shape[0], target, weight, *options)\n"
        "    if loss.softcap is not None:\n"
        "        loss.get_logits = get_capped_logits\n"
        "    return loss\n",
    ),
    batch=8,
)
def softcaps_division_folded_into_the_product_misses_the_bias(module):
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), linear_bias=make_normal(5), softcap=5.0
    )


@mutant("linear_cross_entropy", ("losses.sum() / divisor +", "losses.sum() / divisor.clamp(min=1) +"), batch=2)
def guard_against_no_rows_clamps_small_class_weights(module):
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), weight=make_class_weights(5) / 100
    )


@mutant(
    "linear_cross_entropy",
    (
        patterns.SMOOTHING,
        "label_fraction = label_probs.new_full((), 1 - self.smoothing)\n"
        "            label_probs = label_fraction * (label_probs + "
        "self.smoothing / self.class_count / label_fraction)",
    ),
    batch=2,
)
def full_smoothing_divides_by_zero(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), label_smoothing=1.0)


# The slope 2 * z * lse is recovered from the saved penalty, as 2 * sqrt(z * penalty).
@mutant(
    "linear_cross_entropy",
    (
        "        maxima, log_sums, masses = statistics\n",
        "        maxima, log_sums, masses = statistics\n        grad_lse = grad_lse * (maxima + log_sums).sign()\n",
    ),
    batch=2,
)
def z_loss_gradient_loses_the_sign_of_logsumexp(module):
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), linear_bias=make_normal(5, shift=-8), z_loss=0.01
    )


@mutant(
    "linear_cross_entropy",
    (
        "grad = grad * (1 - (logits / self.softcap).square())",
        "penalty = probs * grad_lse[rows]\n"
        "                grad = (grad - penalty) * (1 - (logits / self.softcap).square()) + penalty",
    ),
    batch=4,
)
def z_loss_gradient_added_after_the_softcaps_slope(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), softcap=2.0, z_loss=0.01)


@mutant(
    "linear_cross_entropy",
    (
        "        return project_tile(input, matrix, bias, dtype, rows, columns)\n",
        "        return project_tile(input, matrix, bias if options[1] is None else None, dtype, rows, columns)\n",
    ),
    (
        "    return TiledLoss(read_tile, matrix.shape[0], target, weight, *options)\n",
        "    loss = TiledLoss(read_tile, matrix.shape[0], target, weight, *options)\n"
        "    if bias is not None and loss.softcap is not None:\n"
        "        activated = loss.get_logits\n"
        "        loss.get_logits = lambda rows, columns: activated(rows, columns) + "
        "bias[columns].to(dtype).float()\n"
        "    return loss\n",
    ),
    batch=7,
)
def epilogue_adds_the_bias_after_the_softcap(module):
    """The matrix unit applies its activation first."""
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), linear_bias=make_normal(5), softcap=2.0
    )
