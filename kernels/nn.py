"""The built-in kernels as modules. A module that torch.nn also has is a subclass of it, with the same state."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module

from . import functional
from .arguments import check_number
from .launch.dispatch import PLAIN_TYPES, is_distributed

__all__ = [
    "CrossEntropyLoss",
    "HuberLoss",
    "L1Loss",
    "LinearCrossEntropyLoss",
    "LogSoftmax",
    "MSELoss",
    "SiLUMul",
    "SmoothL1Loss",
    "SwiGLU",
]

_PLAIN_OR_ABSENT = (*PLAIN_TYPES, type(None))

if TYPE_CHECKING:
    _LinearLossBase = nn.Module
else:
    _LinearLossBase = getattr(nn, "LinearCrossEntropyLoss", nn.Module)  # Older torch lacks this class.


def _is_plain_linear(layer: nn.Module) -> bool:
    """Returns whether `layer` only computes `linear(input, weight, bias)`, so that a fused kernel may replace it."""
    return (
        type(layer) is nn.Linear
        and "forward" not in layer.__dict__
        and type(layer._parameters.get("weight")) in _PLAIN_OR_ABSENT
        and type(layer._parameters.get("bias")) in _PLAIN_OR_ABSENT
        and not (layer._forward_pre_hooks or layer._forward_hooks or layer._backward_pre_hooks or layer._backward_hooks)
        and not (_module._global_forward_pre_hooks or _module._global_forward_hooks)
        and not (_module._global_backward_pre_hooks or _module._global_backward_hooks)
    )


class LogSoftmax(nn.LogSoftmax):
    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim)

    def forward(self, input: Tensor) -> Tensor:
        return functional.log_softmax(input, self.dim)  # type: ignore[arg-type]


class CrossEntropyLoss(nn.CrossEntropyLoss):
    def __init__(
        self,
        *args: Any,
        z_loss: float = 0.0,
        softcap: float | None = None,
        return_log_probs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.z_loss, self.softcap, self.return_log_probs = z_loss, softcap, return_log_probs

    def forward(self, input: Tensor, target: Tensor) -> Any:
        options = _get_loss_options(self)
        return functional.cross_entropy(input, target, **options, return_log_probs=self.return_log_probs)


class LinearCrossEntropyLoss(_LinearLossBase):
    """A linear layer and cross entropy, in two forms.

    `LinearCrossEntropyLoss(in_features, num_classes)` is PyTorch's: it owns the layer, as `linear`, and is called with
    `(input, target)`. Without the sizes, as `LinearCrossEntropyLoss(weight=None)`, it is the loss alone: the layer
    stays the model's, and the call is `(input, linear_weight, target, linear_bias=None)`.
    """

    def __init__(
        self,
        in_features: int | Tensor | None = None,
        num_classes: int | None = None,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
        z_loss: float = 0.0,
        softcap: float | None = None,
        workspace: int | None = None,
    ) -> None:
        nn.Module.__init__(self)  # PyTorch's base class, if it exists, requires the sizes.
        if isinstance(in_features, Tensor) and num_classes is None and weight is None:
            in_features, weight = None, in_features
        if in_features is None and num_classes is None:
            if out_features or bias or device is not None or dtype is not None:
                raise TypeError(
                    "out_features, bias, device and dtype describe the layer: give in_features and num_classes"
                )
            ignore_index = -100 if ignore_index is None else ignore_index
        elif in_features is None or isinstance(in_features, Tensor) or num_classes is None:
            raise TypeError(f"in_features and num_classes must both be integers, not {in_features} and {num_classes}")
        else:
            if weight is not None and weight.shape != (num_classes,):
                raise ValueError(f"weight must have shape {(num_classes,)}, not {tuple(weight.shape)}")
            check_number("label_smoothing", label_smoothing, max_value=1)
            self.num_classes, self.out_features = num_classes, out_features
            self.linear = nn.Linear(in_features, math.prod(out_features, start=num_classes), bias, device, dtype)
        self.register_buffer("weight", weight)
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.z_loss, self.softcap, self.workspace, self.options = z_loss, softcap, workspace, options

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if hasattr(self, "linear"):
            return self._apply_own_layer(input, *args, **kwargs)
        return self._apply_external_layer(input, *args, **kwargs)

    def _apply_external_layer(
        self, input: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Tensor | None = None
    ) -> Tensor:
        return functional.linear_cross_entropy(
            input, linear_weight, target, linear_bias=linear_bias, workspace=self.workspace, **_get_loss_options(self)
        )

    def _apply_own_layer(self, input: Tensor, target: Tensor) -> Tensor:
        shape = (self.num_classes, *self.out_features)
        if _is_plain_linear(self.linear):
            weight, bias = self.linear.weight, self.linear.bias
            if self.out_features:
                weight, bias = weight.unflatten(0, shape), None if bias is None else bias.unflatten(0, shape)
            return self._apply_external_layer(input, weight, target, bias)
        leading_shape = input.shape[:-1]
        logits = self.linear(input).reshape(math.prod(leading_shape), *shape)
        if target.shape[: len(leading_shape)] != leading_shape:
            raise ValueError(f"target's shape must begin with {tuple(leading_shape)}, but is {tuple(target.shape)}")
        target = target.reshape(logits.shape[0], *target.shape[len(leading_shape) :])
        options = _get_loss_options(self)
        options["ignore_index"] = -100 if self.ignore_index is None else self.ignore_index
        loss: Tensor = functional.cross_entropy(logits, target, **options)
        return loss.view((*leading_shape, *self.out_features)) if self.reduction == "none" else loss

    def extra_repr(self) -> str:
        return f"reduction={self.reduction}, ignore_index={self.ignore_index}, label_smoothing={self.label_smoothing}"


def _get_loss_options(module: nn.Module) -> dict[str, Any]:
    names = ("weight", "ignore_index", "reduction", "label_smoothing", "z_loss", "softcap")
    return {name: getattr(module, name) for name in names}


class SiLUMul(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu_mul(gate, up)


class SwiGLU(nn.Module):
    """`w3(silu(w1(x)) * w2(x))`, with three `nn.Linear` layers.

    If any is replaced, wrapped or hooked, all three are called, and only the gate is fused.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        keep_hidden: bool = False,
    ) -> None:
        super().__init__()
        self.keep_hidden = keep_hidden
        self.w1 = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.w2 = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.w3 = nn.Linear(hidden_features, in_features if out_features is None else out_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        w1, w2, w3 = self.w1, self.w2, self.w3
        if not (_is_plain_linear(w1) and _is_plain_linear(w2) and _is_plain_linear(w3)):
            gate, up = w1(x), w2(x)
            # Tensor parallelism may return DTensors, and an adapter may return different dtypes.
            is_fusable = gate.dtype == up.dtype and not (is_distributed(gate) or is_distributed(up))
            output: Tensor = w3(functional.silu_mul(gate, up) if is_fusable else nn.functional.silu(gate) * up)
            return output
        parameters = (w1.weight, w1.bias, w2.weight, w2.bias, w3.weight, w3.bias)
        return functional.swiglu(x, *parameters, keep_hidden=self.keep_hidden)


class SmoothL1Loss(nn.SmoothL1Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(nn.HuberLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.huber_loss(input, target, reduction=self.reduction, delta=self.delta)


class L1Loss(nn.L1Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.l1_loss(input, target, reduction=self.reduction)


class MSELoss(nn.MSELoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.mse_loss(input, target, reduction=self.reduction)
