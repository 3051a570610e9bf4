"""The tensors of a case: the values that the golden reads, and the copies that the implementation receives."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..operators.distributions import NON_FINITE, UNUSED
from ..operators.spec import Operator
from ..schema.case import Case
from ..schema.case_result import Measurement
from ..schema.clause import Clause
from ..schema.layouts import ALIASING, LAYOUTS, REPEATING
from .buffers import ELEMENTS_OVERWRITTEN, GUARD_OVERWRITTEN, GuardedBuffer, select_distinct_elements
from .factory import TensorFactory


def get_torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


class InputValues(dict[str, Tensor]):
    """The rounded values of each tensor. They are generated on demand, since some depend on others."""

    def __init__(self, operator: Operator, case: Case, device: torch.device) -> None:
        self.case, self.device, self.operator = case, device, operator
        self.arguments = {argument.name: argument for argument in self.operator.get_tensors(case)}

    def __missing__(self, name: str) -> Tensor:
        argument, distribution, layout = self.arguments[name], self.case.data.get(name), self.case.layouts.get(name)
        factory = TensorFactory(self.operator, self.case, argument, self.device, self.__getitem__)
        values: Tensor = argument.get_distribution(distribution)(factory)
        values = values.to(get_torch_dtype(argument.dtype or self.case.dtype)).expand(factory.shape)
        if distribution and distribution in NON_FINITE and values.numel():
            values = values.masked_fill(
                factory.get_flat_positions() == factory.sample_boundary_indices(values.numel(), ()), float(distribution)
            )
        if layout == "overlapping" or layout in ALIASING:
            peer = self.operator.get_storage_peer(self.case, name)
            memory = (values if peer is None else self[peer]).contiguous()
            values = memory.as_strided(factory.shape, LAYOUTS[layout].strides(factory.shape))
        elif layout in REPEATING:
            values = select_distinct_elements(values, LAYOUTS[layout].strides(factory.shape)).expand(factory.shape)
        self[name] = values
        return values


class _NonLeafAlias(torch.autograd.Function):
    """Aliases a leaf as a tensor that is neither a leaf nor a view, so that autograd allows in-place operations."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class CaseTensors:
    def __init__(
        self,
        operator: Operator,
        case: Case,
        device: torch.device,
        *,
        guard: float = math.nan,
        mutated_tensors: frozenset[str] = frozenset(),
    ) -> None:
        self.case, self.device, self.guard, self.mutated_tensors = case, device, guard, mutated_tensors
        self.operator, self.values = operator, InputValues(operator, case, device)
        self.buffers: dict[tuple[tuple[str, ...], torch.dtype], GuardedBuffer] = {}
        self.inputs: dict[str, Tensor] = {}
        for argument in reversed(self.operator.get_inputs(case)):  # a later argument allocates its peer
            if argument.name not in self.inputs:
                names = tuple(filter(None, (self.operator.get_storage_peer(case, argument.name), argument.name)))
                self.inputs |= self._allocate_buffer(
                    names, get_torch_dtype(self.operator.get_stored_dtype(case, argument))
                )
        self.inputs = {argument.name: self.inputs[argument.name] for argument in self.operator.get_inputs(case)}
        self.inputs |= {name: self.inputs[peer] for name, peer in self.operator.get_aliased_arguments(case).items()}
        self.inputs_requiring_grad = {
            argument.name: self.inputs[argument.name].requires_grad_()
            for argument in self.operator.get_inputs_requiring_grad(case)
        }

    def _allocate_buffer(self, names: tuple[str, ...], dtype: torch.dtype) -> dict[str, Tensor]:
        if (names, dtype) not in self.buffers:
            parts = [self.values[name].to(dtype) for name in names]
            self.buffers[names, dtype] = GuardedBuffer(parts, self.case.layouts.get(names[-1]), self.device, self.guard)
        return dict(zip(names, self.buffers[names, dtype].tensors, strict=True))

    def get_upstream(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns the upstream gradient `name` in the `dtype` of its output, which is known only after the call."""
        return self._allocate_buffer((name,), dtype)[name]

    def allocate_upstreams(self) -> None:
        """Allocates the upstream gradients in both possible dtypes, so that a scenario does not measure that."""
        for name in self.used_upstreams.values():
            for dtype in {get_torch_dtype(self.case.dtype), torch.float32}:
                self.get_upstream(name, dtype)

    @property
    def used_upstreams(self) -> dict[str, str]:
        """The name of the upstream gradient of each output that backward starts from."""
        outputs = self.operator.get_differentiable_outputs(self.case)
        return {output.name: output.upstream for output in outputs if self.case.data.get(output.upstream) != UNUSED}

    def bind_arguments(self, inputs: Mapping[str, Tensor] | None = None) -> tuple[list[Any], dict[str, Any]]:
        arguments: dict[str, Any] = dict(inputs) if inputs else self.alias_mutated(self.inputs)
        if self.case.misuse:
            with torch.no_grad():
                replacements = self.operator.invalid_arguments[self.case.misuse].mutate(arguments)
            arguments |= {
                name: value.requires_grad_() if name in self.inputs_requiring_grad else value
                for name, value in replacements.items()
            }
            arguments = self.copy_mutated(arguments)
        return self.operator.bind_arguments(self.case, arguments)

    def refill_buffers(self, *, upstream_only: bool = False) -> None:
        """Writes new data to the same addresses. The previous `values` object remains valid for earlier results."""
        retained = {name: self.values[name] for name in self.inputs if upstream_only}
        self.values = InputValues(
            self.operator, self.values.case.replace_fields(seed=self.values.case.seed + 1), self.device
        )
        self.values.update(retained)
        for (names, dtype), buffer in self.buffers.items():
            if names[0] not in retained:
                buffer.fill_values([self.values[name].to(dtype) for name in names])

    def restore_buffers(self) -> None:
        for buffer in self.buffers.values():
            buffer.restore_snapshot()

    def check_inputs_unchanged(self) -> list[Measurement]:
        measurements = []
        for (names, _), buffer in self.buffers.items():
            corruption = buffer.describe_corruption([name in self.mutated_tensors for name in names])
            message = f"{' or '.join(names)} {corruption}"
            if corruption == ELEMENTS_OVERWRITTEN:
                message += f"\nIf that is intended, use kernelproof.declare_capabilities(mutates={list(names)})."
            measurements.append(
                Measurement(
                    "overwritten",
                    bool(corruption),
                    names[0],
                    message,
                    clause=Clause.INPUTS_UNCHANGED,
                    corrupts_heap=corruption == GUARD_OVERWRITTEN,
                )
            )
        return measurements

    def is_in_mutated_tensor(self, tensor: Tensor) -> bool:
        buffers = (buffer for (names, _), buffer in self.buffers.items() if self.mutated_tensors & set(names))
        return any(buffer.contains_tensor(tensor) for buffer in buffers)

    def alias_mutated(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns `inputs` with each mutated tensor replaced by a non-leaf tensor in the same memory."""
        return {
            name: _NonLeafAlias.apply(tensor) if name in self.mutated_tensors else tensor
            for name, tensor in inputs.items()
        }

    def copy_mutated(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns `inputs` with a copy of each tensor that may be overwritten, as an earlier layer would produce."""
        return {name: tensor.clone() if name in self.mutated_tensors else tensor for name, tensor in inputs.items()}

    def preserve_results(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `results` with a copy of each tensor that aliases a mutated tensor, as a refill overwrites it."""
        return {
            name: tensor.clone() if tensor is not None and self.is_in_mutated_tensor(tensor) else tensor
            for name, tensor in results.items()
        }
