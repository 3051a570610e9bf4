"""Decides whether a call may bypass torch's dispatcher. A kernel sees only a tensor's address, shape and strides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import _FlopCounterMode

Tensors = Sequence[Any]  # each a Tensor, or None where an optional one is absent

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# These modes neither record nor replace operators. The FLOP counter would count nothing inside a custom operator.
PASSIVE_MODES: tuple[type, ...] = (_FlopCounterMode,)
PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def needs_dispatcher(tensors: Tensors) -> bool:
    """Returns whether a tracer, transform or mode intercepts the call, or a tensor's memory lacks its values."""
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(PRE_DISPATCH)
    ):
        return True
    for tensor in tensors:  # any() with a generator would take longer than the tests themselves.
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.is_neg() or tensor._is_zerotensor()):
            return True
    if torch._C._len_torch_dispatch_stack():
        return tensors[0].is_meta or any(type(mode) not in PASSIVE_MODES for mode in _get_current_dispatch_mode_stack())
    return bool(tensors[0].is_meta)


def materialize_tensors(tensors: Tensors) -> Tensors:
    """Copies negative-bit views and ZeroTensors, which the dispatcher leaves as they are in a `Tensor?[]` argument."""
    return [
        tensor.clone() if tensor is not None and (tensor.is_neg() or tensor._is_zerotensor()) else tensor
        for tensor in tensors
    ]


def is_distributed(tensor: Tensor | None) -> bool:
    """Returns whether `tensor` is a DTensor. Importing that class is slow, and some builds of torch lack it."""
    return tensor is not None and hasattr(type(tensor), "full_tensor")


def check_not_distributed(operator: str, names: Sequence[str], tensors: Tensors) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        if is_distributed(tensor):
            raise TypeError(
                f"{name} is a DTensor, but {operator} has no sharding rule: "
                "pass full_tensor(), or to_local() for the result of this rank's shard alone"
            )


def check_no_tangents(operator: str, tensors: Tensors) -> None:
    """Raises for a forward-mode tangent, which a kernel or a custom operator would drop silently."""
    if forward_ad._current_level >= 0 and _has_tangent(tensors):
        raise make_forward_mode_error(operator)


@torch._disable_dynamo  # Dynamo's fake tensors may lack the tangents.
def _has_tangent(tensors: Tensors) -> bool:
    return any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def make_forward_mode_error(operator: str) -> NotImplementedError:
    return NotImplementedError(f"{operator} has no forward-mode derivative (jvp): use backward or torch.func.grad")
