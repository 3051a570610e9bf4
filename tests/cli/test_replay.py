import json
import sys

from support.command import run_command, run_kernelproof


def test_a_saved_case_fails_until_the_kernel_is_fixed(passing, failing, tmp_path):
    broken, fixed = (
        run_kernelproof(
            tmp_path, "replay", failing.saved_cases[0], "--impl", run_result.directory / "mine.py", "--device", "cpu"
        )
        for run_result in (failing, passing)
    )
    assert (broken.code, fixed.code) == (1, 0)
    assert failing.report["findings"][0]["message"] in broken.output
    assert not list(tmp_path.iterdir())


def test_the_implementation_in_the_file_is_not_imported(failing, tmp_path, file):
    named = file("open('imported', 'w')", "named.py")
    saved = json.loads(failing.saved_cases[0].read_text()) | {"found_with": str(named)}
    result = run_kernelproof(tmp_path, "replay", file(json.dumps(saved), "case.json"), "--device", "cpu")
    assert result.code == 0
    assert "loaded only if you name it" in result.output
    assert not (tmp_path / "imported").exists()


def test_an_unsupported_case_is_no_pass(failing, tmp_path, file):
    result = run_kernelproof(
        tmp_path, "replay", failing.saved_cases[0], "--impl", file("", "empty.py"), "--device", "cpu"
    )
    assert result.code == 5
    assert "unsupported" in result.output


def test_the_printed_code_reproduces_the_failure(failing, tmp_path):
    code = failing.output.split("To reproduce it:\n\n")[1].split("\n===")[0]
    result = run_command(tmp_path, sys.executable, "-c", code)
    assert result.code == 1
    assert failing.report["findings"][0]["message"] in result.output
