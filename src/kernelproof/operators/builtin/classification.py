"""The distributions, options and invalid arguments that the softmax operators share."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...schema.clause import Clause
from ..distributions import (
    Distribution,
    Purpose,
    Sampler,
    make_constant,
    make_normal,
    sample_extreme,
    sample_sparse,
    sample_tiny,
)
from ..invalid_arguments import (
    INVALID_REDUCTIONS,
    InvalidArgument,
    double_dimension,
    replace_option,
    truncate_dimension,
)
from ..parameters import REDUCTION, Argument, Option

if TYPE_CHECKING:
    from ...tensors.factory import TensorFactory


def _select_classes(factory: "TensorFactory") -> Any:
    """Returns a mask of one class in each row. That class is the label, if the operator has labels."""
    positions, row_shape = factory.get_positions("classes"), factory.get_shape_without("classes")
    labels = factory.get_labels()
    if labels is None:
        return positions == factory.sample_boundary_indices(factory.get_size("classes"), row_shape)
    labels = labels.clamp(0, factory.get_size("classes") - 1)
    if labels.numel() == math.prod(row_shape):
        return positions == labels.reshape(row_shape)
    return labels.flatten().bincount(minlength=factory.get_size("classes")) > 0  # all rows share a bias


def _make_confident(margin: float) -> Sampler:
    return lambda factory: (
        factory.sample_normal() + _select_classes(factory) * (math.log(factory.get_size("classes")) + margin)
    )


def _sample_peaked(factory: "TensorFactory") -> Any:
    """Puts most of a row's probability at a tile boundary, so that omitting that class changes the result."""
    peaks = factory.sample_boundary_indices(factory.get_size("classes"), factory.get_shape_without("classes"))
    return factory.sample_normal() + (factory.get_positions("classes") == peaks) * (
        math.log(factory.get_size("classes")) + 2
    )


def _make_ramp(height: float) -> Sampler:
    return lambda factory: (
        factory.sample_normal() + factory.get_positions("classes") * (height / factory.get_size("classes"))
    )


def _sample_dominant_first_class(factory: "TensorFactory") -> Any:
    """Makes each later class negligible relative to the first, although their sum is not."""
    return factory.make_full(0.0) + (factory.get_positions("classes") == 0) * 16.0


def _sample_mixed_scales(factory: "TensorFactory") -> Any:
    row_shape = factory.get_shape_without("classes")
    return factory.sample_normal() * 10 ** factory.sample_uniform(-2, 1.5, row_shape) + factory.sample_uniform(
        -150, 150, row_shape
    )


def _make_masked(sample_mask: Sampler) -> Distribution:
    return Distribution(
        lambda factory: factory.sample_normal().masked_fill(
            sample_mask(factory) & ~_select_classes(factory), -math.inf
        ),
        Clause.MASKED,
    )


LOGITS: dict[str, Sampler] = {
    "normal": make_normal(),
    "wide": Distribution(make_normal(10), purposes=[Purpose.OPTION_RANGE]),
    "large": make_normal(1000),
    "offset": make_normal(mean=1000),
    "negative": make_normal(2, mean=-200),
    "constant": Distribution(make_constant(1.5), purposes=[Purpose.EQUAL_ROWS]),
    "confident": _make_confident(7),
    "certain": _make_confident(30),
    "peaked": Distribution(_sample_peaked, purposes=[Purpose.TILE_BOUNDARY]),
    "leading": _sample_dominant_first_class,
    "rising": _make_ramp(120),
    "falling": _make_ramp(-120),
    "mixed": _sample_mixed_scales,
    "tiny": sample_tiny,
    "sparse": sample_sparse,
    "extreme": sample_extreme,
    "lowest": lambda factory: factory.sample_uniform(-factory.max_magnitude, -0.9 * factory.max_magnitude),
    "masked_head": _make_masked(lambda factory: factory.get_positions("classes") < 0.6 * factory.get_size("classes")),
    "masked_tail": _make_masked(lambda factory: factory.get_positions("classes") >= 0.4 * factory.get_size("classes")),
    "masked_nearly_all": _make_masked(lambda factory: factory.sample_uniform(0, factory.get_size("classes")) > 2),
}


def _sample_labels(factory: "TensorFactory") -> Any:
    return factory.sample_boundary_indices(factory.get_size("classes"), factory.shape)


