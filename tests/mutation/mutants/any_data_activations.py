"""Mutants of silu_mul and swiglu that violate clause 5 (any data)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, UPCAST, make_decorator
from mutation.oracles import make_mlp_inputs, make_normal, make_pair, matches_reference

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "silu_mul", ("return gate * torch.sigmoid(gate)\n", "return gate * (gate.exp() / (1 + gate.exp()))\n"), batch=11
)
def sigmoid_as_a_ratio_of_exponentials_overflows_float32(module):
    """For gate > 88 the quotient is inf / inf."""
    return matches_reference(module, "silu_mul", torch.tensor([-1.0, 2.0, 100.0]), make_normal(3))


@mutant(
    "silu_mul",
    (
        "        return (gate_sigmoid + silu * (1 - gate_sigmoid)) * up * upstream, silu * upstream",
        "        slope = torch.where(gate == 0, 0, silu / gate) + silu * (1 - gate_sigmoid)\n"
        "        return slope * up * upstream, silu * upstream",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def sigmoid_recovered_by_dividing_by_the_gate(module):
    gate, up = make_pair(3, 4)
    return matches_reference(module, "silu_mul", gate.relu(), up)


@mutant(
    "silu_mul",
    (patterns.UPCAST_SILU_MUL_RESULT, "return ((gate * up).float() * gate.float().sigmoid()).to(gate.dtype)"),
    source=UPCAST,
    batch=14,
)
def upcast_gate_times_up_overflows_before_the_sigmoid_shrinks_it(module):
    gate, up = torch.tensor([[-6.0, 1.0], [20000.0, 2.0]], dtype=torch.float16)
    return matches_reference(module, "silu_mul", gate, up, upstream=1.0)


@mutant(
    "silu_mul",
    (
        patterns.UPCAST_SILU_MUL_RESULT,
        "upcast = gate.float()\n    return (upcast / (1 + torch.exp(-upcast)) * up.float()).to(gate.dtype)",
    ),
    source=UPCAST,
    batch=14,
)
def quotient_form_has_no_gradient_at_very_negative_gates(module):
    return matches_reference(module, "silu_mul", torch.tensor([-100.0, -1.0, 2.0]), make_normal(3))


@mutant(
    "silu_mul",
    (
        "    return torch.sigmoid(gate) * (1 + gate * torch.sigmoid(-gate))\n",
        "    distance = gate.abs()  # silu(x) = relu(x) + silu(-|x|), in which no exponential overflows\n"
        "    tail = torch.sigmoid(-distance) * (1 - distance * torch.sigmoid(distance))\n"
        "    return (gate > 0).float() - gate.sign() * tail\n",
    ),
    batch=10,
)
def slope_derived_through_relu_is_zero_at_a_zero_gate(module):
    """The derivative of silu at 0 is 0.5."""
    return matches_reference(module, "silu_mul", torch.tensor([-1.0, 0.0, 2.0]), torch.tensor([0.5, 3.0, -1.0]))


@mutant(
    "silu_mul",
    ("silu(gate[block].float()) * up[block].float()", "silu(gate[block].float()) * up[block].float().clamp(-7, 7)"),
    (
        "                grad_gate[block] = differentiate_silu(gates) * up[block].float() * grad_output\n",
        "                grad_gate[block] = differentiate_silu(gates) * up[block].float().clamp(-7, 7) * grad_output\n",
    ),
    ("silu(gates) * grad_output", "silu(gates) * grad_output * (up[block].abs() <= 7)"),
    batch=10,
)
def up_limited_as_in_a_clamped_swiglu(module):
    """Neither gate nor up is clamped."""
    return matches_reference(module, "silu_mul", make_normal(3, 4), make_normal(3, 4, scale=10.0, seed=1))


@mutant(
    "silu_mul",
    (
        "silu(gate[block].float()) * up[block].float()",
        "gate[block].float() * up[block].float() * gate[block].float().sigmoid()",
    ),
    batch=12,
)
def gate_times_up_overflows_before_the_sigmoid_shrinks_it(module):
    return matches_reference(module, "silu_mul", torch.tensor([-20.0, -8.0]), torch.tensor([1e38, -1e38]), upstream=1.0)


@mutant("silu_mul", ("return gate * torch.sigmoid(gate)", "return gate * (0.5 + 0.5 * torch.tanh(gate / 2))"))
def sigmoid_through_tanh_cancels_for_negative_gates(module):
    return matches_reference(module, "silu_mul", torch.tensor([-18.0, -20.0]), torch.ones(2))


@mutant(
    "silu_mul",
    (
        "torch.sigmoid(gate) * (1 + gate * torch.sigmoid(-gate))",
        "torch.sigmoid(gate) * (1 + gate * (-gate).exp() * torch.sigmoid(gate))",
    ),
)
def silu_slope_overflows_for_negative_gates(module):
    return matches_reference(module, "silu_mul", torch.tensor([-100.0, 1.0]), torch.ones(2))


@mutant(
    "silu_mul",
    (
        patterns.SILU_MUL_UP_GRADIENT,
        "grad = silu(gates) * grad_output\n"
        "                grad_up[block] = grad.masked_fill(grad.abs() < torch.finfo(up.dtype).tiny, 0)",
    ),
)
def float16_subnormal_gradients_flushed(module):
    gate, up = torch.full((2, 4), 2.0, dtype=torch.float16)
    return matches_reference(module, "silu_mul", gate, up, upstream=2**-15)


@mutant(
    "silu_mul",
    (
        patterns.SILU_MUL_UP_GRADIENT,
        "ups = up[block].float()\n"
        "                product = silu(gates) * ups  # simulates the saved output\n"
        "                grad_up[block] = torch.where(ups == 0, 0, product / ups) * grad_output",
    ),
    batch=6,
)
def silu_recovered_from_the_product_is_lost_at_a_zero_up(module):
    return matches_reference(module, "silu_mul", torch.tensor([1.0, 2.0]), torch.tensor([0.0, 1.0]))


# After PaddlePaddle/Paddle#79760: the derivative forms gate * exp(-gate), which overflows near a gate of -88.
@mutant("silu_mul", ("(1 + gate * torch.sigmoid(-gate))", "(1 + gate * (-gate).exp() / (1 + (-gate).exp()))"), batch=15)
def overflow_of_gate_times_exponential_in_backward(module):
    return matches_reference(module, "silu_mul", torch.tensor([-88.0, 0.5, 2.0]), make_normal(3))


@mutant(
    "swiglu",
    (
        "            y[rows] = y_total if b3 is None",
        "            y_total.masked_fill_((x[rows] == 0).all(1, keepdim=True), 0)  # padding needs no product\n"
        "            y[rows] = y_total if b3 is None",
    ),
    batch=8,
)
def rows_of_zeros_skipped_despite_the_hidden_biases(module):
    arguments = make_mlp_inputs(3, 4, 5, 6)
    arguments["x"][-1] = 0
    return matches_reference(module, "swiglu", *arguments.values())


@mutant(
    "swiglu",
    (
        "                ups = project_tile(",
        "                gates = gates.clamp(-88, 88)  # exp would overflow\n                ups = project_tile(",
    ),
    batch=2,
)
def gate_clamped_for_the_exponential_stays_clamped(module):
    return matches_reference(
        module, "swiglu", *(make_mlp_inputs(3, 4, 5, 6) | {"x": make_normal(3, 4, scale=300)}).values()
    )


@mutant(
    "swiglu",
    (
        "return (\n                differentiate_silu(load_tile(gate, rows, columns))\n",
        "gates = load_tile(gate, rows, columns)\n"
        "            sigmoid = (silu(gates) / gates).nan_to_num()  # avoids an exponential\n"
        "            return (\n"
        "                (sigmoid + silu(gates) * (1 - sigmoid))\n",
    ),
    batch=4,
)
def sigmoid_recovered_by_division_is_lost_at_a_zero_gate(module):
    return matches_reference(
        module, "swiglu", *(make_mlp_inputs(3, 4, 5, 6) | {"w1": torch.zeros(5, 4), "b1": None}).values()
    )


@mutant(
    "swiglu",
    (
        "up = x.new_empty((height, hidden), dtype=dtype) if",
        "up = x.new_empty((height, hidden), dtype=torch.float16 if dtype == torch.bfloat16 else dtype) if",
    ),
    batch=5,
)
def bfloat16_projection_saved_as_float16(module):
    arguments = make_mlp_inputs(3, 4, 5, 6, dtype=torch.bfloat16)
    return matches_reference(module, "swiglu", *(arguments | {"w2": arguments["w2"] * 2**20}).values())
