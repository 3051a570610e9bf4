import pytest

from support.command import build_run_arguments, run_kernelproof, run_suite


def test_exit_code_on_pass_and_failure(passing, failing):
    assert (passing.code, failing.code) == (0, 1)


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_stopping_at_the_first_failure_is_1(tmp_path, workers):
    result = run_suite(tmp_path, "loss = -loss", "-x", workers, tests="accuracy")
    assert (result.code, result.report["finished"]) == (1, False)


def test_no_test_selected_is_5(tmp_path):
    result = run_suite(tmp_path, "", "-x", tests="nothing_has_this_name")
    assert result.code == 5
    assert "nothing was checked" in result.output


def test_no_such_function_is_5_unless_op_names_it(tmp_path):
    (tmp_path / "mine.py").write_text("")
    arguments = [argument for argument in build_run_arguments("-x") if argument not in ("--op", "l1_loss")]
    result = run_kernelproof(tmp_path, *arguments)
    (verdict,) = (verdict for verdict in result.report["verdicts"] if verdict["operator"] == "l1_loss")
    assert (result.code, verdict["cases"]) == (5, {"float32": {"unsupported": 7}})
    assert run_kernelproof(tmp_path, *build_run_arguments()).code == 4


def test_a_function_that_supports_nothing_is_1(tmp_path):
    result = run_suite(tmp_path, "raise NotImplementedError", tests="ordinary or bad_arguments")
    assert (result.code, list(result.cases)) == (1, ["unsupported"])
    assert "is present, but supports no case" in result.output


def test_an_expired_waiver_is_1(tmp_path, file):
    expired = file('[[waiver]]\nreason = "old"\noperators = "l1_loss"\nclauses = 1\nexpires = 2020-01-01')
    result = run_suite(tmp_path, "", "--waivers", expired)
    assert (result.code, result.cases) == (1, {"passed": 7})
