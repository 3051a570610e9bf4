"""Compares the goldens' values and analytic gradients with mpmath, finite differences and float64 PyTorch."""

import mpmath
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from . import definitions
from .problems import GRIDS, POINTWISE, assert_all_close, get_values, list_combinations, make_problem, sample_problems


def compute_central_differences(run_forward, problem, step):
    def evaluate_objective(name, index, delta):
        perturbed = np.array(problem.arrays[name])
        perturbed[index] += delta
        outputs = run_forward(problem.replace_arrays(**{name: perturbed}))
        return sum(np.sum(outputs[output] * gradient) for output, gradient in problem.upstream.items())

    gradients = {}
    for name in problem.differentiable_names:
        gradient = gradients[f"grad_{name}"] = np.zeros(problem.arrays[name].shape)
        for index in np.ndindex(gradient.shape):
            difference = evaluate_objective(name, index, step) - evaluate_objective(name, index, -step)
            gradient[index] = difference / (2 * step)
    return gradients


def evaluate_with_mpmath(problem):
    def convert_to_mpmath(array):
        return np.asarray(np.frompyfunc(mpmath.mpf, 1, 1)(array), object) if array.dtype.kind == "f" else array

    def run_forward(problem):
        return getattr(definitions, problem.operator)(**problem.arrays, **problem.options)

    with mpmath.workdps(50):
        problem = problem.convert_arrays(convert_to_mpmath)
        outputs = {name: np.asarray(output, float) for name, output in run_forward(problem).items()}
        return outputs | compute_central_differences(run_forward, problem, mpmath.mpf("1e-20"))


def compute_cross_entropy(input, target, weight, z_loss, softcap, return_log_probs=False, **options):
    dim = min(1, input.ndim - 1)
    logits = input if softcap is None else softcap * torch.tanh(input / softcap)
    penalties = z_loss * logits.logsumexp(dim) ** 2
    valid_mask = torch.ones_like(penalties) if target.is_floating_point() else target != options["ignore_index"]
    penalties = penalties * valid_mask
    penalty = {"none": penalties, "sum": penalties.sum(), "mean": penalties.sum() / valid_mask.sum()}[
        options["reduction"]
    ]
    loss = F.cross_entropy(logits, target, weight, **options) + penalty
    return {"loss": loss} | ({"log_probs": logits.log_softmax(dim)} if return_log_probs else {})


def run_torch_forward(operator, **arguments):
    match operator:
        case "log_softmax":
            return {"output": F.log_softmax(**arguments)}
        case "cross_entropy":
            return compute_cross_entropy(**arguments)
        case "linear_cross_entropy":
            logits = F.linear(arguments.pop("input"), arguments.pop("linear_weight"), arguments.pop("linear_bias"))
            return compute_cross_entropy(logits, **arguments)
        case "silu_mul":
            return {"output": F.silu(arguments["gate"]) * arguments["up"]}
        case "swiglu":
            gate, up = (F.linear(arguments["x"], arguments[f"w{layer}"], arguments[f"b{layer}"]) for layer in (1, 2))
            return {"output": F.linear(F.silu(gate) * up, arguments["w3"], arguments["b3"])}
    return {"loss": getattr(F, operator)(**arguments)}


def evaluate_with_torch(problem):
    _, tensors, options, upstream = problem.convert_arrays(torch.tensor)
    leaves = {f"grad_{name}": tensors[name].requires_grad_() for name in problem.differentiable_names}
    outputs = run_torch_forward(problem.operator, **tensors, **options)
    used = [outputs[name] for name in upstream]
    gradients = torch.autograd.grad(used, list(leaves.values()), list(upstream.values()), materialize_grads=True)
    results = outputs | dict(zip(leaves, gradients, strict=True))
    return {name: result.detach().numpy() for name, result in results.items()}


@pytest.mark.parametrize("problem", sample_problems())
def test_against_mpmath(problem):
    assert_all_close(get_values(problem.evaluate_golden()), evaluate_with_mpmath(problem))


@pytest.mark.parametrize("problem", sample_problems())
def test_gradients_against_finite_differences_of_the_golden_itself(problem):
    gradients = {
        name: value for name, value in get_values(problem.evaluate_golden()).items() if name.startswith("grad_")
    }
    differences = compute_central_differences(
        lambda perturbed: get_values(perturbed.evaluate_golden(upstream=None)), problem, 1e-5
    )
    assert_all_close(gradients, differences, 1e-7)


@pytest.mark.parametrize("operator", GRIDS)
def test_every_combination_against_float64_pytorch(operator):
    for choices in list_combinations(operator):
        problem = make_problem(operator, **choices)
        try:
            assert_all_close(get_values(problem.evaluate_golden()), evaluate_with_torch(problem))
        except Exception as error:
            error.add_note(f"with {choices}")
            raise


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        (make_problem("log_softmax", shape_and_dim=((3, 4), -1)), "input"),
        (make_problem("cross_entropy", rows=(3,), label_smoothing=0.2), "input"),
        (make_problem("cross_entropy", rows=(3,), softcap=1.5), "input"),
        (make_problem("silu_mul", shape=(3, 4)), "gate"),
    ],
)
def test_inputs_that_overflow_exp(problem, name):
    problem = problem.replace_arrays(**{name: 1000 * problem.arrays[name]})
    assert_all_close(get_values(problem.evaluate_golden()), evaluate_with_mpmath(problem))


@pytest.mark.parametrize("z_loss", [0.0, 0.1])
def test_masked_classes_match_pytorch(z_loss):
    problem = make_problem("cross_entropy", rows=(3,), z_loss=z_loss, outputs="loss+log_probs")
    problem.arrays["input"][:, 1] = -np.inf
    problem = problem.replace_arrays(target=np.array([0, -100, 3]))
    assert_all_close(get_values(problem.evaluate_golden()), evaluate_with_torch(problem))


@pytest.mark.parametrize("operator", POINTWISE)
def test_differences_of_zero_and_at_the_threshold(operator):
    problem = make_problem(operator, shape=(5,), reduction="none")
    problem = problem.replace_arrays(input=np.array([-1.0, -0.6, 0.0, 0.6, 1.0]), target=np.zeros(5))
    assert_all_close(get_values(problem.evaluate_golden()), evaluate_with_torch(problem))


@pytest.mark.parametrize(
    "problem",
    [
        make_problem("log_softmax", shape_and_dim=((0, 4), -1)),
        make_problem("cross_entropy", rows=(0,), reduction="sum"),
        make_problem("cross_entropy", rows=(2, 0), reduction="none"),
        make_problem("linear_cross_entropy", rows=0, reduction="sum", bias=True),
        make_problem("silu_mul", shape=(0, 4)),
        make_problem("swiglu", rows=(0,), b1=True, b3=True),
        make_problem("mse_loss", shape=(0,), reduction="sum"),
    ],
    ids=lambda problem: problem.operator,
)
def test_no_rows(problem):
    assert_all_close(get_values(problem.evaluate_golden()), evaluate_with_torch(problem))
