"""Each mistake gets one short line that names it, and exit code 4, before any test runs."""

import json
import sys

import pytest

from kernelproof.cli import main
from kernelproof.errors import UsageError
from kernelproof.settings import read_settings
from support.command import CHECKOUT, FORMAT1_DIRECTORY, read_format1, run_command, run_kernelproof

WAIVER = '[[waiver]]\nreason = "known"\noperators = "l1_loss"\n'


def assert_usage_error(code, output, message):
    assert code == 4
    assert message in output
    assert len(output.strip().splitlines()) == 1
    assert len(output) < 500


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "cros_entropy"], "did you mean 'cross_entropy'?"),
        (["--device", "cdua"], "did you mean 'cuda'?"),
        (["--device", "cuda:99", "--impl", "torch"], "'cuda:99' is not available"),
        (["--seed", "x"], "--seed"),
        (["--tolerances", "file.toml"], "greater than or equal to 0"),
        (["--report", "file.toml"], "--report file.toml"),
        (["--impl", "raises.py"], "failed on import: ZeroDivisionError"),
        (["--impl", "aborts.py"], "failed on import: the process died of SIGABRT"),
        (["--impl", "ligr"], "Did you mean 'liger'?"),
        (["raises.py"], "did you mean --impl raises.py?"),
        (["--op", "l1_loss", "mse_loss", "-k", "ordinary"], "unexpected argument 'mse_loss'"),
        (["--impl", "raises.py", "--impl=torch"], "--impl: given more than once"),
        (["--impl", "misspelt.py", "--op", "l1_loss", "--device", "cpu"], "is 'l1loss' meant to have that name?"),
    ],
)
def test_invalid_run_options_exit_before_any_test(tmp_path, file, arguments, message):
    file("arithmetic.rtol = -1"), file("1 / 0", "raises.py"), file("import os; os.abort()", "aborts.py")
    file("def l1loss(input, target): ...", "misspelt.py")
    result = run_kernelproof(tmp_path, "run", *arguments, TRITON_INTERPRET="0")
    assert_usage_error(result.code, result.output, message)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("dtype", ["bfloat"], "did you mean 'bfloat16'"),
        ("level", "acceptence", "did you mean 'acceptance'"),
        ("profile", "strct", "did you mean 'strict'"),
        ("case_timeout", float("nan"), "positive number"),
        ("impl", "absent.py", "no such file"),
        ("waivers", "absent.toml", "No such file"),
    ],
)
def test_invalid_options(option, value, message):
    with pytest.raises(UsageError, match=message):
        read_settings(**{option: value})


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("tolerances", "arithmetic.rtol = nan", "arithmetic.rtol: .*finite"),
        ("tolerances", "arithmetic.rtol = true", "arithmetic.rtol"),
        ("tolerances", "arithmetic.rtoll = 1", "did you mean 'rtol'"),
        ("tolerances", "rtol.strict.bfloat.result = 1", "did you mean 'bfloat16'"),
        ("tolerances", "memory.budgets.l1_loss.leak = 'slak'", "did you mean 'slack'"),
        ("tolerances", "[arithmetic", "Expected ']'"),
        ("tolerances", "a = " + "[" * 5000 + "]" * 5000, "nested more than 32 levels"),
        ("waivers", WAIVER + "clauses = 1\nat_most.colums = 4", "did you mean 'columns'"),
        ("waivers", WAIVER + "clauses = 1\nat_most.rows = 4\nat_least.rows = 5", "is below at_least.rows"),
        ("waivers", WAIVER + "clauses = 1\nfloor = 9\nceiling = 3", "is above ceiling"),
        ("waivers", WAIVER + "clauses = 1\nother_features = 'layout.input'", "did you mean 'layouts.input'"),
        ("tolerances", "format = 2", "upgrade kernelproof"),
        ("waivers", '[[waiver]]\noperators = "l1_loss"\nclauses = 1', "waiver.1.reason: Field required"),
        ("waivers", '[[waiver]]\nreason = " "\noperators = "l1_loss"\nclauses = 1', "waiver.1.reason"),
        ("waivers", WAIVER, "must name its symptoms or its clauses"),
        ("waivers", WAIVER + "clause = 1", "did you mean 'clauses'"),
        ("waivers", WAIVER + "clauses = 999", "not 999"),
        ("waivers", WAIVER + "clauses = 1\nceiling = 0.5", "ceiling"),
        ("waivers", WAIVER + "clauses = 1\nexpires = '01/02/2030'", "expires"),
        ("waivers", WAIVER + "clauses = 1\nwhen.options.reducton = 'sum'", "did you mean 'options.reduction'"),
    ],
)
def test_invalid_files(file, option, text, message):
    with pytest.raises(UsageError, match=f"file.toml: .*{message}"):
        read_settings(**{option: file(text)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:500], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[]", "not an object"),
        (lambda text: "[" * 100000, "nested more than 32 levels"),
        (lambda text: '{"a":' * 33 + "1" + "}" * 33, "nested more than 32 levels"),
        (lambda text: json.dumps(json.loads(text) | {"format": 2, "more": 1}), "upgrade kernelproof"),
        (lambda text: read_format1("bench.json"), "new.json is a benchmark"),
    ],
)
def test_invalid_reports(file, capsys, change, message):
    new = file(change(read_format1("report.json")), "new.json")
    assert_usage_error(
        main(["compare", str(FORMAT1_DIRECTORY / "report.json"), str(new)]), capsys.readouterr().err, message
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": {"rows": 10**12, "columns": 10**12}}, "past the limit"),
        ({"sizes": {"rows": 0, "columns": 10**30}}, "past the limit"),
        ({"sizes": {"rows": -1, "columns": 1}}, "sizes.rows"),
        ({"sizes": {"lines": 1}}, "must name the axes"),
        ({"operator": "l2_loss"}, "did you mean"),
        ({"options": {"reduction": "average"}}, "options.reduction"),
        ({"layouts": {"input": "transpose"}}, "did you mean 'transposed'"),
    ],
)
def test_invalid_case_files(file, capsys, change, message):
    saved = json.loads(read_format1("case.json"))
    saved["case"] |= change
    assert_usage_error(main(["replay", str(file(json.dumps(saved), "case.json"))]), capsys.readouterr().err, message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "COMMAND"),
        (["compare", "only.json"], "NEW.json"),
        (["replay", "case.json", "--impl", "torch", "--impl", "liger"], "--impl: given more than once"),
        (["bench", "--json", "a.json", "--json", "b.json"], "--json: given more than once"),
        (["compare", "\x1b[2J.json", "new.json"], r"\x1b[2J.json"),
        (["bench", "--op", "l1_loss", "--size", "3x4x5"], "takes rows x columns"),
        (["bench", "--repeats", "0"], "at least 1"),
        (["bench", "--plot", "plot.docx"], "kind of plot"),
    ],
)
def test_invalid_command_lines(capsys, arguments, message):
    assert_usage_error(main(arguments), capsys.readouterr().err, message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--impl=torch", "--impl", "liger"], "--impl: given more than once"),
        (["suites", "conftest.py"], "did you mean --impl conftest.py?"),
        (["--impl=torch", "docs"], "apply to the suite, which is not in docs"),
    ],
)
def test_invalid_command_lines_under_pytest(arguments, message):
    result = run_command(CHECKOUT, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments)
    assert_usage_error(result.code, result.output, message)
