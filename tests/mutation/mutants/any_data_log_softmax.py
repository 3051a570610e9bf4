"""Mutants of log_softmax that violate clause 5 (any data)."""

import torch

from mutation import patterns
from mutation.mutator import UPCAST, make_decorator
from mutation.oracles import make_normal, matches_reference

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "log_softmax",
    (
        patterns.UPCAST_LOG_SOFTMAX_RESULT,
        "upcast = input.float()\n"
        "    return (upcast - upcast.logsumexp(dim, keepdim=True).to(input.dtype)).to(input.dtype)",
    ),
    source=UPCAST,
    batch=14,
)
def row_normaliser_stored_in_the_logits_dtype(module):
    return matches_reference(module, "log_softmax", make_normal(6, 9, dtype=torch.float16, shift=300))


@mutant(
    "log_softmax",
    (
        patterns.LOG_SOFTMAX_OUTPUT,
        "        for rows in split_rows(*input.shape):  # the maximum's term is 1, which log1p adds exactly\n"
        "            rest = torch.zeros_like(maxima[rows])\n"
        "            for columns in split_columns(input.shape[1]):\n"
        "                shifted = load_tile(input, rows, columns) - maxima[rows]\n"
        "                rest += shifted.exp().masked_fill(shifted == 0, 0).sum(1, keepdim=True)\n"
        "            log_sums[rows] = rest.log1p()\n" + patterns.LOG_SOFTMAX_OUTPUT,
    ),
    batch=10,
)
def log1p_form_counts_tied_maxima_once(module):
    """A row's largest value may occur twice."""
    return matches_reference(module, "log_softmax", torch.tensor([[2.0, -1.0, 2.0, 0.5]]))


@mutant("log_softmax", ("torch.maximum(row_max, tile.amax(1, keepdim=True))", "tile.amax(1, keepdim=True)"), batch=12)
def running_sum_rescaled_to_each_tiles_own_maximum(module):
    """The algebra holds for any shift, but the factor overflows when a later tile's maximum is much lower."""
    logits = make_normal(2, 600)
    logits[:, 0] = 120
    return matches_reference(module, "log_softmax", logits)


@mutant(
    "log_softmax",
    (
        "        ctx.save_for_backward(input, maxima, log_sums)\n",
        "        if input.shape[1] == 2:  # a log-sigmoid, which needs no reduction\n"
        "            for rows in split_rows(*input.shape):\n"
        "                logit_pairs = input[rows].float()\n"
        "                output[rows] = -(logit_pairs.flip(1) - logit_pairs).exp().log1p()\n"
        "        ctx.save_for_backward(input, maxima, log_sums)\n",
    ),
    batch=8,
)
def two_class_shortcut_overflows_at_a_wide_margin(module):
    return matches_reference(module, "log_softmax", torch.tensor([[60.0, -40.0], [0.5, 1.0]]))


@mutant(
    "log_softmax",
    (
        "            new_max = torch.maximum(row_max, tile.amax(1, keepdim=True))\n",
        "            lanes = torch.arange(tile.shape[1], device=tile.device) % 64\n"
        "            reduced_lanes = tile.masked_fill(lanes >= 32, -math.inf)  # "
        "the shuffles start at a distance of 16\n"
        "            new_max = torch.maximum(row_max, reduced_lanes.amax(1, keepdim=True))\n",
    ),
    batch=7,
)
def maximum_reduced_over_half_a_wavefront(module):
    """Any shift gives the same softmax until the exponential overflows."""
    logits = make_normal(2, 64)
    logits[:, 40] = 120
    return matches_reference(module, "log_softmax", logits)


@mutant(
    "log_softmax",
    ("tile.amax(1, keepdim=True))", "tile.view(torch.int32).amax(1, keepdim=True).view(torch.float32))"),
    batch=7,
)
def integer_maximum_orders_negative_logits_backwards(module):
    """The only atomic maximum is for integers, and in a negative row it finds the minimum."""
    return matches_reference(module, "log_softmax", torch.tensor([[-1.0, -2.0, -150.0, -3.0]]))


@mutant(
    "log_softmax",
    ("(tile - new_max).exp().sum(1, keepdim=True)", "(tile * LOG2_E - new_max * LOG2_E).exp2().sum(1, keepdim=True)"),
    (patterns.CONSTANTS, patterns.CONSTANTS + "LOG2_E = math.log2(math.e)\n"),
    batch=7,
)
def scaling_for_exp2_overflows_before_the_shift(module):
    """The row is one that an attention mask has filled with the lowest finite value."""
    logits = torch.full((2, 4), torch.finfo(torch.float32).min)
    return bool(module.log_softmax(logits).isfinite().all())


