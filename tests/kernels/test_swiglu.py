import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelproof.kernels import functional
from kernelproof.kernels.launch import dispatch

from .calls import FEATURE_COUNT, HIDDEN_SIZE, TensorFactory, assert_matches_golden, make_arguments, run_operator

INPUTS = ("x", "w1", "b1", "w2", "b2", "w3", "b3")


class AllocationRecorder(TorchDispatchMode):
    """Collects the storages of every tensor that an operator returns."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):  # The storage stays alive, so that no address is reused.
                self.storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return result


def get_addresses(*tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@pytest.mark.parametrize("autocast", [False, True])
def test_swiglu_saves_at_most_two_hidden_sized_tensors(autocast, device):
    row_count, saved = 50, []
    arguments = make_arguments("swiglu", TensorFactory(device), row_count)
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    )
    with hooks, torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        functional.swiglu(**arguments)
    item_bytes = 2 if autocast else 4
    input_element_count = sum(tensor.numel() for tensor in arguments.values())
    assert (
        0
        < sum(tensor.untyped_storage().nbytes() for tensor in saved)
        <= item_bytes * (input_element_count + 2 * row_count * HIDDEN_SIZE)
    )


@pytest.mark.parametrize("subset", range(2 ** len(INPUTS)), ids="{:07b}".format)
def test_swiglu_with_every_subset_of_frozen_inputs(subset, device):
    arguments = make_arguments("swiglu", TensorFactory(device))
    for bit, name in enumerate(INPUTS):
        arguments[name].requires_grad_(bool(subset >> bit & 1))
    assert_matches_golden("swiglu", arguments, run_operator("swiglu", arguments))


@pytest.mark.parametrize("frozen", [(), ("w3",), INPUTS[:5]], ids="+".join)
def test_keeping_the_hidden_tensor_changes_no_bit(frozen, device):
    arguments = make_arguments("swiglu", TensorFactory(device))
    leaves = [tensor for name, tensor in arguments.items() if tensor.requires_grad_(name not in frozen).requires_grad]
    outputs = [functional.swiglu(**arguments, keep_hidden=keep) for keep in (False, True)]
    default_count, keep_hidden_count = (len(output.grad_fn.saved_tensors) for output in outputs)
    assert keep_hidden_count == default_count + ("w3" not in frozen)
    gradients = [torch.autograd.grad(output, leaves, output.detach(), retain_graph=True) for output in outputs * 2]
    assert all(torch.equal(*pair) for others in gradients[1:] for pair in zip(gradients[0], others, strict=True))


@pytest.mark.parametrize("leading_shape", [(), (2, 3), (2, 0)], ids=str)
def test_swiglu_takes_any_leading_dimensions(leading_shape, device):
    factory = TensorFactory(device)
    arguments = make_arguments("swiglu", factory) | {"x": factory.make_leaf(*leading_shape, FEATURE_COUNT)}
    assert_matches_golden("swiglu", arguments, run_operator("swiglu", arguments))


@pytest.mark.parametrize("packing", ["halves", "interleaved"])
@pytest.mark.parametrize("shape", [(6, 14), (3, 4096), (2, 3, 48)], ids=str)
def test_packed_halves_are_not_copied(shape, packing, device, monkeypatch):
    monkeypatch.setattr(dispatch, "PASSIVE_MODES", (AllocationRecorder,))  # A custom operator would hide its copies.
    packed = TensorFactory(device).make_leaf(*shape)
    gate, up = packed.chunk(2, -1) if packing == "halves" else (packed[..., ::2], packed[..., 1::2])
    upstream = TensorFactory(device).make_normal(*gate.shape)
    with AllocationRecorder() as allocations:
        output = functional.silu_mul(gate, up)
        grad_gate, grad_up = torch.autograd.grad(output, (gate, up), upstream)
    assert allocations.storages.keys() - get_addresses(packed, upstream) == get_addresses(output, grad_gate, grad_up)
    assert_matches_golden(
        "silu_mul", {"gate": gate, "up": up}, {"output": output, "grad_gate": grad_gate, "grad_up": grad_up}
    )
