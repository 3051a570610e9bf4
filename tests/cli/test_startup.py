import pytest

from support.command import FORMAT1_DIRECTORY, run_kernelproof


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["run", "--help"],
        *(["compare", FORMAT1_DIRECTORY / name, FORMAT1_DIRECTORY / name] for name in ("report.json", "bench.json")),
    ],
)
def test_help_and_compare_do_not_import_torch(tmp_path, arguments):
    result = run_kernelproof(tmp_path, *arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.output.splitlines()}
    assert result.code == 0
    assert "kernelproof.cli" in imported
    assert not imported & {"torch", "triton"}
