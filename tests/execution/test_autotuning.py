"""Selecting autotune configurations and skipping launches, under the interpreter and with compiled kernels."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner
from triton.runtime.errors import OutOfResources

import kernelproof
from kernelproof.execution.autotuning import select_configuration
from kernelproof.execution.launches import skip_launches
from kernelproof.kernels.launch.kernel import Kernel, Value


@triton.jit
def store_kernel(out, VALUE: tl.constexpr):
    tl.static_assert(VALUE > 0, "VALUE must be positive")
    tl.store(out, VALUE)


@triton.jit
def add_kernel(out, VALUE: tl.constexpr):
    tl.store(out, tl.load(out) + VALUE)


def make_configs(values):
    return [triton.Config({"VALUE": value}) for value in values]


def make_tuner(kernel=store_kernel, values=(5, 3, 7), **options):
    return triton.autotune(make_configs(values), key=[], **options)(kernel)


@pytest.fixture
def launch(device):
    def launch_kernel(kernel, initial=0, **keywords):
        out = torch.full([1], initial, dtype=torch.int32, device=device)
        kernel[(1,)](out, **keywords)
        return out.item()

    return launch_kernel


@pytest.mark.parametrize(("index", "expected"), [(0, 5), (1, 3), (2, 7), (4, 3)])
def test_the_index_selects_a_configuration(index, expected, launch):
    tuner = make_tuner(do_bench=lambda *_, **__: pytest.fail("a configuration was timed"))
    with select_configuration(index) as record:
        assert launch(tuner) == expected
    assert record.configuration_count == 3
    assert tuner.best_config.kwargs == {"VALUE": expected}
    options = f"VALUE: {expected}, num_warps: 4"
    assert record.describe_selections() == f"autotune configuration {index % 3} of `store_kernel` ({options})"


def test_the_record_covers_each_kernel_with_several_configurations(launch):
    with select_configuration(1) as record:
        launch(store_kernel, VALUE=1)
        assert (record.configuration_count, record.describe_selections()) == (0, "")
        launch(make_tuner(values=[2]))
        assert (record.configuration_count, record.describe_selections()) == (1, "")
        launch(make_tuner())
        launch(make_tuner(add_kernel, [1, 2]))
    assert record.configuration_count == 3
    assert [part.split("`")[1] for part in record.describe_selections().split("; ")] == ["store_kernel", "add_kernel"]


def test_the_index_counts_pruned_configurations(launch):
    tuner = make_tuner(prune_configs_by={"early_config_prune": lambda configs, arguments, **_: configs[1:]})
    with select_configuration(1) as record:
        assert launch(tuner) == 7
    assert record.configuration_count == 2


def test_the_cache_is_neither_read_nor_written_and_applies_again_afterwards(launch):
    tuner = make_tuner(cache_results=True)
    with select_configuration(1):
        launch(tuner)
    assert tuner.cache == {}
    tuner.cache_results = False
    tuned = launch(tuner)
    cache = dict(tuner.cache)
    for index, expected in enumerate((5, 3, 7)):
        with select_configuration(index):
            assert launch(tuner) == expected
    assert (launch(tuner), tuner.cache, len(cache)) == (tuned, cache, 1)


def test_heuristics_may_be_inside_or_outside_the_tuner(launch):
    @triton.jit
    def kernel(out, VALUE: tl.constexpr, SCALE: tl.constexpr):
        tl.store(out, VALUE * SCALE)

    heuristics = triton.heuristics({"SCALE": lambda arguments: 10})
    with select_configuration(2):
        assert launch(heuristics(make_tuner(kernel))) == launch(make_tuner(heuristics(kernel))) == 70


def test_a_subclass_keeps_its_run_method_but_not_its_cache(launch):
    class CachingTuner(Autotuner):
        def run(self, out, **keywords):
            self.cache[(str(out.dtype),)] = self.configs[0]
            super().run(out, **keywords)
            out.neg_()

    tuner = CachingTuner(store_kernel, store_kernel.arg_names, make_configs([5, 3]), [], None, None)
    with select_configuration(1) as record:
        assert launch(tuner) == -3
    assert (tuner.cache, record.configuration_count) == ({}, 2)


def test_the_selection_applies_on_other_threads(launch):
    with select_configuration(2), ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch, make_tuner()).result() == 7


def test_a_configuration_that_fails_a_static_assertion_is_skipped(launch):
    with select_configuration(1) as record:
        assert launch(make_tuner(values=(5, -1, 7))) == 7
    assert record.describe_selections().startswith("autotune configuration 2 ")
    with select_configuration(0), pytest.raises(Exception, match="VALUE must be positive"):
        launch(make_tuner(values=(-1, -2)))


def test_only_errors_that_the_tuner_discards_skip_a_configuration(launch):
    def make_failing_tuner(error):
        def raise_error(arguments):
            raise error

        tuner = make_tuner()
        tuner.configs[2].pre_hook = raise_error
        return tuner

    with select_configuration(2):
        assert launch(make_failing_tuner(OutOfResources(2, 1, "shared memory"))) == 5
    with select_configuration(2) as record, pytest.raises(KeyError):
        launch(make_failing_tuner(KeyError("BLOCK")))
    assert record.describe_selections().startswith("autotune configuration 2 ")


def test_an_in_place_kernel_without_hooks_is_wrong_on_its_first_launch_in_each_block(launch):
    tuner = make_tuner(add_kernel)
    for _ in range(2):
        with select_configuration(1):
            assert [launch(tuner), launch(tuner)] == [6, 3]


@pytest.mark.parametrize(
    ("options", "initial"), [({"reset_to_zero": ["out"]}, 0), ({"restore_value": ["out"]}, 10), ({"values": [3]}, 10)]
)
def test_an_in_place_kernel_with_hooks_or_one_configuration_is_right(options, initial, launch):
    with select_configuration(1):
        assert launch(make_tuner(add_kernel, **options), initial) == initial + 3


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_torch_compile_works_inside_the_block(backend, device):
    fullgraph = device.type != "cpu"  # a launch in the interpreter is a graph break
    if backend == "inductor" and not fullgraph:
        pytest.skip("Inductor would compile only the addition")
    tuner = make_tuner()

    def function(tensor):
        out = torch.empty_like(tensor)
        tuner[(1,)](out)
        return out + tensor

    torch.compiler.reset()
    with select_configuration(1):
        result = torch.compile(function, backend=backend, fullgraph=fullgraph)(torch.ones(1, device=device))
    assert result.item() in ((6, 4, 8) if backend == "inductor" else (4,))  # Inductor has its own tuner


def test_the_selection_applies_inside_a_compiled_custom_operator(device):
    tuner = make_tuner()

    @torch.library.custom_op("kernelproof_tests::store_value", mutates_args=["out"])
    def store_value(out: torch.Tensor) -> None:
        tuner[(1,)](out)

    out = torch.zeros(1, device=device)
    with select_configuration(1):
        torch.compile(lambda tensor: store_value(tensor), backend="aot_eager", fullgraph=True)(out)
    assert out.item() == 3


def test_skipped_launches_do_not_compile_or_run(launch):
    tuner = make_tuner(reset_to_zero=["out"])
    with select_configuration(1) as record:
        with skip_launches():
            assert launch(store_kernel, 9, VALUE=-1) == 9
            assert launch(triton.heuristics({"VALUE": lambda arguments: 1})(store_kernel), 9) == 9
            assert launch(tuner, 9) == 9
        assert (tuner.cache, tuner.best_config.kwargs, record.configuration_count) == ({}, {"VALUE": 5}, 0)
        assert launch(tuner) == 3


def test_the_built_in_launcher_is_skipped_before_and_after_it_compiles(device):
    @Kernel
    def kernel(source: Value, out: Value):
        tl.store(out, tl.load(out) + tl.load(source))

    source, out = torch.ones(1, device=device), torch.zeros(1, device=device)
    for expected in range(3):
        with skip_launches():
            kernel((1, 1, 1), 1, source, out)
        assert out.item() == expected
        kernel((1, 1, 1), 1, source, out)


def test_triton_is_not_imported_early_and_need_not_be_installed():
    script = """
import sys
from kernelproof.execution import autotuning, launches
assert "triton" not in sys.modules
sys.modules["triton"] = None
with autotuning.select_configuration(1) as record, launches.skip_launches():
    print(record.configuration_count, repr(record.describe_selections()))
"""
    source = Path(kernelproof.__file__).parents[1]
    process = subprocess.run([sys.executable, "-c", script], cwd=source, capture_output=True, text=True)
    assert process.stdout == "0 ''\n", process.stderr
