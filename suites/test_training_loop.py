"""The operator supports the uses of a training loop beyond one forward and one backward pass."""

from kernelproof.generation.context import BaseCase, GenerationContext
from kernelproof.operators.distributions import Purpose
from kernelproof.runner.checks import Cases, check
from kernelproof.schema.case import Case
from kernelproof.schema.clause import Clause


def _make_summed_cases(context: GenerationContext) -> list[Case]:
    options = context.operator.get_reduction_options("sum")
    return [context.make_typical_case(context.operator.sizes.small, options=options)] if options else []


@check(
    Clause.RESULT_IN_PLACE,
    scenarios=("result_in_place",),
    requires=("backward",),
    applies=GenerationContext.has_gradients,
    high_interpreter_cost=True,
)
def test_results_changed_in_place(context: GenerationContext) -> Cases:
    base_cases = [*context.make_base_cases(context.operator.sizes.small), *_make_summed_cases(context)]
    yield from context.distribute_across_dtypes(
        [
            *base_cases,
            *(context.make_typical_case(context.make_small_sizes(axes)) for axes in context.operator.ranks[1:]),
        ],
        "acceptance",
    )


@check(
    Clause.GRADIENT_ACCUMULATION,
    scenarios=("gradient_accumulation",),
    requires=("backward",),
    applies=GenerationContext.has_gradients,
    high_interpreter_cost=True,
)
def test_gradient_accumulation(context: GenerationContext) -> Cases:
    base_cases = context.make_base_cases(context.operator.sizes.small)
    yield from context.distribute_across_dtypes(
        [
            *base_cases,
            context.make_plain_case(context.operator.sizes.small).replace_fields(
                autocast=context.operator.autocasts[-1]
            ),
        ]
    )


@check(
    Clause.INDEPENDENT_CALLS, scenarios=("evaluation_first",), min_level="ci", applies=GenerationContext.is_chosen_dtype
)
def test_evaluation_before_training(context: GenerationContext) -> Cases:
    yield context.make_all_options_case(context.operator.sizes.small)


@check(
    Clause.LEADING_DIMENSIONS,
    scenarios=("leading_dimensions",),
    applies=lambda context: context.operator.may_flatten_batch,
    high_interpreter_cost=True,
)
def test_leading_dimensions(context: GenerationContext) -> Cases:
    yield from context.distribute_across_dtypes(
        context.make_base_cases(context.replace_batch_size(context.operator.sizes.small, 8))
    )


def _make_smooth_cases(context: GenerationContext) -> Cases:
    """Returns base cases that avoid the discontinuities of the second derivative."""
    base_cases = context.make_base_cases(context.operator.sizes.small)
    return (
        base_case.extend_fields(data=context.operator.select_distributions(Purpose.SMOOTH))
        for base_case in context.distribute_across_dtypes(base_cases, below="acceptance")
    )


@check(
    Clause.TRANSFORMS,
    scenarios=("second_derivative", "forward_mode"),
    requires=("backward", "transforms"),
    applies=GenerationContext.has_gradients,
    high_interpreter_cost=True,
)
def test_other_derivatives(context: GenerationContext) -> Cases:
    yield from _make_smooth_cases(context)


@check(Clause.TRANSFORMS, scenarios=("vmap",), requires=("transforms",), high_interpreter_cost=True)
def test_vmap(context: GenerationContext) -> Cases:
    yield from context.distribute_across_dtypes(
        context.make_base_cases(context.operator.sizes.small), below="acceptance"
    )


@check(Clause.SUBCLASSES, scenarios=("negated_view",), requires=("transforms",))
def test_negated_views(context: GenerationContext) -> Cases:
    base_case = context.make_most_complex_case(context.operator.sizes.small, BaseCase.UNREDUCED)
    tensors = (tensor for tensor in context.operator.get_tensors(base_case) if tensor.is_floating_point)
    yield from context.distribute_across_dtypes(
        (base_case.replace_fields(layouts={tensor.name: "stepped"}) for tensor in tensors), below="acceptance"
    )


@check(
    Clause.SUBCLASSES,
    scenarios=("sharded",),
    min_level="ci",
    applies=lambda context: context.is_chosen_dtype() and (context.operator.class_axis or context.operator.batch_axis),
    requires=("transforms",),
)
def test_sharded_inputs(context: GenerationContext) -> Cases:
    """Every target is in the first shard of the classes, so that a kernel which sees only that shard raises nothing."""
    sizes = {axis: size + size % 2 for axis, size in context.operator.sizes.small.items()}
    yield context.make_case(sizes, data=context.operator.select_distributions(Purpose.FIRST_SHARD), poison=False)


@check(
    Clause.RECORDED_GRAPH,
    scenarios=("make_fx",),
    min_level="ci",
    applies=GenerationContext.is_chosen_dtype,
    requires=("transforms",),
)
def test_recorded_by_make_fx(context: GenerationContext) -> Cases:
    yield from (
        base_case.replace_fields(poison=False)
        for base_case in context.make_base_cases(context.operator.sizes.small, BaseCase.PLAIN | BaseCase.REDUCED)
    )
