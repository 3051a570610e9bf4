"""Runs the installed command as a user does."""

import json
import os
import subprocess
import sysconfig
import textwrap
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
SCRIPTS = Path(sysconfig.get_path("scripts"))
FORMAT1_DIRECTORY = CHECKOUT / "tests/schema/format1"
SMALL = ("--op", "l1_loss", "--dtype", "float32", "--level", "smoke", "--device", "cpu")
IMPLEMENTATION = """\
import ctypes, os, pathlib, time
import torch

def l1_loss(input, target, *, reduction="mean"):
    loss = torch.nn.functional.l1_loss(input, target, reduction=reduction)
{body}
    return loss
"""


def write_implementation(directory, body="", name="mine.py"):
    """Writes a module with PyTorch's l1_loss, which runs `body` before it returns `loss`."""
    path = directory / name
    path.write_text(IMPLEMENTATION.format(body=textwrap.indent(textwrap.dedent(body), "    ")), encoding="utf-8")
    return path


def read_format1(name):
    return (FORMAT1_DIRECTORY / name).read_text(encoding="utf-8")


def get_environment(**extra):
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | extra


@dataclass
class Result:
    code: int
    output: str
    directory: Path

    @property
    def report(self):
        return json.loads((self.directory / "out/report.json").read_text(encoding="utf-8"))

    @property
    def cases(self):
        return self.report["verdicts"][0]["cases"]["float32"]

    @property
    def saved_cases(self):
        return sorted((self.directory / "out/cases").glob("*.json"))


def run_command(directory, *command, **variables):
    process = subprocess.run(
        list(map(str, command)),
        cwd=directory,
        env=get_environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=900,
    )
    print(process.stdout)
    return Result(process.returncode, process.stdout, directory)


def run_kernelproof(directory, *arguments, **variables):
    return run_command(directory, SCRIPTS / "kernelproof", *arguments, **variables)


def build_run_arguments(*arguments, tests="ordinary"):
    """An option in `arguments` replaces its default, since a single-valued option may be given only once."""
    defaults = {"--impl": "mine.py", "--level": "smoke", "--device": "cpu", "-k": tests, "--report": "out"}
    default_arguments = (part for option in defaults.items() if option[0] not in arguments for part in option)
    return ("run", *default_arguments, "--op", "l1_loss", "--dtype", "float32", "-n0", *arguments)


def run_suite(directory, body="", *arguments, tests="ordinary"):
    write_implementation(directory, body)
    return run_kernelproof(directory, *build_run_arguments(*arguments, tests=tests))
