"""Small problems for every golden: each combination of options and ranks, with seeded data."""

import importlib
import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest

from kernelproof.goldens.precision import Precision, Rounding

POINTWISE = ("smooth_l1_loss", "huber_loss", "l1_loss", "mse_loss")
CLASS_COUNT = 4

FLOAT32 = Precision(Rounding(2**-22), Rounding(2**-22), arithmetic=2**-22, underflow=2**-126, longest_chain=2**18)
HALF = Rounding(2**-10, floor=2**-24, max_value=65504)
FLOAT16 = Precision(HALF, HALF, arithmetic=2**-22, underflow=2**-126, longest_chain=2**18)


def get_golden(operator):
    module = "pointwise_loss" if operator in POINTWISE else operator
    return getattr(importlib.import_module(f"kernelproof.goldens.{module}"), operator)


class Problem(NamedTuple):
    operator: str
    arrays: dict
    options: dict
    upstream: dict

    @property
    def differentiable_names(self):
        floats = (name for name, array in self.arrays.items() if array is not None and array.dtype.kind != "i")
        return [name for name in floats if name != "weight"]

    def evaluate_golden(self, **keywords):
        return get_golden(self.operator)(**self.arrays, **self.options, **{"upstream": self.upstream, **keywords})

    def convert_arrays(self, convert):
        def convert_all(arrays):
            return {name: None if array is None else convert(array) for name, array in arrays.items()}

        return self._replace(arrays=convert_all(self.arrays), upstream=convert_all(self.upstream))

    def replace_arrays(self, **arrays):
        return self._replace(arrays=self.arrays | arrays)


def sample_normal(rng, *shape):
    return np.asarray(rng.standard_normal(shape, np.float32), np.float64)  # exactly representable in float32


def make_class_weights(rng, weighted):
    return abs(sample_normal(rng, CLASS_COUNT)) + 0.5 if weighted else None


def make_labels(rng, shape, ignore_index):
    target = np.asarray(rng.choice([label for label in range(CLASS_COUNT) if label != ignore_index], shape))
    target.flat[1::3] = ignore_index
    return target


def make_loss_upstream(rng, shape, options):
    return {"loss": sample_normal(rng, *shape) if options["reduction"] == "none" else sample_normal(rng)}


def make_log_softmax(rng, shape_and_dim):
    shape, dim = shape_and_dim
    return {"input": 2 * sample_normal(rng, *shape)}, {"dim": dim}, {"output": sample_normal(rng, *shape)}


def make_cross_entropy(rng, rows, target, weighted, outputs, **options):
    shape = (*rows[:1], CLASS_COUNT, *rows[1:])
    options["return_log_probs"] = outputs != "loss"
    if target == "probabilities":  # PyTorch allows unnormalized ones, so the gradient must not assume a sum of 1
        target = abs(sample_normal(rng, *shape)) / 2
    else:
        options["ignore_index"], target = target, make_labels(rng, rows, target)
    arrays = {"input": 2 * sample_normal(rng, *shape), "target": target, "weight": make_class_weights(rng, weighted)}
    upstream = make_loss_upstream(rng, rows, options) | {"log_probs": sample_normal(rng, *shape)}
    return arrays, options, {name: upstream[name] for name in outputs.split("+")}


def make_linear_cross_entropy(rng, rows, bias, weighted, **options):
    arrays = {
        "input": sample_normal(rng, rows, 3),
        "linear_weight": sample_normal(rng, CLASS_COUNT, 3),
        "target": make_labels(rng, rows, options["ignore_index"]),
        "linear_bias": sample_normal(rng, CLASS_COUNT) if bias else None,
        "weight": make_class_weights(rng, weighted),
    }
    return arrays, options, make_loss_upstream(rng, (rows,), options)


def make_silu_mul(rng, shape):
    arrays = {"gate": 4 * sample_normal(rng, *shape), "up": sample_normal(rng, *shape)}
    return arrays, {}, {"output": sample_normal(rng, *shape)}


