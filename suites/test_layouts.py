"""The result does not depend on the memory layout of a tensor."""

from collections.abc import Iterable

from kernelproof.generation.context import BaseCase, GenerationContext
from kernelproof.operators.constraints import Sizes
from kernelproof.runner.checks import Cases, check
from kernelproof.schema.case import Case
from kernelproof.schema.clause import Clause
from kernelproof.schema.layouts import LARGE_OFFSET_LAYOUTS, SMALL_OFFSET_LAYOUTS


def _vary_layouts(context: GenerationContext, base_cases: list[Case], layouts: Iterable[str]) -> Cases:
    for base_case in base_cases:
        for tensor in context.operator.get_tensors(base_case):
            cases = (
                context.operator.normalize_case(base_case.replace_fields(layouts={tensor.name: layout}))
                for layout in layouts
            )
            yield from (case for case in cases if case.layouts)


def _make_covering_cases(context: GenerationContext, sizes: Sizes) -> list[Case]:
    """Returns an unreduced case, a reduced case, and each other base case that has an additional tensor."""

    def get_tensor_keys(case: Case) -> set[tuple[str, tuple[str, ...]]]:
        return {(tensor.name, tensor.axes) for tensor in context.operator.get_tensors(case)}

    base_cases = context.make_base_cases(sizes, BaseCase.UNREDUCED | BaseCase.REDUCED)
    covered_keys = {key for case in base_cases for key in get_tensor_keys(case)}
    others = context.select_base_cases(sizes, BaseCase.EXTENDED | BaseCase.UNREDUCED_VARIANT | BaseCase.SUMMED_VARIANT)
    return base_cases + [case for case in others if get_tensor_keys(case) - covered_keys]


@check(Clause.LAYOUTS)
def test_layout_of_each_tensor(context: GenerationContext) -> Cases:
    default_rank, *others = context.operator.ranks
    base_cases = (
        _make_covering_cases(context, context.operator.sizes.small)
        if context.level == "smoke"
        else context.make_base_cases(context.operator.sizes.small)
    )
    yield from context.distribute_across_dtypes(
        _vary_layouts(context, base_cases, SMALL_OFFSET_LAYOUTS), below="acceptance"
    )
    high_rank_layouts = ["transposed", "permuted", "channels_last", "sliced", "one_row"]
    for axes in others if context.level != "smoke" else others[-1:]:
        layouts = high_rank_layouts if len(axes) > len(default_rank) else ["stepped"]
        yield from context.distribute_across_dtypes(
            _vary_layouts(context, _make_covering_cases(context, context.make_small_sizes(axes)), layouts),
            below="acceptance",
        )


@check(Clause.LAYOUTS)
def test_layout_of_each_tensor_at_aligned_sizes(context: GenerationContext) -> Cases:
    """Whole, aligned tiles take the vector path, which must still use every stride."""
    names = BaseCase.UNREDUCED if context.level == "smoke" else BaseCase.UNREDUCED | BaseCase.REDUCED
    base_cases = context.make_base_cases(context.operator.sizes.medium[0], names)
    layouts = ("offset", "stepped", "padded_evenly", "one_row", "one_column")
    yield from context.distribute_across_dtypes(_vary_layouts(context, base_cases, layouts), below="acceptance")
    for axes in (axes for axes in context.operator.ranks if len(axes) == len(context.operator.ranks[0]) + 1):
        sizes = context.replace_batch_size({axis: context.operator.sizes.medium[0].get(axis, 8) for axis in axes}, 2)
        high_rank_layouts = ("channels_last", "channels_last_spaced", "spaced")
        yield from context.distribute_across_dtypes(
            _vary_layouts(context, context.make_base_cases(sizes, BaseCase.PLAIN), high_rank_layouts),
            below="acceptance",
        )


