"""The SwiGLU MLP: linear(silu(linear(x, w1, b1)) * linear(x, w2, b2), w3, b3)."""

import math

from .linear import compute_linear, compute_parameter_gradients
from .precision import EXACT, Array, Batch, BoundedValue, Precision, Upstream, get_total_count, make_exact_value
from .silu_mul import Gate


def swiglu(
    x: Array,
    w1: Array,
    b1: Array | None,
    w2: Array,
    b2: Array | None,
    w3: Array,
    b3: Array | None,
    *,
    upstream: Upstream = None,
    precision: Precision = EXACT,
    batch: Batch | None = None,
) -> dict[str, BoundedValue]:
    leading_shape, row_count = x.shape[:-1], math.prod(x.shape[:-1])
    input = make_exact_value(x.reshape(row_count, x.shape[-1]))
    gate = Gate(compute_linear(input, w1, b1, precision), compute_linear(input, w2, b2, precision), precision)
    hidden = precision.round_to_operand(gate.compute_output())
    results = {"output": compute_linear(hidden, w3, b3, precision).reshape_arrays((*leading_shape, len(w3)))}
    if not upstream:
        return results

    grad_output = make_exact_value(upstream["output"].reshape(row_count, len(w3)))
    grad_hidden = precision.propagate_matmul(grad_output, w3)
    grad_gate, grad_up = map(precision.round_to_operand, gate.compute_gradients(grad_hidden))
    grad_x = precision.add(precision.propagate_matmul(grad_gate, w1), precision.propagate_matmul(grad_up, w2))
    results["grad_x"] = grad_x.reshape_arrays(x.shape)
    if batch and row_count:  # a parameter's gradient is a sum over every leading dimension, not only the first
        batch = batch._replace(row_count=get_total_count(row_count, x, batch))
    layers = {1: (grad_gate, input, b1), 2: (grad_up, input, b2), 3: (grad_output, hidden, b3)}
    for index, (gradient, layer_input, bias) in layers.items():
        grad_weight, grad_bias = compute_parameter_gradients(gradient, layer_input, precision, batch)
        results |= {f"grad_w{index}": grad_weight} | ({} if bias is None else {f"grad_b{index}": grad_bias})
    return results
