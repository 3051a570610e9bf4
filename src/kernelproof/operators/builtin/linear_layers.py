"""Distributions for linear layers. The default distributions give results with a magnitude of about 1."""

from typing import TYPE_CHECKING, Any

from ..distributions import (
    Distribution,
    Purpose,
    Sampler,
    make_constant,
    make_equal_along,
    make_normal,
    sample_sparse,
)

if TYPE_CHECKING:
    from ...tensors.factory import TensorFactory


def _sample_centred(factory: "TensorFactory") -> Any:
    """Returns rows that sum to zero, so that an offset of the input cancels but its rounding error does not."""
    matrix = factory.sample_normal() * factory.shape[1] ** -0.5
    return matrix - matrix.mean(1, keepdim=True)


def _make_outside_float16_range(scale: float) -> Sampler:
    """Returns a sampler whose products are in range for the dtype of the case, but otherwise not for float16."""
    return lambda factory: factory.sample_normal() * (scale**0.25 if factory.case.dtype == "float16" else scale)


ACTIVATIONS: dict[str, Sampler] = {
    "normal": make_normal(),
    "wide": Distribution(make_normal(8), purposes=[Purpose.OPTION_RANGE]),
    "large": make_normal(100),
    "offset": make_normal(mean=50),
    "small": make_normal(0.05),
    "zeros": make_constant(0.0),
    "alike": Distribution(make_equal_along("rows", "steps"), purposes=[Purpose.EQUAL_ROWS]),
    "sparse": sample_sparse,
}

MATRICES: dict[str, Sampler] = {
    "normal": lambda factory: factory.sample_normal().mul_(factory.shape[1] ** -0.5),
    "offset": lambda factory: (factory.sample_normal() + 8) * factory.shape[1] ** -0.5,
    "centred": _sample_centred,
    "vast": _make_outside_float16_range(2.0**17),
    "minute": _make_outside_float16_range(2.0**-26),
    "positive": lambda factory: factory.sample_uniform(0.5, 1.5) * factory.shape[1] ** -0.5,
    "averaging": lambda factory: (factory.sample_uniform(1, 4, (factory.shape[0], 1)) / factory.shape[1]).expand(
        factory.shape
    ),
}
