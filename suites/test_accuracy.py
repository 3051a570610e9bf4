"""Values and gradients are within their bounds."""

import math
from dataclasses import replace
from itertools import combinations, cycle
from random import Random

from kernelproof.generation.context import BaseCase, GenerationContext
from kernelproof.generation.sampling import draw_cases
from kernelproof.operators.distributions import Purpose
from kernelproof.runner.checks import Cases, check, count_excluded_cases
from kernelproof.schema.clause import Clause

DRAWN_CASE_COUNTS = {"smoke": 20, "ci": 150, "acceptance": 3500}  # per operator and dtype
# Small shards distribute the compilation that the first cases trigger across the workers.
SHARD_SIZES = {"smoke": 20, "ci": 30, "acceptance": 250}
MAX_BAND_ROWS = 2**12  # a kernel may have a program for each row, which the interpreter runs one by one


@check(Clause.VALUES, shards=lambda context: DRAWN_CASE_COUNTS[context.level] // SHARD_SIZES[context.level])
def test_drawn_cases(context: GenerationContext) -> Cases:
    seed = f"{context.seed} {context.operator.name} {context.dtype} {context.shard}"
    yield from draw_cases(context.operator, context.dtype, SHARD_SIZES[context.level], seed)


def _count_replacement_shards(context: GenerationContext) -> int:
    return math.ceil(max(count_excluded_cases(replace(context, shard=0)), 0) / SHARD_SIZES[context.level])


@check(Clause.VALUES, shards=_count_replacement_shards)
def test_drawn_replacement_cases(context: GenerationContext) -> Cases:
    """These replace the fixed cases that an implementation's restrictions exclude."""
    seed = f"{context.seed} {context.operator.name} {context.dtype} replacement {context.shard}"
    yield from draw_cases(context.operator, context.dtype, SHARD_SIZES[context.level], seed)


@check(Clause.VALUES, scenarios=("no_grad",), min_level="ci", shards=lambda context: 1)
def test_drawn_cases_without_gradients(context: GenerationContext) -> Cases:
    seed = f"{context.seed} {context.operator.name} {context.dtype} without gradients"
    yield from draw_cases(context.operator, context.dtype, SHARD_SIZES[context.level], seed)


@check(Clause.VALUES, high_interpreter_cost=True, all_configurations=True)
def test_ordinary_calls(context: GenerationContext) -> Cases:
    yield context.make_case(context.operator.sizes.small)
    for sizes in (context.operator.sizes.small, *context.operator.sizes.medium):
        yield from context.make_base_cases(sizes)


@check(
    Clause.ROUNDING,
    scenarios=("rounding",),
    applies=lambda context: context.dtype != "float32",
    high_interpreter_cost=True,
)
def test_rounding(context: GenerationContext) -> Cases:
    # The case is unreduced and ignores no row, since a factor common to all results would bias their rounding.
    operator = context.operator
    yield context.make_plain_case(operator.sizes.rounding, options=operator.get_reduction_options("none"))
    yield from context.get_directed_cases(Clause.ROUNDING)


@check(Clause.SIZES, high_interpreter_cost=True, all_configurations=True)
def test_edge_sizes(context: GenerationContext) -> Cases:
    # With other data, the error of one omitted element would be within the bound of a long row.
    data = context.operator.select_distributions(Purpose.TILE_BOUNDARY)
    for sizes in context.distribute_across_dtypes(context.operator.sizes.edge):
        yield context.make_plain_case(sizes).extend_fields(data=data)
        others = (case.extend_fields(data=data) for case in context.select_base_cases(sizes, ~BaseCase.PLAIN))
        yield from context.distribute_across_dtypes(others, below="acceptance")
    yield from context.distribute_across_dtypes(context.get_directed_cases(Clause.SIZES), below="acceptance")


@check(Clause.SIZES, min_level="ci", high_interpreter_cost=True)
def test_size_bands(context: GenerationContext) -> Cases:
    """Libraries choose a kernel by the size and its alignment, so each band between two powers of two is tested."""
    operator = context.operator
    for axis in operator.ranks[0]:
        random = Random(f"{context.seed} {operator.name} {axis}")
        max_size = min(operator.axes[axis].max_size, MAX_BAND_ROWS if axis == operator.batch_axis else math.inf)
        for start in (2**power for power in range(4, 18) if 2**power < max_size):
            # Each residue modulo 8 has an eighth of the band. The last is moved to the next multiple of 16.
            eighths = random.sample(range(8), 8)
            sizes = [(start + start * eighth // 8) // 8 * 8 + residue for residue, eighth in enumerate(eighths, 1)]
            sizes[-1] += sizes[-1] % 16
            for parity in (0, 1):  # every dtype gets both odd and even sizes
                for size in context.distribute_across_dtypes(random.sample(sizes[parity::2], 4), below="acceptance"):
                    data = operator.select_distributions(Purpose.TILE_BOUNDARY)
                    yield context.make_plain_case(dict.fromkeys(operator.ranks[0], 2) | {axis: size}, data=data)


def _generate_rank_cases(context: GenerationContext) -> Cases:
    for axes in context.operator.ranks:
        sizes = context.make_small_sizes(axes)
        # Equal sizes make axes indistinguishable by size, and a size of 1 exposes an unintended squeeze.
        ambiguous_sizes = (dict.fromkeys(axes, 1), dict.fromkeys(axes, 4), *(sizes | {axis: 1} for axis in axes))
        yield from context.distribute_across_dtypes(context.make_base_cases(sizes))
        yield from context.distribute_across_dtypes(
            (base_case for variant in ambiguous_sizes for base_case in context.make_base_cases(variant)),
            below="acceptance",
        )


@check(Clause.SIZES)
def test_ranks(context: GenerationContext) -> Cases:
    yield from _generate_rank_cases(context)


@check(Clause.SIZES, scenarios=("no_grad",), min_level="ci")
def test_ranks_without_gradients(context: GenerationContext) -> Cases:
    """Whether a reshape is a copy depends on the sizes, and an inference path may modify that copy in place."""
    yield from (case for case in _generate_rank_cases(context) if not case.given)


def _generate_minimum_size_cases(context: GenerationContext) -> Cases:
    small = context.operator.sizes.small
    axes = (axis for axis in small if axis != context.operator.batch_axis)
    base_cases = (context.make_plain_case({**small, axis: size}) for axis in axes for size in (1, 2))
    return context.vary_distributions(base_cases, Clause.RANGE)


@check(Clause.RANGE, min_level="ci", applies=lambda context: any(_generate_minimum_size_cases(context)))
def test_distributions_at_minimum_sizes(context: GenerationContext) -> Cases:
    """A kernel may use a closed formula for an axis of one or two elements."""
    yield from context.distribute_across_dtypes(_generate_minimum_size_cases(context), below="acceptance")


@check(Clause.RANGE, applies=GenerationContext.has_distributions, high_interpreter_cost=True)
def test_input_distributions(context: GenerationContext) -> Cases:
    yield from context.get_directed_cases(Clause.RANGE)
    yield from context.distribute_across_dtypes(
        context.vary_distributions(context.make_base_cases(context.operator.sizes.small), Clause.RANGE)
    )
    yield from context.distribute_across_dtypes(
        context.vary_distributions(
            context.make_base_cases(
                context.operator.sizes.medium[-1], BaseCase.PLAIN | BaseCase.REDUCED | BaseCase.UNREDUCED_VARIANT
            ),
            Clause.RANGE,
        ),
        below="acceptance",
    )


@check(Clause.RANGE, min_level="ci", applies=lambda context: context.operator.optional and context.has_distributions())
def test_distributions_with_one_optional_tensor(context: GenerationContext) -> Cases:
    """Without the other options, a kernel may take a fast path that is correct for typical values only."""
    base_cases = (
        context.make_typical_case(context.operator.sizes.small, given=(name,)) for name in context.operator.optional
    )
    yield from context.distribute_across_dtypes(
        context.vary_distributions(base_cases, Clause.RANGE), below="acceptance"
    )


@check(Clause.RANGE, scenarios=("no_grad",), applies=GenerationContext.has_distributions)
def test_distributions_without_gradients(context: GenerationContext) -> Cases:
    """Some values are too large to have a specified gradient, and inference often uses a separate kernel."""
    base_cases = context.make_base_cases(context.operator.sizes.small, BaseCase.UNREDUCED | BaseCase.REDUCED)
    yield from context.distribute_across_dtypes(context.vary_distributions(base_cases, Clause.RANGE))


def _has_long_sums(context: GenerationContext) -> bool:
    is_selected = context.level != "smoke" or context.dtype != "float32" or context.is_chosen_dtype()
    return is_selected and any(context.get_directed_cases(Clause.ACCUMULATION))


@check(Clause.ACCUMULATION, applies=_has_long_sums, high_interpreter_cost=True)
def test_long_sums(context: GenerationContext) -> Cases:
    yield from context.get_directed_cases(Clause.ACCUMULATION)


def _has_mean(context: GenerationContext) -> bool:
    return bool(context.operator.reduction_option and context.operator.batch_axis) and context.is_chosen_dtype(
        "float32"
    )


@check(
    Clause.ACCUMULATION,
    scenarios=("no_grad",),
    min_level="ci",
    applies=_has_mean,
    high_interpreter_cost=True,
    high_memory=True,
)
def test_mean_past_float32_integers(context: GenerationContext) -> Cases:
    """A float32 total or count to which rows are added one by one stops growing at 2^24."""
    operator = context.operator
    sizes = {axis: 2 if axis == operator.class_axis else 1 for axis in operator.ranks[0]}
    data = operator.select_distributions(Purpose.EQUAL_ROWS)
    yield context.make_case(context.replace_batch_size(sizes, 2**24 + 2**21), data=data, poison=False)


def _generate_option_cases(context: GenerationContext) -> Cases:
    operator = context.operator
    options = {name: option for name, option in operator.options.items() if name != operator.reduction_option}
    reductions = context.list_reduction_options()
    features = [*options, *operator.optional]
    subsets = [subset for size in range(len(features) + 1) for subset in combinations(features, size)]
    values = {name: cycle(option.choices) for name, option in options.items()}
    combined_cases = (
        context.make_typical_case(
            operator.sizes.small,
            options={name: next(values[name]) for name in subset if name in options} | reduction,
            given=tuple(name for name in subset if name not in options),
        )
        for subset in subsets
        if len(subset) <= 2 or context.level != "smoke"
        for reduction in reductions
    )
    yield from context.distribute_across_dtypes(combined_cases, below="acceptance" if len(features) > 3 else "ci")
    distributions = [{}, *map(operator.select_distributions, (Purpose.OPTION_RANGE, Purpose.OPTION_THRESHOLD))]
    yield from context.distribute_across_dtypes(
        context.make_typical_case(operator.sizes.small, options={name: value} | reduction, data=data)
        for name, option in options.items()
        for value in option.choices
        for reduction, data in zip(reductions, distributions, strict=False)
    )


@check(Clause.OPTIONS)
def test_options_together(context: GenerationContext) -> Cases:
    yield from _generate_option_cases(context)


@check(
    Clause.OPTIONS,
    applies=lambda context: context.operator.options or context.operator.optional,
    high_interpreter_cost=True,
)
def test_single_option_on_many_tiles(context: GenerationContext) -> Cases:
    """A kernel may have a variant for each option, but only for wide or aligned rows."""
    operator = context.operator
    for sizes in operator.sizes.medium:
        options = (
            context.make_typical_case(sizes, options={name: option.choices[0]})
            for name, option in operator.options.items()
        )
        yield from context.distribute_across_dtypes(
            [*options, *(context.make_typical_case(sizes, given=(name,)) for name in operator.optional)], "acceptance"
        )


@check(Clause.OPTIONS, min_level="ci", applies=lambda context: context.operator.options)
def test_single_option_past_tile_boundary(context: GenerationContext) -> Cases:
    """The padding is then as large as the data, and an option can make it contribute to the result."""
    operator = context.operator
    options = [{name: value} for name, option in operator.options.items() for value in option.choices[:2]]
    all_sizes = ({**operator.sizes.small, axis: size} for axis in operator.sizes.small for size in (65, 257))
    yield from context.distribute_across_dtypes(
        (context.make_typical_case(sizes, options=option) for sizes in all_sizes for option in options), "acceptance"
    )


@check(Clause.OPTIONS, scenarios=("no_grad",), min_level="ci")
def test_options_together_without_gradients(context: GenerationContext) -> Cases:
    """Inference often has a separate code path, which must implement every option too."""
    yield from _generate_option_cases(context)


@check(
    Clause.WORKLOADS,
    min_level="acceptance",
    applies=lambda context: any(context.get_directed_cases(Clause.WORKLOADS)),
    high_memory=True,
)
def test_workloads(context: GenerationContext) -> Cases:
    yield from context.get_directed_cases(Clause.WORKLOADS)