def make_swiglu(rng, rows, **biases):
    arrays = {"x": sample_normal(rng, *rows, 3)}
    for layer, shape in {1: (4, 3), 2: (4, 3), 3: (2, 4)}.items():
        arrays[f"w{layer}"] = sample_normal(rng, *shape)
        arrays[f"b{layer}"] = sample_normal(rng, shape[0]) if biases[f"b{layer}"] else None
    return arrays, {}, {"output": sample_normal(rng, *rows, 2)}


def make_pointwise(rng, shape, **options):
    arrays = {"input": sample_normal(rng, *shape), "target": sample_normal(rng, *shape)}
    return arrays, options, make_loss_upstream(rng, shape, options)


BOOLEANS = (False, True)
SHAPES = ((), (5,), (3, 4), (3, 2, 2))
REDUCTIONS = {"reduction": ("mean", "sum", "none")}
LOSS_OPTIONS = REDUCTIONS | {
    "weighted": BOOLEANS,
    "label_smoothing": (0.0, 0.2, 1.0),
    "z_loss": (0.0, 0.1),
    "softcap": (None, 1.5),
}
DIMS = [(shape, dim) for shape in ((), (4,), (3, 4), (3, 2, 4)) for dim in range(-len(shape) or -1, len(shape) or 1)]
GRIDS = {
    "log_softmax": (make_log_softmax, {"shape_and_dim": DIMS}),
    "cross_entropy": (
        make_cross_entropy,
        LOSS_OPTIONS
        | {
            "rows": ((), (3,), (4,), (3, 2), (2, 1, 2)),
            "target": (-100, 2, "probabilities"),
            "outputs": ("loss", "log_probs", "loss+log_probs"),
        },
    ),
    "linear_cross_entropy": (
        make_linear_cross_entropy,
        LOSS_OPTIONS | {"rows": (1, 5), "bias": BOOLEANS, "ignore_index": (-100, 2)},
    ),
    "silu_mul": (make_silu_mul, {"shape": SHAPES}),
    "swiglu": (make_swiglu, {"rows": ((), (5,), (3, 2)), "b1": BOOLEANS, "b2": BOOLEANS, "b3": BOOLEANS}),
    "smooth_l1_loss": (make_pointwise, REDUCTIONS | {"shape": SHAPES, "beta": (0.0, 0.6, 2.0)}),
    "huber_loss": (make_pointwise, REDUCTIONS | {"shape": SHAPES, "delta": (0.6, 2.0)}),
    "l1_loss": (make_pointwise, REDUCTIONS | {"shape": SHAPES}),
    "mse_loss": (make_pointwise, REDUCTIONS | {"shape": SHAPES}),
}


def list_combinations(operator):
    axes = GRIDS[operator][1]
    return [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]


def make_problem(operator, **choices):
    """Returns the problem with `choices`, and with the first value of every other axis of its grid."""
    build, axes = GRIDS[operator]
    choices = {name: axis[0] for name, axis in axes.items()} | choices
    return Problem(operator, *build(np.random.default_rng(list(repr(choices).encode())), **choices))


def sample_problems(predicate=lambda problem: True):
    """Returns test parameters: all problems of each small grid, and a fixed sample of each large grid."""
    parameters = []
    for operator in GRIDS:
        grid = list_combinations(operator)
        for choices in grid if len(grid) <= 40 else random.Random(0).sample(grid, 40):
            if predicate(problem := make_problem(operator, **choices)):
                name = "-".join(map(str, (operator, *choices.values()))).replace(" ", "")
                parameters.append(pytest.param(problem, id=name))
    return parameters


def get_values(results):
    return {name: result.value for name, result in results.items()}


def assert_all_close(actual, expected, tolerance=1e-12):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert np.shape(actual[name]) == np.shape(expected[name]), name
        np.testing.assert_allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)
