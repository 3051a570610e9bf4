"""A search that is guided by the implementation's errors finds no case outside its bounds."""

from kernelproof.generation.context import GenerationContext
from kernelproof.runner.checks import Cases, check
from kernelproof.schema.clause import Clause

MAX_SEARCH_CASES = 300  # for each operator and dtype


@check(Clause.VALUES, min_level="acceptance", shards=lambda context: 1, max_search_cases=MAX_SEARCH_CASES)
def test_search_for_largest_error(context: GenerationContext) -> Cases:
    """Searched cases have no clause result, so one fixed case records whether the operator is supported."""
    yield context.make_typical_case(context.operator.sizes.small)