@mutant(
    "log_softmax",
    (
        "        ctx.save_for_backward(input, maxima, log_sums)",
        "        ctx.save_for_backward(input, (maxima + log_sums).to(input.dtype), torch.zeros_like(maxima))",
    ),
)
def logsumexp_saved_in_the_inputs_dtype(module):
    return matches_reference(module, "log_softmax", make_normal(8, 5, dtype=torch.bfloat16, shift=100))


# Rescaling is skipped if the maximum increases by less than 2**-4, but the new maximum is still stored.
@mutant(
    "log_softmax",
    (
        "exp_sum * (row_max - new_max).exp()",
        "exp_sum * torch.where(new_max - row_max < 2**-4, 1, (row_max - new_max).exp())",
    ),
    batch=6,
)
def small_rise_of_the_maximum_skips_the_rescale(module):
    return matches_reference(module, "log_softmax", torch.linspace(0, 0.2, 2048)[None])


@mutant("log_softmax", ("torch.finfo(torch.float32).min)", "-1e4)"))
def running_maximum_starts_too_high(module):
    return bool(module.log_softmax(make_normal(2, 5, shift=-30000), dim=-1).isfinite().all())


@mutant(
    "log_softmax",
    (
        "output[rows, columns] = load_tile(input, rows, columns) - maxima[rows] - log_sums[rows]",
        "output[rows, columns] = ((load_tile(input, rows, columns) - maxima[rows]).exp() / log_sums[rows].exp()).log()",
    ),
)
def log_of_softmax_underflows(module):
    return matches_reference(module, "log_softmax", torch.tensor([[0.0, -200.0]]))


@mutant(
    "log_softmax",
    (
        "new_max = torch.maximum(row_max, tile.amax(1, keepdim=True))",
        "is_initialized = row_max > torch.finfo(torch.float32).min  # any logit of the row is a valid shift\n"
        "            new_max = torch.where(is_initialized, row_max, torch.maximum(row_max, "
        "tile.amax(1, keepdim=True)))",
    ),
    batch=2,
)
def shift_taken_from_the_first_tile_alone(module):
    input = make_normal(2, 600)
    input[:, -1] = 100
    return matches_reference(module, "log_softmax", input)


@mutant(
    "log_softmax",
    (
        "load_tile(upstream, rows, columns) - softmax * upstream_sums[rows]",
        "(load_tile(upstream, rows, columns) - softmax * upstream_sums[rows]) * (softmax != 0)",
    ),
    batch=4,
)
def gradient_zeroed_where_the_probability_underflows(module):
    return matches_reference(module, "log_softmax", torch.tensor([[0.0, 1.0, -200.0]]), upstream=1)


@mutant(
    "log_softmax",
    (
        "    for rows in split_rows(height, width):\n"
        "        row_max = torch.full_like(maxima[rows], torch.finfo(torch.float32).min)",
        "    row_max = torch.full_like(maxima, torch.finfo(torch.float32).min)\n"
        "    for rows in split_rows(height, width):\n"
        "        row_max = row_max[: rows.stop - rows.start]",
    ),
    batch=9,
)
def running_maximum_hoisted_out_of_the_loop_over_rows(module):
    """Any shift is correct unless it is far above the row's maximum."""
    logits = make_normal(130, 512)
    logits[0] += 120
    return matches_reference(module, "log_softmax", logits)


# After pytorch/pytorch#94043: the logarithm is taken of a softmax that has already underflowed.
@mutant("log_softmax", (patterns.UPCAST_LOG_SOFTMAX, "input.float().softmax(dim).log()"), source=UPCAST, batch=15)
def logarithm_of_an_underflowed_softmax(module):
    return matches_reference(module, "log_softmax", make_normal(2, 10, scale=90))


# After tenstorrent/tt-metal#10001: the row maximum is not subtracted before exp.
@mutant(
    "log_softmax",
    (patterns.UPCAST_LOG_SOFTMAX, "(input.float() - input.float().exp().sum(dim, True).log())"),
    source=UPCAST,
    batch=15,
)
def exponentials_of_unshifted_logits(module):
    return matches_reference(module, "log_softmax", make_normal(4, 32, shift=100))
