"""The declaration of an operator, and the normalization and validation of its cases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..errors import UsageError
from ..goldens.precision import BoundedValue
from ..schema.case import Case, OptionValue, Scalar, to_feature_value
from ..schema.layouts import ALIASING, LAYOUTS
from .constraints import AtLeast, Constraint, Sizes, get_valid_size, satisfy_constraints
from .distributions import NON_FINITE, UNUSED, UPSTREAM
from .invalid_arguments import InvalidArgument
from .parameters import Argument, get_shape
from .samples import DirectedCase, SampleSizes
from .signature import Signature, require_names

MAX_ELEMENTS = 2**33


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator(Signature):
    """A signature with its reference and its samples.

    Attributes:
        golden: returns each output and gradient with its error bound.
        invalid_arguments: the calls that must be rejected, by the name that `Case.misuse` stores.
        unfused: the PyTorch program whose peak memory a BELOW_UNFUSED case must stay under.
    """

    name: str
    golden: Callable[..., dict[str, BoundedValue]]
    sizes: SampleSizes
    invalid_arguments: Mapping[str, InvalidArgument] = field(default_factory=dict)
    directed_cases: Sequence[DirectedCase] = ()
    unfused: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            self.validate_declaration()
        except UsageError as error:
            raise UsageError(f"the declaration of {self.name}: {error}") from None

    def validate_declaration(self) -> None:
        super().validate_declaration()
        if not self.sizes.medium or not self.sizes.edge:
            raise UsageError("sizes.medium and sizes.edge must not be empty")
        for sizes in (*self.sizes.list_all(), *(directed.fields["sizes"] for directed in self.directed_cases)):
            self._validate_sizes(sizes)
        features = (invalid_argument.feature for invalid_argument in self.invalid_arguments.values())
        require_names("feature", features, self.get_features())

    @cached_property
    def _size_constraints(self) -> list[Constraint]:
        minimums = (AtLeast(name, axis.min_size) for name, axis in self.axes.items() if axis.min_size)
        return [*minimums, *self.constraints]

    @cached_property
    def _distribution_names(self) -> dict[str, list[str]]:
        """The values that `Case.data` may have for each tensor. Overloads may declare one tensor name twice."""
        names: dict[str, list[str]] = {}
        for argument in self.arguments:
            names.setdefault(argument.name, []).extend(_list_distribution_names(argument))
        upstreams = (output.upstream for output in self.outputs if output.differentiable)
        return names | {name: [*NON_FINITE, UNUSED, *UPSTREAM] for name in upstreams}

    def get_features(self) -> dict[str, list[Scalar]]:
        """Returns the features that the operator's cases can have, with their values."""
        features: dict[str, list[Scalar]] = {"empty": [True], "autocast": [*self.autocasts, "float16_input"]}
        features["configuration"] = [1]  # any other index is valid too
        for name, option in self.options.items():
            features[f"options.{name}"] = [to_feature_value(value) for value in option.choices]
        features |= {f"given.{name}": [True] for name in self.optional}
        features |= {f"frozen.{argument.name}": [True] for argument in self.arguments if argument.differentiable}
        for name, distribution_names in self._distribution_names.items():
            features |= {f"data.{name}": [*distribution_names], f"layouts.{name}": [*LAYOUTS]}
        return features | ({"misuse": [*self.invalid_arguments]} if self.invalid_arguments else {})

    def normalize_case(self, case: Case) -> Case:
        """Returns the canonical case for a call, so that equal calls are equal cases.

        Sizes are rounded up to satisfy the constraints. A declared name that has no effect on this call, such as the
        layout of an absent tensor, is removed. A name that the operator does not declare raises UsageError.
        """
        self._validate_names(case)
        case = case.replace_fields(
            sizes=satisfy_constraints(self._size_constraints, case.sizes),
            autocast=None if self.has_matmul and case.dtype == "float32" else case.autocast,
        )
        case = self.normalize_options(case)
        tensors = {tensor.name: tensor for tensor in self.get_tensors(case)}

        def has_effect(tensor: Argument, name: str) -> bool:
            return name != tensor.default_distribution and (name == UNUSED or name in _list_distribution_names(tensor))

        return case.replace_fields(
            data={key: name for key, name in case.data.items() if key in tensors and has_effect(tensors[key], name)},
            layouts={
                name: layout
                for name, layout in case.layouts.items()
                if name in tensors and self._supports_layout(case, tensors[name], layout)
            },
            frozen=tuple(name for name, tensor in tensors.items() if tensor.differentiable and name in case.frozen),
        )

    def validate_case(self, case: Case) -> None:
        """Raises UsageError unless `case`, which comes from a user, is a valid call."""
        self._validate_sizes(case.sizes)
        if max((self.get_max_element_count(case), *case.sizes.values())) > MAX_ELEMENTS:
            raise UsageError(f"sizes {case.sizes} make a tensor past the limit of 2^33 elements")
        features = self.get_features()
        for name, value in case.remove_feature("configuration").get_features().items():
            require_names("feature", [name], features)
            field_name, _, key = name.partition(".")
            if field_name == "options" and not isinstance(self.options[key].choices[0], str):
                if not _has_option_type(case.options[key], self.options[key].choices):
                    raise UsageError(f"{name} cannot be {case.options[key]!r}")
            else:
                require_names(f"value of {name}", [str(value)], list(map(str, features[name])))

    def _validate_sizes(self, sizes: Sizes) -> None:
        if set(sizes) not in map(set, self.ranks):
            raise UsageError(f"sizes must name the axes {' or '.join(map(str, self.ranks))}, not {tuple(sizes)}")
        for constraint in self._size_constraints:
            if get_valid_size(constraint, sizes) is not None:
                raise UsageError(f"sizes.{constraint}, but the sizes are {dict(sizes)}")

    def _validate_names(self, case: Case) -> None:
        require_names("axis", case.sizes, self.axes)
        require_names("option", case.options, self.options)
        require_names("optional tensor", case.given, self.optional)
        require_names("tensor", (*case.data, *case.layouts, *case.frozen), self._distribution_names)
        require_names("layout", case.layouts.values(), LAYOUTS)
        require_names("invalid argument", [case.misuse], self.invalid_arguments)
        for tensor_name, name in case.data.items():
            require_names(f"distribution of {tensor_name}", [name], self._distribution_names[tensor_name])

    def _supports_layout(self, case: Case, tensor: Argument, layout: str) -> bool:
        if len(get_shape(case, tensor.axes)) < LAYOUTS[layout].min_ndim:
            return False
        if LAYOUTS[layout].partner is None or layout == "half":
            return True
        peer = self.get_storage_peer(case, tensor.name)
        if layout == "twice" and {tensor.name, peer} & set(case.frozen):
            return False
        return peer is not None and (tensor.may_share or layout not in ALIASING)


def _list_distribution_names(argument: Argument) -> list[str]:
    return [*(NON_FINITE if argument.is_floating_point else ()), *argument.distributions]


def _has_option_type(value: OptionValue, choices: Sequence[OptionValue]) -> bool:
    """Returns whether `value` has the type of `choices`. An integer is valid for a float option."""
    if isinstance(choices[0], tuple):
        return isinstance(value, tuple)
    return value in choices or isinstance(value, (int, type(choices[0])))
