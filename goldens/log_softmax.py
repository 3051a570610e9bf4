"""log_softmax, which is also the first step of cross entropy."""

from array_api_compat import array_namespace

from .precision import EXACT, Array, Batch, BoundedValue, Precision, UnspecifiedResultError, Upstream


class Softmax:
    """Evaluates the softmax along the last axis of `logits`, whose error is at most `logit_error`."""

    def __init__(self, logits: Array, precision: Precision, logit_error: Array | None = None) -> None:
        xp = self.xp = array_namespace(logits)
        self.precision, self.class_count = precision, logits.shape[-1]
        row_max = xp.max(logits, axis=-1, keepdims=True)
        log_shifted_sum = xp.log(self.sum_classes(xp.exp(logits - row_max)))
        log_probs = logits - row_max - log_shifted_sum
        p = self.probabilities = xp.exp(log_probs)
        # A masked class adds no error to any sum.
        negative_log_probs = self.negative_log_probs = xp.where(log_probs == -xp.inf, 0.0, -log_probs)

        # The term |row_max| allows for kernels that save row_max + log_shifted_sum as one number.
        entropy = self.sum_classes(p * negative_log_probs)
        row_error = precision.arithmetic * (entropy + abs(row_max)) + precision.get_sum_rtol(self.class_count)
        error = row_error + precision.arithmetic * negative_log_probs + precision.intermediate(negative_log_probs)
        if logit_error is not None:
            # In the worst case, one logit decreases by its error and all other logits increase by theirs.
            relative_error = xp.expm1(logit_error.clip(max=40.0))
            sum_error = self.sum_classes(p * relative_error)
            other_errors = (sum_error - p * relative_error).clip(min=0.0)
            error = error + xp.log1p((1 - p) * relative_error + (1 + relative_error) * other_errors)
            excess_error = xp.max(logit_error - 40.0, axis=-1, keepdims=True).clip(min=0.0)  # the part that was clipped
            error, row_error = error + 2 * excess_error, row_error + xp.log1p(sum_error) + excess_error
        self.log_probs = BoundedValue(log_probs, error)
        self.logsumexp = BoundedValue(row_max + log_shifted_sum, row_error)

    def sum_classes(self, terms: Array) -> Array:
        return self.xp.sum(terms, axis=-1, keepdims=True)

    def get_probability_error(self, log_error: Array) -> Array:
        """Bounds the probabilities' error. The first-order bound p * `log_error` fails if `log_error` is large."""
        return self.xp.exp((self.log_probs.value + log_error).clip(max=0.0)) * log_error.clip(max=1.0)

    def compute_gradient(self, upstream: Array, upstream_error: Array = None, *, dense: bool = True) -> BoundedValue:
        """Returns upstream - p * sum(upstream). Unless `dense`, a row has one nonzero term, so its sum is exact."""
        precision, p = self.precision, self.probabilities
        if bool((precision.arithmetic * abs(self.logsumexp.value) > 1).any()):
            raise UnspecifiedResultError("logsumexp is too large to recover the probabilities from it in float32")
        upstream_sum, magnitude = self.sum_classes(upstream), abs(upstream)
        magnitude_sum = self.sum_classes(magnitude)
        p_error = self.get_probability_error(self.log_probs.error)
        error = abs(upstream_sum) * p_error + precision.arithmetic * magnitude
        error = error + precision.underflow * (magnitude_sum + 1)
        error = error + p * (precision.get_sum_rtol(self.class_count if dense else 0) * magnitude_sum)
        if upstream_error is not None:
            # An upstream value's error also enters the sum, and the two occurrences cancel as p approaches 1.
            other_errors = (self.sum_classes(upstream_error) - upstream_error).clip(min=0.0)
            error = error + (1 - p + p_error) * upstream_error + (p + p_error) * other_errors
        return BoundedValue(upstream - p * upstream_sum, error)


def log_softmax(
    input: Array, dim: int = -1, *, upstream: Upstream = None, precision: Precision = EXACT, batch: Batch | None = None
) -> dict[str, BoundedValue]:
    xp = array_namespace(input)
    if input.ndim == 0:  # a row of one class
        upstream = upstream and {"output": upstream["output"][None]}
        row_results = log_softmax(input[None], dim, upstream=upstream, precision=precision)
        return {name: result.reshape_arrays(()) for name, result in row_results.items()}
    softmax = Softmax(xp.moveaxis(input, dim, -1), precision)
    results = {"output": softmax.log_probs}
    if upstream:
        results["grad_input"] = softmax.compute_gradient(xp.moveaxis(upstream["output"], dim, -1))
    return {name: move_class_axis(result, dim) for name, result in results.items()}


def move_class_axis(bounded_value: BoundedValue, dim: int) -> BoundedValue:
    xp = array_namespace(bounded_value.value)
    return BoundedValue(xp.moveaxis(bounded_value.value, -1, dim), xp.moveaxis(bounded_value.error, -1, dim))
