"""The suite kills a random sample of the mutants. `mutation.matrix` runs all of them."""

import os
import random

import pytest

from mutation.catalogue import MUTANTS
from mutation.matrix import find_killing_clauses

SAMPLE_SIZE = 8


@pytest.fixture(scope="module")
def mutation_seed(testrun_uid):
    """MUTATION_SEED, or else pytest-xdist's identifier of the run, which is new each run and equal on all workers."""
    return os.environ.get("MUTATION_SEED") or testrun_uid


@pytest.mark.parametrize("index", range(SAMPLE_SIZE))
def test_ci_level_kills_sampled_mutant(index, mutation_seed):
    mutant = random.Random(mutation_seed).sample(MUTANTS, SAMPLE_SIZE)[index]
    description = f"{mutant.name} (MUTATION_SEED={mutation_seed})"
    print(description)  # pytest shows it if the run below raises
    assert find_killing_clauses(mutant, "ci", max_clauses=1), f"{description} survived"
