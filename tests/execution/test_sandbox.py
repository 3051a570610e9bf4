"""Implementations that really die, in one of the seven ordinary cases."""

from contextlib import closing

import pytest

from kernelproof.execution import sandbox
from kernelproof.execution.executor import ExecutionRequest
from kernelproof.settings import read_settings
from support import fakes
from support.command import run_kernelproof, run_suite, write_implementation

IN_ONE_CASE = 'if reduction == "none" and input.numel() < 1000: '
BEYOND = "ctypes.memset(input.data_ptr() + input.nbytes, 1, 8)"


@pytest.mark.parametrize(
    ("deed", "outcome", "words"),
    [
        ("ctypes.memset(0, 1, 8)", "crashed", "died of SIGSEGV"),
        ('print("x" * 9999, "last words", flush=True); os._exit(0)', "crashed", "last words"),
        ("bytearray(2**60)", "crashed", "MemoryError"),
        ("input.shape != (6, 37) or time.sleep(900)", "timed_out", "no answer within"),
        (BEYOND, "failed", "had the memory around it overwritten"),
    ],
    ids=["segfault", "exit", "memory", "hang", "stray write"],
)
def test_that_case_alone_is_blamed_and_saved(tmp_path, deed, outcome, words):
    result = run_suite(tmp_path, IN_ONE_CASE + deed, *["--case-timeout", "6"] * (outcome == "timed_out"))
    assert (result.code, result.report["finished"], result.report["errors"]) == (1, True, [])
    assert result.cases == {"passed": 6, outcome: 1}
    (finding,) = result.report["findings"]
    assert words in finding["message"]
    assert finding["case"]["options"] == {"reduction": "none"}
    assert len(result.saved_cases) == 1


def test_a_run_where_every_case_crashes_ends_with_a_whole_report(tmp_path):
    result = run_suite(tmp_path, "ctypes.memset(0, 1, 8)", "-n1", tests="drawn or options")
    assert (result.code, result.report["finished"], result.report["errors"]) == (1, True, [])
    assert result.cases.keys() == {"crashed", "not_run"}
    assert "every case like it has crashed" in result.report["checks"][0]["notes"]
    replayed = run_kernelproof(tmp_path, "replay", result.saved_cases[0], "--impl", "mine.py", "--device", "cpu")
    assert replayed.code == 1
    assert "SIGSEGV" in replayed.output


def test_a_greedy_or_straying_process_is_replaced(tmp_path, monkeypatch):
    body = f"""
    if reduction == "sum":
        hoard = b"x" * 2**29
        time.sleep(900)
    if reduction == "none":
        {BEYOND}
        torch.damaged = True
    assert reduction != "mean" or not hasattr(torch, "damaged")
    """
    monkeypatch.setattr(sandbox, "HEADROOM_BYTES", 2**27)
    with closing(sandbox.Sandbox(read_settings(impl=str(write_implementation(tmp_path, body)), device="cpu"))) as box:
        greedy, stray, after = (
            box.execute(ExecutionRequest("values", fakes.make_case(options=options)))
            for options in ({"reduction": "sum"}, {"reduction": "none"}, {})
        )
    assert "bytes of host memory" in greedy.failures[0].message
    assert stray.failures[0].symptom == "overwritten"
    assert (after.status, after.failures) == ("completed", [])
