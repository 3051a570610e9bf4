"""Tests the goldens' error bounds, array types, blocks of rows and unspecified results."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kernelproof.goldens.precision import Batch, UnspecifiedResultError

from .problems import FLOAT16, FLOAT32, POINTWISE, assert_all_close, get_values, make_problem, sample_problems

TYPICAL = replace(FLOAT16, typical=True)
ROW_ARGUMENTS = ("input", "target", "gate", "up", "x")


def get_errors(results):
    return {name: result.error for name, result in results.items()}


def convert_to_float32(array):
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def get_first_argument(problem):
    return next(iter(problem.arrays.values()))


def has_rows(problem):
    ndim = get_first_argument(problem).ndim
    if problem.operator == "log_softmax":
        return ndim > 1 and problem.options["dim"] % ndim != 0
    return ndim >= (1 if problem.operator in (*POINTWISE, "silu_mul") else 2) and len(get_first_argument(problem)) > 1


def select_rows(problem, rows):
    arrays = {name: array[rows] for name, array in problem.arrays.items() if name in ROW_ARGUMENTS}
    upstream = {name: array[rows] if array.ndim else array for name, array in problem.upstream.items()}
    return problem.replace_arrays(**arrays)._replace(upstream=upstream)


@pytest.mark.parametrize("problem", sample_problems())
def test_float32_evaluation_keeps_dtype_and_is_within_bounds(problem):
    float32_problem = problem.convert_arrays(convert_to_float32)
    exact = float32_problem.convert_arrays(lambda array: array.astype(float) if array.dtype.kind == "f" else array)
    actual = get_values(float32_problem.evaluate_golden(precision=FLOAT32))
    for name, (value, error, _) in exact.evaluate_golden(precision=FLOAT32).items():
        assert actual[name].dtype == np.float32, name
        assert np.all(abs(actual[name] - value) <= error + 2**-24 * abs(value)), name


@pytest.mark.parametrize("problem", sample_problems())
def test_torch_evaluation_matches_numpy(problem, device):
    expected = problem.evaluate_golden(precision=FLOAT16)
    actual = problem.convert_arrays(lambda array: torch.tensor(array, device=device)).evaluate_golden(precision=FLOAT16)
    assert_all_close({name: value.cpu().numpy() for name, value in get_values(actual).items()}, get_values(expected))
    for name, error in get_errors(actual).items():
        np.testing.assert_allclose(error.cpu().numpy(), expected[name].error, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("problem", sample_problems(has_rows))
def test_row_blocks_combine_to_whole_result(problem):
    batch = Batch(len(get_first_argument(problem)), problem.arrays.get("target"))
    # The second row is ignored, so one block has no valid row.
    slices = [slice(0, 1), slice(1, 2), slice(2, None)][: batch.row_count]
    blocks = [select_rows(problem, rows).evaluate_golden(precision=FLOAT16, batch=batch) for rows in slices]
    for name, whole in problem.evaluate_golden(precision=FLOAT16).items():
        is_sum = whole.value.ndim == 0 or (name.startswith("grad_") and name[5:] not in ROW_ARGUMENTS)
        join = sum if is_sum else np.concatenate
        assert_all_close({name: join([block[name].value for block in blocks])}, {name: whole.value})
        error = join([block[name].error for block in blocks])
        if is_sum and whole.value.ndim:  # each block's partial sum is rounded, and the partial sums may cancel
            assert np.all(error >= whole.error * (1 - 1e-9)), name
        else:
            np.testing.assert_allclose(error, whole.error, rtol=1e-9, err_msg=name)


@pytest.mark.parametrize("problem", sample_problems())
def test_errors_are_zero_when_exact_and_grow_with_the_rounding(problem):
    exact = problem.evaluate_golden()
    single, half, typical = (problem.evaluate_golden(precision=precision) for precision in (FLOAT32, FLOAT16, TYPICAL))
    for name, (value, error, allow_zero) in exact.items():
        assert not allow_zero
        assert not np.any(error), name
        for result in (single[name], half[name], typical[name]):
            assert np.array_equal(result.value, value), name
            assert np.shape(result.error) == np.shape(value), name
            assert np.all(np.isfinite(result.error) & (result.error >= 0)), name
            assert np.all((result.error > 0) | (value == 0)), name
        assert np.all(single[name].error <= half[name].error), name


@pytest.mark.parametrize(
    ("problem", "name", "extreme"),
    [
        (make_problem("log_softmax", shape_and_dim=((3, 4), -1)), "input", -np.inf),
        (make_problem("log_softmax", shape_and_dim=((3, 4), -1)), "input", 1e6),
        (make_problem("log_softmax", shape_and_dim=((3, 4), -1))._replace(upstream={}), "input", 3e38),
        (make_problem("cross_entropy", rows=(3,), z_loss=0.1, outputs="loss+log_probs"), "input", -np.inf),
        (make_problem("cross_entropy", rows=(3,), softcap=1.5), "input", -np.inf),
        (make_problem("cross_entropy", rows=(3,), label_smoothing=0.2), "input", 6e4),
        (make_problem("silu_mul", shape=(3, 4)), "gate", 3e38),
        (make_problem("silu_mul", shape=(3, 4)), "gate", -3e38),
        (make_problem("mse_loss", shape=(3, 4)), "input", 3e38),
    ],
)
def test_errors_stay_finite_at_extreme_inputs(problem, name, extreme):
    array = problem.arrays[name].copy()
    array[:, 1] = extreme
    if problem.operator == "cross_entropy":
        problem = problem.replace_arrays(target=np.array([0, -100, 3]))
    for result, error in get_errors(problem.replace_arrays(**{name: array}).evaluate_golden(precision=FLOAT16)).items():
        assert np.all(np.isfinite(error) & (error >= 0)), result


@pytest.mark.parametrize(
    "problem",
    [
        make_problem("cross_entropy", rows=(0,)),
        make_problem("cross_entropy", rows=(0,), target="probabilities"),
        make_problem("cross_entropy", rows=(3,), weighted=True, z_loss=0.1).replace_arrays(target=np.full(3, -100)),
        make_problem("linear_cross_entropy", rows=5, bias=True, label_smoothing=0.2).replace_arrays(
            target=np.full(5, -100)
        ),
        make_problem("huber_loss", shape=(0, 3)),
    ],
    ids=lambda problem: problem.operator,
)
def test_empty_mean_is_nan_or_zero_with_zero_gradients(problem):
    results = problem.evaluate_golden(precision=FLOAT16)
    loss = results.pop("loss")
    assert np.isnan(loss.value)
    assert loss.allow_zero
    assert results.keys() == {f"grad_{name}" for name in problem.differentiable_names}
    assert not any(np.any(value) for value in get_values(results).values())


def mask_class(label, **choices):
    problem = make_problem("cross_entropy", rows=(3,), **choices)
    problem.arrays["input"][:, label] = -np.inf
    has_probabilities = choices.get("target") == "probabilities"
    return problem if has_probabilities else problem.replace_arrays(target=np.array([0, -100, 3]))


def make_zero_weight_problem(operator, **choices):
    return make_problem(operator, **choices).replace_arrays(weight=np.zeros(4))


def make_scaled_problem(operator, name, **choices):
    problem = make_problem(operator, **choices)
    return problem.replace_arrays(**{name: 1e6 * problem.arrays[name]})


UNSPECIFIED = {
    "masked label": (mask_class(0), "masked"),
    "mask with smoothing": (mask_class(1, label_smoothing=0.2), "masked"),
    "mask with probabilities": (mask_class(1, target="probabilities"), "masked"),
    "zero weights": (make_zero_weight_problem("cross_entropy", rows=(3,)), "add up to zero"),
    "zero weights, linear": (make_zero_weight_problem("linear_cross_entropy", rows=5), "add up to zero"),
    "large logsumexp": (
        make_problem("log_softmax", shape_and_dim=((4,), 0)).replace_arrays(input=np.full(4, 3e38)),
        "logsumexp",
    ),
    "logits overflow": (make_scaled_problem("linear_cross_entropy", "input", rows=5), "overflows"),
    "hidden units overflow": (make_scaled_problem("swiglu", "w1", rows=(5,)), "overflows"),
    "gradient overflows": (
        make_problem("linear_cross_entropy", rows=5)._replace(upstream={"loss": np.array(1e7)}),
        "overflows",
    ),
}
SPECIFIED = {
    "mask without mass": mask_class(1),
    "zero weights in a sum": make_zero_weight_problem("cross_entropy", rows=(3,), reduction="sum"),
    "zero weights with probabilities": make_zero_weight_problem("cross_entropy", rows=(3,), target="probabilities"),
    "large logits in float32": make_scaled_problem("linear_cross_entropy", "input", rows=5),
}


@pytest.mark.parametrize("name", UNSPECIFIED)
def test_unspecified_result_raises(name):
    problem, reason = UNSPECIFIED[name]
    with pytest.raises(UnspecifiedResultError, match=reason):
        problem.evaluate_golden(precision=FLOAT16)


@pytest.mark.parametrize("name", SPECIFIED)
def test_similar_specified_result_is_finite(name):
    for value, error, _ in SPECIFIED[name].evaluate_golden(precision=FLOAT32).values():
        assert np.all(np.isfinite(value) & np.isfinite(error))
