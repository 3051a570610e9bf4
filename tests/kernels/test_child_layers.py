"""A module that fuses its linear layers must call any that is hooked, wrapped or reparametrized."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from kernelproof.kernels import nn

from .calls import CLASS_COUNT, FEATURE_COUNT, HIDDEN_SIZE, TensorFactory, assert_close, compute_results


class LowRankAdapter(torch.nn.Module):
    """Exposes its base layer's `weight` and `bias`, as PEFT's wrappers do."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, 2, device=base.weight.device)
        self.up = torch.nn.Linear(2, base.out_features, device=base.weight.device)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, input):
        return self.base(input) + self.up(self.down(input))


class DoublingLinear(torch.nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class DoublingWeight(torch.nn.Parameter):
    """Has its own `linear`, as a quantized weight does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return 2 * result if function is F.linear else result


CHANGES = {
    "forward_hook": lambda layer: layer.register_forward_hook(lambda _, inputs, output: 2 * output),
    "forward_pre_hook": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
    "backward_hook": lambda layer: layer.register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],)),
    "backward_pre_hook": lambda layer: layer.register_full_backward_pre_hook(lambda _, upstream: (2 * upstream[0],)),
    "instance_forward": lambda layer: setattr(layer, "forward", lambda x: 2 * F.linear(x, layer.weight, layer.bias)),
    "subclass": lambda layer: setattr(layer, "__class__", DoublingLinear),
    "weight_subclass": lambda layer: setattr(layer, "weight", DoublingWeight(layer.weight.detach())),
    "adapter": LowRankAdapter,
    "sequential": lambda layer: torch.nn.Sequential(layer, torch.nn.Tanh()),
    "spectral_norm_hook": torch.nn.utils.spectral_norm,
    "spectral_norm_parametrization": parametrizations.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}
CHILDREN = ("w1", "w2", "w3", "linear")


def make_model(child, device):
    """Returns the module that has `child`, a function that calls it, and a reference that calls its children."""
    torch.manual_seed(0)
    if child != "linear":
        mlp = nn.SwiGLU(FEATURE_COUNT, HIDDEN_SIZE, device=device)
        return mlp, mlp, lambda x: mlp.w3(F.silu(mlp.w1(x)) * mlp.w2(x))
    head = nn.LinearCrossEntropyLoss(FEATURE_COUNT, CLASS_COUNT, bias=True, reduction="none", device=device)
    target = TensorFactory(device).make_labels(CLASS_COUNT, 2, 3)
    return head, lambda x: head(x, target), lambda x: F.cross_entropy(head.linear(x).mT, target, reduction="none")


def assert_same_results(module, function, reference, device):
    x = TensorFactory(device).make_leaf(2, 3, FEATURE_COUNT)
    leaves = dict(module.named_parameters(), x=x)
    assert_close(compute_results({"output": function(x)}, leaves), compute_results({"output": reference(x)}, leaves))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("child", CHILDREN)
def test_changed_layer_is_called(child, change, device):
    module, function, reference = make_model(child, device)
    changed = CHANGES[change](getattr(module, child))
    if isinstance(changed, torch.nn.Module):
        setattr(module, child, changed)
    module.eval()  # In training, each call of a spectral norm changes its state.
    assert_same_results(module, function, reference, device)


@pytest.mark.parametrize("hook", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize("child", ["w1", "linear"])
def test_global_hook_is_called_for_the_layer(child, hook, device, monkeypatch):
    monkeypatch.setattr(
        torch.nn.modules.module, "_global_is_full_backward_hook", None
    )  # Removing a hook leaves it set.
    module, function, _ = make_model(child, device)
    called = []
    with getattr(torch.nn.modules.module, f"register_module_{hook}")(lambda layer, *_: called.append(layer)):
        function(TensorFactory(device).make_leaf(2, 3, FEATURE_COUNT)).sum().backward()
    assert getattr(module, child) in called


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("child", ["w1", "linear"])
def test_module_compiles_as_one_graph(child, adapted, device):
    module, function, reference = make_model(child, device)
    if adapted:
        setattr(module, child, LowRankAdapter(getattr(module, child)))
    operators = set()

    def record_operators(graph, inputs):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    assert_same_results(module, torch.compile(function, backend=record_operators, fullgraph=True), reference, device)
    fused, unfused = ("swiglu", "silu_mul") if child == "w1" else ("linear_cross_entropy", "cross_entropy")
    assert f"kernelproof.{unfused if adapted else fused}.default" in operators


@pytest.mark.parametrize("child", ["w1", "linear"])
def test_plain_layers_are_fused(child, device, monkeypatch):
    monkeypatch.setattr(F, "linear", lambda *_: pytest.fail("a plain layer was called"))
    make_model(child, device)[1](TensorFactory(device).make_leaf(2, 3, FEATURE_COUNT))
