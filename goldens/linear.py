"""The linear layer that linear_cross_entropy and swiglu contain."""

from array_api_compat import array_namespace

from .precision import Array, Batch, BoundedValue, Precision


def compute_linear(input: BoundedValue, weight: Array, bias: Array | None, precision: Precision) -> BoundedValue:
    result = precision.propagate_matmul(input, weight.T)
    if bias is None:
        return result
    # The bias is one more term of the sum, or is added to the rounded product.
    error = result.error + precision.get_sum_rtol(weight.shape[1]) * abs(bias)
    return precision.round_to_operand(BoundedValue(result.value + bias, error))


def compute_parameter_gradients(
    upstream: BoundedValue, input: BoundedValue, precision: Precision, batch: Batch | None
) -> tuple[BoundedValue, BoundedValue]:
    """Returns the gradients of the weight and the bias. With `batch`, they are partial sums over a block of rows."""
    xp, row_step = array_namespace(input.value), batch.row_step if batch else 1
    row_count = max(len(input.value), batch.row_count if batch else 0)
    transposed = BoundedValue(upstream.value.T[::row_step], upstream.error.T[::row_step])
    weight = precision.propagate_matmul(transposed, input.value, row_count)
    if bool((input.error != 0).any()):
        input_term = precision.propagate_matmul(
            BoundedValue(xp.zeros_like(input.value.T), input.error.T), transposed.value.T, row_count
        )
        weight = BoundedValue(weight.value, weight.error + input_term.error.T)
    return weight, precision.propagate_matmul(transposed, xp.ones_like(xp.sum(input.value, axis=1)), row_count)
