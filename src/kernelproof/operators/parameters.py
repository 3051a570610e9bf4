"""The axes, options, tensor arguments and outputs that a signature consists of."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from ..schema.case import Case, OptionValue
from ..schema.clause import Clause
from .distributions import Distribution, Sampler

Axes = tuple[str, ...]
FixedDtype = Literal["float32", "int64", "int32", "bool"]
FIXED_ITEM_BYTES = {"float32": 4, "int64": 8, "int32": 4, "bool": 1}


class Axis(NamedTuple):
    min_size: int = 1
    max_size: int = 2**18  # limits only generated sizes, and not the declared sample sizes


class Option(NamedTuple):
    """A keyword argument that is not a tensor.

    Attributes:
        choices: the other values to test. A case that needs any non-default value uses the first.
        sampling_period: one random case in this many sets the option.
        extension: whether PyTorch lacks the option. The other options are then also combined without it.
        always_passed: whether the call passes the option even at its default.
        excluded_clauses: MASKED or NAN, if the option makes the cases of that clause meaningless.
    """

    default: OptionValue | None
    choices: Sequence[OptionValue]
    sampling_period: int = 2
    extension: bool = False
    always_passed: bool = False
    excluded_clauses: Collection[Clause] = ()


REDUCTION = Option("mean", ("none", "sum"))


@dataclass(frozen=True)
class TensorSpec:
    """The properties that arguments and outputs share.

    Attributes:
        axes: the dimensions. The tensor lacks those that are not in the rank of a case.
        dtype: a fixed dtype, or None for the dtype of the case.
        differentiable: whether gradients flow through the tensor. It is False for an integer or boolean dtype.
        when: a predicate that selects the cases which have the tensor.
    """

    name: str
    axes: Axes
    _: KW_ONLY
    dtype: FixedDtype | None = None
    differentiable: bool = True
    when: Callable[[Case], bool] = lambda case: True

    def __post_init__(self) -> None:
        object.__setattr__(self, "differentiable", self.differentiable and self.is_floating_point)

    @property
    def is_floating_point(self) -> bool:
        return self.dtype in (None, "float32")


@dataclass(frozen=True)
class Argument(TensorSpec):
    """A tensor that the operator receives.

    Attributes:
        distributions: the distributions of its values, by name. The first is the default.
        role: a "parameter" may stay float32 under autocast. A "label" holds indices into the class axis, and the
            golden receives all of it in `Batch.labels`.
        typical_distribution: the distribution that most cases use, if that is not the default.
        keyword: whether the call passes it by keyword.
        may_share: whether it is often packed with an earlier argument, whose values are valid for it too.
    """

    distributions: Mapping[str, Sampler]
    _: KW_ONLY
    role: Literal["input", "parameter", "label"] = "input"
    typical_distribution: str | None = None
    optional: bool = False
    keyword: bool = False
    may_share: bool = False

    @property
    def parameter(self) -> bool:
        return self.role == "parameter"

    @property
    def default_distribution(self) -> str:
        return next(iter(self.distributions))

    def get_distribution(self, name: str | None) -> Distribution:
        """Returns the distribution called `name`, or the default one for None, "nan", "inf" and "unused"."""
        sampler = self.distributions.get(name or "", self.distributions[self.default_distribution])
        return sampler if isinstance(sampler, Distribution) else Distribution(sampler)


@dataclass(frozen=True, kw_only=True)
class Output(TensorSpec):
    """A tensor that the operator returns.

    Attributes:
        is_loss: whether the reduction option reduces it to a scalar.
        may_be_float32: whether float32 is accepted beside the dtype of the case.
        may_be_saved: whether backward may need it, and may therefore raise after it was modified in place.
        upstream: the name of its upstream gradient, which `Signature` assigns.
    """

    is_loss: bool = False
    may_be_float32: bool = False
    may_be_saved: bool = False
    upstream: str = ""


def get_shape(case: Case, axes: Axes) -> tuple[int, ...]:
    return tuple(case.sizes[axis] for axis in axes if axis in case.sizes)


def count_elements(case: Case, axes: Axes) -> int:
    return math.prod(get_shape(case, axes))