def _make_ignored(sample_mask: Sampler) -> Sampler:
    return lambda factory: _sample_labels(factory).masked_fill(sample_mask(factory), factory.get_option("ignore_index"))


LABELS: dict[str, Sampler] = {
    "random": _sample_labels,
    "some_ignored": Distribution(
        _make_ignored(lambda factory: (factory.sample_uniform(0, 1) < 0.2) | (factory.get_flat_positions() == 1)),
        independent_errors=True,
    ),
    "prompt_ignored": _make_ignored(lambda factory: factory.get_flat_positions() < 0.7 * math.prod(factory.shape) - 1),
    "padding_ignored": _make_ignored(lambda factory: factory.get_flat_positions() > 0.3 * math.prod(factory.shape)),
    "mostly_ignored": _make_ignored(lambda factory: factory.sample_uniform(0, 1) < 0.9),
    "all_ignored": Distribution(_make_ignored(lambda factory: factory.get_flat_positions() >= 0), Clause.EMPTY),
    "ascending": Distribution(
        lambda factory: factory.get_flat_positions() % factory.get_size("classes"),
        purposes=[Purpose.FIRST_SHARD],
        independent_errors=True,
    ),
    "last": Distribution(
        lambda factory: factory.get_flat_positions() * 0 + factory.get_size("classes") - 1,
        purposes=[Purpose.EQUAL_ROWS],
    ),
}

# These distributions ignore all or most rows of a block, which a kernel may then skip.
IGNORED_BLOCK_DISTRIBUTIONS = ("prompt_ignored", "padding_ignored", "mostly_ignored")

CLASS_WEIGHTS = Argument(
    "weight",
    ("classes",),
    {
        "positive": lambda factory: factory.sample_uniform(0.25, 2.0),
        "some_zero": lambda factory: factory.sample_uniform(0.25, 2.0) * (factory.get_positions("classes") % 3 != 1),
        "skewed": lambda factory: 10 ** factory.sample_uniform(-2, 2),
        "light": lambda factory: factory.sample_uniform(1, 2) * (2**-10 if factory.case.dtype == "float16" else 1e-12),
    },
    differentiable=False,
    optional=True,
    keyword=True,
    role="parameter",
)

LOSS_OPTIONS = {
    "reduction": REDUCTION,
    "ignore_index": Option(-100, (1, 0, -1, 255), sampling_period=3, excluded_clauses=[Clause.NAN]),
    "label_smoothing": Option(0.0, (0.1, 1.0, 0.5, 0.001), sampling_period=3, excluded_clauses=[Clause.MASKED]),
    "z_loss": Option(0.0, (0.05, 1e-4), sampling_period=4, extension=True),
    "softcap": Option(None, (3.0, 1.0, 30), sampling_period=4, extension=True),
}


def make_invalid_loss_arguments(class_tensor: str, class_dim: int) -> dict[str, InvalidArgument]:
    """Returns the invalid arguments of a loss. Dimension `class_dim` of `class_tensor` is the class axis."""

    def resize_weight(delta: int) -> InvalidArgument:
        return InvalidArgument(
            lambda tensors: {"weight": tensors["input"].new_ones(tensors[class_tensor].shape[class_dim] + delta)},
            "given.weight",
        )

    def replace_label(get_label: Callable[[int], int], **options: int) -> InvalidArgument:
        def mutate_target(tensors: dict[str, Any]) -> dict[str, Any]:
            target = tensors["target"].clone()
            target[len(target) // 2] = get_label(tensors[class_tensor].shape[class_dim])
            return {"target": target, **options}

        return InvalidArgument(mutate_target, next((f"options.{name}" for name in options), None), Clause.LABEL_RANGE)

    return {
        **INVALID_REDUCTIONS,
        "smoothing_above_one": replace_option("label_smoothing", 1.5),
        "too_few_targets": truncate_dimension("target"),
        "too_many_targets": double_dimension("target"),
        "too_few_weights": resize_weight(-1),
        "too_many_weights": resize_weight(1),
        "label_negative": replace_label(lambda class_count: -1),
        "label_past_the_last": replace_label(lambda class_count: class_count),
        "label_ignored_by_default_only": replace_label(lambda class_count: -100, ignore_index=1),
        "label_past_32_bits": replace_label(lambda class_count: 2**32 + 1),
    }
