"""The operator handles empty reductions, infinities, NaN and invalid arguments."""

from kernelproof.generation.context import BaseCase, GenerationContext
from kernelproof.runner.checks import Cases, check
from kernelproof.schema.clause import Clause


def _has_empty_cases(context: GenerationContext) -> bool:
    operator = context.operator
    has_empty_axis = any(operator.axes[axis].min_size == 0 for axis in (*operator.ranks[0], *operator.ranks[-1]))
    return has_empty_axis or context.has_distributions(Clause.EMPTY)


@check(Clause.EMPTY, applies=_has_empty_cases)
def test_empty_reduction(context: GenerationContext) -> Cases:
    operator = context.operator
    yield from context.distribute_across_dtypes(
        context.vary_distributions(context.make_base_cases(operator.sizes.small), Clause.EMPTY)
    )
    for axes in (operator.ranks[0], operator.ranks[-1]):
        empty = (context.make_small_sizes(axes) | {axis: 0} for axis in axes if operator.axes[axis].min_size == 0)
        base_cases = (base_case for sizes in empty for base_case in context.make_base_cases(sizes))
        yield from context.distribute_across_dtypes(
            base_cases, below="ci" if axes == operator.ranks[0] else "acceptance"
        )


@check(Clause.MASKED, high_interpreter_cost=True, applies=lambda context: context.has_distributions(Clause.MASKED))
def test_masked_classes(context: GenerationContext) -> Cases:
    yield from context.get_directed_cases(Clause.MASKED)
    base_cases = [
        context.remove_excluded_options(base_case, Clause.MASKED)
        for sizes in (context.operator.sizes.small, context.operator.sizes.medium[-1])
        for base_case in context.make_base_cases(
            sizes, BaseCase.PLAIN | BaseCase.UNREDUCED | BaseCase.REDUCED | BaseCase.EXTENDED
        )
    ]
    yield from context.distribute_across_dtypes(context.vary_distributions(base_cases, Clause.MASKED))


@check(Clause.NAN, scenarios=("forward",), applies=GenerationContext.has_gradients, high_interpreter_cost=True)
def test_nan_propagation(context: GenerationContext) -> Cases:
    base_cases = [
        *context.make_base_cases(context.operator.sizes.small),
        *context.make_base_cases(context.operator.sizes.medium[-1], BaseCase.PLAIN | BaseCase.UNREDUCED),
    ]
    yield from context.distribute_across_dtypes(
        # The default data ignores no row, so the NaN contributes to the result.
        context.remove_excluded_options(base_case, Clause.NAN).replace_fields(data={argument.name: "nan"})
        for base_case in base_cases
        for argument in context.operator.get_inputs_requiring_grad(base_case)
    )


def _has_several_float_inputs(context: GenerationContext) -> bool:
    inputs = context.operator.get_inputs_requiring_grad(context.make_case(context.operator.sizes.small))
    return len(inputs) > 1 and any(len(argument.distributions) > 1 for argument in inputs)


@check(Clause.NAN, scenarios=("forward",), min_level="ci", applies=_has_several_float_inputs)
def test_nan_with_each_distribution(context: GenerationContext) -> Cases:
    """A kernel may skip the work for a zero or a saturated value, although another input has a NaN there."""
    base_case = context.make_most_complex_case(context.operator.sizes.small, BaseCase.UNREDUCED).replace_fields(data={})
    names = [argument.name for argument in context.operator.get_inputs_requiring_grad(base_case)]
    cases = (case for case in context.vary_distributions([base_case], Clause.RANGE) if case.data.keys() <= set(names))
    nan_cases = (case.extend_fields(data={name: "nan"}) for case in cases for name in names if name not in case.data)
    yield from context.distribute_across_dtypes(nan_cases, below="acceptance")


@check(Clause.NAN, scenarios=("forward",), applies=GenerationContext.has_gradients, high_interpreter_cost=True)
def test_nan_in_partial_sums(context: GenerationContext) -> Cases:
    operator = context.operator
    yield from context.get_directed_cases(Clause.NAN)
    for axis in operator.ranks[0]:
        longest = context.make_case(max(operator.sizes.edge, key=lambda sizes: sizes.get(axis, 0)))
        names = [argument.name for argument in operator.get_inputs_requiring_grad(longest)][:2]
        yield from context.distribute_across_dtypes(
            (longest.replace_fields(data={name: "nan"}) for name in names), below="acceptance"
        )


def _generate_invalid_cases(context: GenerationContext, clause: Clause) -> Cases:
    small = context.operator.sizes.small
    # Validation that is delegated to a later operator can be missing on the path of another reduction or option.
    base_cases = [context.make_case(small), context.make_all_options_case(small, "none").replace_fields(data={})]
    base_cases += [
        context.make_case(small, given=(variant,))
        for variant in context.operator.variants
        if clause == Clause.INVALID_ARGUMENTS
    ]
    if context.level != "smoke":  # it can also be missing on the path that processes a large input in blocks
        base_cases.append(context.make_case(context.replace_batch_size(dict.fromkeys(small, 4), 33000)))
    invalid_arguments = context.list_invalid_arguments(clause)
    return (
        base_case.replace_fields(misuse=misuse, poison=False)
        for misuse in invalid_arguments
        for base_case in base_cases
    )


@check(
    Clause.INVALID_ARGUMENTS,
    scenarios=("refusal",),
    applies=lambda context: context.list_invalid_arguments(Clause.INVALID_ARGUMENTS),
)
def test_bad_arguments(context: GenerationContext) -> Cases:
    yield from context.distribute_across_dtypes(
        _generate_invalid_cases(context, Clause.INVALID_ARGUMENTS), below="acceptance"
    )


@check(
    Clause.LABEL_RANGE,
    scenarios=("bad_label",),
    applies=lambda context: context.list_invalid_arguments(Clause.LABEL_RANGE),
)
def test_target_out_of_range(context: GenerationContext) -> Cases:
    yield from context.distribute_across_dtypes(
        _generate_invalid_cases(context, Clause.LABEL_RANGE), below="acceptance"
    )
