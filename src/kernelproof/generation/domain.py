"""The calls that an implementation supports, and the mapping of any case to the nearest supported one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..operators.parameters import get_shape
from ..operators.spec import Operator
from ..schema.case import Case, to_feature_value
from ..schema.layouts import ALIASING, LAYOUTS, REPEATING, is_contiguous
from ..schema.restriction import Restriction

# Rounding a short axis up multiplies the elements. Above this count, a case that more than doubles is dropped.
MAX_GROWN_ELEMENTS = 2**22


@dataclass(frozen=True)
class Domain:
    """The cases of `operator` that violate none of `restrictions`."""

    operator: Operator
    restrictions: tuple[Restriction, ...] = ()

    def get_names(self, kind: str) -> frozenset[str]:
        return frozenset(restriction.name for restriction in self.restrictions if restriction.kind == kind)

    @cached_property
    def mutated_tensors(self) -> frozenset[str]:
        return self.get_names("mutates")

    def find_violation(self, case: Case) -> Restriction | None:
        return next(
            (restriction for restriction in self.restrictions if self._violates_restriction(case, restriction)), None
        )

    def contains_case(self, case: Case) -> bool:
        return self.find_violation(case) is None

    def fit_case(self, case: Case) -> Case | None:
        """Returns `case` without its unsupported features, or None if no similar case is supported."""
        fitted, visited = case, set()
        while restriction := self.find_violation(fitted):
            repaired = None if repr(fitted) in visited else self._remove_violation(fitted, restriction)
            if repaired is None:
                return None
            visited.add(repr(fitted))
            fitted = self.operator.normalize_case(repaired)
        if fitted.sizes == case.sizes:
            return fitted
        # An invalid argument may truncate an axis, which must remain long enough.
        truncated = any(size < case.sizes.get(axis, 0) and size < 4 for axis, size in fitted.sizes.items())
        too_large = self.operator.get_max_element_count(fitted) > max(
            2 * self.operator.get_max_element_count(case), MAX_GROWN_ELEMENTS
        )
        return None if too_large or (case.misuse and truncated) else fitted

    def _violates_restriction(self, case: Case, restriction: Restriction) -> bool:
        name, size = restriction.name, case.sizes.get(restriction.name, 0)
        match restriction.kind:
            case "backward":
                return any(name in ("", argument.name) for argument in self.operator.get_inputs_requiring_grad(case))
            case "mutates":
                return self._find_overlapping_layout(case, name) is not None
            case "dtype":
                return case.dtype == name
            case "contiguous":
                axes = next((argument.axes for argument in self.operator.get_inputs(case) if argument.name == name), ())
                sizes = get_shape(case, axes)
                return name in case.layouts and not is_contiguous(sizes, LAYOUTS[case.layouts[name]].strides(sizes))
            case "feature":
                return self._has_feature(case, restriction)
            case "rank":
                return set(case.sizes) == set(filter(None, name.split(",")))
            case "max_size":
                return size > int(restriction.value or 0)
            case "size_multiple":
                return size % int(restriction.value or 1) > 0
            case "power_of_two":
                return size.bit_count() > 1
            case "transforms":
                return False  # it excludes whole checks

    def _has_feature(self, case: Case, restriction: Restriction) -> bool:
        value = case.get_features().get(restriction.name)
        if restriction.value is None:
            invalid_argument = self.operator.invalid_arguments.get(case.misuse or "")
            return value is not None or (invalid_argument is not None and invalid_argument.feature == restriction.name)
        field, _, name = restriction.name.partition(".")
        if value is None and field == "options" and (default := self.operator.options[name].default) is not None:
            value = to_feature_value(default)
        return value == restriction.value

    def _find_overlapping_layout(self, case: Case, name: str) -> str | None:
        """Returns the tensor whose layout gives an element of `name` two roles, which an in-place write would mix."""
        if case.layouts.get(name) in (*REPEATING, *ALIASING):
            return name
        aliases = (other for other, layout in case.layouts.items() if layout in ALIASING)
        return next((other for other in aliases if self.operator.get_storage_peer(case, other) == name), None)

    def _remove_violation(self, case: Case, restriction: Restriction) -> Case | None:
        name = restriction.name
        match restriction.kind:
            case "backward":
                return self._freeze_inputs(
                    case,
                    [name] if name else [argument.name for argument in self.operator.get_inputs_requiring_grad(case)],
                )
            case "mutates":
                return case.remove_feature(f"layouts.{self._find_overlapping_layout(case, name)}")
            case "contiguous":
                return case.remove_feature(f"layouts.{name}")
            case "feature":
                return self._replace_feature(case, restriction)
            case "rank":
                return self._change_rank(case)
            case "max_size" | "size_multiple" | "power_of_two":
                size = self._round_size(name, case.sizes[name])
                return case.extend_fields(sizes={name: size}) if size else None
        return None

    def _freeze_inputs(self, case: Case, names: Sequence[str]) -> Case:
        case = case.extend_fields(frozen=tuple(names))
        for upstream in () if self.operator.get_inputs_requiring_grad(case) else self.operator.get_upstreams(case):
            case = case.remove_feature(f"data.{upstream.name}").remove_feature(f"layouts.{upstream.name}")
        return case

    def _replace_feature(self, case: Case, restriction: Restriction) -> Case | None:
        """Gives an option another supported value, or removes the feature."""
        field, _, name = restriction.name.partition(".")
        if field == "options" and restriction.value is not None:
            excluded = [other.value for other in self.restrictions if other.name == restriction.name]
            option = self.operator.options[name]
            if values := [value for value in option.choices if to_feature_value(value) not in excluded]:
                return case.extend_fields(options={name: values[0]})
        if restriction.name in case.get_features():
            return case.remove_feature(restriction.name)
        return None

    def _change_rank(self, case: Case) -> Case | None:
        """Uses the first supported rank. Its first axis takes the elements of the axes that it lacks."""
        excluded = self.get_names("rank")
        axes = next((axes for axes in self.operator.ranks if ",".join(axes) not in excluded), None)
        if axes is None:
            return None
        sizes = {axis: case.sizes.get(axis, 1) for axis in axes}
        for axis in axes[:1]:
            sizes[axis] *= math.prod(size for other, size in case.sizes.items() if other not in axes)
        return case.replace_fields(sizes=sizes)

    def _round_size(self, axis: str, size: int) -> int:
        """Returns the next supported size of `axis`, or the largest if `size` is above it."""
        limits = {other.kind: int(other.value or 0) for other in self.restrictions if other.name == axis}
        multiple, max_size = limits.get("size_multiple", 1), limits.get("max_size", 2**62)
        size = min(math.ceil(size / multiple), max_size // multiple) * multiple
        if "power_of_two" in limits and size:
            return min(1 << (size - 1).bit_length(), 1 << max_size.bit_length() - 1)
        return size
