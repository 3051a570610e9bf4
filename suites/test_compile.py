"""The operator works under torch.compile and graph capture, and does not synchronize with the host."""

from collections.abc import Iterable

from kernelproof.generation.context import ALL_BASE_CASES, BaseCase, GenerationContext
from kernelproof.runner.checks import Cases, check
from kernelproof.schema.case import Case
from kernelproof.schema.clause import Clause


def _disable_poison(cases: Iterable[Case]) -> Cases:
    """Disables poisoning, because deterministic mode changes the code that the compiler generates."""
    return (case.replace_fields(poison=False) for case in cases)


@check(Clause.COMPILED, scenarios=("traced",), high_interpreter_cost=True, min_level="ci")
def test_traced_features(context: GenerationContext) -> Cases:
    """An implementation may have a separate code path for tracing, which must implement every feature too."""
    operator, small = context.operator, context.operator.sizes.small
    all_options_case = context.make_all_options_case(small)
    inputs, gradient_names = (
        operator.get_inputs(all_options_case),
        [argument.name for argument in operator.get_inputs_requiring_grad(all_options_case)],
    )
    cases = [
        *(
            context.make_typical_case(small, options={name: option.choices[0]})
            for name, option in operator.options.items()
        ),
        *(context.make_typical_case(small, given=(name,)) for name in operator.optional[:2]),
        *(
            all_options_case.replace_fields(frozen=tuple(frozen))
            for frozen in (gradient_names[:1], gradient_names[1:], gradient_names)
            if frozen
        ),
        *(
            all_options_case.replace_fields(layouts={argument.name: layout for argument in inputs})
            for layout in ("transposed", "stepped")
        ),
        all_options_case.replace_fields(autocast=operator.autocasts[-1]),
        all_options_case.replace_fields(sizes=context.replace_batch_size(small, 0)),
        context.make_typical_case(context.make_small_sizes(operator.ranks[-1])),
    ]
    yield from _disable_poison(context.distribute_across_dtypes(cases, below="acceptance"))


@check(Clause.COMPILED_DYNAMIC, scenarios=("traced_dynamic",), high_interpreter_cost=True)
def test_traced_dynamic(context: GenerationContext) -> Cases:
    small = context.operator.sizes.small
    if context.level == "smoke":
        base_cases = [context.make_most_complex_case(small, BaseCase.UNREDUCED | BaseCase.REDUCED)]
    else:
        base_cases = context.make_base_cases(small)
    yield from _disable_poison(context.distribute_across_dtypes(base_cases, below="acceptance"))


@check(Clause.COMPILED, scenarios=("compiled",), high_interpreter_cost=True, high_memory=True, min_level="ci")
def test_compiled(context: GenerationContext) -> Cases:
    yield from _disable_poison(
        context.distribute_across_dtypes(
            context.make_base_cases(context.operator.sizes.small, BaseCase.PLAIN | BaseCase.REDUCED), below="acceptance"
        )
    )
    if context.level == "acceptance":
        yield from _disable_poison(context.get_directed_cases(Clause.COMPILED))


@check(
    Clause.COMPILED_DYNAMIC,
    scenarios=("compiled_dynamic",),
    high_interpreter_cost=True,
    min_level="ci",
    applies=GenerationContext.is_chosen_dtype,
)
def test_compiled_dynamic(context: GenerationContext) -> Cases:
    names = (
        ALL_BASE_CASES
        if context.level == "acceptance"
        else BaseCase.UNREDUCED | BaseCase.EXTENDED | BaseCase.SUMMED_VARIANT
    )
    yield from _disable_poison(context.make_base_cases(context.operator.sizes.small, names))


@check(
    Clause.COMPILED_INVALID_ARGUMENTS,
    scenarios=("compiled_refusal",),
    min_level="ci",
    applies=lambda context: context.is_chosen_dtype() and context.list_invalid_arguments(Clause.INVALID_ARGUMENTS),
)
def test_bad_arguments_when_compiled(context: GenerationContext) -> Cases:
    invalid_arguments = context.list_invalid_arguments(Clause.INVALID_ARGUMENTS)
    yield from _disable_poison(
        context.make_case(context.operator.sizes.small, misuse=name) for name in invalid_arguments
    )


@check(
    Clause.COMPILED_INVALID_ARGUMENTS,
    scenarios=("compiled_bad_label",),
    min_level="ci",
    applies=lambda context: context.is_chosen_dtype() and context.list_invalid_arguments(Clause.LABEL_RANGE),
)
def test_target_out_of_range_when_compiled(context: GenerationContext) -> Cases:
    invalid_arguments = context.list_invalid_arguments(Clause.LABEL_RANGE)
    yield from _disable_poison(
        context.make_case(context.operator.sizes.small, misuse=name) for name in invalid_arguments[:2]
    )


@check(Clause.NO_SYNC, scenarios=("no_sync",), applies=GenerationContext.is_on_cuda)
def test_no_host_synchronisation(context: GenerationContext) -> Cases:
    yield from _disable_poison(
        context.distribute_across_dtypes(context.make_base_cases(context.operator.sizes.medium[-1]))
    )


@check(Clause.GRAPH_CAPTURE, scenarios=("captured",), applies=GenerationContext.is_on_cuda)
def test_graph_capture(context: GenerationContext) -> Cases:
    base_cases = [
        context.make_typical_case(context.operator.sizes.small),
        context.make_all_options_case(context.operator.sizes.medium[-1]),
    ]
    yield from _disable_poison(context.distribute_across_dtypes(base_cases, below="acceptance"))


def _has_single_launch(context: GenerationContext) -> bool:
    is_selected = context.level == "acceptance" or context.is_chosen_dtype()
    return context.is_on_cuda() and is_selected and any(context.get_directed_cases(Clause.ONE_LAUNCH))


@check(Clause.ONE_LAUNCH, scenarios=("one_launch",), min_level="ci", applies=_has_single_launch)
def test_one_launch(context: GenerationContext) -> Cases:
    yield from _disable_poison(context.get_directed_cases(Clause.ONE_LAUNCH))
