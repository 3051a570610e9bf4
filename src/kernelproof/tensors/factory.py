"""The random numbers and positions from which a sampler computes the values of a tensor."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..operators.parameters import Argument, get_shape
from ..operators.spec import Operator
from ..schema.case import Case

# The CPU generates tensors up to this size, so that they are equal on every machine. It is too slow for larger ones.
MAX_HOST_ELEMENTS = 2**22


class TensorFactory:
    def __init__(
        self,
        operator: Operator,
        case: Case,
        argument: Argument,
        device: torch.device,
        get_values: Callable[[str], Tensor],
    ) -> None:
        self.operator, self.case, self.get_values = operator, case, get_values
        self.axes = [axis for axis in argument.axes if axis in case.sizes]
        self.shape = get_shape(case, argument.axes)
        self.device = device if math.prod(self.shape) > MAX_HOST_ELEMENTS else torch.device("cpu")
        self.max_magnitude = 31000.0 if case.dtype == "float16" else 1e31  # a difference of two such values still fits
        # Each tensor has its own generator, so that shrinking one tensor does not change the others.
        seed = zlib.crc32(f"{case.seed} {argument.name}".encode())
        self._random: dict[str, Any] = {
            "generator": torch.Generator(self.device).manual_seed(seed),
            "device": self.device,
        }

    def sample_normal(self) -> Tensor:
        return torch.randn(self.shape, **self._random)

    def sample_uniform(self, low: float, high: float, shape: Sequence[int] | None = None) -> Tensor:
        return torch.rand(self.shape if shape is None else shape, **self._random).mul_(high - low).add_(low)

    def make_full(self, value: float) -> Tensor:
        return torch.full(self.shape, value, device=self.device)

    def sample_boundary_indices(self, count: int, shape: Sequence[int]) -> Tensor:
        """Returns indices below `count`, half of which lie at tile boundaries."""
        powers = [2**power for power in range(3, count.bit_length())]
        ends = [
            0,
            *[count - 1] * (1 + len(powers)),
            *(end for power in powers for end in (power - 1, power) if end < count),
        ]
        at_ends = torch.tensor(ends, device=self.device)[torch.randint(len(ends), shape, **self._random)]
        return torch.where(self.sample_uniform(0, 1, shape) < 0.5, at_ends, torch.randint(count, shape, **self._random))

    def get_flat_positions(self) -> Tensor:
        return torch.arange(math.prod(self.shape), device=self.device).reshape(self.shape)

    def get_positions(self, axis: str) -> Tensor:
        others = (other for other in self.axes if other != axis)
        return torch.arange(self.get_size(axis), device=self.device).reshape(self.get_shape_without(*others))

    def get_size(self, axis: str) -> int:
        return self.case.sizes[axis]

    def get_dim(self, axis: str) -> int:
        return self.axes.index(axis)

    def get_shape_without(self, *axes: str) -> tuple[int, ...]:
        return tuple(1 if axis in axes else self.get_size(axis) for axis in self.axes)

    def get_labels(self) -> Tensor | None:
        name = self.operator.get_label_name(self.case)
        return self.get_values(name).to(self.device) if name else None

    def get_option(self, name: str) -> Any:
        return self.case.options.get(name, self.operator.options[name].default)
