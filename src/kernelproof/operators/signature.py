"""The calls that an operator accepts, and the tensors of one call."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import UsageError, parse_choice
from ..schema.case import ITEM_BYTES, Case, OptionValue
from ..schema.layouts import CONTIGUOUS, INT32_OFFSET_LIMIT, LARGE_OFFSET_LAYOUTS, LAYOUTS, REPEATING
from .constraints import Constraint
from .distributions import UPSTREAM, Distribution, Purpose
from .parameters import FIXED_ITEM_BYTES, Argument, Axes, Axis, Option, Output, count_elements, get_shape


def require_names(description: str, names: Iterable[str | None], known_names: Collection[str]) -> None:
    """Raises UsageError, with the nearest known name, for the first of `names` that is neither known nor None."""
    for name in names:
        if name is not None and name not in known_names:
            spelling = parse_choice(description, name, known_names)
            raise UsageError(f"unknown {description} {name!r}: did you mean {spelling!r}?")


@dataclass(frozen=True, eq=False, kw_only=True)
class Signature:
    """The parameters and results of an operator.

    Attributes:
        axes: the named sizes.
        ranks: the sets of axes that a call may have. The first is the default, and all axes if none is given.
        constraints: the relations between sizes that every case satisfies.
        batch_axis: an axis whose indices, the rows, are computed independently. A result without it is a sum over
            the rows. It is dimension 0 of every tensor that has it.
        class_axis: the axis that labels index, and that tensor parallelism shards.
        may_flatten_batch: whether a call with two batch dimensions must either raise or equal the flattened call.
        reduction_option: the option that takes PyTorch's "mean" (its default), "none" and "sum".
        variants: the names in `Case.given` that select another overload through the `when` of a tensor.
        has_matmul: whether the operator has matrix products, whose operands autocast converts to 16 bits.
        intermediate_axes: the axes of the largest intermediate tensor, if no argument or output has them.
        normalize_options: returns a case whose options are consistent with its other fields.
    """

    axes: Mapping[str, Axis]
    arguments: Sequence[Argument]
    outputs: Sequence[Output]
    options: Mapping[str, Option] = field(default_factory=dict)
    ranks: Sequence[Axes] = ()
    constraints: Sequence[Constraint] = ()
    batch_axis: str | None = None
    class_axis: str | None = None
    may_flatten_batch: bool = False
    reduction_option: str | None = None
    variants: Sequence[str] = ()
    has_matmul: bool = False
    intermediate_axes: Axes = ()
    normalize_options: Callable[[Case], Case] = lambda case: case

    def __post_init__(self) -> None:
        first = next((output for output in self.outputs if output.differentiable), None)
        outputs = [
            replace(output, upstream="upstream" if output is first else f"upstream_{output.name}")
            for output in self.outputs
        ]
        object.__setattr__(self, "outputs", outputs)
        object.__setattr__(self, "ranks", self.ranks or [tuple(self.axes)])

    def validate_declaration(self) -> None:
        """Raises UsageError if a field refers to an undeclared name or contradicts another field."""
        tensors = [*self.arguments, *self.outputs]
        for axes in (*self.ranks, self.intermediate_axes, (self.batch_axis, self.class_axis)):
            require_names("axis", axes, self.axes)
        for constraint in self.constraints:
            require_names("axis", (name for name in constraint if isinstance(name, str)), self.axes)
        require_names("option", [self.reduction_option], self.options)
        for tensor in tensors:
            require_names(f"axis of {tensor.name}", tensor.axes, self.axes)
            if self.batch_axis in tensor.axes[1:]:
                raise UsageError(f"the batch axis {self.batch_axis} must be dimension 0 of {tensor.name}")
        names = [*self.axes, *self.options, *self.variants, *(tensor.name for tensor in tensors)]
        for argument in self.arguments:
            if not argument.distributions:
                raise UsageError(f"{argument.name} has no distribution")
            require_names(f"distribution of {argument.name}", [argument.typical_distribution], argument.distributions)
            names += argument.distributions
        if name := next((name for name in names if name != name.lower()), None):
            raise UsageError(f"the name {name!r} must be lowercase, because the names in a case are")
        if self.reduction_option is None and any(output.is_loss for output in self.outputs):
            raise UsageError("an output with is_loss=True requires reduction_option")

    @property
    def optional(self) -> list[str]:
        """The names that `Case.given` may contain."""
        return [*(argument.name for argument in self.arguments if argument.optional), *self.variants]

    @property
    def autocasts(self) -> list[str]:
        """The values of `Case.autocast`, in the order of how many inputs they keep in float32."""
        has_parameters = any(argument.parameter for argument in self.arguments)
        return ["on", *["float32_parameters"] * has_parameters, *["float32_inputs"] * self.has_matmul]

    def get_reduction(self, case: Case) -> OptionValue | None:
        return case.options.get(self.reduction_option, "mean") if self.reduction_option else None

    def get_reduction_options(self, reduction: str) -> dict[str, OptionValue]:
        """Returns the options that select `reduction`. They are empty for an operator without a reduction."""
        return {self.reduction_option: reduction} if self.reduction_option and reduction != "mean" else {}

    def get_inputs(self, case: Case) -> list[Argument]:
        arguments = (argument for argument in self.arguments if argument.when(case))
        return [argument for argument in arguments if not argument.optional or argument.name in case.given]

    def get_inputs_requiring_grad(self, case: Case) -> list[Argument]:
        inputs = self.get_inputs(case)
        return [argument for argument in inputs if argument.differentiable and argument.name not in case.frozen]

    def get_label_name(self, case: Case) -> str | None:
        return next((argument.name for argument in self.get_inputs(case) if argument.role == "label"), None)

    def get_outputs(self, case: Case) -> list[Output]:
        return [output for output in self.outputs if output.when(case)]

    def get_differentiable_outputs(self, case: Case) -> list[Output]:
        return [output for output in self.get_outputs(case) if output.differentiable]

    def get_output_axes(self, case: Case, output: Output) -> Axes:
        return () if output.is_loss and self.get_reduction(case) != "none" else output.axes

    def get_upstreams(self, case: Case) -> list[Argument]:
        return [
            Argument(
                output.upstream,
                self.get_output_axes(case, output),
                UPSTREAM,
                typical_distribution="random",
                differentiable=False,
            )
            for output in self.get_differentiable_outputs(case)
        ]

    def get_tensors(self, case: Case) -> list[Argument]:
        """Returns the inputs and the upstream gradients of `case`."""
        return self.get_inputs(case) + self.get_upstreams(case)

    def get_distributions(self, case: Case) -> list[Distribution]:
        """Returns the distribution of each tensor that `case.data` names."""
        tensors = self.get_tensors(case)
        return [tensor.get_distribution(case.data[tensor.name]) for tensor in tensors if tensor.name in case.data]

    def select_distributions(self, purpose: Purpose) -> dict[str, str]:
        """Returns the name of a distribution with `purpose` for each argument that has one."""
        return {
            argument.name: name
            for argument in self.arguments
            for name in argument.distributions
            if purpose in argument.get_distribution(name).purposes
        }

    def has_independent_errors(self, case: Case) -> bool:
        """Returns whether the rounding errors of different elements are independent."""
        if any(layout in REPEATING for layout in case.layouts.values()):
            return False
        return all(
            name in tensor.distributions and tensor.get_distribution(name).independent_errors
            for tensor in self.get_tensors(case)
            if (name := case.data.get(tensor.name))
        )

    def bind_arguments(self, case: Case, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Returns the positional and keyword arguments of the call. An absent positional tensor is None."""
        positional = [argument.name for argument in self.arguments if argument.when(case) and not argument.keyword]
        defaults = {name: option.default for name, option in self.options.items() if option.always_passed}
        keywords = defaults | case.options | {name: value for name, value in values.items() if name not in positional}
        return [values.get(name) for name in positional], keywords

    def get_stored_dtype(self, case: Case, argument: Argument) -> str:
        if argument.dtype:
            return argument.dtype
        if case.autocast == "float16_input":
            return "float32" if argument.parameter else "float16"
        if case.autocast == "float32_inputs" or (case.autocast == "float32_parameters" and argument.parameter):
            return "float32"
        return case.dtype

    def get_storage_peer(self, case: Case, name: str) -> str | None:
        """Returns the earlier argument that the layout of `name` puts in the same storage."""
        if LAYOUTS.get(case.layouts.get(name, ""), CONTIGUOUS).partner is None:
            return None
        types = {
            argument.name: (get_shape(case, argument.axes), self.get_stored_dtype(case, argument))
            for argument in self.get_inputs(case)
        }
        earlier_names = list(types)[: list(types).index(name)] if name in types else []
        peer = next((other for other in reversed(earlier_names) if types[other] == types[name]), None)
        return None if peer in case.layouts else peer

    def get_aliased_arguments(self, case: Case) -> dict[str, str]:
        """Maps each argument that is the same tensor object as an earlier argument to that argument."""
        peers = {name: self.get_storage_peer(case, name) for name, layout in case.layouts.items() if layout == "twice"}
        return {name: peer for name, peer in peers.items() if peer}

    def _list_tensor_axes(self, case: Case) -> list[Axes]:
        output_axes = (self.get_output_axes(case, output) for output in self.get_outputs(case))
        return [*(argument.axes for argument in self.get_inputs(case)), *output_axes]

    def get_max_element_count(self, case: Case) -> int:
        """Returns the element count of the largest input, output or intermediate tensor."""
        return max(count_elements(case, axes) for axes in (self.intermediate_axes, *self._list_tensor_axes(case)))

    def estimate_peak_bytes(self, case: Case, *, paged: bool = False) -> int:
        """Returns the bytes needed to check an unfused implementation. `paged` memory is free until it is written."""
        item_bytes, all_axes = ITEM_BYTES[case.dtype], self._list_tensor_axes(case)
        element_count = sum(count_elements(case, axes) for axes in all_axes)
        unbatched_count = sum(count_elements(case, axes) for axes in all_axes if self.batch_axis not in axes)
        large_offset_bytes = sum(
            INT32_OFFSET_LIMIT * FIXED_ITEM_BYTES.get(tensor.dtype or "", item_bytes)
            for tensor in self.get_tensors(case)
            if case.layouts.get(tensor.name) in LARGE_OFFSET_LAYOUTS and not paged
        )
        golden_bytes = 64 * unbatched_count + 256 * min(self.get_max_element_count(case), 2**25)
        intermediate_bytes = 8 * item_bytes * count_elements(case, self.intermediate_axes)
        return large_offset_bytes + 4 * item_bytes * element_count + max(golden_bytes, intermediate_bytes)
