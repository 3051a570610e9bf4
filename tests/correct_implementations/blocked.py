"""A correct implementation in a kernel author's style: tiles, float32 accumulators, hand-derived gradients.

The mutants in tests/mutation are textual edits of this file, so run their tests after changing it.
"""

import math

import torch
from torch.autograd.function import once_differentiable

if __spec__.parent:
    from ._shared import check_classification, check_layer, check_reduction, get_operand_dtype, require
else:  # loaded by path, with this directory on sys.path
    from _shared import check_classification, check_layer, check_reduction, get_operand_dtype, require

TILE_ELEMENTS = 65536
TILE_WIDTH = 512


# Tiling


def split_range(size, step):
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def split_columns(width):
    return split_range(width, TILE_WIDTH)


def split_rows(height, width):
    return split_range(height, TILE_ELEMENTS // max(1, min(width, TILE_WIDTH)))


def split_elements(shape):
    """Indices that cover any shape in blocks of at most TILE_ELEMENTS. Flattening would copy a strided tensor."""
    if math.prod(shape) <= TILE_ELEMENTS:
        return [(...,)]
    inner = math.prod(shape[1:])
    if inner <= TILE_ELEMENTS:
        return [(span,) for span in split_range(shape[0], TILE_ELEMENTS // inner)]
    return [(index, *rest) for index in range(shape[0]) for rest in split_elements(shape[1:])]


def flatten_rows(tensor, dim):
    moved = tensor.movedim(dim, -1)
    return moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1])


def unflatten_rows(matrix, shape, dim):
    dim %= len(shape)
    return matrix.reshape(*shape[:dim], *shape[dim + 1 :], shape[dim]).movedim(-1, dim)


def load_tile(matrix, rows, columns):
    return matrix[rows, columns].float()


def make_accumulator(like, *shape):
    return torch.zeros(shape, dtype=torch.float32, device=like.device)


def allocate_like(tensor, needed=True):
    return tensor.new_empty(tensor.shape) if needed else None


# Matrix products


def matmul(left, right):
    with torch.autocast(left.device.type, enabled=False):
        return left.float() @ right.float()


def project_tile(input, matrix, bias, dtype, rows, columns):
    """One tile of input @ matrix.T + bias."""
    tile = make_accumulator(input, rows.stop - rows.start, columns.stop - columns.start)
    for depth in split_columns(input.shape[1]):
        tile += matmul(input[rows, depth].to(dtype), matrix[columns, depth].to(dtype).T)
    return tile if bias is None else tile + bias[columns].to(dtype).float()


def compute_input_grad(input, layers, dtype):
    """`layers` has a (matrix, get_grad) pair for each layer that read `input`. get_grad returns an upstream tile."""
    grad_input = allocate_like(input)
    width = layers[0][0].shape[0]
    for rows in split_rows(input.shape[0], width):
        row_total = make_accumulator(input, *input[rows].shape)
        for matrix, get_grad in layers:
            for columns in split_columns(width):
                row_total += matmul(get_grad(rows, columns), matrix[columns].to(dtype))
        grad_input[rows] = row_total
    return grad_input


def compute_layer_grads(input, matrix, bias, get_grad, dtype, needed):
    """Recomputes the tiles column by column, so that no accumulator is as large as the matrix."""
    if not any(needed):
        return None, None
    grad_matrix, grad_bias = allocate_like(matrix, needed[0]), allocate_like(bias, needed[1])
    for columns in split_columns(matrix.shape[0]):
        matrix_total = make_accumulator(input, *matrix[columns].shape)
        bias_total = make_accumulator(input, columns.stop - columns.start)
        for rows in split_rows(input.shape[0], matrix.shape[0]):
            tile = get_grad(rows, columns)
            bias_total += tile.sum(0)
            if needed[0]:
                matrix_total += matmul(tile.T, input[rows].to(dtype))
        if needed[0]:
            grad_matrix[columns] = matrix_total
        if needed[1]:
            grad_bias[columns] = bias_total
    return grad_matrix, grad_bias


# Softmax


def compute_row_stats(read_tile, like, height, width):
    """Each row's maximum and log-sum. They are separate because adding a large maximum rounds the log-sum away."""
    maxima, log_sums = make_accumulator(like, height, 1), make_accumulator(like, height, 1)
    for rows in split_rows(height, width):
        row_max = torch.full_like(maxima[rows], torch.finfo(torch.float32).min)  # finite: a whole tile may be masked
        exp_sum = torch.zeros_like(row_max)
        for columns in split_columns(width):
            tile = read_tile(rows, columns)
            new_max = torch.maximum(row_max, tile.amax(1, keepdim=True))
            exp_sum = exp_sum * (row_max - new_max).exp() + (tile - new_max).exp().sum(1, keepdim=True)
            row_max = new_max
        maxima[rows], log_sums[rows] = row_max, exp_sum.log()
    return maxima, log_sums


def sum_rows(matrix):
    sums = make_accumulator(matrix, matrix.shape[0], 1)
    for rows in split_rows(*matrix.shape):
        for columns in split_columns(matrix.shape[1]):
            sums[rows] += load_tile(matrix, rows, columns).sum(1, keepdim=True)
    return sums


class LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        maxima, log_sums = compute_row_stats(lambda rows, columns: load_tile(input, rows, columns), input, *input.shape)
        output = allocate_like(input)
        for rows in split_rows(*input.shape):
            for columns in split_columns(input.shape[1]):
                output[rows, columns] = load_tile(input, rows, columns) - maxima[rows] - log_sums[rows]
        ctx.save_for_backward(input, maxima, log_sums)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx, upstream):
        input, maxima, log_sums = ctx.saved_tensors
        grad, upstream_sums = allocate_like(input), sum_rows(upstream)
        for rows in split_rows(*input.shape):
            for columns in split_columns(input.shape[1]):
                softmax = (load_tile(input, rows, columns) - maxima[rows] - log_sums[rows]).exp()
                grad[rows, columns] = load_tile(upstream, rows, columns) - softmax * upstream_sums[rows]
        return grad


