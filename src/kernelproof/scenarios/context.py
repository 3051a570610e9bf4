"""The context of a scenario: the implementation, the tensors of a case, and the comparison of results."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from ..comparison.comparator import Comparator
from ..comparison.expected import FixedReference
from ..generation.domain import Domain
from ..goldens.precision import BoundedValue
from ..operators.spec import Operator
from ..reference.discrete import compare_discrete_results
from ..reference.golden import GoldenReference
from ..schema.case import Case
from ..schema.case_result import CaseResult, Measurement, make_failure
from ..schema.clause import Clause
from ..tensors.case_tensors import CaseTensors, InputValues
from .calls import Function, Results, synchronize_device

MISSING_GRADIENT_HINT = (
    "If the kernel has no such gradient, say so with kernelproof.declare_capabilities(backward=...)."
)


def create_reference(values: InputValues, upstreams: Mapping[str, str], *, cross_check: bool = True) -> GoldenReference:
    return GoldenReference(values.operator, values.case, values, upstreams, values.device, cross_check=cross_check)


@dataclass(frozen=True)
class ScenarioContext:
    function: Function
    device: torch.device
    comparator: Comparator
    domain: Domain
    result: CaseResult  # receives the facts that are not measurements, such as `meets_strict`

    @property
    def operator(self) -> Operator:
        return self.domain.operator

    def make_tensors(self, case: Case) -> CaseTensors:
        return CaseTensors(self.operator, case, self.device, mutated_tensors=self.domain.mutated_tensors)

    def fit_cases(self, cases: Iterable[Case]) -> list[Case]:
        """Returns the nearest supported case for each further call that a scenario derives from its own case."""
        return list(filter(None, map(self.domain.fit_case, map(self.operator.normalize_case, cases))))

    def compare_with(self, case: Case, expected: Mapping[str, BoundedValue], results: Results) -> list[Measurement]:
        """Compares `results` with values that a scenario derived from the reference."""
        synchronize_device(self.device)
        return self.comparator.compare_results(FixedReference(expected), case.dtype, results)

    def compare_with_reference(
        self, case_tensors: CaseTensors, results: Results, values: InputValues | None = None, *, bias: bool = False
    ) -> list[Measurement]:
        """Compares `results` with the reference. `values` are their inputs, if `case_tensors` was refilled since."""
        synchronize_device(case_tensors.device)
        has_gradients, dtype = any(name.startswith("grad_") for name in results), case_tensors.case.dtype
        upstreams = case_tensors.used_upstreams if has_gradients else {}
        reference = create_reference(case_tensors.values if values is None else values, upstreams)
        discrete_names = [output.name for output in self.operator.outputs if not output.is_floating_point]
        discrete_results = {name: results[name] for name in discrete_names if name in results}
        results = {name: tensor for name, tensor in results.items() if name not in discrete_names}
        measurements = self.comparator.compare_results(reference, dtype, results, bias=bias)
        self.result.sampled |= reference.is_sampled
        # The two profiles are equal in float32.
        if self.result.meets_strict and self.comparator.profile != "strict" and dtype != "float32":
            strict_measurements = replace(self.comparator, profile="strict").compare_results(
                reference, dtype, results, bias=bias
            )
            self.result.meets_strict = not any(measurement.failed for measurement in strict_measurements)
        failed_names = [measurement.tensor for measurement in measurements if measurement.failed]
        if discrete_results:
            precision = self.comparator.tolerances.get_precision(self.comparator.profile, dtype)
            measurements += compare_discrete_results(reference, precision, discrete_results)
        if missing_names := [name for name in failed_names if results[name] is None]:
            return [
                make_failure("malformed", f"{name} is missing\n{MISSING_GRADIENT_HINT}", name, Clause.RESULT_METADATA)
                for name in missing_names
            ]
        return [*measurements, Measurement("malformed", False, clause=Clause.RESULT_METADATA)]
