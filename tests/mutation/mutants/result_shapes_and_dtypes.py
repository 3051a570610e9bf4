"""Mutants that violate clause 9 (shapes and dtypes of results)."""

from mutation import patterns
from mutation.mutator import UPCAST, make_decorator
from mutation.oracles import make_linear_inputs, make_mlp_inputs, make_normal, matches_reference

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "linear_cross_entropy",
    (
        patterns.LINEAR_RESULT,
        "    loss = reduce_rows(losses, lse, target, weight, class_count, ignore_index, reduction, z_loss)\n"
        '    return loss[target != ignore_index] if reduction == "none" else loss  # as if deleted',
    ),
    batch=10,
)
def ignored_rows_deleted_from_the_unreduced_loss(module):
    """An ignored row keeps its index, with a loss of 0."""
    input, matrix, target = make_linear_inputs(4, 6, 5)
    target[1] = -100
    return matches_reference(module, "linear_cross_entropy", input, matrix, target, reduction="none")


@mutant("linear_cross_entropy", (patterns.LINEAR_RESULT, patterns.LINEAR_RESULT + ".squeeze()"), batch=2)
def single_row_squeezed_to_a_scalar(module):
    return matches_reference(module, "linear_cross_entropy", *make_linear_inputs(1, 4, 5), reduction="none")


@mutant(
    "swiglu",
    ("w3, b3).to(get_operand_dtype(x))", "w3, b3).to(get_operand_dtype(x)).squeeze(0)"),
    ("upcast = x.float()  #", "upcast = torch.atleast_2d(x).float()  #"),
    source=UPCAST,
    batch=14,
)
def batch_of_one_is_squeezed_like_an_unbatched_input(module):
    return module.swiglu(*make_mlp_inputs(1, 4, 5, 6).values()).shape == (1, 6)


@mutant(
    "swiglu",
    ("y.reshape(*x.shape[:-1], w3.shape[0])", "y.reshape(*x.shape[:-1], w3.shape[0]) if x.ndim > 2 else y"),
    batch=5,
)
def vector_input_comes_back_as_a_row(module):
    return matches_reference(module, "swiglu", *(make_mlp_inputs(1, 4, 5, 6) | {"x": make_normal(4)}).values())


@mutant(
    "mse_loss",
    (patterns.POINTWISE_SAVE, "        ctx.save_for_backward(input, target.contiguous())\n"),
    ("allocate_like(target, ctx.needs_input_grad[1])", "allocate_like(target, target.requires_grad)"),
    batch=11,
)
def need_of_a_gradient_read_from_the_contiguous_copy(module):
    """A copy made inside forward never requires a gradient."""
    return matches_reference(module, "mse_loss", make_normal(3, 4), make_normal(4, 3, seed=1).T)
