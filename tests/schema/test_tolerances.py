"""Tolerance files, and the formulas in them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelproof.errors import UsageError
from kernelproof.schema import formulas
from kernelproof.schema.tolerances import load_tolerances
from support.command import run_suite

seeded = settings(derandomize=True, database=None, deadline=None)
VALUES = {"rows": 3.0, "input": 1024.0, "slack": 0.5}
terms = st.recursive(
    st.sampled_from([*VALUES, "2", "0.25"]),
    lambda term: st.builds("({} {} {})".format, term, st.sampled_from("+-*"), term) | term.map("{} / 4".format),
    max_leaves=8,
)


@seeded
@given(terms)
def test_a_formula_means_what_it_does_in_python(formula):
    assert formulas.evaluate_formula(formula, VALUES) == eval(formula, {}, VALUES)


@pytest.mark.parametrize(
    "formula",
    ["print(1)", "rows.real", "9 ** 9", "rows / input", "1 / 0", "1e999", "0 - 1", "", "'a'", "rose", "1+" * 300 + "1"],
)
def test_invalid_formula_is_rejected(formula):
    with pytest.raises(UsageError):
        formulas.validate_formula(formula)


def test_a_file_need_only_hold_what_it_changes(file):
    changed = load_tolerances(file('rtol.strict.float16.result = 0.5\nmemory.budgets.l1_loss.leak = "crumbs"'))
    expected = load_tolerances().model_dump()
    expected["rtol"]["strict"]["float16"]["result"] = 0.5
    assert changed.model_dump()["rtol"] == expected["rtol"]
    assert [changed.memory.get_formula(name, "leak") for name in ("l1_loss", "mse_loss")] == ["crumbs", "0"]
    assert changed.memory.get_formula("l1_loss", "after") == expected["memory"]["budgets"]["default"]["after"]


def test_changed_limits_are_applied_and_reported(tmp_path, file, passing):
    result = run_suite(tmp_path, "loss = loss * 1.05", "--tolerances", file("rtol.standard.float32.result = 0.1"))
    assert (result.code, result.report["stock_tolerances"]) == (0, False)
    assert result.report["tolerances_sha256"] != passing.report["tolerances_sha256"]
    assert "changed tolerances" in result.output
