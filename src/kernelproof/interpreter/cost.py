"""Counts the interpreter's work, so that a case is aborted at a deterministic cost instead of a timeout."""

import math
from dataclasses import dataclass


class CostLimitExceeded(BaseException):
    """The cost limit was exceeded. It is not an Exception, so that an implementation does not catch it."""


class OutOfBoundsAccessError(IndexError):
    """A kernel accessed memory outside its tensors, which a GPU may not detect."""

    def __init__(self, message: str = "", address: int = 0, element_count: int = 0) -> None:
        super().__init__(message)
        self.address, self.element_count = address, element_count  # `address` is the first invalid address


class InterpreterLimitError(BaseException):
    """The kernel needs a feature that the interpreter lacks. This is not the implementation's error."""


class DriverUnavailableError(InterpreterLimitError, RuntimeError):
    """Host code queried the GPU driver. It is a RuntimeError like Triton's, which libraries catch to fall back."""


@dataclass
class CostCounter:
    """Counts work in units of one small load or store with its arithmetic, which takes about 0.2 ms."""

    total_cost: float = 0.0
    limit: float = math.inf
    skips_launches: bool = False  # whether a launch over the limit returns silently instead of raising

    def add_cost(self, units: float) -> None:
        self.total_cost += units
        if self.total_cost > self.limit:
            raise CostLimitExceeded

    def check_projected_cost(self, units: float) -> None:
        """Raises CostLimitExceeded if `units` more would exceed the limit, without adding them."""
        if self.total_cost + units > self.limit:
            raise CostLimitExceeded


cost_counter = CostCounter()
