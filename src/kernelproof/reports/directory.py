"""Writes the files of --report. It never overwrites or removes a file that kernelproof did not write."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from .. import serialization
from ..errors import UsageError
from ..schema.finding import SavedCase
from ..schema.report import Report
from .html import render_html
from .junit import render_junit

# These patterns recognise the files of every release. report.json is renamed first, so that it does not remain if
# renaming another file fails.
SIGNATURES = {
    "report.json": re.compile(rb'\A(?=.*"suite_version"\s*:)(?=.*"cases_digest"\s*:)(?=.*"verdicts"\s*:)', re.DOTALL),
    "report.html": re.compile(rb"\A<!doctype html>.{,1000}<title>kernelproof: ", re.DOTALL),
    "junit.xml": re.compile(rb'\A<\?xml[^>]*>\s*<testsuites name="kernelproof: '),
}
STALE_SUFFIX = ".stale"


def _is_own_file(path: Path, name: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SIGNATURES[name].match(file.read(serialization.MAX_BYTES)) is not None


def _get_stale_path(directory: Path, name: str) -> Path:
    paths = (directory / f"{name}{STALE_SUFFIX}{index or ''}" for index in count())
    return next(path for path in paths if not os.path.lexists(path) or _is_own_file(path, name))


def _list_cases(report: Report) -> dict[str, SavedCase]:
    fields: dict[str, Any] = {"format": 1, "profile": report.profile, "found_with": report.implementation}
    keys = {"case", "trial", "clause", "message"}
    return {item.file_name: SavedCase(**fields, **item.model_dump(include=keys)) for item in report.all_findings}


def _find_stale_cases(directory: Path) -> set[Path]:
    """Returns the case files that the stale report lists, except for those that were edited since."""
    paths = set()
    with suppress(ValueError):  # without a readable report, no case file is known to be kernelproof's
        stale_report = serialization.load_model(Report, _get_stale_path(directory, "report.json"))
        for name, saved_case in _list_cases(stale_report).items():
            path = directory / "cases" / name
            with suppress(UsageError):
                if path.is_file() and serialization.load_model(SavedCase, path) == saved_case:
                    paths.add(path)
    return paths


def _remove_stale_files(directory: Path, stale_cases: set[Path]) -> None:
    for path in (*stale_cases, *(_get_stale_path(directory, name) for name in SIGNATURES)):
        path.unlink(missing_ok=True)


def _rename_to_stale(directory: Path) -> None:
    if _is_own_file(directory / "report.json", "report.json"):
        _remove_stale_files(directory, _find_stale_cases(directory))  # left by an earlier run that was killed
    for name in SIGNATURES:
        if _is_own_file(directory / name, name):
            (directory / name).replace(_get_stale_path(directory, name))


def _reject_foreign_files(directory: Path) -> None:
    for name in SIGNATURES:
        if os.path.lexists(directory / name) and not _is_own_file(directory / name, name):
            raise UsageError(f"{name} was not written by kernelproof: move it, or choose another directory")


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Locks the directory's own descriptor, which adds no file and is released when the process ends."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError("another run is writing to this directory: wait for it, or choose another") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(descriptor)


@contextmanager
def claim_directory(directory: Path) -> Iterator[None]:
    """Locks `directory` for one run, and renames an earlier report so that it cannot be taken for this run's."""
    with ExitStack() as stack:
        with serialization.convert_to_usage_error(f"--report {directory}"):
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_lock_directory(directory))
            _rename_to_stale(directory)
            _reject_foreign_files(directory)
        yield


def invalidate_report(directory: Path) -> None:
    """Marks the report as stale for a run that fails before it claims `directory`, unless another run has it."""
    with suppress(OSError, UsageError), _lock_directory(directory):
        _rename_to_stale(directory)


def remove_report(directory: Path) -> None:
    """Removes the initial report of a run that exits with 4, so that only the stale report remains."""
    with suppress(OSError):
        for name in SIGNATURES:
            if _is_own_file(directory / name, name):
                (directory / name).unlink()


def write_directory(directory: Path, report: Report, *, keep_stale: bool = False) -> None:
    with serialization.convert_to_usage_error(f"--report {directory}"):
        _reject_foreign_files(directory)
        (directory / "cases").mkdir(parents=True, exist_ok=True)
        stale_cases = set() if keep_stale else _find_stale_cases(directory)
        for name, saved_case in _list_cases(report).items():
            path = directory / "cases" / name
            if path in stale_cases:
                stale_cases.remove(path)
                path.unlink()
            if not os.path.lexists(path):
                serialization.write_text_atomically(path, saved_case.model_dump_json(indent=2))
        serialization.write_text_atomically(directory / "junit.xml", render_junit(report))
        serialization.write_text_atomically(directory / "report.html", render_html(report))
        serialization.write_text_atomically(directory / "report.json", report.model_dump_json(indent=1))
        if not keep_stale:
            _remove_stale_files(directory, stale_cases)
