"""Runs Triton kernels on CPU tensors, in Triton's interpreter with patches that make it match compiled code."""

import os
import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..errors import UsageError

TESTED_TRITON_VERSIONS = ("3.6", "3.7", "3.8", "3.9")
INSTALL_COMMAND = "pip install 'triton>=3.6,<3.10'"


class UntestedTritonError(UsageError):
    """The installed Triton may lack the private names that the patches replace."""


def check_triton_version() -> None:
    """Raises unless a tested version of Triton is installed. Does not import Triton."""
    if (spec := find_spec("triton")) is None:
        raise ModuleNotFoundError(f"the interpreter needs Triton: {INSTALL_COMMAND}", name="triton")
    # The version comes from the source, since forks install this package under other distribution names.
    source = Path(spec.origin).read_text(encoding="utf-8", errors="replace") if spec.origin else ""
    match = re.search(r"""^__version__ = ['"](\d+\.\d+)""", source, re.MULTILINE)
    if (version := match[1] if match else "of an unknown version") not in TESTED_TRITON_VERSIONS:
        raise UntestedTritonError(
            f"Triton {version} is installed, but running Triton kernels on the CPU needs Triton "
            f"{TESTED_TRITON_VERSIONS[0]} to {TESTED_TRITON_VERSIONS[-1]}: {INSTALL_COMMAND}"
        )


@cache
def enable() -> None:
    """Makes all Triton kernels of this process run on CPU tensors only. Call it before Triton is imported."""
    check_triton_version()
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("kernelproof.interpreter.enable() must be called before Triton is imported")
    os.environ["TRITON_INTERPRET"] = "1"

    from . import access_checks, correctness_patches, launcher, libdevice, performance_patches, rewriting

    for module in (correctness_patches, performance_patches, access_checks, rewriting, libdevice, launcher):
        module.apply_patches()
