"""The memory use is within the budgets of tolerances.toml."""

from kernelproof.generation.context import BaseCase, GenerationContext
from kernelproof.runner.checks import Cases, check
from kernelproof.schema.case import Case
from kernelproof.schema.clause import Clause

BUDGETS = (
    Clause.FORWARD_PEAK,
    Clause.TRAINING_PEAK,
    Clause.SAVED_FOR_BACKWARD,
    Clause.RETAINED_AFTER_BACKWARD,
    Clause.GROWTH,
    Clause.LEAK,
)


def _freeze_each_input(context: GenerationContext, base_cases: list[Case]) -> list[Case]:
    """Freezes one input at a time in the first of `base_cases` that has several differentiable inputs."""
    for case in base_cases:
        if len(arguments := context.operator.get_inputs_requiring_grad(case)) > 1:
            return [case.replace_fields(frozen=(argument.name,)) for argument in arguments]
    return []


@check(*BUDGETS, scenarios=("budgets",), high_memory=True)
def test_budgets(context: GenerationContext) -> Cases:
    operator = context.operator
    plain = context.make_case(operator.sizes.memory)
    others = [
        case.replace_fields(data={}) for case in context.select_base_cases(operator.sizes.memory, ~BaseCase.PLAIN)
    ]
    needs_float32 = context.device == "cpu" and operator.has_matmul  # 16-bit matrix products are slow on a CPU
    cases = []
    if context.level != "smoke" or context.is_chosen_dtype("float32" if needs_float32 else "bfloat16"):
        cases.append(plain)
    if context.level != "smoke":
        if not needs_float32:
            cases += context.distribute_across_dtypes(others, below="acceptance")
        elif context.is_chosen_dtype("float32"):
            cases += others
        cases += context.get_directed_cases(Clause.TRAINING_PEAK)
    if context.level != "smoke" and not operator.has_matmul:  # frozen matrix operands need directed sizes
        cases += context.distribute_across_dtypes(_freeze_each_input(context, [plain, *others]), below="acceptance")
    if context.level == "acceptance":
        cases.append(plain.replace_fields(autocast=context.operator.autocasts[-1]))
    yield from (case.replace_fields(poison=False) for case in cases)


@check(
    Clause.BELOW_UNFUSED,
    scenarios=("below_unfused",),
    high_memory=True,
    min_level="acceptance",
    applies=lambda context: any(context.get_directed_cases(Clause.BELOW_UNFUSED)),
)
def test_below_unfused(context: GenerationContext) -> Cases:
    yield from (case.replace_fields(poison=False) for case in context.get_directed_cases(Clause.BELOW_UNFUSED))
