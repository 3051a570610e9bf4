"""Source fragments that several mutants match. Each occurs exactly once in its correct implementation."""

# blocked.py
CONSTANTS = "TILE_WIDTH = 512\n"
LOG_SOFTMAX_INPUT = "    input_nd = torch.atleast_1d(input)\n"
LOG_SOFTMAX_OUTPUT = "        output = allocate_like(input)\n"
TILE_LOAD = "    return matrix[rows, columns].float()"
CROSS_ENTROPY_LOGITS = "    logits = flatten_rows(input, dim)\n"
CROSS_ENTROPY_CALL = "    outputs = CrossEntropy.apply("
CROSS_ENTROPY_UNPACK = "        input, target, weight, *statistics = ctx.saved_tensors\n"
SOFTCAP = "self.softcap * torch.tanh(uncapped / self.softcap)"
SMOOTHING = "label_probs = label_probs * (1 - self.smoothing) + self.smoothing / self.class_count"
VALID_ROWS = "is_valid = target != ignore_index"
MASKED_LOSSES = "    losses = torch.where(is_valid, losses, 0)\n"
LINEAR_CLASS_COUNT = "    class_count = linear_weight.shape[0]\n"
LINEAR_CALL = "    losses, lse = LinearCrossEntropy.apply("
LINEAR_SAVE_OPTIONS = "        ctx.dtype, ctx.options = dtype, options\n"
LINEAR_GRADIENTS = "        return grad_input, grad_matrix, grad_bias, grad_target,"
LINEAR_RESULT = "    return reduce_rows(losses, lse, target, weight, class_count, ignore_index, reduction, z_loss)"
SILU_MUL_SAVE = "        ctx.save_for_backward(gate, up)\n"
SILU_MUL_CALL = "    return SiluMul.apply(gate, up)"
SILU_MUL_UP_GRADIENT = "grad_up[block] = silu(gates) * grad_output"
SWIGLU_CALL = "    y = SwiGLU.apply("
SWIGLU_GRADIENTS = "        return grad_x, grad_w1,"
POINTWISE_DIFFERENCE = "    return input[block].float() - target[block].float()"
POINTWISE_ACCUMULATION = "result = result + values.sum()"
POINTWISE_SAVE = "        ctx.save_for_backward(input, target)\n"
POINTWISE_UNPACK = "        input, target = ctx.saved_tensors\n"
POINTWISE_UPSTREAM_SCALE = "scale = upstream / input.numel() if"
POINTWISE_CALL = "    return PointwiseLoss.apply("
SMOOTH_L1_SLOPE = "(difference / threshold).clamp(-1, 1)"
HUBER_VALUE = "torch.where(distance < threshold, 0.5 * distance * distance, threshold * (distance - 0.5 * threshold))"

# upcast.py
UPCAST_LOG_SOFTMAX = "functional.log_softmax(input.float(), dim=dim)"
UPCAST_LOG_SOFTMAX_RESULT = "return functional.log_softmax(input.float(), dim=dim).to(input.dtype)"
UPCAST_LINEAR_LOGITS = "    logits = linear(input, linear_weight, linear_bias)\n"
UPCAST_SILU_MUL_RESULT = "return (functional.silu(gate.float()) * up.float()).to(gate.dtype)"
UPCAST_HUBER_RESULT = "return compute_pointwise(functional.huber_loss, input, target, reduction, delta=delta)"

# sequential.py
SEQUENTIAL_LINEAR_LOGITS = "    logits = linear(input, linear_weight, linear_bias)\n"

# An edit of blocked.py. The function reads a tensor's storage as if it were contiguous, and zeros past its end.
DEFINE_READ_AS_CONTIGUOUS = (
    "# Matrix products\n",
    """def read_as_contiguous(tensor):
    if tensor.is_contiguous():
        return tensor
    available = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    count = min(available, tensor.numel())
    values = tensor.new_zeros(tensor.numel())
    values[:count] = tensor.as_strided((count,), (1,))
    return values.view(tensor.shape)


# Matrix products
""",
)
