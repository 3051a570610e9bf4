from kernelproof.settings import read_settings
from support.command import run_kernelproof, run_suite


def test_editing_a_kernel_changes_no_case_and_reports_no_regression(passing, failing, tmp_path):
    edited = run_suite(tmp_path, "constants = (137, 4099, 77777, 0.731, 'sum')", "-n2", tests="ordinary or drawn")
    assert edited.report["cases_digest"] == passing.report["cases_digest"] == failing.report["cases_digest"]
    assert edited.report["checks"] == passing.report["checks"]
    compared = run_kernelproof(tmp_path, "compare", passing.directory / "out/report.json", "out/report.json")
    assert (compared.code, compared.output) == (0, "no regression\n")


def test_another_seed_gives_other_cases(passing, tmp_path):
    report = run_suite(tmp_path, "", "--seed", "7", tests="ordinary or drawn").report
    assert report["seed"] == 7
    assert report["cases_digest"] != passing.report["cases_digest"]


def test_only_acceptance_uses_a_random_seed():
    assert len({read_settings(level="acceptance").seed for _ in range(3)}) > 1
    assert read_settings(level="ci").seed == read_settings(level="acceptance", seed=0).seed == 0
