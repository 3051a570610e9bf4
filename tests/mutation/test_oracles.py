"""No mutant is equivalent to its source: its oracle passes on correct code and fails on the edited code."""

from dataclasses import replace

import pytest

from mutation.catalogue import MUTANTS
from mutation.mutator import ACCURACY_OR_CONTRACT, CORRECT_IMPLEMENTATIONS, REPOSITORY, apply_mutation, load_module
from mutation.oracles import REFERENCE


def skip_without_interpreter(device):
    if device.type != "cpu":
        pytest.skip("oracles use CPU tensors, which the kernels accept only under Triton's interpreter")


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_oracle_distinguishes_mutant_from_source(mutant, tmp_path, device):
    if mutant.in_kernels:
        skip_without_interpreter(device)
    assert mutant.oracle(load_module(REPOSITORY / mutant.source))
    assert not mutant.oracle(load_module(apply_mutation(mutant, tmp_path)))


def test_kernel_copies_register_separate_operators(tmp_path, device):
    skip_without_interpreter(device)
    mutant = next(mutant for mutant in MUTANTS if mutant.in_kernels and mutant.marker == "compile")
    unedited = replace(mutant, name="unedited", edits=())
    paths = REPOSITORY / mutant.source, apply_mutation(unedited, tmp_path), apply_mutation(mutant, tmp_path)
    modules = [load_module(path) for path in paths]
    assert [mutant.oracle(module) for module in modules] == [True, True, False]


@pytest.mark.parametrize("name", ["upcast", "unfused", "sequential"])
def test_oracles_pass_on_other_correct_implementations(name):
    path = CORRECT_IMPLEMENTATIONS / f"{name}.py"
    mutants = [mutant for mutant in MUTANTS if mutant.marker == ACCURACY_OR_CONTRACT]
    assert [mutant.name for mutant in mutants if not mutant.oracle(load_module(path))] == []


def test_names_are_unique():
    assert len({mutant.name for mutant in MUTANTS}) == len(MUTANTS)


def test_every_operator_and_marker_has_mutants():
    assert {mutant.operator for mutant in MUTANTS} == set(vars(REFERENCE))
    assert {mutant.marker for mutant in MUTANTS} == {ACCURACY_OR_CONTRACT, "memory", "compile"}
