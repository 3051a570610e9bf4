"""Compares an implementation's results with a reference."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace, is_torch_array

from ..arrays import to_float64
from ..goldens.precision import Array, Precision
from ..schema.case_result import Measurement
from ..schema.tolerances import Tolerances
from .bounds import MaxErrorCheck, RmsErrorCheck, RoundingBiasCheck
from .expected import Reference

ErrorCheck = MaxErrorCheck | RmsErrorCheck | RoundingBiasCheck
ResultSet = Mapping[str, Array | None]  # None counts as zeros, as a missing gradient does in autograd
ChecksByResult = dict[tuple[str, bool], list[ErrorCheck]]  # by the result's name and `is_cross_check`


@dataclass(frozen=True)
class Comparator:
    tolerances: Tolerances
    profile: str

    def compare_results(
        self, reference: Reference, dtype: str, results: ResultSet, *, bias: bool = False
    ) -> list[Measurement]:
        """Returns a measurement for each result and check. `bias` adds the check of the rounding direction."""
        return self.compare_all(reference, dtype, [results], bias=bias)[0]

    def compare_all(
        self, reference: Reference, dtype: str, result_sets: Sequence[ResultSet], *, bias: bool = False
    ) -> list[list[Measurement]]:
        """Compares the results of several implementations with one evaluation of `reference`."""
        tolerances, rounding = self.tolerances, self.tolerances.get_result_rounding(self.profile, dtype)
        precision = tolerances.get_precision(self.profile, dtype)
        worst_cases = _run_checks(reference, precision, result_sets, lambda name: [MaxErrorCheck(name, rounding)])

        # Statistics add nothing where an element is already out of bounds, and need many 16-bit elements.
        large_results = [
            {} if _has_failure(measurements) else _select_large_results(results, tolerances.typical.least_elements)
            for results, measurements in zip(result_sets, worst_cases, strict=True)
        ]
        if dtype == "float32" or not reference.has_independent_errors or not any(large_results):
            return worst_cases

        def create_statistical_checks(name: str) -> list[ErrorCheck]:
            bias_checks = [RoundingBiasCheck(name, rounding, tolerances.bias)] if bias else []
            return [RmsErrorCheck(name, rounding, tolerances.typical), *bias_checks]

        precision = tolerances.get_precision(self.profile, dtype, typical=True)
        statistics = _run_checks(reference, precision, large_results, create_statistical_checks)
        return [first + second for first, second in zip(worst_cases, statistics, strict=True)]


def _has_failure(measurements: list[Measurement]) -> bool:
    return any(measurement.failed for measurement in measurements)


def _select_large_results(results: ResultSet, min_element_count: int) -> ResultSet:
    present = {name: array for name, array in results.items() if array is not None}
    return {name: array for name, array in present.items() if math.prod(array.shape) >= min_element_count}


def _run_checks(
    reference: Reference,
    precision: Precision,
    result_sets: Sequence[ResultSet],
    create_checks: Callable[[str], list[ErrorCheck]],
) -> list[list[Measurement]]:
    all_checks = [{(name, False): create_checks(name) for name in results} for results in result_sets]
    with np.errstate(all="ignore"):
        for name, expected, rows, is_cross_check in reference.iterate_blocks(precision):
            device = expected.value.device if is_torch_array(expected.value) else None
            for results, checks in zip(result_sets, all_checks, strict=True):
                if name not in results:
                    continue
                if (result := results[name]) is None:
                    actual = array_namespace(expected.value).zeros_like(expected.value)
                else:
                    actual = to_float64(result, rows, device)
                for check in checks.setdefault((name, is_cross_check), create_checks(name)):
                    check.add_block(actual, expected, rows)
    return [_collect_measurements(checks) for checks in all_checks]


def _collect_measurements(checks: ChecksByResult) -> list[Measurement]:
    """Leaves out the cross-checks after a failure, which they would only repeat."""
    measurements: dict[bool, list[Measurement]] = {False: [], True: []}
    for (_, is_cross_check), result_checks in checks.items():
        for check in result_checks:
            measurements[is_cross_check] += check.get_measurements()
    return measurements[False] if _has_failure(measurements[False]) else measurements[False] + measurements[True]
