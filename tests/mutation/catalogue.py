"""All mutants. mutants/ groups them by the clause of docs/contract.md that they violate."""

import importlib
from pathlib import Path

MUTANTS = [
    mutant
    for path in sorted(Path(__file__).with_name("mutants").glob("[!_]*.py"))
    for mutant in importlib.import_module(f"mutation.mutants.{path.stem}").MUTANTS
]
