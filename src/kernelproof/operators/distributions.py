"""Distributions of tensor values, and those that several operators share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from ..schema.clause import Clause

if TYPE_CHECKING:  # processes that never import torch read the declarations too
    from ..tensors.factory import TensorFactory

# A sampler returns the values of one tensor, before they are rounded to its dtype.
Sampler = Callable[["TensorFactory"], Any]


class Purpose(Enum):
    """A property of the data that a check needs. An argument without such a distribution keeps its default."""

    TILE_BOUNDARY = auto()  # the elements at the ends of tiles dominate the result, so omitting one is detected
    EQUAL_ROWS = auto()  # all rows are equal, so the golden evaluates only one
    OPTION_RANGE = auto()  # the values lie on both sides of the thresholds that options set
    OPTION_THRESHOLD = auto()  # the values lie exactly at such a threshold
    SMOOTH = auto()  # no value lies at a discontinuity of the second derivative
    FIRST_SHARD = auto()  # at the small sizes, every index points into the first half of the class axis


@dataclass(frozen=True)
class Distribution:
    """A sampler with metadata. A plain sampler is equivalent to `Distribution(sampler)`.

    Attributes:
        clause: the clause whose checks use the distribution: RANGE, MASKED or EMPTY.
        purposes: the properties for which other checks select it.
        independent_errors: whether rounding errors are independent between elements, as the statistical checks
            require. An argument's default distribution is assumed to have this property.
    """

    sampler: Sampler
    clause: Clause = Clause.RANGE
    purposes: Collection[Purpose] = ()
    independent_errors: bool = False

    def __call__(self, factory: "TensorFactory") -> Any:
        return self.sampler(factory)


def make_normal(scale: float = 1.0, mean: float = 0.0) -> Sampler:
    return lambda factory: factory.sample_normal().mul_(scale).add_(mean)


def make_constant(value: float) -> Sampler:
    return lambda factory: factory.make_full(value)


def make_bernoulli(probability: float) -> Sampler:
    return lambda factory: factory.sample_uniform(0, 1) < probability


def make_equal_along(*axes: str) -> Sampler:
    """Returns a sampler whose values repeat along `axes`, so that all terms of a sum round in the same direction."""
    return lambda factory: factory.sample_uniform(0.5, 1.5, factory.get_shape_without(*axes)).expand(factory.shape)


def sample_sparse(factory: "TensorFactory") -> Any:
    """Returns values with zeros of both signs, such as a mask or a dropout produces."""
    return factory.sample_normal() * (factory.sample_uniform(0, 1) < 0.4)


def sample_extreme(factory: "TensorFactory") -> Any:
    return factory.sample_uniform(-factory.max_magnitude, factory.max_magnitude)


def sample_tiny(factory: "TensorFactory") -> Any:
    """Returns subnormal values in float16. In other dtypes only their squares underflow, as devices may flush them."""
    return factory.sample_normal() * (2**-15 if factory.case.dtype == "float16" else 1e-22)


def _sample_random_upstream(factory: "TensorFactory") -> Any:
    return factory.sample_uniform(0.5, 2.0) * factory.sample_normal().sign()


def _sample_scaled_upstream(factory: "TensorFactory") -> Any:
    """Imitates float16 loss scaling: a mean receives the loss scale, and any other output a fraction of it."""
    is_mean = not factory.shape and factory.operator.get_reduction(factory.case) == "mean"
    return factory.make_full(32768.0) if is_mean else _sample_random_upstream(factory) * 256


UPSTREAM: dict[str, Sampler] = {
    "ones": make_constant(1.0),
    "random": Distribution(_sample_random_upstream, independent_errors=True),
    "scaled": Distribution(_sample_scaled_upstream, independent_errors=True),
    "small": lambda factory: _sample_random_upstream(factory) * 2**-10,
    "zeros": make_constant(0.0),
    "alternating": lambda factory: 1.0 - factory.get_flat_positions() % 2,
    "overflowing": make_constant(40000.0),
}
# These upstream gradients are valid only in directed cases, where no intermediate overflows unless the result does.
DIRECTED_ONLY = ("overflowing",)
NON_FINITE = ("nan", "inf")  # any floating-point tensor can have one such element in its default distribution
UNUSED = "unused"  # backward receives no upstream gradient for the output
# The reciprocal of this count lies halfway between two float16 subnormals, 2.4% from each.
SUBNORMAL_RECIPROCAL_COUNT = 800 * 1023
