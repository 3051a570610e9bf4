"""Selects and describes the device, and enables Triton's interpreter if that is the CPU."""

import os
import platform
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from .. import interpreter
from ..errors import UsageError, parse_choice
from ..schema.report import Platform

DEVICE_TYPES = ("cpu", "cuda", "xpu", "npu", "mps", "mtia", "hpu", "mlu", "musa")
LIBRARIES = ("torch", "triton", "numpy", "hypothesis", "pytest")
FALSE_VALUES = ("", "0", "false", "off", "no")


def get_default_device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def prepare_triton(device_type: str) -> None:
    if device_type != "cpu" and os.environ.get("TRITON_INTERPRET", "0").lower() not in FALSE_VALUES:
        raise UsageError(f"TRITON_INTERPRET is set, so no kernel would run on {device_type}: unset it")
    has_compiled_kernels = "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1"
    if device_type == "cpu" and find_spec("triton") and not has_compiled_kernels:
        try:
            interpreter.enable()
        except interpreter.UntestedTritonError:
            # An implementation without Triton can still run, and one with it fails at its first launch.
            if os.environ.get("TRITON_INTERPRET", "0").lower() not in FALSE_VALUES:
                raise  # its kernels would run in the unpatched interpreter


def parse_device_type(name: str) -> str:
    return parse_choice("device", name.partition(":")[0], dict.fromkeys((*DEVICE_TYPES, get_default_device_type())))


def open_device(name: str, worker_index: int) -> torch.device:
    """Makes the device current. Unless `name` has an index, workers are distributed over the visible devices."""
    device_type, index = parse_device_type(name), name.partition(":")[2].strip()
    if device_type == "cpu":
        return torch.device("cpu")
    device_count = torch.accelerator.device_count() if get_default_device_type() == device_type else 0
    if not device_count or (index and not (index.isdecimal() and int(index) < device_count)):
        raise UsageError(
            f"device {name!r} is not available: torch {torch.__version__} sees {device_count} of type {device_type}"
        )
    device = torch.device(device_type, int(index) if index else worker_index % device_count)
    torch.accelerator.set_device_index(device.index)
    return device


def describe_platform(device: torch.device, *libraries: str) -> Platform:
    name, memory_bytes, device_count = platform.machine(), psutil.virtual_memory().total, 1
    if device.type != "cpu":
        module = torch.get_device_module(device.type)
        properties = module.get_device_properties(device) if hasattr(module, "get_device_properties") else None
        name, memory_bytes = getattr(properties, "name", device.type), getattr(properties, "total_memory", memory_bytes)
        device_count = torch.accelerator.device_count()
    versions = {
        library: installed.version
        for library in (*LIBRARIES, *libraries)
        for installed in metadata.distributions(name=library)
    }
    matmul = torch.backends.cuda.matmul
    return Platform(
        device=device.type,
        device_name=name,
        device_count=device_count,
        device_bytes=memory_bytes,
        driver=_get_driver_version(device),
        system=platform.platform(),
        versions={"python": platform.python_version()} | versions | {"torch": str(torch.__version__)},
        tf32={
            "matmul.fp32_precision": str(matmul.fp32_precision),
            **{
                key.lower(): os.environ[key]
                for key in ("NVIDIA_TF32_OVERRIDE", "TRITON_F32_DEFAULT")
                if key in os.environ
            },
        },
    )


def _get_driver_version(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    files = (Path("/proc/driver/nvidia/version"), Path("/sys/module/amdgpu/version"))
    words = [word for file in files if file.exists() for word in file.read_text().split()]
    return ", ".join([*[word for word in words if word[0].isdigit() and "." in word][:1], toolkit])
