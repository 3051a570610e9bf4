"""Shows that the comparison can fail: it rejects the simplest errors in every result of every operator."""

from functools import cache

import numpy as np
import pytest
import torch

from kernelproof.comparison.comparator import Comparator
from kernelproof.goldens.precision import EXACT
from kernelproof.operators.registry import load_registry
from kernelproof.scenarios.context import create_reference
from kernelproof.schema.case import DTYPES, Case
from kernelproof.schema.tolerances import load_tolerances
from kernelproof.tensors.case_tensors import CaseTensors, get_torch_dtype

TOLERANCES = load_tolerances()
COMPARATOR = Comparator(TOLERANCES, "standard")  # the looser profile
# Production widths. On a CPU, CPU_SIZES reduces the row count and the other dimensions of the matrices.
PRODUCTION_SIZES = {
    "cross_entropy": {"classes": 128256},
    "log_softmax": {"classes": 128256},
    "linear_cross_entropy": {"hidden": 4096, "classes": 128256},
    "swiglu": {"in": 1536, "hidden": 2736, "out": 1536},
}
CPU_SIZES = {"linear_cross_entropy": {"rows": 32, "hidden": 32}, "swiglu": {"in": 256, "out": 256}}


def make_typical_case(name, dtype, size, device):
    operator = load_registry()[name]
    sizes = dict(operator.sizes.small)
    if size == "production":
        sizes |= PRODUCTION_SIZES.get(name, {"columns": 14336})
        sizes |= {"rows": 8} | CPU_SIZES.get(name, {}) if device.type == "cpu" else {"rows": 1024}
    optional = tuple(argument.name for argument in operator.arguments if argument.optional and argument.differentiable)
    # A float16 mean is trained with loss scaling. Without it, a zero would be a correctly rounded gradient.
    upstream = "scaled" if dtype == "float16" and "reduction" in operator.options else "random"
    return Case(operator=name, dtype=dtype, sizes=sizes, given=optional, data={"upstream": upstream})


def evaluate_case(case, device):
    """Returns a reference whose blocks are cached, and its values rounded to the dtype as correct results."""
    case_tensors = CaseTensors(load_registry()[case.operator], case, device)
    reference = create_reference(case_tensors.values, case_tensors.used_upstreams, cross_check=False)
    iterate_blocks = reference.iterate_blocks
    reference.iterate_blocks = cache(lambda precision: list(iterate_blocks(precision)))
    blocks = {}
    for name, expected, *_ in iterate_blocks(EXACT):
        value = expected.value if torch.is_tensor(expected.value) else torch.tensor(np.array(expected.value))
        blocks.setdefault(name, []).append(value.to(device, get_torch_dtype(case.dtype)))
    return reference, {name: torch.cat(parts) if parts[1:] else parts[0] for name, parts in blocks.items()}


def is_rejected(reference, results):
    return any(
        measurement.failed for measurement in COMPARATOR.compare_results(reference, reference.case.dtype, results)
    )


def assert_simple_errors_are_rejected(case, device):
    reference, correct = evaluate_case(case, device)
    assert not is_rejected(reference, correct)
    scale = 1.1 if reference.operator.has_matmul and case.dtype == "bfloat16" else 1.05
    factors = (0.0, -1.0, scale, 1 / scale, float("nan"))
    passing = [
        (name, factor)
        for name in correct
        for factor in factors
        if not is_rejected(reference, {name: correct[name] * factor})
    ]
    assert passing == []


@pytest.mark.parametrize("size", ["small", "production"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", load_registry())
def test_zeros_sign_flips_and_scale_errors_are_rejected(name, dtype, size, device):
    assert_simple_errors_are_rejected(make_typical_case(name, dtype, size, device), device)


@pytest.mark.parametrize("size", ["small", "production"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_errors_in_log_probs_and_target_gradient_are_rejected(dtype, size, device):
    case = make_typical_case("cross_entropy", dtype, size, device).extend_fields(given=["probabilities"])
    case = case.extend_fields(
        options={"return_log_probs": True}, data={"upstream": "random", "upstream_log_probs": "random"}
    )
    assert_simple_errors_are_rejected(case, device)


@pytest.mark.parametrize("size", ["small", "production"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradient_without_its_softmax_term_is_rejected(dtype, size, device):
    reference, correct = evaluate_case(make_typical_case("cross_entropy", dtype, size, device), device)
    target = reference.values["target"].to(device)[:, None]
    target_term = torch.zeros_like(correct["grad_input"]).scatter(1, target, correct["grad_input"].gather(1, target))
    assert is_rejected(reference, {"grad_input": target_term})


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2**-10), ("float16", 2**-7), ("bfloat16", 2**-6)])
@pytest.mark.parametrize("classes", [8080, 8192])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_strict_is_no_looser_than_the_usual_acceptance_limits(dtype, rtol, classes, reduction):
    case = Case(operator="cross_entropy", dtype=dtype, sizes={"rows": 4096, "classes": classes})
    case = case.replace_fields(options={"reduction": reduction}, data={"target": "ascending"})
    case_tensors = CaseTensors(
        load_registry()[case.operator], case.extend_fields(sizes={"rows": 16}), torch.device("cpu")
    )
    reference = create_reference(case_tensors.values, case_tensors.used_upstreams)
    reference.row_count, reference.values["target"] = 4096, torch.arange(4096)  # as in the whole workload
    with_log_probs = {"return_log_probs": True}
    reference.case, rounding = (
        case.extend_fields(options=with_log_probs),
        TOLERANCES.get_result_rounding("strict", dtype),
    )
    if reduction == "none":
        reference.values["upstream"] = torch.ones(4096)
    results = reference.evaluate_golden(TOLERANCES.get_precision("strict", dtype), range(16), None)
    assert results.keys() == {"loss", "log_probs", "grad_input"}
    for value, error, _ in results.values():
        assert np.all(error + rounding(abs(value) + error) <= rtol * abs(value) + rounding.floor)
