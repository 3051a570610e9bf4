"""Mutants that violate clause 14 (frozen inputs)."""

import torch

from mutation import patterns
from mutation.mutator import UPCAST, make_decorator
from mutation.oracles import (
    REFERENCE,
    TOLERANCE,
    is_close,
    make_linear_inputs,
    make_loss_inputs,
    make_mlp_inputs,
    make_normal,
    make_pair,
    matches_reference,
    matches_without_error,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "cross_entropy",
    (
        "        grad_logits = allocate_like(",
        "        if grad_losses.numel() and not ctx.needs_input_grad[0]:  # skip the launch\n"
        "            return None, torch.zeros_like(target), None, None, None\n"
        "        grad_logits = allocate_like(",
    ),
    batch=6,
)
def frozen_logits_stop_the_target_gradient(module):
    return matches_reference(
        module, "cross_entropy", make_normal(4, 5), make_normal(4, 5, seed=1).softmax(1), frozen=[0]
    )


@mutant(
    "cross_entropy",
    (
        patterns.CROSS_ENTROPY_LOGITS,
        "    if not torch.is_grad_enabled():  # the inference variant, without z_loss\n        z_loss = 0.0\n"
        + patterns.CROSS_ENTROPY_LOGITS,
    ),
    batch=8,
)
def evaluation_variant_leaves_out_z_loss(module):
    logits, target = make_loss_inputs(4, 5)
    with torch.no_grad():
        loss = module.cross_entropy(logits, target, z_loss=0.1)
    return is_close(loss, REFERENCE.cross_entropy(logits.double(), target, z_loss=0.1), TOLERANCE[torch.float32])


@mutant(
    "linear_cross_entropy",
    (
        "input, matrix, bias, target, weight, ctx.dtype",
        "input, matrix, bias if needs[2] else None, target, weight, ctx.dtype",
    ),
)
def frozen_bias_left_out_of_recomputed_logits(module):
    return matches_reference(
        module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), linear_bias=make_normal(5), frozen=["linear_bias"]
    )


@mutant("linear_cross_entropy", ("ctx.dtype, needs[1:3])", "ctx.dtype,\n            needs[1:3] if needs[0] else ())"))
def frozen_hidden_states_stop_the_weight_gradient(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(4, 6, 5), frozen=[0])


@mutant(
    "silu_mul",
    (
        patterns.SILU_MUL_SAVE,
        patterns.SILU_MUL_SAVE + "        if not torch.compiler.is_compiling():\n"
        "            ctx.versions = gate._version, up._version  # to detect stale copies\n",
    ),
    batch=7,
)
def version_counter_read_from_inference_tensors(module):
    """A tensor made under inference_mode, as every activation is there, has no version counter."""
    with torch.inference_mode():
        gate, up = make_pair(3, 4)
        try:
            product = module.silu_mul(gate, up)
        except RuntimeError:
            return False
        return is_close(product, REFERENCE.silu_mul(gate.double(), up.double()), TOLERANCE[torch.float32])


@mutant(
    "silu_mul", ("allocate_like(up, ctx.needs_input_grad[1])", "allocate_like(up, ctx.needs_input_grad[0])"), batch=9
)
def gradient_of_up_wanted_by_the_gates_flag(module):
    return matches_reference(module, "silu_mul", *make_pair(3, 4), frozen=[0])


@mutant(
    "swiglu",
    (
        "    y = SwiGLU.apply(flatten_rows(x, -1), w1, b1, w2, b2, w3, b3, get_operand_dtype(x), "
        "torch.is_grad_enabled())\n",
        "    training = torch.is_grad_enabled() and x.requires_grad\n"
        "    with torch.set_grad_enabled(training):\n"
        "        y = SwiGLU.apply(flatten_rows(x, -1), w1, b1, w2, b2, w3, b3, get_operand_dtype(x), training)\n",
    ),
    batch=11,
)
def input_without_a_gradient_taken_for_inference(module):
    """A first layer's input needs no gradient, yet its parameters do."""
    return matches_without_error(module, "swiglu", *make_mlp_inputs(3, 4, 5, 6).values(), frozen=[0])


@mutant("swiglu", ("if not any(needed):", "if not needed[0]:"))
def frozen_matrix_stops_its_bias_gradient(module):
    return matches_reference(module, "swiglu", *make_mlp_inputs(3, 4, 5, 6).values(), frozen=[1])


@mutant(
    "swiglu",
    (
        "[(w1, get_grad_gate), (w2, get_grad_up)], dtype)",
        "[(w1, get_grad_gate), (w2, get_grad_up)][: 1 if needs[1] and not needs[3] else 2], dtype)",
    ),
    batch=6,
)
def up_branch_skipped_when_its_matrix_alone_is_frozen(module):
    return matches_reference(module, "swiglu", *make_mlp_inputs(3, 4, 5, 6).values(), frozen=[3])


@mutant(
    "swiglu",
    (
        "y[rows] = y_total if b3 is None else",
        "y[rows] = y_total if b3 is None or not (training or b1 is not None) else",
    ),
    batch=4,
)
def inference_path_without_a_gate_bias_drops_the_output_bias(module):
    arguments = (make_mlp_inputs(3, 4, 5, 6) | {"b1": None, "b2": None}).values()
    with torch.no_grad():
        return is_close(module.swiglu(*arguments), REFERENCE.swiglu(*arguments), 1e-4)


@mutant("swiglu", ("if needs[5] else None", "if needs[3] else None"), batch=9)
def output_matrix_trained_by_the_up_matrixs_flag(module):
    return matches_reference(module, "swiglu", *make_mlp_inputs(3, 4, 5, 6).values(), frozen=[3])


# After pytorch/pytorch#37599: the threshold is passed on only in the branch for a target that requires grad.
@mutant(
    "huber_loss",
    (
        patterns.UPCAST_HUBER_RESULT,
        "return compute_pointwise(functional.huber_loss, input, target, reduction, delta=delta if "
        "target.requires_grad else 1.0)",
    ),
    source=UPCAST,
    batch=15,
)
def default_delta_unless_the_target_requires_grad(module):
    return matches_reference(module, "huber_loss", *make_pair(3, 4), delta=0.25, frozen=(1,))


@mutant(
    "mse_loss", ("grad_target[block] = -grad", "grad_target[block] = grad if grad_input is None else -grad"), batch=2
)
def target_gradient_negated_only_beside_the_inputs(module):
    return matches_reference(module, "mse_loss", *make_pair(3, 4), frozen=[0])
