"""The operator works with autograd, autocast, checkpointing and streams."""

from itertools import combinations

from kernelproof.generation.context import ALL_BASE_CASES, BaseCase, GenerationContext
from kernelproof.operators.distributions import DIRECTED_ONLY, UNUSED, UPSTREAM
from kernelproof.runner.checks import Cases, check
from kernelproof.schema.clause import Clause


@check(Clause.UPSTREAM, high_interpreter_cost=True, requires=("backward",), applies=GenerationContext.has_gradients)
def test_upstream_gradients(context: GenerationContext) -> Cases:
    yield from context.get_directed_cases(Clause.UPSTREAM)
    yield from context.distribute_across_dtypes(
        base_case.extend_fields(data={upstream.name: name})
        for base_case in context.make_base_cases(context.operator.sizes.small)
        for upstreams in [context.operator.get_upstreams(base_case)]
        for upstream in upstreams
        for name in (*UPSTREAM, *[UNUSED] * (len(upstreams) > 1))
        if name not in DIRECTED_ONLY
    )


@check(Clause.FROZEN, applies=GenerationContext.has_gradients)
def test_frozen_inputs(context: GenerationContext) -> Cases:
    for base_case in context.make_base_cases(context.operator.sizes.small):
        names = [argument.name for argument in context.operator.get_inputs_requiring_grad(base_case)]
        sizes = range(1, len(names) + 1) if context.level != "smoke" else sorted({1, max(len(names) - 1, 1)})
        subsets = (subset for size in sizes for subset in combinations(names, size))
        yield from context.distribute_across_dtypes(
            (base_case.replace_fields(frozen=subset) for subset in subsets), "ci" if len(names) < 4 else "acceptance"
        )


@check(Clause.FROZEN, scenarios=("no_grad", "inference"), high_interpreter_cost=True)
def test_without_gradients(context: GenerationContext) -> Cases:
    yield from context.distribute_across_dtypes(
        [
            *context.make_base_cases(context.operator.sizes.small),
            *context.make_base_cases(
                context.operator.sizes.medium[-1], BaseCase.PLAIN | BaseCase.REDUCED | BaseCase.UNREDUCED_VARIANT
            ),
        ]
    )


def _runs_under_autocast(context: GenerationContext) -> bool:
    """Under autocast, a matrix product is never float32."""
    return context.dtype != "float32" or not context.operator.has_matmul


@check(Clause.AUTOCAST, applies=_runs_under_autocast)
def test_autocast(context: GenerationContext) -> Cases:
    names = (
        BaseCase.PLAIN | BaseCase.REDUCED | BaseCase.UNREDUCED_VARIANT if context.level == "smoke" else ALL_BASE_CASES
    )
    for base_case in context.make_base_cases(context.operator.sizes.small, names):
        scaled = {upstream.name: "scaled" for upstream in context.operator.get_upstreams(base_case)[:1]}
        for autocast in context.operator.autocasts:
            yield base_case.replace_fields(autocast=autocast)
            if context.level != "smoke":
                yield base_case.extend_fields(autocast=autocast, data=scaled)
    yield from context.get_directed_cases(Clause.AUTOCAST)
    # This case has enough elements for the RMS error to distinguish the two 16-bit dtypes.
    yield context.make_plain_case(context.operator.sizes.medium[0]).replace_fields(
        autocast=context.operator.autocasts[-1]
    )


@check(
    Clause.SECOND_BACKWARD,
    scenarios=("second_backward",),
    high_interpreter_cost=True,
    requires=("backward",),
    applies=GenerationContext.has_gradients,
)
def test_second_backward(context: GenerationContext) -> Cases:
    yield from context.distribute_across_dtypes(
        [
            *context.make_base_cases(context.operator.sizes.small),
            *context.make_base_cases(
                context.operator.sizes.medium[0], BaseCase.PLAIN | BaseCase.REDUCED | BaseCase.UNREDUCED_VARIANT
            ),
        ]
    )


@check(Clause.INDEPENDENT_CALLS, scenarios=("interleaved", "refilled"), high_interpreter_cost=True)
def test_independent_calls(context: GenerationContext) -> Cases:
    base_cases = context.make_base_cases(context.operator.sizes.small)
    yield context.make_typical_case(context.operator.sizes.small)  # the number of ignored rows differs between calls
    yield from context.distribute_across_dtypes(base_cases)
    if context.level != "smoke":
        yield context.make_most_complex_case(context.operator.sizes.small).replace_fields(
            autocast=context.operator.autocasts[-1], poison=False
        )


@check(Clause.INDEPENDENT_CALLS, scenarios=("refilled",), min_level="ci", applies=GenerationContext.has_gradients)
def test_modified_frozen_inputs(context: GenerationContext) -> Cases:
    """An input that needs no gradient is not a constant."""
    base_case = context.make_all_options_case(context.operator.sizes.small)
    names = tuple(argument.name for argument in context.operator.get_inputs_requiring_grad(base_case))
    yield from (base_case.replace_fields(frozen=frozen) for frozen in (names[:1], names[1:]) if frozen)


@check(Clause.INDEPENDENT_CALLS, scenarios=("default_dtype",), min_level="ci")
def test_other_default_dtypes(context: GenerationContext) -> Cases:
    names = ALL_BASE_CASES if context.dtype == "float32" else BaseCase.PLAIN | BaseCase.EXTENDED
    yield from context.make_base_cases(context.operator.sizes.small, names)


@check(
    Clause.CHECKPOINT,
    scenarios=("checkpoint",),
    high_interpreter_cost=True,
    requires=("backward",),
    applies=GenerationContext.has_gradients,
)
def test_checkpointing(context: GenerationContext) -> Cases:
    base_cases = context.make_base_cases(
        context.operator.sizes.small, BaseCase.PLAIN | BaseCase.REDUCED | BaseCase.UNREDUCED_VARIANT
    )
    yield from context.distribute_across_dtypes(
        [
            *base_cases,
            context.make_most_complex_case(context.operator.sizes.small).replace_fields(
                autocast=context.operator.autocasts[-1]
            ),
        ]
    )


@check(Clause.REPEATABLE, scenarios=("repeated",), high_interpreter_cost=True, high_memory=True)
def test_repeatability(context: GenerationContext) -> Cases:
    # A race needs many programs, which only an accelerator runs at once.
    all_sizes = [context.operator.sizes.medium[-1], *[context.operator.sizes.memory] * (context.device != "cpu")]
    yield from context.distribute_across_dtypes(
        base_case.replace_fields(poison=False)
        for sizes in all_sizes
        for base_case in context.make_base_cases(sizes, BaseCase.PLAIN | BaseCase.REDUCED)
    )


@check(Clause.STREAM, scenarios=("side_stream",), applies=GenerationContext.is_on_cuda)
def test_side_stream(context: GenerationContext) -> Cases:
    yield from context.distribute_across_dtypes(
        context.make_base_cases(context.operator.sizes.medium[-1], BaseCase.PLAIN | BaseCase.REDUCED),
        below="acceptance",
    )


@check(Clause.STREAM, scenarios=("other_device",), applies=lambda context: context.device_count > 1)
def test_other_device(context: GenerationContext) -> Cases:
    yield context.make_plain_case(context.operator.sizes.small)
