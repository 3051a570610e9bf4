"""An operator that shares no name and no convention with the built-in operators."""

from array_api_compat import array_namespace

from kernelproof.goldens.precision import EXACT, BoundedValue
from kernelproof.operators.constraints import MultipleOf
from kernelproof.operators.distributions import make_bernoulli, make_constant, make_normal
from kernelproof.operators.invalid_arguments import truncate_dimension
from kernelproof.operators.parameters import Argument, Axis, Option, Output
from kernelproof.operators.samples import SampleSizes
from kernelproof.operators.spec import Operator

DEFAULT_SLOPES = (1.0, -3.0)
AXES = ("tokens", "channels")


def compute_golden(x, keep, scales, *, slopes=DEFAULT_SLOPES, upstream=None, precision=EXACT, batch=None):
    """Scales each group of channels, applies the mask, and returns the result times each slope."""
    xp = array_namespace(x)
    assert isinstance(slopes, tuple)
    assert x.shape[1] % len(scales) == 0, "the case violates the constraint between the axes"
    factors = xp.repeat(scales, x.shape[1] // len(scales))

    def apply_mask(value, magnitude):
        error = 4 * precision.arithmetic * magnitude + precision.underflow
        return BoundedValue(xp.where(keep, value, 0.0), xp.where(keep, error, 0.0))

    slope_by_output = dict(zip(("left", "right"), slopes, strict=True))
    results = {
        name: apply_mask(slope * factors * x, abs(slope * factors * x)) for name, slope in slope_by_output.items()
    }
    results["count"] = BoundedValue(keep.sum(1), 0.0)
    if upstream:
        terms = [slope_by_output[name] * factors * gradient for name, gradient in upstream.items()]
        results["grad_x"] = apply_mask(sum(terms), sum(map(abs, terms)))
    return results


def make_sizes(token_count, channel_count, group_count):
    return {"tokens": token_count, "channels": channel_count, "groups": group_count}


MASKED_SCALE = Operator(
    name="masked_scale",
    golden=compute_golden,
    axes={"tokens": Axis(min_size=0), "channels": Axis(), "groups": Axis(max_size=64)},
    constraints=[MultipleOf("channels", "groups")],
    batch_axis="tokens",
    arguments=[
        Argument("x", AXES, {"normal": make_normal(), "zeros": make_constant(0.0)}),
        Argument("keep", AXES, {"half": make_bernoulli(0.5), "all": make_constant(1)}, dtype="bool"),
        Argument("scales", ("groups",), {"normal": make_normal()}, differentiable=False, role="parameter"),
    ],
    outputs=[Output("count", ("tokens",), dtype="int64"), Output("left", AXES), Output("right", AXES)],
    options={"slopes": Option(DEFAULT_SLOPES, [(0.5, 2.0), (2, 0.25)])},
    invalid_arguments={"mask_too_narrow": truncate_dimension("keep", 1)},
    sizes=SampleSizes(
        small=make_sizes(6, 15, 3),
        medium=[make_sizes(16, 256, 4), make_sizes(3, 1505, 5)],
        edge=[make_sizes(1, 1, 1), make_sizes(2, 8193, 3), make_sizes(1025, 4, 2)],
        rounding=make_sizes(128, 128, 128),
        memory=make_sizes(2560, 4096, 8),
    ),
)
OPERATORS = [MASKED_SCALE]
