import pytest
import torch

from kernelproof import interpreter
from support.command import run_suite

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")

torch.set_num_threads(1)  # on small tensors, threads that wait for a busy core make a test tens of times slower

if DEVICE.type == "cpu":
    interpreter.enable()  # here, since the test modules import Triton as they are collected


@pytest.fixture(scope="session")
def device():
    return DEVICE


@pytest.fixture(scope="session")
def passing(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("passing"), tests="ordinary or drawn")


@pytest.fixture(scope="session")
def failing(tmp_path_factory):
    """Of an implementation whose unreduced losses are 5% too large."""
    body = 'if reduction == "none": loss = loss * 1.05'
    return run_suite(tmp_path_factory.mktemp("failing"), body, tests="ordinary or drawn")


@pytest.fixture
def file(tmp_path):
    def write(text, name="file.toml"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write
