"""Lets a loss write its gradient speculatively during forward, which saves a second read of its inputs.

Forward predicts that the upstream gradient equals the previous call's, which nearly always holds in training. Backward
verifies the prediction on the device and recomputes the gradient after a misprediction, with bitwise identical results.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .kernel import Kernel, Value

MIN_ELEMENTS = 1 << 24  # Below this size, the launch that makes the prediction costs more than it saves.
# A misprediction costs as much as a hit saves, so forward speculates only if most recent calls repeated their upstream.
MIN_HIT_RATE, HIT_RATE_DECAY = tl.constexpr(0.6), tl.constexpr(0.75)


class Speculation(NamedTuple):
    predicted_upstream: Value  # a float32 scalar, which is NaN if there is no prediction
    history: Value  # the result of `get_history`, or None in forward


NO_SPECULATION = Speculation(None, None)


@cache
def get_history(operator: str, device: torch.device) -> Tensor:
    """Returns the previous upstream gradient and the hit rate, a moving average of whether that gradient repeats."""
    with torch.inference_mode(False):
        return torch.ones(2, dtype=torch.float32, device=device)


def get_speculation(operator: str, predicted_upstream: Tensor | None) -> Speculation:
    """Returns the arguments with which a backward kernel verifies `predicted_upstream`."""
    if predicted_upstream is None:
        return NO_SPECULATION
    return Speculation(predicted_upstream, get_history(operator, predicted_upstream.device))


def should_speculate(input: Tensor, reduction: str) -> bool:
    if input.numel() < MIN_ELEMENTS or reduction == "none" or not input.is_contiguous():
        return False
    # A tensor that is allocated during a graph's capture belongs to that graph, so the history cannot be created then.
    return not (input.is_cuda and torch.cuda.is_current_stream_capturing())


@triton.jit
def predict_upstream(history: Value, predicted_upstream: Value) -> None:
    tl.store(predicted_upstream, tl.where(tl.load(history + 1) >= MIN_HIT_RATE, tl.load(history), float("nan")))


@Kernel
def predict_upstream_kernel(history: Value, predicted_upstream: Value) -> None:
    predict_upstream(history, predicted_upstream)


@triton.jit
def verify_prediction(speculation: Speculation, upstream: Value) -> Value:
    """Records `upstream` in the history, and returns whether the prediction equals it."""
    predicted, history = speculation
    if tl.program_id(0) + tl.program_id(1) == 0:
        is_repeated = (upstream == tl.load(history)).to(tl.float32)
        hit_rate = HIT_RATE_DECAY * tl.load(history + 1) + (1 - HIT_RATE_DECAY) * is_repeated
        tl.store(history, upstream)
        tl.store(history + 1, hit_rate)
    # The comparison is bitwise, because zero has two signs.
    return (upstream == upstream) & (
        upstream.to(tl.int32, bitcast=True) == tl.load(predicted).to(tl.int32, bitcast=True)
    )
