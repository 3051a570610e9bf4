"""Keeps cuBLAS's sums in float32. By default torch lets it round the partial sums of a split-K product to 16 bits."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from .dispatch import Tensors


class DisabledSetting:
    """Disables one of torch's global settings, for which a matrix product has no argument, and restores it on exit.

    The setting belongs to the process, and autograd has a thread for each device. So the first thread to enter saves
    it, and the last to exit restores it. cuBLAS reads it at launch, so nothing waits for the device.
    """

    def __init__(self, is_enabled: Callable[[], bool], set_enabled: Callable[[bool], None]) -> None:
        self._is_enabled, self._set_enabled = is_enabled, set_enabled
        self._lock, self._entry_count, self._was_enabled = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._was_enabled = self._is_enabled()
                if self._was_enabled:
                    self._set_enabled(False)
            self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count and self._was_enabled:
                self._set_enabled(True)


# torch.backends.cuda.matmul wraps these functions, at several times their cost. A reduction's second value allows
# split-K, which is always True while the first is, and stays so.
BFLOAT16_REDUCTION = DisabledSetting(
    lambda: torch._C._get_cublas_allow_bf16_reduced_precision_reduction()[0],
    lambda enabled: torch._C._set_cublas_allow_bf16_reduced_precision_reduction(enabled, True),
)
FLOAT16_REDUCTION = DisabledSetting(
    lambda: torch._C._get_cublas_allow_fp16_reduced_precision_reduction()[0],
    lambda enabled: torch._C._set_cublas_allow_fp16_reduced_precision_reduction(enabled, True),
)
FLOAT16_ACCUMULATION = DisabledSetting(
    torch._C._get_cublas_allow_fp16_accumulation, torch._C._set_cublas_allow_fp16_accumulation
)


def accumulate_in_float32[Result](launcher: Callable[..., Result]) -> Callable[..., Result]:
    """Decorates an operator's forward or backward, whose products have operands of its first tensor's dtype."""

    @wraps(launcher)
    def call_launcher(self: Any, tensors: Tensors, *arguments: Any) -> Result:
        dtype = tensors[0].dtype
        if dtype is torch.bfloat16:
            with BFLOAT16_REDUCTION:
                return launcher(self, tensors, *arguments)
        if dtype is torch.float16:
            with FLOAT16_REDUCTION, FLOAT16_ACCUMULATION:
                return launcher(self, tensors, *arguments)
        return launcher(self, tensors, *arguments)

    return call_launcher
