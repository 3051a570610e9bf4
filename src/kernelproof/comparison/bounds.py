"""Compares one tensor with its expected values and bounds, block by block, in numpy or on a device."""

import math
from collections.abc import Sequence

import numpy as np
from array_api_compat import array_namespace

from ..goldens.precision import Array, BoundedValue, Rounding
from ..schema.case_result import Measurement
from ..schema.clause import Clause
from ..schema.tolerances import FLOAT16_TINY, Bias, Typical


def compute_error_ratios(actual: Array, expected: BoundedValue, rounding: Rounding) -> tuple[Array, Array]:
    """Returns each element's ratio of error to bound, and the bound. An unexpected NaN gives an infinite ratio."""
    xp, value = array_namespace(actual), expected.value
    bound = expected.error + rounding(abs(value) + expected.error)
    ratio = abs(actual - value) / bound
    if bool((ratio < math.inf).all()):
        return ratio, bound
    matches = (actual == value) | (xp.isnan(actual) & xp.isnan(value))
    matches |= xp.isinf(actual) & (xp.sign(actual) * value + bound > rounding.max_value)  # an allowed overflow
    if expected.allow_zero:
        matches |= actual == 0
    return xp.where(matches, 0.0, xp.where(xp.isnan(ratio), math.inf, ratio)), bound


class MaxErrorCheck:
    """Checks that every element is within its worst-case bound."""

    def __init__(self, tensor_name: str, rounding: Rounding) -> None:
        self.tensor_name, self.rounding = tensor_name, rounding
        self.max_ratio, self.failure_count, self.element_count = 0.0, 0, 0
        self.description, self.is_finite = "", True

    def add_block(self, actual: Array, expected: BoundedValue, rows: Sequence[int] | None) -> None:
        ratio, bound = compute_error_ratios(actual, expected, self.rounding)
        self.element_count += math.prod(actual.shape)
        max_ratio = float(ratio.max()) if math.prod(actual.shape) else 0.0
        if max_ratio > 1:
            self.failure_count += int((ratio > 1).sum())
        if max_ratio > max(self.max_ratio, 1):
            index = tuple(map(int, np.unravel_index(int(ratio.argmax()), tuple(actual.shape))))
            full_index = [rows[index[0]], *index[1:]] if rows else list(index)
            self.is_finite = math.isfinite(float(actual[index]))
            self.description = (
                f"{self.tensor_name}{full_index or ''}: got {float(actual[index]):.9g}, "
                f"expected {float(expected.value[index]):.9g}, allowed ±{float(bound[index]):.3g}"
            )
        self.max_ratio = max(self.max_ratio, max_ratio)

    def get_measurements(self) -> list[Measurement]:
        failed, ratio = self.failure_count > 0, self.max_ratio if math.isfinite(self.max_ratio) else None
        summary = f"{self.failure_count} of {self.element_count} elements are out of bounds"
        message = f"{self.description}; {summary}" if failed else ""
        return [Measurement("wrong" if self.is_finite else "not_finite", failed, self.tensor_name, message, ratio)]


class RmsErrorCheck:
    """Checks the root mean square and the maximum of the errors against the bound for independent roundings."""

    def __init__(self, tensor_name: str, rounding: Rounding, limits: Typical) -> None:
        self.tensor_name, self.rounding, self.limits = tensor_name, rounding, limits
        self.sum_of_squares, self.max_ratio, self.element_count = 0.0, 0.0, 0

    def add_block(self, actual: Array, expected: BoundedValue, rows: Sequence[int] | None) -> None:
        if math.prod(actual.shape):
            ratio = compute_error_ratios(actual, expected, self.rounding)[0].clip(max=1e15)
            self.sum_of_squares += float((ratio**2).sum())
            self.max_ratio = max(self.max_ratio, float(ratio.max()))
            self.element_count += int((expected.value != 0).sum())  # ignored rows must not lower the mean

    def get_measurements(self) -> list[Measurement]:
        if self.element_count < max(self.limits.least_elements, 1):
            return []
        rms = math.sqrt(self.sum_of_squares / self.element_count)
        ratio = max(rms / self.limits.rms, self.max_ratio / self.limits.peak)
        message = (
            f"{self.tensor_name}: over {self.element_count} elements, the error is {rms:.3g} times the typical bound "
            f"in root mean square (allowed {self.limits.rms:g}) "
            f"and {self.max_ratio:.3g} times at worst (allowed {self.limits.peak:g})"
        )
        return [Measurement("noisy", ratio > 1, self.tensor_name, message, ratio, Clause.TYPICAL_ERROR)]


class RoundingBiasCheck:
    """Checks that the mean error is near zero, both in the direction of +inf and in the direction away from zero."""

    def __init__(self, tensor_name: str, rounding: Rounding, limits: Bias) -> None:
        self.tensor_name, self.rounding, self.limits = tensor_name, rounding, limits
        self.magnitude_error_sum, self.error_sum, self.element_count = 0.0, 0.0, 0

    def add_block(self, actual: Array, expected: BoundedValue, rows: Sequence[int] | None) -> None:
        value = expected.value
        unit = self.rounding.rtol * abs(value)
        eligible_mask = (abs(value) >= FLOAT16_TINY) & (expected.error + unit < self.limits.widest_bound * unit)
        errors = ((actual - value) / unit)[eligible_mask]
        self.error_sum += float(errors.sum())
        self.magnitude_error_sum += float((errors * array_namespace(actual).sign(value[eligible_mask])).sum())
        self.element_count += len(errors)

    def get_measurements(self) -> list[Measurement]:
        if self.element_count < max(self.limits.least_elements, 1):
            return []
        magnitude_bias, signed_bias = self.magnitude_error_sum / self.element_count, self.error_sum / self.element_count
        ratio = max(abs(magnitude_bias), abs(signed_bias)) / self.limits.limit
        message = (
            f"{self.tensor_name}: over {self.element_count} elements, the mean error is {magnitude_bias:+.2f} u "
            f"away from zero and {signed_bias:+.2f} u upwards, allowed ±{self.limits.limit:g} u"
        )
        return [Measurement("biased", not ratio <= 1, self.tensor_name, message, ratio, Clause.ROUNDING)]
