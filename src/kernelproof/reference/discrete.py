"""Compares integer and boolean outputs, to which no rounding tolerance applies."""

from collections.abc import Mapping

from array_api_compat import is_torch_array
from torch import Tensor

from ..arrays import to_float64
from ..comparison.expected import Reference
from ..goldens.precision import Precision
from ..schema.case_result import Measurement


def compare_discrete_results(
    reference: Reference, precision: Precision, results: Mapping[str, Tensor]
) -> list[Measurement]:
    """Returns a measurement for each result. Only the error that the golden states, as for a tie, is accepted."""
    mismatch_counts = dict.fromkeys(results, 0)
    for name, expected, rows, _ in reference.iterate_blocks(precision):
        if name in results:
            device = expected.value.device if is_torch_array(expected.value) else None
            actual = to_float64(results[name].cpu().double(), rows, device)
            mismatch_counts[name] += int((abs(-actual + expected.value) > expected.error).sum())
    return [
        Measurement("wrong", count > 0, name, f"{name} differs from the reference in {count} elements")
        for name, count in mismatch_counts.items()
    ]