def log_softmax(input, dim=-1):
    input_nd = torch.atleast_1d(input)
    return unflatten_rows(LogSoftmax.apply(flatten_rows(input_nd, dim)), input_nd.shape, dim).reshape(input.shape)


# Cross entropy


class TiledLoss:
    """The arithmetic of both cross entropies. `read_tile` loads or computes a tile of logits."""

    def __init__(self, read_tile, class_count, target, weight, smoothing, softcap):
        self.read_tile, self.class_count, self.target = read_tile, class_count, target
        self.weight, self.smoothing, self.softcap = weight, smoothing, softcap

    def get_logits(self, rows, columns):
        uncapped = self.read_tile(rows, columns)
        return uncapped if self.softcap is None else self.softcap * torch.tanh(uncapped / self.softcap)

    def apply_weight(self, tile, columns):
        return tile if self.weight is None else tile * self.weight[columns].float()

    def get_mass(self, rows, columns):
        """The coefficient of each negated log-probability in its row's loss."""
        if self.target.is_floating_point():
            label_probs = load_tile(self.target, rows, columns)
        else:
            class_ids = torch.arange(columns.start, columns.stop, device=self.target.device)
            label_probs = (self.target[rows, None] == class_ids).float()
        if self.smoothing:
            label_probs = label_probs * (1 - self.smoothing) + self.smoothing / self.class_count
        return self.apply_weight(label_probs, columns)

    def forward(self, log_probs=None):
        height = self.target.shape[0]
        maxima, log_sums = compute_row_stats(self.get_logits, self.target, height, self.class_count)
        losses, masses = make_accumulator(maxima, height, 1), make_accumulator(maxima, height, 1)
        for rows in split_rows(height, self.class_count):
            for columns in split_columns(self.class_count):
                log_p = self.get_logits(rows, columns) - maxima[rows] - log_sums[rows]
                mass = self.get_mass(rows, columns)
                masked = (mass == 0) & log_p.isneginf()  # 0 * -inf would be NaN
                losses[rows] -= (mass * log_p).masked_fill(masked, 0).sum(1, keepdim=True)
                masses[rows] += mass.sum(1, keepdim=True)
                if log_probs is not None:
                    log_probs[rows, columns] = log_p
        return losses, maxima + log_sums, (maxima, log_sums, masses)

    def make_grad_function(self, statistics, grad_losses, grad_lse, grad_log_probs=None):
        """Returns a function that computes a tile of the gradient of the uncapped logits."""
        maxima, log_sums, masses = statistics
        softmax_scale = grad_losses * masses + grad_lse
        if grad_log_probs is not None:
            softmax_scale = softmax_scale - sum_rows(grad_log_probs)

        def get_grad(rows, columns):
            logits = self.get_logits(rows, columns)
            probs = (logits - maxima[rows] - log_sums[rows]).exp()
            grad = probs * softmax_scale[rows] - self.get_mass(rows, columns) * grad_losses[rows]
            if grad_log_probs is not None:
                grad = grad + load_tile(grad_log_probs, rows, columns)
            if self.softcap is not None:
                grad = grad * (1 - (logits / self.softcap).square())
            return grad

        return get_grad

    def compute_target_grad(self, statistics, grad_losses):
        maxima, log_sums, _ = statistics
        grad = allocate_like(self.target)
        for rows in split_rows(*grad.shape):
            for columns in split_columns(self.class_count):
                neg_log_p = log_sums[rows] - (self.get_logits(rows, columns) - maxima[rows])
                grad[rows, columns] = self.apply_weight(neg_log_p, columns) * (1 - self.smoothing) * grad_losses[rows]
        return grad


