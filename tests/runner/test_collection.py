"""Every check that applies has cases, whichever dtypes are selected."""

from dataclasses import replace

import pytest
import torch

from kernelproof.operators.parameters import Output
from kernelproof.operators.registry import load_registry
from kernelproof.runner.checks import EmptyCheckError, check, collect_check_instances
from kernelproof.schema.case import DTYPES, Case
from kernelproof.schema.clause import Clause
from kernelproof.settings import read_settings
from kernelproof.tensors.case_tensors import InputValues
from support.fakes import PLATFORM


def list_clauses(**options):
    return {
        (instance.context.operator.name, instance.check.clauses)
        for instance in collect_check_instances(read_settings(**options), PLATFORM)
    }


@pytest.mark.parametrize("level", ["smoke", "ci"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_one_selected_dtype_gets_every_clause(level, dtype):
    assert list_clauses(level=level, dtype=[dtype]) == list_clauses(level=level)


def test_silu_mul_gets_its_distributions_without_gradients():
    names = {instance.name for instance in collect_check_instances(read_settings(op=["silu_mul"]), PLATFORM)}
    assert {f"test_distributions_without_gradients[silu_mul-{dtype}]" for dtype in DTYPES} <= names


def test_an_applicable_check_without_a_case_is_an_error():
    def generate_nothing(context):
        return ()

    with pytest.raises(EmptyCheckError, match="generate_nothing applies to l1_loss"):
        list(check(Clause.VALUES)(generate_nothing).collect_instances(read_settings(op=["l1_loss"]), PLATFORM))
    assert not list(
        check(Clause.VALUES, applies=lambda context: False)(generate_nothing).collect_instances(
            read_settings(), PLATFORM
        )
    )


def test_two_outputs_get_independent_upstream_gradients():
    silu_mul = load_registry()["silu_mul"]
    operator = replace(silu_mul, outputs=[*silu_mul.outputs, Output("second", silu_mul.outputs[0].axes)])
    case = Case(operator="silu_mul", dtype="float32", sizes={"columns": 9})
    first, second = (upstream.name for upstream in operator.get_upstreams(case))
    values = InputValues(operator, case.replace_fields(data={first: "random", second: "random"}), torch.device("cpu"))
    assert not torch.equal(values[first], values[second])
