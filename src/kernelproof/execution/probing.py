"""Finds the calls that an implementation declines with NotImplementedError, before any case is generated."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from ..errors import escape_unprintable
from ..generation.domain import Domain
from ..schema.case import Case
from ..schema.case_result import CaseResult
from ..schema.layouts import SMALL_OFFSET_LAYOUTS
from ..schema.report import FATAL_OUTCOMES
from ..schema.restriction import Restriction
from ..schema.scenario import VALID_CALL_SCENARIO
from ..settings import Settings
from .executor import ExecutionRequest, Executor, ExecutorInfo

ALIGNED_SIZES = (128, 1024)  # multiples of the usual alignments
COST_LIMIT = 200  # a probe that the interpreter does not finish was not declined
Change = Callable[[Case], Case]


class ProbeAborted(Exception):
    """A probe crashed or timed out. The checks will report that, and further probes would only repeat it."""


def probe_restrictions(executor: Executor, settings: Settings, *, skip_launches: bool) -> ExecutorInfo:
    """Returns the executor's info, with a restriction added for each feature that is always declined.

    `skip_launches` avoids compiling kernels, but may leave the implementation's caches uninitialized.
    """

    def execute_probe(case: Case) -> CaseResult:
        request = ExecutionRequest(VALID_CALL_SCENARIO, case, cost_limit=COST_LIMIT, skip_launches=skip_launches)
        return executor.execute(request)

    info, restrictions = executor.info, {}
    for name in (name for name in settings.operators if name in info.operators):
        prober = Prober(Domain(settings.registry[name], info.restrictions[name]), execute_probe)
        with suppress(ProbeAborted):
            prober.probe_features(settings.dtypes)
        restrictions[name] = prober.domain.restrictions
    return info._replace(restrictions=restrictions)


class Prober:
    """Changes one feature at a time in base cases that the implementation accepts.

    A feature is excluded only if every base case is declined with it. What is declined only in some combinations stays
    in the cases, and is counted as unsupported when it runs.
    """

    def __init__(self, domain: Domain, execute: Callable[[Case], CaseResult]) -> None:
        self.domain, self.operator, self.execute = domain, domain.operator, execute
        self.base_cases: list[Case] = []
        self._reasons: dict[str, str | None] = {}

    def probe_features(self, dtypes: Sequence[str]) -> None:
        base = next(filter(self._is_accepted, self._generate_base_candidates(dtypes)), None)
        if base is None:
            return
        self.base_cases = [base]
        self._probe_dtypes(base, dtypes)
        self._probe_sizes(base)
        self._probe_options()
        for axes in self.operator.ranks:
            sizes = {axis: base.sizes.get(axis, 2) for axis in axes}
            self._probe_change(lambda case: case.replace_fields(sizes=sizes), "rank", ",".join(axes))  # noqa: B023 (called at once)
        self._probe_gradients()
        self._probe_layouts()

    def _get_reason(self, case: Case) -> str | None:
        """Returns the message with which `case` is declined, or None if it is not."""
        if repr(case) not in self._reasons:
            result = self.execute(case)
            if any(measurement.symptom in FATAL_OUTCOMES for measurement in result.failures):
                raise ProbeAborted
            self._reasons[repr(case)] = escape_unprintable(result.note) if result.status == "unsupported" else None
        return self._reasons[repr(case)]

    def _is_accepted(self, case: Case) -> bool:
        return self.domain.contains_case(case) and self._get_reason(case) is None

    def _add_restriction(self, kind: Any, name: str, value: Any, reason: str) -> None:
        restriction = Restriction(kind=kind, name=name, value=value, reason=reason)
        remaining = (known for known in self.domain.restrictions if not restriction.implies_restriction(known))
        self.domain = Domain(self.operator, (*remaining, restriction))

    def _find_reason(self, change: Change) -> str | None:
        """Returns the reason if every base case is declined after `change`."""
        reason = None
        for base in self.base_cases:
            case = self.operator.normalize_case(change(base))
            if not self.domain.contains_case(case) or (reason := self._get_reason(case)) is None:
                return None
        return reason

    def _probe_change(self, change: Change, kind: str, name: str, value: Any = None) -> str | None:
        if reason := self._find_reason(change):
            self._add_restriction(kind, name, value, reason)
        return reason

    def _freeze_all(self, case: Case) -> Case:
        return self.operator.normalize_case(
            case.replace_fields(frozen=tuple(argument.name for argument in self.operator.arguments))
        )

    def _generate_base_candidates(self, dtypes: Sequence[str]) -> Iterator[Case]:
        operator = self.operator
        names = tuple(dict.fromkeys(argument.name for argument in operator.arguments if argument.differentiable))
        all_sizes = [{axis: operator.sizes.small.get(axis, 2) for axis in axes} for axes in operator.ranks if axes]
        all_sizes[1:1] = [dict.fromkeys(operator.ranks[0], size) for size in (ALIGNED_SIZES[0], 2, ALIGNED_SIZES[1])]
        reductions: list[Any] = [
            {},
            *filter(None, map(operator.get_reduction_options, ("none", "sum"))),
        ]
        for frozen, sizes, options, dtype in product(((), names[1:], names), all_sizes, reductions, dtypes):
            case = Case(operator=operator.name, dtype=dtype, sizes=sizes, options=options, frozen=frozen, poison=False)
            if fitted := self.domain.fit_case(operator.normalize_case(case)):
                yield fitted

    def _probe_dtypes(self, base: Case, dtypes: Sequence[str]) -> None:
        self.base_cases = [base, self._freeze_all(base)]
        for dtype in dtypes:
            self._probe_change(lambda case: case.replace_fields(dtype=dtype), "dtype", dtype)  # noqa: B023 (called at once)
        # Each base case differs from the first in one way, so that a feature which needs that difference is kept.
        variants = [*(base.replace_fields(dtype=dtype) for dtype in dtypes), self._freeze_all(base)]
        variants.append(base.extend_fields(options=self.operator.get_reduction_options("none")))
        variants.append(self._add_all_tensors(base))
        self.base_cases = [base, *(case for case in variants if case != base and self._is_accepted(case))]

    def _probe_sizes(self, base: Case) -> None:
        for axis in base.sizes:
            self._probe_alignment(base, axis)
        for axis in base.sizes:
            self._probe_max_size(base, axis)
        if (batch_axis := self.operator.batch_axis) and batch_axis in base.sizes:
            self._probe_change(lambda case: case.extend_fields(sizes={batch_axis: 0}), "feature", "empty")

    def _probe_alignment(self, base: Case, axis: str) -> None:
        def find_reason(size: int) -> str | None:
            return self._find_reason(lambda case: case.extend_fields(sizes={axis: size}))

        size = base.sizes[axis]
        half = size // 2
        if size in ALIGNED_SIZES and (reason := find_reason(half + 1)):
            # Sizes from half + 2 to 3 * half, each divisible by twice as much as the one before.
            multiples = {2**power: half + 2**power for power in range(1, half.bit_length() - 1)} | {half: 3 * half}
            if multiple := next((multiple for multiple, other in multiples.items() if not find_reason(other)), None):
                self._add_restriction("size_multiple", axis, multiple, reason)
            elif not find_reason(half):
                self._add_restriction("power_of_two", axis, None, reason)
            elif not find_reason(3 * size):
                self._add_restriction("size_multiple", axis, size, reason)

    def _probe_max_size(self, base: Case, axis: str) -> None:
        def find_reason(size: int) -> str | None:
            """The other axes are as short as possible, so that a limit on the elements excludes too little."""
            case = self.domain.fit_case(base.replace_fields(sizes=dict.fromkeys(base.sizes, 1) | {axis: size}))
            return None if case is None else self._find_reason(lambda other: other.replace_fields(sizes=case.sizes))

        max_size = self.operator.axes[axis].max_size
        if not find_reason(max_size):
            return
        # Large sizes may be accepted only if they are aligned, so the search starts at the largest aligned one.
        aligned_sizes = sorted(factor << power for factor in (1, 3) for power in range(max_size.bit_length()))
        candidates = [base.sizes[axis], *(size for size in aligned_sizes if base.sizes[axis] < size < max_size)]
        if start := next((size for size in reversed(candidates) if not find_reason(size)), None):
            sizes = range(start, max_size + 1)
            first_declined = sizes[bisect_left(sizes, True, key=lambda size: find_reason(size) is not None)]
            self._add_restriction("max_size", axis, first_declined - 1, str(find_reason(first_declined)))

    def _probe_values(self, feature: str, changes: dict[Any, Change]) -> None:
        """Adds a restriction for each value that is declined, or one for the whole feature if all are."""
        reasons = [self._probe_change(change, "feature", feature, value) for value, change in changes.items()]
        if reasons and all(reasons):
            self._add_restriction("feature", feature, None, str(reasons[0]))

    def _probe_options(self) -> None:
        def extend_case(**fields: Any) -> Change:
            return lambda case: case.extend_fields(**fields)

        for name, option in self.operator.options.items():
            self._probe_values(
                f"options.{name}", {value: extend_case(options={name: value}) for value in option.choices}
            )
            if option.default is not None:
                feature = f"options.{name}"
                self._probe_change(lambda case: case.remove_feature(feature), "feature", feature, option.default)  # noqa: B023
        for name in self.operator.optional:
            self._probe_change(self._make_tensor_addition(name), "feature", f"given.{name}")
        self._probe_values("autocast", {mode: extend_case(autocast=mode) for mode in self.operator.autocasts})

    def _make_tensor_addition(self, name: str) -> Change:
        """The optional tensor `name` needs no gradient, which is probed separately."""

        def add_tensor(case: Case) -> Case:
            known = {argument.name for argument in self.operator.get_inputs_requiring_grad(case)}
            case = case.extend_fields(given=(name,))
            return case.extend_fields(
                frozen=tuple(a.name for a in self.operator.get_inputs_requiring_grad(case) if a.name not in known)
            )

        return add_tensor

    def _add_all_tensors(self, case: Case) -> Case:
        """Adds the supported optional tensors. They need gradients only if another input does."""
        names = tuple(argument.name for argument in self.operator.arguments if argument.optional)
        added = (
            case.extend_fields(given=names)
            if self.operator.get_inputs_requiring_grad(case)
            else self._freeze_all(case.extend_fields(given=names))
        )
        return self.domain.fit_case(added) or case

    def _probe_gradients(self) -> None:
        def require_gradient(name: str) -> Change:
            return lambda case: self._freeze_all(self._add_all_tensors(case)).remove_feature(f"frozen.{name}")

        full = self._add_all_tensors(self.base_cases[0])
        if self._is_accepted(full.replace_fields(frozen=())):
            return
        names = [argument.name for argument in self.operator.get_inputs(full) if argument.differentiable]
        required = {argument.name for argument in self.operator.get_inputs_requiring_grad(self.base_cases[0])}
        reasons = [
            name not in required and self._probe_change(require_gradient(name), "backward", name) for name in names
        ]
        if reasons and all(reasons):
            self._add_restriction("backward", "", None, str(reasons[0]))

    def _probe_layouts(self) -> None:
        def apply_layout(layout: str, *names: str) -> Change:
            return lambda case: self._add_all_tensors(case).replace_fields(layouts=dict.fromkeys(names, layout))

        names = [argument.name for argument in self.operator.get_inputs(self._add_all_tensors(self.base_cases[0]))]
        # Most implementations accept a layout for every input, which one call shows.
        layouts = [name for name, layout in SMALL_OFFSET_LAYOUTS.items() if layout.min_ndim <= 2 and not layout.partner]
        declined_layouts = [layout for layout in layouts if self._find_reason(apply_layout(layout, *names))]
        for name in names if declined_layouts else ():
            reasons = {layout: self._find_reason(apply_layout(layout, name)) for layout in declined_layouts}
            contiguous = Domain(self.operator, (Restriction(kind="contiguous", name=name, reason=""),))
            cases = {
                layout: self.operator.normalize_case(apply_layout(layout, name)(self.base_cases[0]))
                for layout in layouts
            }
            strided = [layout for layout in layouts if not contiguous.contains_case(cases[layout])]
            if strided and all(map(reasons.get, strided)):
                self._add_restriction("contiguous", name, None, str(reasons[strided[0]]))
                reasons = {layout: reason for layout, reason in reasons.items() if layout not in strided}
            for layout, reason in reasons.items():
                if reason:
                    self._add_restriction("feature", f"layouts.{name}", layout, reason)
