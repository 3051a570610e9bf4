"""Checks the arguments of the public functions. Each error names the argument."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int64, torch.int32, torch.uint8)
INTERPRETED: bool = triton.knobs.runtime.interpret


def check_tensor(
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES,
    *,
    shape: Sequence[int] | None = None,
    ndim: int | None = None,
    same_device_as: Tensor | None = None,
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if ndim is not None and tensor.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimensions, not shape {tuple(tensor.shape)}")
    if same_device_as is not None:
        if tensor.device != same_device_as.device:
            raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {same_device_as.device}")
    elif tensor.is_cpu and not INTERPRETED:
        raise ValueError(
            f"{name} is on the CPU: move it to an accelerator, "
            "or call kernelproof.interpreter.enable() before Triton is imported"
        )


def check_number(name: str, value: float, *, positive: bool = False, max_value: float = math.inf) -> float:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not ((value > 0 if positive else value >= 0) and value <= max_value and value < math.inf):
        lower_bound = "positive" if positive else "at least 0"
        expected = f"between 0 and {max_value}" if max_value < math.inf else f"finite and {lower_bound}"
        raise ValueError(f"{name} must be {expected}, not {value}")
    return float(value)


def check_integer(name: str, value: int) -> int:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, not {value}")
    return value


def check_reduction(reduction: str) -> str:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return reduction


def check_chunking_options(options: object) -> None:
    if not isinstance(options, getattr(torch.nn, "LinearCrossEntropyOptions", ())):  # Older torch lacks this class.
        raise TypeError(f"options must be None or a torch.nn.LinearCrossEntropyOptions, not {type(options).__name__}")


def check_classes(name: str, class_count: int, weight: Tensor | None, same_device_as: Tensor) -> None:
    if class_count == 0:
        raise ValueError(f"{name} must have at least one class")
    if weight is not None:
        check_tensor("weight", weight, shape=(class_count,), same_device_as=same_device_as)
        if weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("weight requires a gradient, but class weights are not differentiable: detach it")


def check_loss_options(
    ignore_index: int, reduction: str, label_smoothing: float, z_loss: float, softcap: float | None
) -> tuple[int, str, float, float, float]:
    return (
        check_integer("ignore_index", ignore_index),
        check_reduction(reduction),
        check_number("label_smoothing", label_smoothing, max_value=1),
        check_number("z_loss", z_loss),
        0.0 if softcap is None else check_number("softcap", softcap, positive=True),
    )
