"""silu(gate) * up, where silu(a) = a sigmoid(a)."""

from array_api_compat import array_namespace

from .precision import EXACT, Array, Batch, BoundedValue, Precision, Upstream, make_exact_value


def _multiply_values(left: BoundedValue, right: BoundedValue, precision: Precision) -> BoundedValue:
    value = left.value * right.value
    error = left.error * (abs(right.value) + right.error) + abs(left.value) * right.error
    return BoundedValue(value, error + precision.arithmetic * abs(value) + precision.underflow)


class Gate:
    """Evaluates silu(`gate`) * `up` and its gradients."""

    def __init__(self, gate: BoundedValue, up: BoundedValue, precision: Precision) -> None:
        xp, self.up, self.precision = array_namespace(gate.value), up, precision
        a, abs_a = gate.value, abs(gate.value)
        exponential = xp.exp(-abs_a)
        s = xp.where(a >= 0, 1.0, exponential) / (1 + exponential)  # sigmoid(a)
        complement = xp.where(a >= 0, exponential, 1.0) / (1 + exponential)  # 1 - s, without cancellation
        silu, slope, curvature = a * s, s * (1 + a * complement), s * complement * (2 + a * (complement - s))

        # exp turns the rounding of its argument into a relative error, and 1 - sigmoid cancels for a large gate.
        sigmoid_rtol, underflow = precision.arithmetic * (2 + abs_a * complement), precision.underflow * (1 + abs_a)
        silu_error = sigmoid_rtol * abs(silu) + underflow + precision.intermediate(silu)
        slope_error = s * (sigmoid_rtol * (1 + abs_a * complement) + precision.arithmetic * abs_a * s) + underflow
        # Taylor's theorem propagates the gate's error, since silu's second and third derivatives are at most 1/2.
        self.silu = BoundedValue(silu, silu_error + (abs(slope) + gate.error / 4) * gate.error)
        self.slope = BoundedValue(slope, slope_error + (abs(curvature) + gate.error / 4) * gate.error)

    def compute_output(self) -> BoundedValue:
        return _multiply_values(self.silu, self.up, self.precision)

    def compute_gradients(self, upstream: BoundedValue) -> tuple[BoundedValue, BoundedValue]:
        value, error, _ = _multiply_values(upstream, self.up, self.precision)
        grad_silu = BoundedValue(value, error + self.precision.intermediate(value))
        return _multiply_values(grad_silu, self.slope, self.precision), _multiply_values(
            upstream, self.silu, self.precision
        )


def silu_mul(
    gate: Array, up: Array, *, upstream: Upstream = None, precision: Precision = EXACT, batch: Batch | None = None
) -> dict[str, BoundedValue]:
    evaluator = Gate(make_exact_value(gate), make_exact_value(up), precision)
    results = {"output": evaluator.compute_output()}
    if upstream:
        results["grad_gate"], results["grad_up"] = evaluator.compute_gradients(make_exact_value(upstream["output"]))
    return results
