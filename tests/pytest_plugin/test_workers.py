import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

from kernelproof.execution.device_lock import reserve_device_memory
from kernelproof.pytest_plugin.capacity import count_workers, get_host_resources
from support.command import CHECKOUT, SMALL, get_environment, run_command, run_kernelproof, write_implementation

GIB = 2**30
# execnet's own server, on a free loopback port, for one connection.
SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("thread")
listening = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(listening.getsockname()[1], flush=True)
socketserver.startserver(listening)
"""


@pytest.mark.parametrize(
    ("cores", "host_gib", "devices", "device_gib", "device", "workers"),
    [
        (8, 64, 1, 64, "cpu", 8),
        (64, 12, 1, 12, "cpu", 4),
        (64, 512, 1, 12, "cuda", 4),
        (64, 512, 1, 141, "cuda", 16),
        (64, 512, 2, 141, "cuda", 32),
        (4, 512, 8, 80, "cuda", 4),
        (4, 1, 1, 1, "cuda", 1),
    ],
)
def test_the_scarcest_resource_sets_the_workers(cores, host_gib, devices, device_gib, device, workers):
    assert count_workers(cores, host_gib * GIB, devices, device_gib * GIB, device) == workers


def test_the_limits_of_a_container_count(tmp_path, file):
    unlimited = get_host_resources(tmp_path)
    file("max 100000", "cpu.max"), file("max", "memory.max")
    assert get_host_resources(tmp_path) == unlimited
    file("50000 100000", "cpu.max"), file("1000", "memory.max")
    assert get_host_resources(tmp_path) == (1, 1000)


@pytest.mark.parametrize(("memory_fraction", "slot_count"), [(0.01, 0), (0.1, 1), (0.2, 2), (0.6, 4)])
def test_a_case_holds_as_much_of_the_device_as_it_needs(tmp_path, monkeypatch, memory_fraction, slot_count):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with reserve_device_memory("cuda:0", memory_fraction, worker_index=5, worker_count=16):
        locks = list(tmp_path.iterdir())
        assert len(locks) == slot_count
        for lock in locks:
            with pytest.raises(Timeout):
                FileLock(lock).acquire(timeout=0)


@contextmanager
def start_loopback_host(directory):
    directory.mkdir()
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(command, cwd=directory, env=get_environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"socket=127.0.0.1:{int(server.stdout.readline())}//id={directory.name}"
        finally:
            server.kill()


def test_two_hosts_give_one_report(failing, tmp_path):
    # The controller probes the implementation too, but without poisoning new tensors.
    body = 'if torch.are_deterministic_algorithms_enabled(): pathlib.Path("worked").touch()'
    write_implementation(tmp_path, body + '\nif reduction == "none": loss = loss * 1.05')
    with ExitStack() as hosts:
        gateways = [hosts.enter_context(start_loopback_host(tmp_path / name)) for name in ("east", "west")]
        options = ("--impl", "mine.py", *SMALL, "--report", "out", "-k", "ordinary or drawn or ranks or options")
        result = run_kernelproof(tmp_path, "run", *options, "--tx", gateways[0], "--tx", gateways[1])
    assert (result.code, result.report["finished"], result.report["errors"]) == (1, True, [])
    assert sorted(path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("worked")) == ["east", "west"]
    assert result.report["checks"][0] == failing.report["checks"][0]
    assert [finding["clause"] for finding in result.report["findings"]] == [1]


def test_pytest_in_the_checkout_survives_a_crash_and_shows_progress(tmp_path):
    path = write_implementation(tmp_path, 'if reduction == "none": os.abort()')
    options = (f"--impl={path}", *SMALL, "-k", "ordinary", "--report", tmp_path / "out", "-p", "no:cacheprovider")
    result = run_command(CHECKOUT, sys.executable, "-m", "pytest", "-n", "auto", "--maxprocesses=2", *options)
    result.directory = tmp_path
    assert result.code == 1
    assert result.cases == {"passed": 4, "crashed": 3}
    assert "[100%]" in result.output


def test_a_lock_belongs_to_the_physical_device(tmp_path, monkeypatch):
    def get_lock_name(device, visible):
        directory = Path(tempfile.mkdtemp(dir=tmp_path))
        monkeypatch.setattr("tempfile.tempdir", str(directory))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        with reserve_device_memory(device, 0.1, worker_index=0, worker_count=16):
            (lock,) = directory.iterdir()
        return lock.name

    assert get_lock_name("cuda:0", "3") == get_lock_name("cuda:1", "2, 3") == get_lock_name("cuda:3", "")
    assert get_lock_name("cuda:0", "3") != get_lock_name("cuda:0", "2")
    identifier = "MIG-GPU-1/../\0" + "f" * 300
    assert get_lock_name(identifier, "3") == get_lock_name(identifier, "2") != get_lock_name(identifier + "0", "2")
