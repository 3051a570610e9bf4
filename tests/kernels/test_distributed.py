"""Tests DTensors and sharded layers, on a fake process group that does not communicate."""

import copy

import pytest
import torch
import torch.distributed as distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from kernelproof.kernels import functional, nn

from .calls import (
    FEATURE_COUNT,
    HIDDEN_SIZE,
    OPERATOR_NAMES,
    TENSOR_ARGUMENTS,
    TensorFactory,
    assert_close,
    compute_results,
    make_arguments,
    make_upstream,
    name_outputs,
)


@pytest.fixture(scope="module")
def mesh(device):
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh(device.type, (1,))
    distributed.destroy_process_group()


@pytest.mark.parametrize(("name", "argument"), TENSOR_ARGUMENTS)
def test_dtensor_as_any_argument_is_rejected(name, argument, mesh, device):
    arguments = make_arguments(name, TensorFactory(device))
    arguments[argument] = DTensor.from_local(arguments[argument], mesh, [Shard(arguments[argument].ndim - 1)])
    with pytest.raises(TypeError, match=rf"^{argument} is a DTensor.*full_tensor"):
        getattr(functional, name)(**arguments)


def test_class_sharded_logits_are_rejected_under_compile(mesh, device):
    logits, target, _ = make_arguments("cross_entropy", TensorFactory(device)).values()
    torch.compiler.reset()
    with pytest.raises(TypeError, match="input is a DTensor"):
        torch.compile(functional.cross_entropy, backend="aot_eager")(
            DTensor.from_local(logits, mesh, [Shard(1)]), target
        )


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_dtensor_as_the_upstream_gradient_is_rejected(name, mesh, device):
    arguments = make_arguments(name, TensorFactory(device))
    outputs = name_outputs(name, getattr(functional, name)(**arguments))
    upstream = {key: DTensor.from_local(value, mesh, [Replicate()]) for key, value in make_upstream(outputs).items()}
    with pytest.raises(TypeError, match="upstream gradient is a DTensor"):
        compute_results(outputs, arguments, upstream)


def apply_tensor_parallelism(module, mesh, local):
    plan = {name: ColwiseParallel(use_local_output=local) for name in ("w1", "w2")}
    parallelize_module(module, mesh, plan | {"w3": RowwiseParallel()}, src_data_rank=None)  # no scatter


SHARDINGS = {
    "fully_shard_child": lambda module, mesh: fully_shard(module.w2, mesh=mesh),
    "fully_shard_parent": lambda module, mesh: fully_shard(module, mesh=mesh),
    "tensor_parallel_local": lambda module, mesh: apply_tensor_parallelism(module, mesh, True),
    "tensor_parallel_dtensor": lambda module, mesh: apply_tensor_parallelism(module, mesh, False),
}


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_swiglu_with_sharded_layers(sharding, mesh, device):
    def run_step(module):
        output = module(TensorFactory(device).make_leaf(5, FEATURE_COUNT))
        output.square().sum().backward()
        gradients = {name: parameter.grad for name, parameter in module.named_parameters()}
        local = {
            name: gradient.to_local() if isinstance(gradient, DTensor) else gradient
            for name, gradient in gradients.items()
        }
        return local | {"output": output.clone()}

    torch.manual_seed(0)
    plain = nn.SwiGLU(FEATURE_COUNT, HIDDEN_SIZE, device=device)
    sharded = copy.deepcopy(plain)
    SHARDINGS[sharding](sharded, mesh)
    assert_close(run_step(sharded), run_step(plain))
