"""`kernelproof.strategies.cases`, as a user's `@given` test uses it."""

import math
import re
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.errors import Unsatisfiable
from torch.nn.functional import l1_loss

import kernelproof
from kernelproof import api
from kernelproof.operators.registry import load_registry
from kernelproof.strategies import cases
from support.command import run_command

QUICK = settings(max_examples=25, deadline=None, database=None, derandomize=True, suppress_health_check=HealthCheck)
SMALL_CASES = cases("l1_loss", dtypes=torch.float32, max_elements=64)


def check_function(function, strategy=SMALL_CASES):
    @QUICK
    @given(strategy)
    def run_example(case):
        kernelproof.reproduce(case, impl=function, device="cpu")

    run_example()


def find_minimal_case(strategy, condition):
    examples = []

    @settings(QUICK, max_examples=500, phases=[Phase.generate, Phase.shrink])
    @given(strategy)
    def run_example(case):
        examples.append(case)
        assert not condition(case)

    with pytest.raises(AssertionError):
        run_example()
    return examples[-1]


def test_the_documented_example_passes_and_detects_a_fault():
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/hypothesis.md").read_text(), re.DOTALL)[
        1
    ]
    correct, faulty = {}, {}
    exec(code, correct)
    seed(0)(correct["test_l1_loss"])()
    exec(code.replace("torch.mean", "torch.sum"), faulty)
    with pytest.raises(AssertionError, match="out of bounds"):
        seed(0)(faulty["test_l1_loss"])()


@pytest.mark.parametrize("name", load_registry())
def test_cases_are_valid_and_within_max_elements(name):
    registry = load_registry()

    @QUICK
    @given(cases(name, dtypes=["bfloat16", torch.float16], max_elements=500))
    def run_example(case):
        assert registry.parse_case(case) == case
        assert case.dtype != "float32"
        assert registry[name].get_max_element_count(case) <= 500

    run_example()


def test_cases_follow_the_signature_and_the_declaration():
    @kernelproof.declare_capabilities(dtypes=["float16"], backward=False, size_multiples={"classes": 8})
    def cross_entropy(input, target, *, reduction="mean"):
        raise AssertionError("the strategy must not call impl")

    @QUICK
    @given(cases("cross_entropy", impl=cross_entropy))
    def run_example(case):
        assert (case.dtype, case.sizes["classes"] % 8) == ("float16", 0)
        assert set(case.options) <= {"reduction"}
        assert "input" in case.frozen

    run_example()
    with pytest.raises(ValueError, match="none of the dtypes float32"):
        cases("cross_entropy", impl=cross_entropy, dtypes="float32")


def test_a_case_shrinks_to_small_sizes_and_the_required_features():
    strategy = cases("cross_entropy")
    case = find_minimal_case(strategy, lambda case: True)
    assert (case.dtype, set(case.sizes.values()), case.get_features(), case.seed) == ("float32", {1}, {}, 0)
    case = find_minimal_case(strategy, lambda case: case.sizes["classes"] > 8 and "input" in case.layouts)
    assert list(case.get_features()) == ["layouts.input"]
    assert math.prod(case.sizes.values()) < 128


def test_an_unsupported_case_is_rejected_only_in_a_hypothesis_test():
    declined = []

    def mean_only(input, target, *, reduction="mean"):
        if reduction != "mean":
            declined.append(reduction)
            raise NotImplementedError("only the mean")
        return l1_loss(input, target)

    check_function(mean_only)
    assert declined
    case = {"operator": "l1_loss", "dtype": "float32", "sizes": {"columns": 3}, "options": {"reduction": "sum"}}
    with pytest.raises(AssertionError, match="only the mean"):
        kernelproof.reproduce(case, impl=mean_only, device="cpu")


def test_a_function_that_supports_no_case_does_not_pass():
    def decline_all(*arguments, **keywords):
        raise NotImplementedError

    with pytest.raises(Unsatisfiable):
        check_function(decline_all, cases("l1_loss", max_elements=1))


def test_the_executor_is_reused_and_follows_the_global_settings():
    api._get_cached_executor.cache_clear()
    check_function(l1_loss)
    with torch.backends.cudnn.flags(benchmark=True):
        check_function(l1_loss)
    assert api._get_cached_executor.cache_info().misses == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"op": "l1_los"}, "did you mean"),
        ({"dtypes": "float33"}, "did you mean"),
        ({"dtypes": []}, "dtypes is empty"),
        ({"max_elements": 0}, "max_elements must be"),
        ({"impl": "torch"}, "impl must be a function"),
    ],
)
def test_an_invalid_argument_raises_immediately(arguments, message):
    with pytest.raises(ValueError, match=message):
        cases(**{"op": "l1_loss"} | arguments)


def test_the_runner_and_the_suites_do_not_import_hypothesis(tmp_path):
    code = (
        "import sys, kernelproof.api; kernelproof.runner.checks._load_checks(); sys.exit('hypothesis' in sys.modules)"
    )
    assert run_command(tmp_path, sys.executable, "-c", code).code == 0
