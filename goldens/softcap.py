"""The soft cap on logits: cap * tanh(logits / cap)."""

from array_api_compat import array_namespace

from .precision import Array, BoundedValue, Precision


class Softcap:
    def __init__(self, logits: Array, cap: float, precision: Precision, logit_error: Array | None = None) -> None:
        xp, self.precision = array_namespace(logits), precision
        tanh = xp.tanh(logits / cap)
        slope = 1 - tanh**2
        # An unfused program rounds the quotient, its tanh and the product. A tanh that is computed from exp has an
        # absolute error of float32's spacing at 1, however small its value is.
        tanh_error = 3 * precision.intermediate(tanh) + precision.arithmetic * (1 + abs(tanh))
        if logit_error is not None:
            max_slope = (slope * xp.exp((2 * logit_error / cap).clip(max=40.0))).clip(max=1.0)
            tanh_error = tanh_error + max_slope * logit_error / cap
        self.capped = BoundedValue(cap * tanh, cap * tanh_error)
        self.slope = BoundedValue(slope, (2 * abs(tanh) + tanh_error) * tanh_error + precision.arithmetic)

    def compute_gradient(self, upstream: BoundedValue) -> BoundedValue:
        value, rounding = upstream.value * self.slope.value, self.precision.intermediate
        error = upstream.error + rounding(upstream.value)
        error = error * self.slope.value + (abs(upstream.value) + error) * self.slope.error + rounding(value)
        return BoundedValue(value, error)