def make_stored_loss(input, target, weight, options):
    return TiledLoss(lambda rows, columns: load_tile(input, rows, columns), input.shape[1], target, weight, *options)


def make_linear_loss(input, matrix, bias, target, weight, dtype, options):
    def read_tile(rows, columns):
        return project_tile(input, matrix, bias, dtype, rows, columns)

    return TiledLoss(read_tile, matrix.shape[0], target, weight, *options)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, target, weight, options, return_log_probs):
        log_probs = allocate_like(input, return_log_probs)
        losses, lse, statistics = make_stored_loss(input, target, weight, options).forward(log_probs)
        ctx.save_for_backward(input, target, weight, *statistics)
        ctx.options = options
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # unused log-probabilities would cost a matrix of zeros
        return (losses, lse, log_probs) if return_log_probs else (losses, lse)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad_losses, grad_lse, grad_log_probs=None):
        input, target, weight, *statistics = ctx.saved_tensors
        grad_losses = torch.zeros_like(statistics[0]) if grad_losses is None else grad_losses
        grad_lse = torch.zeros_like(grad_losses) if grad_lse is None else grad_lse
        loss = make_stored_loss(input, target, weight, ctx.options)
        grad_logits = allocate_like(input, ctx.needs_input_grad[0])
        if grad_logits is not None:
            get_grad = loss.make_grad_function(statistics, grad_losses, grad_lse, grad_log_probs)
            for rows in split_rows(*input.shape):
                for columns in split_columns(input.shape[1]):
                    grad_logits[rows, columns] = get_grad(rows, columns)
        grad_target = loss.compute_target_grad(statistics, grad_losses) if ctx.needs_input_grad[1] else None
        return grad_logits, grad_target, None, None, None


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, matrix, bias, target, weight, dtype, options):
        losses, lse, statistics = make_linear_loss(input, matrix, bias, target, weight, dtype, options).forward()
        ctx.save_for_backward(input, matrix, bias, target, weight, *statistics)
        ctx.dtype, ctx.options = dtype, options
        return losses, lse

    @staticmethod
    @once_differentiable
    def backward(ctx, grad_losses, grad_lse):
        input, matrix, bias, target, weight, *statistics = ctx.saved_tensors
        needs = ctx.needs_input_grad
        loss = make_linear_loss(input, matrix, bias, target, weight, ctx.dtype, ctx.options)
        get_grad = loss.make_grad_function(statistics, grad_losses, grad_lse)
        grad_input = compute_input_grad(input, [(matrix, get_grad)], ctx.dtype) if needs[0] else None
        grad_matrix, grad_bias = compute_layer_grads(input, matrix, bias, get_grad, ctx.dtype, needs[1:3])
        grad_target = loss.compute_target_grad(statistics, grad_losses) if needs[3] else None
        return grad_input, grad_matrix, grad_bias, grad_target, None, None, None


def reduce_rows(losses, lse, target, weight, class_count, ignore_index, reduction, z_loss):
    """The arguments have one value for each row, so autograd can differentiate the reduction."""
    losses, lse = losses[:, 0], lse[:, 0]
    if target.is_floating_point():
        is_valid = torch.ones_like(losses, dtype=torch.bool)
    else:
        is_valid = target != ignore_index
        in_range = (target >= 0) & (target < class_count)
        losses = losses.masked_fill(~in_range, math.nan)  # raising would need a host synchronization
    divisor = row_count = is_valid.sum()
    if weight is not None and not target.is_floating_point():
        divisor = (weight[target.clamp(0, class_count - 1)].float() * is_valid).sum()
    losses = torch.where(is_valid, losses, 0)
    penalties = torch.where(is_valid, z_loss * lse.square(), 0) if z_loss else torch.zeros_like(losses)
    if reduction == "none":
        return losses + penalties
    if reduction == "sum":
        return losses.sum() + penalties.sum()
    return losses.sum() / divisor + penalties.sum() / row_count


