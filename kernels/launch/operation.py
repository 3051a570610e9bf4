"""Registers a forward and a backward launcher with autograd, torch.compile, torch.func and torch.library."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn, get_type_hints

import torch
from torch import Tensor

from .dispatch import Tensors, check_no_tangents, check_not_distributed, materialize_tensors, needs_dispatcher
from .transforms import define_transformable, map_over_batch

# torch.compile's disk caches identify an operator by its name and arguments. Without this checksum as an argument, they
# would still expect the residuals of an older version.
REVISION = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py")))))
CustomOperator = Callable[..., Sequence[Tensor]]
SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str", torch.dtype: "ScalarType"}


@dataclass
class BackwardState:
    """An eager forward may set `cached_tensors` for the first backward, which may overwrite them."""

    needs_input_grad: Sequence[bool]
    cached_tensors: Tensors = ()


class Operation[Options: tuple[Any, ...]](ABC):
    """A differentiable operator. Its results are its outputs, then `residual_count` tensors that only backward reads.

    Eager calls on plain tensors go through an autograd.Function, which costs a fifth of a custom operator's dispatch.
    All others go through `torch.ops.kernelproof.<name>`. Both run the same launchers.
    """

    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]
    options: ClassVar[type[Any]]
    residual_count: ClassVar[int] = 0
    non_differentiable: ClassVar[tuple[str, ...]] = ()  # floating-point inputs that get no gradient

    @abstractmethod
    def allocate_results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        """Returns the uninitialized outputs and residuals."""

    @abstractmethod
    def forward(self, tensors: Tensors, options: Options, state: BackwardState | None) -> list[Tensor]: ...

    def allocate_gradient(self, tensors: Tensors, index: int) -> Tensor:
        return torch.empty_like(tensors[index], memory_format=torch.contiguous_format)

    @abstractmethod
    def backward(self, saved: Tensors, options: Options, upstream: Tensors, state: BackwardState) -> Tensors:
        """Returns a gradient or None for each input. `saved` holds the inputs, then the residuals."""

    def allocate_gradients(self, tensors: Tensors, needs_input_grad: Sequence[bool]) -> list[Any]:
        return [
            self.allocate_gradient(tensors, index) if is_needed else None
            for index, is_needed in enumerate(needs_input_grad)
        ]

    def __init__(self) -> None:
        self._apply_eager = self._define_function()
        self._forward_operator, self._backward_operator = self._define_custom_operators()
        self._apply_transformable = define_transformable(
            self.name, self._forward_operator, self._save_context, self._compute_gradients
        )
        # torch.func.grad always sets create_graph, so the error is raised only when a second derivative is computed.
        self._apply_transformable_backward = define_transformable(
            f"{self.name}_backward", self._call_backward_operator, lambda *_: None, self._raise_second_derivative_error
        )

    def __call__(self, tensors: Tensors, options: Options) -> Sequence[Tensor]:
        """Returns the outputs, without the residuals."""
        if needs_dispatcher(tensors):
            check_not_distributed(self.name, self.inputs, tensors)
            if torch._C._are_functorch_transforms_active():
                return self._split_results(self._apply_transformable(*tensors, *options, REVISION))[0]
            check_no_tangents(self.name, tensors)
            return self._split_results(self._forward_operator(*tensors, *options, REVISION))[0]
        check_no_tangents(self.name, tensors)
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    outputs: Sequence[Tensor] = self._apply_eager(options, *tensors)
                    return outputs
        return self._split_results(self._forward_on_device(tensors, options, None))[0]

    def _split_results(self, results: Tensors) -> tuple[Tensors, Tensors]:
        output_count = len(results) - self.residual_count
        return results[:output_count], results[output_count:]

    def _forward_on_device(self, tensors: Tensors, options: Options, state: BackwardState | None) -> list[Tensor]:
        # Triton launches on the current device. In backward, autograd has already selected the tensors' device.
        index = tensors[0].get_device()
        if index < 0 or index == torch.accelerator.current_device_index():
            return self.forward(tensors, options, state)
        with torch.accelerator.device_index(index):
            return self.forward(tensors, options, state)

    def _raise_second_derivative_error(self, *_: Any) -> NoReturn:
        raise RuntimeError(f"{self.name} has no second derivative: call backward without create_graph=True")

    def _check_backward(self, upstream: Tensors) -> None:
        """Raises for a second derivative or a tangent, in a backward outside torch.func's transforms."""
        if torch.is_grad_enabled():
            self._raise_second_derivative_error()
        check_no_tangents(self.name, upstream)

    def _define_function(self) -> Any:
        def forward(ctx: Any, options: Options, *tensors: Any) -> tuple[Tensor, ...]:
            state = BackwardState(ctx.needs_input_grad[1:])
            outputs, residuals = self._split_results(self._forward_on_device(tensors, options, state))
            ctx.options, ctx.is_cache_consumed = options, False
            # The cached tensors are saved too, so that activation checkpointing frees them.
            ctx.save_for_backward(*tensors, *residuals, *state.cached_tensors)
            ctx.set_materialize_grads(False)
            return tuple(outputs)

        def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
            if all(gradient is None for gradient in upstream):
                return (None,) * (1 + len(self.inputs))
            tensors, tensor_count = ctx.saved_tensors, len(self.inputs) + self.residual_count
            saved, state = tensors[:tensor_count], BackwardState(ctx.needs_input_grad[1:])
            # An upstream gradient, a saved-tensor hook or a mode can need the dispatcher although forward did not.
            if needs_dispatcher(tensors + upstream):
                return None, *self._dispatch_backward(saved, upstream, state.needs_input_grad, ctx.options)
            self._check_backward(upstream)
            if not ctx.is_cache_consumed:
                # `data` has its own version counter, so a second backward does not report the writes to it.
                state.cached_tensors = [None if tensor is None else tensor.data for tensor in tensors[tensor_count:]]
            ctx.is_cache_consumed = True
            return None, *self.backward(saved, ctx.options, upstream, state)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self.name, (torch.autograd.Function,), methods)
        return function.apply

    def _save_context(self, ctx: Any, inputs: Tensors, output: Tensors) -> None:
        tensor_count, residuals = len(self.inputs), self._split_results(output)[1]
        ctx.options = inputs[tensor_count:-1]
        ctx.save_for_backward(*inputs[:tensor_count], *residuals)
        ctx.mark_non_differentiable(*residuals)
        ctx.set_materialize_grads(False)

    def _compute_gradients(self, ctx: Any, upstream: Tensors, *, transformed: bool = True) -> tuple[Any, ...]:
        needs_input_grad, upstream = ctx.needs_input_grad[: len(self.inputs)], self._split_results(upstream)[0]
        if all(gradient is None for gradient in upstream):
            return (None,) * len(ctx.needs_input_grad)
        gradients = self._dispatch_backward(
            ctx.saved_tensors, upstream, needs_input_grad, ctx.options, transformed=transformed
        )
        return *gradients, *(None for _ in ctx.options), None

    def _dispatch_backward(
        self,
        saved: Tensors,
        upstream: Tensors,
        needs_input_grad: Sequence[bool],
        options: Any,
        *,
        transformed: bool = False,
    ) -> Tensors:
        """Returns a gradient or None for each input, from the custom operator."""
        check_not_distributed(self.name, ["an upstream gradient"] * len(upstream), upstream)
        for name in self.non_differentiable:
            if needs_input_grad[self.inputs.index(name)]:  # vmap hides requires_grad from the argument checks.
                raise ValueError(f"{name} requires a gradient, but is not differentiable in {self.name}: detach it")
        if transformed or torch._C._are_functorch_transforms_active():
            backward = self._apply_transformable_backward
        else:
            self._check_backward(upstream)
            backward = self._call_backward_operator
        gradients = iter(backward(tuple(needs_input_grad), tuple(options), *saved, *upstream))
        return tuple(next(gradients) if is_needed else None for is_needed in needs_input_grad)

    def _call_backward_operator(
        self, needs_input_grad: Sequence[bool], options: Any, *tensors: Any
    ) -> Sequence[Tensor]:
        tensor_count = len(self.inputs) + self.residual_count
        return self._backward_operator(
            list(tensors[:tensor_count]), list(tensors[tensor_count:]), list(needs_input_grad), *options
        )

    def _define_custom_operators(self) -> tuple[CustomOperator, CustomOperator]:
        tensor_count = len(self.inputs)
        inputs = ", ".join(f"Tensor? {name}" for name in self.inputs)
        options = ", ".join(
            f"{SCHEMA_TYPES[annotation]} {name}" for name, annotation in get_type_hints(self.options).items()
        )
        options = options and f", {options}"

        def forward(*arguments: Any) -> list[Tensor]:
            tensors = materialize_tensors(arguments[:tensor_count])
            return self._forward_on_device(tensors, self.options(*arguments[tensor_count:-1]), None)

        def backward(
            saved: Tensors, upstream: Tensors, needs_input_grad: Sequence[bool], *options: Any
        ) -> list[Tensor]:
            saved, upstream, index = materialize_tensors(saved), materialize_tensors(upstream), saved[0].get_device()
            # A traced graph calls this outside autograd, which would have selected the device.
            with torch.accelerator.device_index(index) if index >= 0 else nullcontext():
                gradients = self.backward(saved, self.options(*options), upstream, BackwardState(needs_input_grad))
            return [gradient for gradient in gradients if gradient is not None]

        def fake_forward(*arguments: Any) -> list[Tensor]:
            return self.allocate_results(arguments[:tensor_count], self.options(*arguments[tensor_count:-1]))

        def fake_backward(
            saved: Tensors, upstream: Tensors, needs_input_grad: Sequence[bool], *options: Any
        ) -> list[Tensor]:
            return [gradient for gradient in self.allocate_gradients(saved, needs_input_grad) if gradient is not None]

        def vmap_forward(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[list[Tensor], int]:
            return list(map_over_batch(forward_op, info.batch_size, dims, arguments)), 0

        name = f"kernelproof::{self.name}"
        schema = f"({inputs}{options}, int revision) -> Tensor[]"
        forward_op = torch.library.custom_op(name, forward, mutates_args=(), schema=schema)
        backward_schema = f"(Tensor?[] saved, Tensor?[] upstream, bool[] needs{options}) -> Tensor[]"
        backward_op = torch.library.custom_op(f"{name}_backward", backward, mutates_args=(), schema=backward_schema)
        forward_op.register_fake(fake_forward)
        backward_op.register_fake(fake_backward)
        forward_op.register_autograd(
            partial(self._compute_gradients, transformed=False), setup_context=self._save_context
        )
        forward_op.register_vmap(vmap_forward)
        return getattr(torch.ops.kernelproof, self.name).default, backward_op
