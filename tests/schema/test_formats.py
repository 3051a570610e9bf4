"""Files of format 1 stay readable. Those in format1/ are never written again: a new format gets a new directory."""

import json

import jsonschema
import pytest

from kernelproof import serialization
from kernelproof.errors import UsageError
from kernelproof.operators.registry import load_registry
from kernelproof.reports.directory import write_directory
from kernelproof.reports.report import schema
from kernelproof.schema.benchmark import Results
from kernelproof.schema.case_result import CaseResult, make_failure
from kernelproof.schema.clause import Clause
from kernelproof.schema.finding import SavedCase
from kernelproof.schema.report import Report
from kernelproof.schema.tolerances import load_tolerances
from kernelproof.schema.waiver import load_waivers
from support import fakes
from support.command import CHECKOUT, FORMAT1_DIRECTORY, read_format1, run_kernelproof
from support.fakes import build_report

READERS = {
    "report.json": lambda path: serialization.load_model(Report, path),
    "case.json": lambda path: serialization.load_model(SavedCase, path),
    "bench.json": lambda path: serialization.load_model(Results, path),
    "waivers.toml": load_waivers,
    "tolerances.toml": load_tolerances,
}
SCHEMA = json.loads((CHECKOUT / "docs/report.schema.json").read_text(encoding="utf-8"))


def load_stored(name):
    return READERS[name](FORMAT1_DIRECTORY / name)


def test_stored_files_keep_their_meaning(tmp_path):
    assert load_stored("report.json").verdicts[0].verdict == "fails"
    assert load_stored("bench.json").timings[0].case.sizes == {"rows": 8, "columns": 33}
    assert load_stored("waivers.toml")[0].when == {"options.reduction": ["sum"]}
    assert load_stored("tolerances.toml").rtol["standard"]["float16"].result == 0.001
    write_directory(tmp_path, load_stored("report.json"))
    saved_cases = [serialization.load_model(SavedCase, path) for path in (tmp_path / "cases").iterdir()]
    assert saved_cases == [load_stored("case.json")]


def test_format1_notes_are_migrated_to_typed_counts(file):
    document = json.loads(read_format1("report.json"))
    notes = document["checks"][0]["notes"]
    notes |= {"every case like it has crashed": 2, "every case like it has timed out": 3}
    notes |= {"another fault came first": 4, "needs 9 GiB": 5}
    report = serialization.load_model(Report, file(json.dumps(document), "report.json"))
    assert [(check.skipped_count, check.preempted_count) for check in report.checks[:2]] == [(5, 4), (0, 0)]
    assert report.model_dump(mode="json")["checks"] == document["checks"]


def test_invalid_notes_are_a_usage_error(file):
    document = json.loads(read_format1("report.json"))
    document["checks"][0]["notes"] = {"another fault came first": "many"}
    with pytest.raises(UsageError, match=r"checks\.1\.notes"):
        serialization.load_model(Report, file(json.dumps(document), "report.json"))


def test_typed_counts_are_restored_from_a_written_report():
    failure = make_failure("malformed", "wrong shape", clause=Clause.RESULT_METADATA)
    report = build_report(
        lambda case: fakes.make_fatal_result() if case.dtype == "float32" else CaseResult(measurements=[failure])
    )
    assert sum(check.skipped_count for check in report.checks) == report.cases["not_run"] > 0
    assert sum(check.preempted_count for check in report.checks) == report.cases["failed"] > 0
    assert Report.model_validate_json(report.model_dump_json()).checks == report.checks


def test_a_stored_case_replays(tmp_path):
    result = run_kernelproof(tmp_path, "replay", FORMAT1_DIRECTORY / "case.json", "--impl", "torch", "--device", "cpu")
    assert result.code == 0


@pytest.mark.parametrize("name", READERS)
def test_files_saved_on_windows(tmp_path, name):
    text, path = read_format1(name), tmp_path / name
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert READERS[name](path) == load_stored(name)
    path.write_text(text, encoding="utf-16")
    with pytest.raises(UsageError, match="save it as UTF-8"):
        READERS[name](path)


def test_the_published_schema_is_current():
    assert schema() == SCHEMA, "write it again with the command in docs/reports.md"


def test_real_reports_follow_the_schema(passing, failing):
    for report in (passing.report, failing.report, json.loads(read_format1("report.json"))):
        jsonschema.validate(report, SCHEMA)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(passing.report | {"finished": "yes"}, SCHEMA)


@pytest.mark.parametrize("name", ["report.json", "bench.json"])
def test_compare_ignores_key_order(tmp_path, file, name):
    resaved = file(json.dumps(json.loads(read_format1(name)), sort_keys=True), name)
    assert run_kernelproof(tmp_path, "compare", FORMAT1_DIRECTORY / name, resaved).output == "no regression\n"


def test_a_terminal_without_unicode_still_gets_the_result(tmp_path, file):
    report = json.loads(read_format1("report.json"))
    report["waivers"][0]["expired"], report["waivers"][0]["waiver"]["reason"] = True, "Zoë"
    new = file(json.dumps(report), "new.json")
    assert r"Zo\xeb" in run_kernelproof(tmp_path, "compare", new, new, PYTHONIOENCODING="ascii").output


@pytest.mark.parametrize(("spelling", "options"), [(" SUM ", {"reduction": "sum"}), ("Mean", {})])
def test_names_and_values_in_a_case_file_are_normalised(file, spelling, options):
    saved = json.loads(read_format1("case.json")) | {"trial": "Values", "profile": "STANDARD"}
    saved["case"] |= {"operator": "L1_Loss", "options": {"Reduction": spelling}, "frozen": ["Target"]}
    saved["case"] |= {"layouts": {"input": "Padded"}, "autocast": "On", "configuration": 2}
    changes = {"options": options, "frozen": ("target",), "layouts": {"input": "padded"}, "autocast": "on"}
    expected = load_stored("case.json").model_copy(
        update={"case": load_stored("case.json").case.replace_fields(**changes, configuration=2)}
    )
    actual = serialization.load_model(SavedCase, file(json.dumps(saved), "case.json"))
    assert actual.model_copy(update={"case": load_registry().parse_case(actual.case)}) == expected