def cross_entropy(
    input,
    target,
    weight=None,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
    return_log_probs=False,
):
    dim = 0 if input.ndim == 1 else 1
    check_classification(input.shape, dim, target, weight, reduction, label_smoothing)
    logits = flatten_rows(input, dim)
    targets = flatten_rows(target, dim) if target.is_floating_point() else target.reshape(-1)
    outputs = CrossEntropy.apply(logits, targets, weight, (label_smoothing, softcap), return_log_probs)
    loss = reduce_rows(*outputs[:2], targets, weight, input.shape[dim], ignore_index, reduction, z_loss)
    if reduction == "none":
        loss = loss.reshape(input.shape[:dim] + input.shape[dim + 1 :])
    return (loss, unflatten_rows(outputs[2], input.shape, dim)) if return_log_probs else loss


def linear_cross_entropy(
    input,
    linear_weight,
    target,
    *,
    linear_bias=None,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
):
    require(input.ndim == 2, "input must have 2 dimensions")
    check_layer(input.shape[1], linear_weight, linear_bias)
    class_count = linear_weight.shape[0]
    check_classification((input.shape[0], class_count), 1, target, weight, reduction, label_smoothing)
    dtype, options = get_operand_dtype(input), (label_smoothing, softcap)
    losses, lse = LinearCrossEntropy.apply(input, linear_weight, linear_bias, target, weight, dtype, options)
    return reduce_rows(losses, lse, target, weight, class_count, ignore_index, reduction, z_loss)


# Gated activations


def silu(gate):
    return gate * torch.sigmoid(gate)


def differentiate_silu(gate):
    return torch.sigmoid(gate) * (1 + gate * torch.sigmoid(-gate))


class SiluMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        product = allocate_like(gate)
        for block in split_elements(gate.shape):
            product[block] = silu(gate[block].float()) * up[block].float()
        ctx.save_for_backward(gate, up)
        return product

    @staticmethod
    def backward(ctx, upstream):
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = allocate_like(gate, ctx.needs_input_grad[0]), allocate_like(up, ctx.needs_input_grad[1])
        for block in split_elements(upstream.shape):
            gates, grad_output = gate[block].float(), upstream[block].float()
            if grad_gate is not None:
                grad_gate[block] = differentiate_silu(gates) * up[block].float() * grad_output
            if grad_up is not None:
                grad_up[block] = silu(gates) * grad_output
        return grad_gate, grad_up


def silu_mul(gate, up):
    require(gate.shape == up.shape, "gate and up must have the same shape")
    return SiluMul.apply(gate, up)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w1, b1, w2, b2, w3, b3, dtype, training):
        height, hidden = x.shape[0], w1.shape[0]
        gate = x.new_empty((height, hidden), dtype=dtype) if training else None
        up = x.new_empty((height, hidden), dtype=dtype) if training else None
        y = x.new_empty((height, w3.shape[0]), dtype=dtype)
        for rows in split_rows(height, hidden):
            y_total = make_accumulator(x, *y[rows].shape)
            for columns in split_columns(hidden):
                gates = project_tile(x, w1, b1, dtype, rows, columns)
                ups = project_tile(x, w2, b2, dtype, rows, columns)
                y_total += matmul(silu(gates) * ups, w3[:, columns].to(dtype).T)
                if training:
                    gate[rows, columns], up[rows, columns] = gates, ups
            y[rows] = y_total if b3 is None else y_total + b3.to(dtype).float()
        ctx.save_for_backward(x, w1, b1, w2, b2, w3, b3, gate, up)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, grad_y):
        x, w1, b1, w2, b2, w3, b3, gate, up = ctx.saved_tensors
        needs, dtype = ctx.needs_input_grad, gate.dtype

        def get_hidden(rows, columns):
            return silu(load_tile(gate, rows, columns)) * load_tile(up, rows, columns)

        def get_grad_hidden(rows, columns):
            return matmul(grad_y[rows], w3[:, columns].to(dtype))

        def get_grad_gate(rows, columns):
            return (
                differentiate_silu(load_tile(gate, rows, columns))
                * load_tile(up, rows, columns)
                * get_grad_hidden(rows, columns)
            )

        def get_grad_up(rows, columns):
            return silu(load_tile(gate, rows, columns)) * get_grad_hidden(rows, columns)

        grad_x = compute_input_grad(x, [(w1, get_grad_gate), (w2, get_grad_up)], dtype) if needs[0] else None
        grad_w1, grad_b1 = compute_layer_grads(x, w1, b1, get_grad_gate, dtype, needs[1:3])
        grad_w2, grad_b2 = compute_layer_grads(x, w2, b2, get_grad_up, dtype, needs[3:5])
        # The last layer's input must be recomputed, so its product is transposed.
        grad_w3 = compute_layer_grads(grad_y, w3.T, None, get_hidden, dtype, (True, False))[0].T if needs[5] else None
        grad_b3 = sum_rows(grad_y.T)[:, 0].to(b3.dtype) if needs[6] else None
        return grad_x, grad_w1, grad_b1, grad_w2, grad_b2, grad_w3, grad_b3, None, None


