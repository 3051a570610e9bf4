"""The cross entropy of a linear layer's output."""

from array_api_compat import array_namespace

from .cross_entropy import CrossEntropy, Options
from .linear import compute_linear, compute_parameter_gradients
from .precision import EXACT, Array, Batch, BoundedValue, Precision, Upstream, make_exact_value


def linear_cross_entropy(
    input: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None = None,
    weight: Array | None = None,
    upstream: Upstream = None,
    precision: Precision = EXACT,
    batch: Batch | None = None,
    **options: Array,
) -> dict[str, BoundedValue]:
    xp = array_namespace(input)
    # A bias of -inf masks a class exactly, so it stays out of the product's error.
    finite_bias = None if linear_bias is None else xp.where(linear_bias == -xp.inf, 0.0, linear_bias)
    logits, error, _ = compute_linear(make_exact_value(input), linear_weight, finite_bias, precision)
    if linear_bias is not None:
        logits = xp.where(linear_bias == -xp.inf, -xp.inf, logits)
    evaluator = CrossEntropy(logits, target, weight, Options(**options), precision, batch, error)
    results = {"loss": evaluator.compute_loss()}
    if upstream:
        grad_logits = precision.round_to_operand(evaluator.compute_logits_gradient(dict(upstream)))
        results["grad_input"] = precision.propagate_matmul(grad_logits, linear_weight)
        # A kernel may sum the two terms over the rows separately in float32, as PyTorch's chunked path does.
        sum_error = precision.get_sum_rtol(evaluator.row_count) * evaluator.get_cancelled_magnitude(dict(upstream))
        grad_logits = BoundedValue(grad_logits.value, grad_logits.error + sum_error)
        results["grad_linear_weight"], grad_bias = compute_parameter_gradients(
            grad_logits, make_exact_value(input), precision, batch
        )
        if linear_bias is not None:
            results["grad_linear_bias"] = grad_bias
    return results
