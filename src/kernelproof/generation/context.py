"""The context from which a check in suites/ builds its cases."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Flag, auto
from itertools import cycle
from typing import Any

from ..operators.constraints import Sizes
from ..operators.distributions import Purpose
from ..operators.parameters import Axes
from ..operators.spec import Operator
from ..schema.case import Case, OptionValue
from ..schema.clause import Clause
from .domain import Domain


class BaseCase(Flag):
    """The calls that together take every path of an operator, in the order of increasing complexity.

    An operator lacks a base case that would equal an earlier one.
    """

    PLAIN = auto()  # default options and data, and random upstream gradients
    UNREDUCED = auto()  # typical data and reduction "none"; an operator without a reduction gets all options here
    REDUCED = auto()  # a mean, with all optional tensors and all of PyTorch's options
    EXTENDED = auto()  # unreduced, with the extension options too
    UNREDUCED_VARIANT = auto()  # one case for each variant
    SUMMED_VARIANT = auto()


ALL_BASE_CASES = ~BaseCase(0)


@dataclass(frozen=True)
class GenerationContext:
    domain: Domain
    dtype: str
    dtypes: tuple[str, ...]  # all dtypes that are selected and supported
    level: str
    seed: int
    device: str
    device_count: int
    shard: int = 0

    @property
    def operator(self) -> Operator:
        return self.domain.operator

    def is_on_cuda(self) -> bool:
        return self.device == "cuda"

    def is_chosen_dtype(self, preferred: str = "bfloat16") -> bool:
        """Returns whether this context runs the cases that need one dtype: `preferred`, or the last of `dtypes`."""
        return self.dtype == (preferred if preferred in self.dtypes else self.dtypes[-1])

    def has_gradients(self) -> bool:
        """Returns whether the operator has a differentiable input and a differentiable output."""
        case = self.make_all_options_case(self.operator.sizes.small, extended=True)
        return bool(self.operator.get_inputs_requiring_grad(case) and self.operator.get_upstreams(case))

    def has_distributions(self, clause: Clause = Clause.RANGE) -> bool:
        """Returns whether any input has a distribution for `clause`."""
        return any(self.vary_distributions(self.make_base_cases(self.operator.sizes.small), clause))

    def make_small_sizes(self, axes: Axes) -> dict[str, int]:
        """Returns small sizes for `axes`, in which adjacent axes differ."""
        fallback_sizes = cycle((3, 2))
        return {axis: self.operator.sizes.small.get(axis) or next(fallback_sizes) for axis in axes}

    def replace_batch_size(self, sizes: Sizes, batch_size: int) -> dict[str, int]:
        """Returns `sizes` with `batch_size` rows, or unchanged if they have no batch axis."""
        return {axis: batch_size if axis == self.operator.batch_axis else size for axis, size in sizes.items()}

    def derive_seed(self, case: Case) -> Case:
        """Returns `case` with a seed that depends on its fields and on the seed of the run."""
        case = self.operator.normalize_case(case)
        return case.replace_fields(seed=zlib.crc32(f"{self.seed} {case.seed} {case}".encode()) >> 1)

    def make_case(self, sizes: Sizes, **fields: Any) -> Case:
        return self.operator.normalize_case(
            Case(operator=self.operator.name, dtype=self.dtype, sizes=dict(sizes), **fields)
        )

    def make_plain_case(self, sizes: Sizes, **fields: Any) -> Case:
        """Returns a case with random upstream gradients, since gradients of 1 would hide a missing multiplication."""
        case = self.make_case(sizes, **fields)
        return case.extend_fields(data={upstream.name: "random" for upstream in self.operator.get_upstreams(case)})

    def make_typical_case(self, sizes: Sizes, **fields: Any) -> Case:
        """Returns a case in which each tensor that `fields` does not mention has its typical distribution."""
        case = self.make_case(sizes, **fields)
        tensors = self.operator.get_tensors(case)
        data = {tensor.name: tensor.typical_distribution for tensor in tensors if tensor.typical_distribution}
        return case.replace_fields(data=data | case.data)

    def make_all_options_case(
        self, sizes: Sizes, reduction: str = "mean", *, extended: bool = False, variant: str | None = None
    ) -> Case:
        """Returns a typical case with all optional tensors and options. `extended` includes the extension options."""
        operator = self.operator
        options: dict[str, OptionValue] = {
            name: option.choices[0]
            for name, option in operator.options.items()
            if name != operator.reduction_option and (extended or not option.extension)
        }
        given = tuple(name for name in operator.optional if name == variant or name not in operator.variants)
        return self.make_typical_case(sizes, options=options | operator.get_reduction_options(reduction), given=given)

    def select_base_cases(self, sizes: Sizes, names: BaseCase) -> list[Case]:
        """Returns those of the base cases in `names` that the operator has."""
        unique_cases: dict[str, tuple[BaseCase, Case]] = {}
        for name, case in self._generate_base_cases(sizes):
            unique_cases.setdefault(repr(case), (name, case))
        return [case for name, case in unique_cases.values() if name in names]

    def make_base_cases(self, sizes: Sizes, names: BaseCase = ALL_BASE_CASES) -> list[Case]:
        """Returns the base cases in `names`, or the plain case if the operator has none of them."""
        return self.select_base_cases(sizes, names) or [self.make_plain_case(sizes)]

    def make_most_complex_cases(self, sizes: Sizes, count: int, names: BaseCase = ALL_BASE_CASES) -> list[Case]:
        return self.make_base_cases(sizes, names)[-count:]

    def make_most_complex_case(self, sizes: Sizes, names: BaseCase = ALL_BASE_CASES) -> Case:
        (case,) = self.make_most_complex_cases(sizes, 1, names)
        return case

    def _generate_base_cases(self, sizes: Sizes) -> Iterator[tuple[BaseCase, Case]]:
        yield BaseCase.PLAIN, self.make_plain_case(sizes)
        if unreduced_options := self.operator.get_reduction_options("none"):
            yield BaseCase.UNREDUCED, self.make_typical_case(sizes, options=unreduced_options)
            yield BaseCase.REDUCED, self.make_all_options_case(sizes)
        else:
            yield BaseCase.UNREDUCED, self.make_all_options_case(sizes)
        yield BaseCase.EXTENDED, self.make_all_options_case(sizes, "none", extended=True)
        for variant in self.operator.variants:
            yield BaseCase.UNREDUCED_VARIANT, self.make_all_options_case(sizes, "none", variant=variant)
            yield BaseCase.SUMMED_VARIANT, self.make_all_options_case(sizes, "sum", variant=variant)

    def vary_distributions(self, base_cases: Iterable[Case], clause: Clause) -> Iterator[Case]:
        """Yields each of `base_cases` once for each input and each of its non-default distributions for `clause`."""
        for base_case in base_cases:
            for argument in self.operator.get_inputs(base_case):
                for name in argument.distributions:
                    if name != argument.default_distribution and argument.get_distribution(name).clause == clause:
                        yield base_case.extend_fields(data={argument.name: name})

    def remove_excluded_options(self, case: Case, clause: Clause) -> Case:
        """Returns `case` without the options that are declared incompatible with `clause`."""
        names = [name for name in case.options if clause not in self.operator.options[name].excluded_clauses]
        return case.replace_fields(options={name: case.options[name] for name in names})

    def is_forward_only(self, case: Case, fitted: Case) -> bool:
        """Returns whether fitting `case` to the domain removed its last gradient."""
        get_differentiated = self.operator.get_inputs_requiring_grad
        return bool(get_differentiated(case)) and not get_differentiated(fitted)

    def make_unreduced_variants(self, case: Case) -> Iterator[Case]:
        """Yields `case` unreduced and with TILE_BOUNDARY data, if that is a different and supported call.

        A gradient exposes every wrong element. Without one, a mean over typical data hides a few.
        """
        operator = self.operator
        distributions = operator.select_distributions(Purpose.TILE_BOUNDARY)
        data = {name: distributions[name] for name in distributions if name not in operator.optional}
        variant = case.extend_fields(options=operator.get_reduction_options("none"), data=data | case.data)
        variant = operator.normalize_case(variant)
        if variant != case and not case.misuse and self.domain.contains_case(variant):
            yield variant

    def list_reduction_options(self) -> list[dict[str, OptionValue]]:
        """Returns the options that select each reduction, starting with the empty options of the default call."""
        reductions = ("mean", "sum", "none") if self.operator.reduction_option else ("mean",)
        return [self.operator.get_reduction_options(reduction) for reduction in reductions]

    def list_invalid_arguments(self, clause: Clause) -> list[str]:
        return [name for name, argument in self.operator.invalid_arguments.items() if argument.clause == clause]

    def get_directed_cases(self, clause: Clause) -> Iterator[Case]:
        for directed in self.operator.directed_cases:
            if directed.clause == clause and self.dtype in directed.dtypes:
                yield self.make_case(**directed.fields)

    def distribute_across_dtypes[T](self, items: Iterable[T], below: str = "ci") -> Iterator[T]:
        """Yields all `items` from the level `below` upwards. At lower levels, each item goes to one of `dtypes`."""
        includes_all = self.level in (below, "acceptance")
        dtype_index, dtype_count = self.dtypes.index(self.dtype), len(self.dtypes)
        for index, item in enumerate(items):
            if includes_all or (index + index // dtype_count) % dtype_count == dtype_index:
                yield item