def swiglu(x, w1, b1, w2, b2, w3, b3):
    check_layer(x.shape[-1], w1, b1)
    check_layer(x.shape[-1], w2, b2)
    require(w1.shape == w2.shape, "w1 and w2 must have the same shape")
    check_layer(w1.shape[0], w3, b3)
    y = SwiGLU.apply(flatten_rows(x, -1), w1, b1, w2, b2, w3, b3, get_operand_dtype(x), torch.is_grad_enabled())
    return y.reshape(*x.shape[:-1], w3.shape[0])


# Point-wise losses


def compute_losses(kind, difference, threshold):
    distance = difference.abs()
    if kind == "smooth_l1":
        return torch.where(distance < threshold, 0.5 * distance * (distance / threshold), distance - 0.5 * threshold)
    if kind == "huber":
        return torch.where(distance < threshold, 0.5 * distance * distance, threshold * (distance - 0.5 * threshold))
    return distance if kind == "l1" else distance.square()


def compute_slopes(kind, difference, threshold):
    if kind == "smooth_l1":
        return (difference / threshold).clamp(-1, 1)
    if kind == "huber":
        return difference.clamp(-threshold, threshold)
    return difference.sign() if kind == "l1" else 2 * difference


def load_difference(input, target, block):
    return input[block].float() - target[block].float()


class PointwiseLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, target, kind, threshold, reduction):
        result = allocate_like(input) if reduction == "none" else make_accumulator(input)
        for block in split_elements(input.shape):
            values = compute_losses(kind, load_difference(input, target, block), threshold)
            if reduction == "none":
                result[block] = values
            else:
                result = result + values.sum()
        ctx.save_for_backward(input, target)
        ctx.kind, ctx.threshold, ctx.reduction = kind, threshold, reduction
        return result / input.numel() if reduction == "mean" else result

    @staticmethod
    def backward(ctx, upstream):
        input, target = ctx.saved_tensors
        grad_input = allocate_like(input, ctx.needs_input_grad[0])
        grad_target = allocate_like(target, ctx.needs_input_grad[1])
        scale = upstream / input.numel() if ctx.reduction == "mean" else upstream
        for block in split_elements(input.shape):
            slope = compute_slopes(ctx.kind, load_difference(input, target, block), ctx.threshold)
            grad = slope * (scale[block].float() if ctx.reduction == "none" else scale)
            if grad_input is not None:
                grad_input[block] = grad
            if grad_target is not None:
                grad_target[block] = -grad
        return grad_input, grad_target, None, None, None


def compute_pointwise(input, target, kind, threshold, reduction):
    check_reduction(reduction)
    require(input.shape == target.shape, "input and target must have the same shape")
    return PointwiseLoss.apply(input, target, kind, threshold, reduction)


def smooth_l1_loss(input, target, *, reduction="mean", beta=1.0):
    require(beta >= 0, "beta must not be negative")
    return compute_pointwise(input, target, "smooth_l1" if beta > 0 else "l1", beta, reduction)


def huber_loss(input, target, *, reduction="mean", delta=1.0):
    require(delta > 0, "delta must be positive")
    return compute_pointwise(input, target, "huber", delta, reduction)


def l1_loss(input, target, *, reduction="mean"):
    return compute_pointwise(input, target, "l1", None, reduction)


def mse_loss(input, target, *, reduction="mean"):
    return compute_pointwise(input, target, "mse", None, reduction)
