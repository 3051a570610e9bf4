"""Defines a mutant, a small textual edit of a correct implementation, and writes and loads the edited code."""

import importlib
import importlib.util
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
KERNELS = REPOSITORY / "kernels"
CORRECT_IMPLEMENTATIONS = REPOSITORY / "tests" / "correct_implementations"
BLOCKED = "tests/correct_implementations/blocked.py"
SEQUENTIAL = "tests/correct_implementations/sequential.py"
UPCAST = "tests/correct_implementations/upcast.py"
ACCURACY_OR_CONTRACT = "accuracy or contract"

SHARED_IMPORT = re.compile(r"^if __spec__\.parent:\n(?:.+\n)+", re.MULTILINE)
# A copy of the kernels registers its torch.library operators under its package's name, so that it replaces no others.
NAMESPACE_EDITS = (
    ('f"kernelproof::{self.name}"', """f"{__name__.partition('.')[0]}::{self.name}\""""),
    ("getattr(torch.ops.kernelproof,", 'getattr(getattr(torch.ops, __name__.partition(".")[0]),'),
)
REEXPORT_SOURCE = '''"""The `functional` module of the adjacent package, imported under a new name each time."""

import importlib.machinery
import importlib.util
import itertools
import sys
from pathlib import Path

_directory = Path(__file__).with_name(f"{Path(__file__).stem}_kernels")
_name = next(name for index in itertools.count() if (name := f"{_directory.name}_{index}") not in sys.modules)
_spec = importlib.machinery.ModuleSpec(_name, None, is_package=True)
_spec.submodule_search_locations.append(str(_directory))
sys.modules[_name] = importlib.util.module_from_spec(_spec)
_functional = importlib.import_module(f"{_name}.functional")
globals().update({name: getattr(_functional, name) for name in (*_functional.__all__, "PROFILE")})
'''


@dataclass(frozen=True)
class Mutant:
    name: str
    operator: str  # the operator to test; an edit of shared code can break other operators as well
    marker: str  # the tests that must kill it: "accuracy or contract", "memory" or "compile"
    source: str  # relative to the repository
    edits: Sequence[tuple[str, str]]  # (old, new), where old occurs exactly once
    oracle: Callable  # oracle(module) is True if the module is correct on one small input
    batch: int  # shared by mutants that were written together, so that each batch has its own kill rate

    @property
    def in_kernels(self):
        return (REPOSITORY / self.source).is_relative_to(KERNELS)


def make_decorator(mutants, default_source=BLOCKED):
    """Returns a decorator for oracles, which appends a mutant with the oracle's name to `mutants`."""

    def define_mutant(operator, *edits, source=default_source, marker=ACCURACY_OR_CONTRACT, batch=1):
        def register_oracle(oracle):
            mutants.append(Mutant(oracle.__name__, operator, marker, source, edits, oracle, batch))
            return oracle

        return register_oracle

    return define_mutant


def read_source(path):
    """Returns the text of `path` with `_shared.py` inlined, so that edits apply to it and the mutant is one file."""
    return SHARED_IMPORT.sub(lambda _: (CORRECT_IMPLEMENTATIONS / "_shared.py").read_text(), path.read_text())


def apply_edits(path, edits, mutant_name):
    text = read_source(path)
    for old, new in edits:
        if text.count(old) != 1:
            raise ValueError(f"{mutant_name}: {old!r} occurs {text.count(old)} times in {path}, expected 1")
        text = text.replace(old, new)
    return text


def apply_mutation(mutant, output_directory):
    """Writes the edited implementation to `output_directory` and returns the path of a file for `--impl`."""
    source_path, output_path = REPOSITORY / mutant.source, Path(output_directory) / f"{mutant.name}.py"
    text = apply_edits(source_path, mutant.edits, mutant.name)
    if mutant.in_kernels:
        package = output_path.with_name(f"{mutant.name}_kernels")
        shutil.copytree(KERNELS, package, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        (package / source_path.relative_to(KERNELS)).write_text(text)
        operation_path = package / "launch" / "operation.py"
        operation_path.write_text(apply_edits(operation_path, NAMESPACE_EDITS, mutant.name))
        text = REEXPORT_SOURCE
    output_path.write_text(text)
    return output_path


def load_module(path):
    """Returns a new module on every call, so that no state passes from one oracle to the next.

    For a `path` under kernels/, returns the built-in kernels, which are imported once.
    """
    if path.is_relative_to(KERNELS):
        return importlib.import_module("kernelproof.kernels.functional")
    if path.parent == CORRECT_IMPLEMENTATIONS and str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # as `--impl` does, for `_shared`
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
