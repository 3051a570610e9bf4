"""Makes an operator work under `torch.func`, whose transforms do not use a custom operator's autograd formula."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dispatch import Tensors, make_forward_mode_error


def map_over_batch(
    function: Callable[..., Sequence[Tensor]], batch_size: int, dims: Sequence[Any], arguments: Sequence[Any]
) -> tuple[Tensor, ...]:
    """Implements a vmap rule: calls `function` for each sample, and stacks its results along dimension 0."""

    def split_samples(argument: Any, dim: Any) -> Sequence[Any]:
        if not isinstance(dim, int):
            return [argument] * max(batch_size, 1)
        # An empty batch gets one sample of zeros, which gives the results' shapes.
        samples: Sequence[Tensor] = argument.unbind(dim) or [argument.sum(dim, dtype=argument.dtype)]
        return samples

    results = [function(*sample) for sample in zip(*map(split_samples, arguments, dims), strict=True)]
    stacks = tuple(torch.stack(samples) for samples in zip(*results, strict=True))
    return stacks if batch_size else tuple(stack[:0].clone() for stack in stacks)


def define_transformable(
    name: str,
    forward: Callable[..., Sequence[Tensor]],
    setup_context: Callable[[Any, Tensors, Tensors], None],
    backward: Callable[[Any, Tensors], tuple[Any, ...]],
) -> Callable[..., Sequence[Tensor]]:
    """Wraps `forward` in an autograd.Function with a vmap rule. Tensors must be direct arguments, not list items."""

    @torch._disable_dynamo  # Dynamo would trace through forward and lose the rules below.
    def apply_function(*arguments: Any) -> Sequence[Tensor]:
        results: Sequence[Tensor] = function_class.apply(*arguments)
        return results

    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        return map_over_batch(apply_function, info.batch_size, dims, arguments), 0

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise make_forward_mode_error(name)

    methods: dict[str, Callable[..., Any]] = {
        "forward": lambda *arguments: tuple(forward(*arguments)),
        "setup_context": setup_context,
        "backward": lambda ctx, *upstream: backward(ctx, upstream),
        "vmap": vmap,
        "jvp": jvp,
    }
    attributes = {key: staticmethod(method) for key, method in methods.items()}
    function_class: Any = type(name, (torch.autograd.Function,), attributes)
    return apply_function
