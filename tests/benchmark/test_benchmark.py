import json

import pytest

from kernelproof import serialization
from kernelproof.benchmark.results import compare_results
from kernelproof.schema.benchmark import Results, Time
from support.command import run_kernelproof, write_implementation


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bench")
    write_implementation(directory, "loss = loss * 1.05", "wrong.py")
    write_implementation(directory, "raise NotImplementedError", "absent.py")
    implementations = ("--impl", "torch", "--impl", "wrong.py", "--impl", "absent.py")
    cases = ("--op", "l1_loss", "--dtype", "float32", "--size", "8x33", "--size", "16x64", "--device", "cpu")
    outputs = ("--json", "new/bench.json", "--plot", "bench.png", "--trace", "traces")
    return run_kernelproof(
        directory, "bench", *implementations, *cases, *outputs, "--repeats", "3", OMP_NUM_THREADS="1"
    )


@pytest.fixture
def results(bench):
    return serialization.load_model(Results, bench.directory / "new/bench.json")


def replace_first_timing(results, **changes):
    return results.model_copy(update={"timings": [results.timings[0].model_copy(update=changes), *results.timings[1:]]})


def test_each_size_is_timed_and_a_wrong_result_is_marked(bench, results):
    assert (bench.code, bench.output.count("WRONG")) == (0, 2)
    assert [timing.outcome for timing in results.timings[:3]] == ["right", "wrong", "unsupported"]
    assert {tuple(timing.case.sizes.values()) for timing in results.timings} == {(8, 33), (16, 64)}
    assert results.timings[0].times.keys() == {"forward", "backward", "both", "wall"}
    assert results.timings[0].peak_bytes > 0


def test_the_plot_and_the_traces_are_written(bench):
    assert (bench.directory / "bench.png").read_bytes().startswith(b"\x89PNG")
    traces = list((bench.directory / "traces").iterdir())
    assert len(traces) == 4
    for trace in traces:
        assert "aten::l1_loss" in {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"outcome": "wrong"}, "new failure"),
        ({"outcome": "unsupported", "times": {}}, "coverage lost"),
        ({"peak_bytes": 2**30}, "memory grew"),
        ({"times": dict.fromkeys(["forward", "backward", "both", "wall"], Time(median=1e9, spread=0))}, "slower"),
    ],
)
def test_each_kind_of_regression(results, changes, kind):
    actual = compare_results(results, replace_first_timing(results, **changes))
    assert {(change.is_regression, change.kind) for change in actual} == {(True, kind)}


def test_the_command_compares_two_files(bench, results, file):
    worse = file(replace_first_timing(results, outcome="wrong").model_dump_json(), "worse.json")
    assert run_kernelproof(bench.directory, "compare", "new/bench.json", "new/bench.json").code == 0
    assert run_kernelproof(bench.directory, "compare", "new/bench.json", worse).code == 1