@check(Clause.LAYOUTS, high_interpreter_cost=True)
def test_layout_of_all_tensors(context: GenerationContext) -> Cases:
    """The sizes select the aligned code paths, or require a second tile."""
    yield from context.distribute_across_dtypes(
        (
            base_case.replace_fields(
                layouts={tensor.name: layout for tensor in context.operator.get_tensors(base_case)[start_index:]}
            )
            for sizes in context.operator.sizes.medium
            for base_case in context.make_most_complex_cases(sizes, 2)
            for layout, start_index in (
                ("offset", 0),
                ("padded", 0),
                ("padded_evenly", 0),
                ("transposed", 0),
                ("half", 1),
            )
        ),
        below="acceptance",
    )


@check(Clause.LAYOUTS, min_level="ci")
def test_one_layout_for_all_inputs(context: GenerationContext) -> Cases:
    """A kernel may have a fast path for a layout that all inputs share, such as skipping repeated rows."""
    operator = context.operator
    base_cases = [
        context.make_plain_case(operator.sizes.small, options=options) for options in context.list_reduction_options()
    ]
    cases = (
        base_case.replace_fields(layouts={argument.name: layout for argument in operator.get_inputs(base_case)})
        for layout, definition in SMALL_OFFSET_LAYOUTS.items()
        if definition.min_ndim <= 2 and not definition.partner
        for base_case in base_cases
    )
    yield from context.distribute_across_dtypes(cases, below="acceptance")


@check(Clause.LAYOUTS)
def test_permuted_dimensions(context: GenerationContext) -> Cases:
    """A kernel may iterate in memory order when all tensors have the same layout."""
    yield from context.distribute_across_dtypes(
        (
            base_case.replace_fields(layouts={tensor.name: layout for tensor in get_tensors(base_case)})
            for axes in context.operator.ranks[:: 1 if context.level != "smoke" else 4]
            for base_case in context.make_base_cases(
                context.make_small_sizes(axes), BaseCase.UNREDUCED | BaseCase.UNREDUCED_VARIANT
            )
            for layout in ("transposed", *("permuted", "channels_last") * (len(axes) > 2))
            for get_tensors in (context.operator.get_inputs, context.operator.get_tensors)
        ),
        below="acceptance",
    )


@check(
    Clause.LAYOUTS,
    high_interpreter_cost=True,
    applies=lambda context: any(argument.may_share for argument in context.operator.arguments),
)
def test_arguments_in_one_storage(context: GenerationContext) -> Cases:
    operator = context.operator
    square = dict.fromkeys(operator.sizes.small, 16)
    shared = (
        operator.normalize_case(
            base_case.replace_fields(
                layouts={argument.name: layout for argument in operator.get_inputs(base_case) if argument.may_share}
            )
        )
        for sizes in (operator.sizes.small, square)
        for base_case in context.make_base_cases(sizes, BaseCase.PLAIN | BaseCase.UNREDUCED | BaseCase.REDUCED)
        for layout, definition in SMALL_OFFSET_LAYOUTS.items()
        if definition.partner
    )
    yield from context.distribute_across_dtypes(case for case in shared if case.layouts)


@check(Clause.LAYOUTS, scenarios=("derived",), min_level="ci")
def test_non_leaf_inputs(context: GenerationContext) -> Cases:
    yield from context.distribute_across_dtypes(
        context.make_base_cases(context.operator.sizes.small), below="acceptance"
    )
    yield context.make_plain_case(context.operator.sizes.small)


@check(Clause.LARGE_OFFSETS, high_memory=True)
def test_large_offsets(context: GenerationContext) -> Cases:
    operator = context.operator
    small = _vary_layouts(context, _make_covering_cases(context, operator.sizes.small), LARGE_OFFSET_LAYOUTS)
    yield from context.distribute_across_dtypes(small, below="acceptance")
    aligned = _vary_layouts(
        context, context.make_base_cases(operator.sizes.medium[0], BaseCase.UNREDUCED), ["far_rows"]
    )
    yield from context.distribute_across_dtypes(aligned, below="acceptance")
