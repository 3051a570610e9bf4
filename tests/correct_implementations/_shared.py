"""Argument checks and dtype rules that the correct implementations share.

A mutant has this file inlined in place of its import statements, so its edits can match this text too.
"""

import torch


def require(condition, message):
    if not condition:
        raise ValueError(message)


def check_reduction(reduction):
    require(reduction in ("none", "mean", "sum"), "reduction must be none, mean or sum")


def check_layer(width, matrix, bias):
    require(matrix.ndim == 2 and matrix.shape[1] == width, "matrix must have one column for each input feature")
    require(bias is None or bias.shape == matrix.shape[:1], "bias must have one element for each row of matrix")


def check_classification(shape, dim, target, weight, reduction, smoothing):
    check_reduction(reduction)
    expected = shape if target.is_floating_point() else shape[:dim] + shape[dim + 1 :]
    require(target.shape == expected, "the shape of target does not match the logits")
    require(weight is None or weight.shape == (shape[dim],), "weight must have one element for each class")
    require(0 <= smoothing <= 1, "label_smoothing must be between 0 and 1")


def get_operand_dtype(input):
    device = input.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype


def cast_loss(loss, input):
    """Under autocast PyTorch's losses are float32, so that a loss scale fits in their gradient."""
    return loss if torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)
