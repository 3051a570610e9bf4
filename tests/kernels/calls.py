"""Arguments for a small call of every public function, and helpers that compare its results with the golden's."""

import importlib

import torch

from kernelproof.kernels import functional

POINTWISE_LOSSES = ("smooth_l1_loss", "huber_loss", "l1_loss", "mse_loss")
CLASS_COUNT, FEATURE_COUNT, HIDDEN_SIZE = 37, 12, 20
# The tolerances are relative to a result's largest element. They detect wrong logic, and the suite checks rounding.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


class TensorFactory:
    """Creates seeded random tensors that are the same on every device."""

    def __init__(self, device, dtype=torch.float32):
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(0)

    def make_normal(self, *shape, scale=1.0):
        return (scale * torch.randn(shape, generator=self.generator)).to(self.device, self.dtype)

    def make_leaf(self, *shape, scale=1.0):
        return self.make_normal(*shape, scale=scale).requires_grad_()

    def make_class_weights(self, class_count):
        return self.make_normal(class_count).abs() + 0.5

    def make_labels(self, class_count, *shape):
        labels = torch.randint(class_count, shape, generator=self.generator)
        labels.view(-1)[1::4] = -100
        return labels.to(self.device)


def make_linear_loss_arguments(factory, token_count, hidden_size=FEATURE_COUNT, class_count=CLASS_COUNT):
    return {
        "input": factory.make_leaf(token_count, hidden_size),
        "linear_weight": factory.make_leaf(class_count, hidden_size, scale=max(hidden_size, 1) ** -0.5),
        "target": factory.make_labels(class_count, token_count),
        "linear_bias": factory.make_leaf(class_count, scale=0.3),
        "weight": factory.make_class_weights(class_count),
    }


def make_arguments(name, factory, row_count=6):
    match name:
        case "log_softmax":
            return {"input": factory.make_leaf(row_count, CLASS_COUNT)}
        case "cross_entropy":
            target, weight = factory.make_labels(CLASS_COUNT, row_count), factory.make_class_weights(CLASS_COUNT)
            return {"input": factory.make_leaf(row_count, CLASS_COUNT), "target": target, "weight": weight}
        case "linear_cross_entropy":
            return make_linear_loss_arguments(factory, row_count)
        case "silu_mul":
            return {"gate": factory.make_leaf(row_count, HIDDEN_SIZE), "up": factory.make_leaf(row_count, HIDDEN_SIZE)}
        case "swiglu":
            arguments = {"x": factory.make_leaf(row_count, FEATURE_COUNT)}
            for layer, shape in {
                1: (HIDDEN_SIZE, FEATURE_COUNT),
                2: (HIDDEN_SIZE, FEATURE_COUNT),
                3: (9, HIDDEN_SIZE),
            }.items():
                arguments |= {
                    f"w{layer}": factory.make_leaf(*shape, scale=0.3),
                    f"b{layer}": factory.make_leaf(shape[0], scale=0.3),
                }
            return arguments
    return {"input": factory.make_leaf(row_count, FEATURE_COUNT), "target": factory.make_leaf(row_count, FEATURE_COUNT)}


OPERATOR_NAMES = functional.__all__
TENSOR_ARGUMENTS = [(name, key) for name in OPERATOR_NAMES for key in make_arguments(name, TensorFactory("cpu"))]


def get_leaves(arguments):
    return {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}


def name_outputs(name, result):
    if isinstance(result, tuple):
        return dict(zip(("loss", "log_probs"), result, strict=True))
    return {"output" if name in ("log_softmax", "silu_mul", "swiglu") else "loss": result}


def make_upstream(outputs):
    return {
        name: TensorFactory(output.device, output.dtype).make_normal(*output.shape) for name, output in outputs.items()
    }


def compute_results(outputs, arguments, upstream=None, **keywords):
    """Returns the outputs and the gradients, under the goldens' names."""
    leaves, upstream = get_leaves(arguments), upstream or make_upstream(outputs)
    used = [outputs[name] for name in upstream]
    gradients = torch.autograd.grad(used, list(leaves.values()), list(upstream.values()), **keywords) if leaves else ()
    return outputs | {f"grad_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def run_operator(name, arguments, function=None):
    return compute_results(name_outputs(name, (function or getattr(functional, name))(**arguments)), arguments)


def compute_golden(name, arguments, upstream):
    def to_numpy(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().to("cpu", torch.float64 if value.is_floating_point() else torch.int64).numpy()

    module = importlib.import_module(f"kernelproof.goldens.{'pointwise_loss' if name in POINTWISE_LOSSES else name}")
    golden_arguments = {key: to_numpy(value) for key, value in arguments.items() if key != "workspace"}
    estimates = getattr(module, name)(
        **golden_arguments, upstream={key: to_numpy(value) for key, value in upstream.items()}
    )
    return {key: torch.tensor(estimate.value) for key, estimate in estimates.items()}


def assert_close(actual, expected, dtype=torch.float32):
    for name, result in actual.items():
        exact = expected[name].detach().cpu().double()
        tolerance = TOLERANCES[dtype] * float(exact.abs().max()) if exact.numel() else 0.0
        torch.testing.assert_close(
            result.detach().cpu().double(), exact, rtol=0, atol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )


def assert_matches_golden(name, arguments, results, dtype=torch.float32, upstream=None):
    outputs = {key: value for key, value in results.items() if not key.startswith("grad_")}
    assert_close(results, compute_golden(name, arguments, upstream or make_upstream(outputs)), dtype)
