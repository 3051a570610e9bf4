import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from xml.etree import ElementTree

import psutil
import pytest

from kernelproof import __version__, serialization
from kernelproof.schema.report import Report
from support.command import (
    SCRIPTS,
    build_run_arguments,
    get_environment,
    run_kernelproof,
    run_suite,
    write_implementation,
)

MARKUP = '<script>alert("&")</script> ]]> | *é*'


def parse_junit(directory):
    return ElementTree.parse(directory / "out/junit.xml").getroot()


def has_ended(process):
    try:
        process.wait(0.1)
    except psutil.TimeoutExpired:
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE  # as it stays in a container with no init
    return True


def test_report_records_settings_and_platform(passing):
    report = passing.report
    expected = {"format": 1, "suite_version": __version__, "finished": True, "interpreter": False, "level": "smoke"}
    expected |= {"profile": "standard", "seed": 0, "stock_tolerances": True, "waivers_sha256": None, "findings": []}
    assert {key: report[key] for key in expected} == expected
    assert report["implementation"] == str(passing.directory / "mine.py")
    (platform,) = report["platforms"]
    assert platform["device"] == "cpu"
    assert {"python", "torch", "numpy"} <= platform["versions"].keys()
    assert platform["tf32"]
    values = report["checks"][0]
    assert (values["clause"], values["outcome"], values["cases"]) == (1, "passed", passing.cases)
    assert 0 < values["share"] < 1


def test_failure_output_has_clause_case_and_values(failing):
    assert failing.code == 1
    assert "l1_loss breaks clause 1 (Values and gradients): wrong" in failing.output
    assert "case: l1_loss[float32] rows=1 columns=1 options.reduction=none\n" in failing.output
    pattern = r"(?:loss|grad_\w+)\[0, 0\]: got (\S+), expected (\S+), allowed ±(\S+); 1 of 1 elements are out of bounds"
    actual, expected, allowed = map(float, re.search(pattern, failing.output).groups())
    assert actual == pytest.approx(1.05 * expected)
    assert allowed < 1e-5


def test_junit_has_a_test_for_each_check(passing, failing):
    assert (parse_junit(passing.directory).get("failures"), parse_junit(passing.directory).get("errors")) == ("0", "0")
    root = parse_junit(failing.directory)
    assert len(root.findall("testsuite[@name='l1_loss']/testcase")) == len(failing.report["checks"])
    assert root.get("failures") == "1"
    assert "kernelproof.reproduce" in root.find(".//failure").text


def test_memory_is_reported_against_its_budget(tmp_path):
    result = run_suite(tmp_path, "", "--dtype", "bfloat16", tests="budgets")
    peak = next(check for check in result.report["checks"] if check["clause"] == 26)
    (use,) = peak["memory"]
    assert (result.code, peak["outcome"]) == (1, "failed")
    assert f"is {use['used']:,} bytes, allowed {use['allowed']:,} = outputs +" in result.output


def test_markup_and_unprintable_text_break_no_file(tmp_path, file):
    message = MARKUP + "\x1b[2J\x00\udcff"
    body = f"""
    if reduction == "none": raise RuntimeError({message!a})
    if input.numel() > 1000: raise NotImplementedError({message!a})
    """
    waivers = f"[[waiver]]\nreason = '{MARKUP}'\noperators = 'l1_loss'\nclauses = 4\nexpires = 2020-01-01"
    path = write_implementation(tmp_path, body, name="<b>&'é.py")
    result = run_kernelproof(tmp_path, *build_run_arguments("--impl", path, "--waivers", file(waivers)))
    assert result.code == 1
    assert "\x1b" not in result.output
    root = parse_junit(tmp_path)
    assert path.name in root.get("name")
    assert MARKUP in root.find(".//failure").text
    assert f"waiver: {MARKUP}" in [case.get("name") for case in root.iter("testcase")]
    assert serialization.load_model(Report, tmp_path / "out/report.json").model_dump(mode="json") == result.report


@pytest.mark.parametrize(("signal_number", "workers", "code"), [(signal.SIGINT, "-n1", 2), (signal.SIGKILL, "-n0", -9)])
def test_interrupted_run_is_unfinished_and_leaves_no_process(tmp_path, signal_number, workers, code):
    body = """
    if input.shape == (4, 4, 4):
        pathlib.Path("draft").write_text(str(os.getpid()))
        os.rename("draft", "pid")
        time.sleep(900)
    """
    write_implementation(tmp_path, body)
    command = [SCRIPTS / "kernelproof", *build_run_arguments(workers, tests="ordinary or ranks")]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=get_environment(),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        while not (tmp_path / "pid").exists():
            assert process.poll() is None
            time.sleep(0.05)
        kernel = psutil.Process(int((tmp_path / "pid").read_text()))
        os.killpg(process.pid, signal_number)
    assert process.returncode == code
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["finished"], report["verdicts"][0]["verdict"]) == (False, "incomplete")
    assert bool(report["verdicts"][0]["cases"]["float32"]) == (signal_number == signal.SIGINT)
    assert "did not finish" in parse_junit(tmp_path).find(".//error").text
    assert any(has_ended(kernel) for _ in range(600))


def test_a_write_that_fails_leaves_the_old_file(tmp_path, file):
    with pytest.raises(TypeError):
        serialization.write_text_atomically(file("old"), None)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_link_or_a_pipe_is_written_through(tmp_path, file):
    (tmp_path / "link").symlink_to(file("old"))
    serialization.write_text_atomically(tmp_path / "link", "new")
    assert (tmp_path / "file.toml").read_text() == "new"
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        serialization.write_text_atomically(tmp_path / "pipe", "new")
        assert reader.read() == "new"
