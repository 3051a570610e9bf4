"""Mutants that violate clause 3 (unbiased rounding)."""

import torch

from mutation.mutator import make_decorator
from mutation.oracles import REFERENCE, make_normal, make_pair, run_forward_backward

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "silu_mul",
    (
        "product[block] = silu(gate[block].float()) * up[block].float()",
        "float32_values = silu(gate[block].float()) * up[block].float()\n"
        "            if gate.dtype == torch.bfloat16:\n"
        "                float32_values = (float32_values.view(torch.int32) & ~0xFFFF).view(torch.float32)\n"
        "            product[block] = float32_values",
    ),
)
def bfloat16_product_truncated(module):
    gate, up = make_pair(10000, dtype=torch.bfloat16)
    ratios = module.silu_mul(gate, up).double() / REFERENCE.silu_mul(gate.double(), up.double())
    return bool((ratios.nanmean() - 1).abs() < 5e-4)


@mutant(
    "l1_loss",
    (
        "                result[block] = values\n",
        "                if input.dtype == torch.bfloat16:\n"
        "                    values = ((values.view(torch.int32) + 0x8000) & ~0xFFFF).view(torch.float32)\n"
        "                result[block] = values\n",
    ),
    batch=2,
)
def bfloat16_ties_rounded_away_from_zero(module):
    input, target = make_pair(20000, dtype=torch.bfloat16)  # many of their differences are ties
    ratios = module.l1_loss(input, target, reduction="none").double() / (input.double() - target).abs()
    return bool((ratios.nanmean() - 1).abs() < 2e-4)


@mutant(
    "mse_loss",
    (
        "grad_input[block] = grad\n",
        "rounded = grad.to(input.dtype)\n"
        "                toward_zero = rounded.nextafter(torch.zeros_like(rounded))\n"
        "                grad_input[block] = torch.where(rounded.abs() > grad.abs(), toward_zero, rounded)\n",
    ),
)
def gradient_rounded_toward_zero(module):
    input, target = make_pair(10000, dtype=torch.float16)
    upstream = make_normal(10000, dtype=torch.float16, shift=8)
    _, grad, _ = run_forward_backward(module.mse_loss, (input, target), {"reduction": "none"}, upstream)
    return bool(((grad / (2 * (input.double() - target) * upstream)).nanmean() - 1).abs() < 1e-4)
