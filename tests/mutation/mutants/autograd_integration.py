"""Mutants that violate clauses 19, 21 and 39 (second backward, checkpointing, results changed in place).

Like a kernel's stores, writes through .data bypass autograd's version checks.
"""

from types import SimpleNamespace

from torch.utils.checkpoint import checkpoint

from mutation import patterns
from mutation.mutator import make_decorator
from mutation.oracles import is_backward_repeatable, make_loss_inputs, make_mlp_inputs, matches_without_error

MUTANTS = []
mutant = make_decorator(MUTANTS)


# Clause 19: second backward


@mutant(
    "cross_entropy",
    ("softmax_scale = grad_losses * masses + grad_lse", "softmax_scale = masses.data.mul_(grad_losses) + grad_lse"),
)
def saved_statistics_scaled_in_place(module):
    logits, target = make_loss_inputs(4, 5)
    return is_backward_repeatable(module.cross_entropy(logits.requires_grad_(), target), logits)


@mutant(
    "swiglu",
    (
        patterns.SWIGLU_GRADIENTS,
        "        if needs[5] and not torch.compiler.is_compiling():  # the activation reuses the buffer of up\n"
        "            for rows in split_rows(*up.shape):\n"
        "                for columns in split_columns(up.shape[1]):\n"
        "                    up.data[rows, columns] = get_hidden(rows, columns)\n" + patterns.SWIGLU_GRADIENTS,
    ),
    batch=6,
)
def activation_rebuilt_over_the_saved_projection(module):
    arguments = [value.requires_grad_() for value in make_mlp_inputs(3, 4, 5, 6).values()]
    return is_backward_repeatable(module.swiglu(*arguments), arguments[0])


# Clause 21: activation checkpointing


# After state-spaces/mamba#1021: backward reads ctx.saved_tensors twice, which non-reentrant checkpointing forbids.
@mutant(
    "cross_entropy",
    (
        patterns.CROSS_ENTROPY_UNPACK,
        '        require(len(ctx.saved_tensors) > 0, "nothing was saved")\n' + patterns.CROSS_ENTROPY_UNPACK,
    ),
    batch=15,
)
def second_unpacking_of_saved_tensors_in_a_guard(module):
    logits, target = make_loss_inputs(4, 5)
    try:
        checkpoint(module.cross_entropy, logits.requires_grad_(), target, use_reentrant=False).backward()
    except RuntimeError:
        return False
    return True


# Checkpointing lets each saved tensor be unpacked only once.
@mutant("swiglu", ("ctx.needs_input_grad, gate.dtype", "ctx.needs_input_grad, ctx.saved_tensors[-1].dtype"))
def saved_tensors_unpacked_twice(module):
    checkpointed = SimpleNamespace(swiglu=lambda *inputs: checkpoint(module.swiglu, *inputs, use_reentrant=False))
    return matches_without_error(checkpointed, "swiglu", *make_mlp_inputs(3, 4, 5, 6).values())


# Clause 39: results changed in place


# After NVIDIA-NeMo/Automodel#2584: the Function returns a view, so the caller cannot update the output in place.
@mutant("swiglu", ("        return y\n", "        return y.view(y.shape)\n"), batch=15)
def output_that_is_a_view_made_inside_the_function(module):
    x, *parameters = make_mlp_inputs(4, 8, 12, 8).values()
    output = module.swiglu(x.requires_grad_(), *parameters)
    try:
        output += x
        output.sum().backward()
    except RuntimeError:
        return False
    return True
