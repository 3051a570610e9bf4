"""Checks each launch for an oversized grid and for out-of-bounds accesses, and counts its cost."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from triton.runtime import interpreter

from .cost import OutOfBoundsAccessError, cost_counter

MAX_GRID = (2**31 - 1, 65535, 65535)
LAUNCH_COST = 4
ELEMENTS_PER_UNIT = 4096

_address_ranges: list[tuple[int, int]] = []  # the address ranges that the current launch may access


def _collect_tensors(arguments: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {}
    for name, argument in arguments.items():
        if hasattr(argument, "untyped_storage"):
            tensors[name] = argument
        elif isinstance(argument, (tuple, list)):
            tensors |= _collect_tensors({f"{name}[{index}]": item for index, item in enumerate(argument)})
        elif hasattr(argument, "base"):  # a tensor descriptor, or a reinterpreted tensor
            tensors |= _collect_tensors({name: argument.base})
    return tensors


def _get_address_range(tensor: Any) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def register_tensors(arguments: Mapping[str, Any]) -> None:
    _address_ranges[:] = map(_get_address_range, _collect_tensors(arguments).values())


def describe_address(address: int, arguments: Mapping[str, Any]) -> str:
    """Describes `address` as an offset in elements from the nearest tensor in `arguments`."""
    tensors = _collect_tensors(arguments)

    def measure_distance(name: str) -> tuple[int, int]:
        start, end = _get_address_range(tensors[name])
        return max(start - address, address - end), abs(address - tensors[name].data_ptr())

    if not tensors:
        return f"address {address:#x}"
    name = min(tensors, key=measure_distance)
    offset = (address - tensors[name].data_ptr()) // tensors[name].element_size()
    return f"offset {offset} from the nearest tensor, `{name}` of shape {tuple(tensors[name].shape)}"


def apply_patches() -> None:
    builder, native = interpreter.InterpreterBuilder, interpreter._interpreter
    original_set_grid, original_set_program = builder.set_grid_dim, builder.set_grid_idx
    initial_cost = 0.0

    def set_grid(self: Any, *grid: int) -> None:
        nonlocal initial_cost
        if any(size > max_size for size, max_size in zip(grid, MAX_GRID, strict=True)):
            raise RuntimeError(f"the grid {grid} exceeds a GPU's limit of {MAX_GRID}")
        initial_cost = cost_counter.total_cost
        original_set_grid(self, *grid)

    def set_program(self: Any, x: int, y: int, z: int) -> None:
        width, height, depth = self.grid_dim
        if (x * height + y) * depth + z == 1:  # the first program's cost predicts that of the others
            cost_counter.check_projected_cost((cost_counter.total_cost - initial_cost) * (width * height * depth - 1))
        original_set_program(self, x, y, z)

    def wrap_access(access: Callable[..., Any], verb: str, pointers_index: int, mask_index: int | None) -> Any:
        def check_access(*arguments: Any) -> Any:
            pointers = arguments[pointers_index]
            cost_counter.add_cost(1 + pointers.size / ELEMENTS_PER_UNIT)
            mask = np.asarray(mask_index is None or arguments[mask_index], bool)
            addresses = pointers[mask if mask.shape == pointers.shape else np.broadcast_to(mask, pointers.shape)]
            if addresses.size:
                lowest, highest = (
                    addresses.item(addresses.argmin()),
                    addresses.item(addresses.argmax()),
                )  # faster than min and max
                if not any(start <= lowest and highest < end for start, end in _address_ranges):
                    for start, end in _address_ranges:
                        addresses = addresses[(addresses < start) | (addresses >= end)]
                    if addresses.size:
                        raise OutOfBoundsAccessError(verb, int(addresses[0]), addresses.size)  # see `explain_error`
            return access(*arguments)

        return check_access

    builder.set_grid_dim, builder.set_grid_idx = set_grid, set_program
    native.load = wrap_access(native.load, "loads", 0, 1)
    native.store = wrap_access(native.store, "stores", 0, 2)
    native.atomic_rmw = wrap_access(native.atomic_rmw, "atomically updates memory", 1, 3)
    native.atomic_cas = wrap_access(native.atomic_cas, "atomically updates memory", 0, None)
