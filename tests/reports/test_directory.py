"""With --report DIR, an old report is never mistaken for a new one, and no file of the user's is lost."""

import shutil
import sys

import pytest

from kernelproof.errors import UsageError
from kernelproof.reports.directory import claim_directory, write_directory
from support import fakes
from support.command import (
    CHECKOUT,
    FORMAT1_DIRECTORY,
    build_run_arguments,
    run_command,
    run_kernelproof,
    run_suite,
    write_implementation,
)
from support.fakes import build_report

REPORT_FILES = {"report.json", "report.html", "junit.xml"}


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_report(directory, get_result=lambda case: fakes.make_result()):
    report = build_report(get_result)
    with claim_directory(directory):
        write_directory(directory, report.model_copy(update={"findings": [], "finished": False}), keep_stale=True)
        write_directory(directory, report)
    return read_files(directory)


def mark_stale(contents):
    return {f"{name}.stale" if name in REPORT_FILES else name: data for name, data in contents.items()}


def fail_sums(case):
    return fakes.make_result(50 * fakes.is_sum_reduction(case))


@pytest.mark.parametrize(
    "arguments",
    [
        ["--waivers", "absent.toml"],
        ["--seed", "x"],
        ["--no-such-option"],
        ["mine.py"],
        ["--impl", "no_such_module"],
        ["-k", "ordinary and"],
    ],
    ids=" ".join,
)
def test_exit_4_renames_the_old_report_and_loses_nothing(tmp_path, arguments):
    before = write_report(tmp_path / "out", fail_sums)
    write_implementation(tmp_path)
    assert run_kernelproof(tmp_path, *build_run_arguments(*arguments)).code == 4
    assert read_files(tmp_path / "out") == mark_stale(before)


def test_exit_4_under_pytest_renames_the_old_report(tmp_path):
    before = write_report(tmp_path)
    assert run_command(CHECKOUT, sys.executable, "-m", "pytest", f"--report={tmp_path}", "--seed=x").code == 4
    assert read_files(tmp_path) == mark_stale(before)


def test_a_run_removes_the_earlier_report_and_keeps_its_own_inputs(tmp_path):
    write_report(tmp_path / "out", fail_sums)
    shutil.copy(FORMAT1_DIRECTORY / "waivers.toml", tmp_path / "out/cases")
    assert run_suite(tmp_path, "", "--waivers", "out/cases/waivers.toml").report["findings"] == []
    assert read_files(tmp_path / "out").keys() == {*REPORT_FILES, "cases/waivers.toml"}


def test_only_listed_case_files_are_removed(tmp_path):
    write_report(tmp_path, fail_sums)
    names = ("notes.txt", "report.json.stale", "cases/regression-202701071200.json", "cases/l1_loss-0123456789ab.json")
    user_files = dict.fromkeys(names, (FORMAT1_DIRECTORY / "case.json").read_bytes())
    for name, data in user_files.items():
        (tmp_path / name).write_bytes(data)
    assert {name: data for name, data in write_report(tmp_path).items() if name not in REPORT_FILES} == user_files


def test_an_edited_case_file_is_neither_overwritten_nor_removed(tmp_path):
    (name,) = write_report(tmp_path, fail_sums).keys() - REPORT_FILES
    edited = (tmp_path / name).read_bytes().replace(b'"rows": 1', b'"rows": 7')
    (tmp_path / name).write_bytes(edited)
    assert write_report(tmp_path, fail_sums)[name] == write_report(tmp_path)[name] == edited


def test_the_files_of_an_older_release_are_replaced(tmp_path):
    shutil.copy(FORMAT1_DIRECTORY / "report.json", tmp_path)
    assert write_report(tmp_path).keys() == REPORT_FILES


@pytest.mark.parametrize("name", sorted(REPORT_FILES))
def test_a_file_of_another_tool_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UsageError, match=f"{name} was not written by kernelproof"):
        write_report(tmp_path)
    assert read_files(tmp_path) == {name: b"{}"}


def test_a_second_run_is_rejected_and_changes_nothing(tmp_path):
    write_implementation(tmp_path)
    with claim_directory(tmp_path / "out"):
        write_directory(tmp_path / "out", build_report())
        before = read_files(tmp_path / "out")
        result = run_kernelproof(tmp_path, *build_run_arguments())
    assert result.code == 4
    assert "another run is writing to this directory" in result.output
    assert read_files(tmp_path / "out") == before


def test_findings_are_printed_if_the_report_cannot_be_written(tmp_path):
    body = """
    if os.path.isdir("out/cases"):
        os.rmdir("out/cases")
        pathlib.Path("out/cases").touch()
    loss = loss * 2
    """
    result = run_suite(tmp_path, body)
    assert result.code == 4
    assert "l1_loss breaks clause 1" in result.output
    assert result.output.splitlines()[-1] == "kernelproof: the report was not written: --report out: File exists"
    assert not (tmp_path / "out/report.json").exists()
