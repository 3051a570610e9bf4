"""Compiles the kernels without a GPU, by calling the public functions with each launch replaced by a compilation.

Run as `python ahead_of_time.py TARGET DTYPE`. It prints each compiled variant, as JSON lines.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kernelproof.kernels import arguments, functional
from kernelproof.kernels.launch import speculation

TARGETS = {
    "sm80": GPUTarget("cuda", 80, 32),
    "sm90": GPUTarget("cuda", 90, 32),
    "sm100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
ALWAYS_VECTORIZED = ("elementwise_kernel", "pipelined_kernel")
VECTOR_LOAD = r"ld\.global\S*\.(?:v[48]|v2\.b64)|(?:global|buffer)_load_dwordx4"  # 16 bytes or more
INSTRUCTIONS = {
    "vector_loads": VECTOR_LOAD,
    "atomic_exchanges": r"atom\.\S*exch\.b64",
    "weak_64_bit_stores": r"st\.global\S*(?<!\.v2)\.b64",
}


def compile_instead_of_launching(target):
    variants, original_run = {}, triton.JITFunction.run

    def compile_variant(function, *args, grid, warmup, **kwargs):
        kernel = original_run(function, *args, grid=grid, warmup=True, **kwargs)
        variants[kernel.hash] = (
            kernel,
            dict(zip(function.arg_names, args, strict=True)).get("config_VECTORIZED", kernel.name in ALWAYS_VECTORIZED),
        )

    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_variant
    arguments.INTERPRETED = True  # This makes the argument checks accept CPU tensors.
    return variants


def call_all_operators(dtype):
    def make_leaf(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    def run_backward(*outputs):
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

    labels = torch.zeros(64, dtype=torch.int64)
    for logits in (
        make_leaf(64, 5000),
        make_leaf(64, 100),
        make_leaf(64, 5),
        make_leaf(100, 64).T,
        make_leaf(64, 10000)[:, ::2],
    ):
        run_backward(functional.cross_entropy(logits, labels))
    run_backward(functional.cross_entropy(make_leaf(64, 100), labels, reduction="none"))
    run_backward(*functional.cross_entropy(make_leaf(64, 5000), make_leaf(64, 5000), return_log_probs=True))
    run_backward(functional.log_softmax(make_leaf(64, 5000)))
    run_backward(functional.cross_entropy(make_leaf(1000, 5), labels.new_zeros(1000)))
    for row_count, class_count in ((512, 32768), (128, 262144), (2**18, 4)):
        run_backward(functional.cross_entropy(make_leaf(row_count, class_count), labels.new_zeros(row_count)))
    run_backward(functional.mse_loss(make_leaf(speculation.MIN_ELEMENTS), make_leaf(speculation.MIN_ELEMENTS)))
    run_backward(functional.linear_cross_entropy(make_leaf(64, 8), make_leaf(200, 8), labels, workspace=20000))
    run_backward(functional.silu_mul(make_leaf(8), make_leaf(8)))
    run_backward(
        functional.swiglu(make_leaf(2, 8), make_leaf(8, 8), None, make_leaf(8, 8), None, make_leaf(8, 8), None)
    )
    for reduction in ("mean", "none"):
        run_backward(functional.smooth_l1_loss(make_leaf(10000), make_leaf(10000), reduction=reduction))


if __name__ == "__main__":
    kernels = compile_instead_of_launching(TARGETS[sys.argv[1]])
    call_all_operators(getattr(torch, sys.argv[2]))
    for kernel, is_vectorized in kernels.values():
        assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
        counts = {name: len(re.findall(pattern, assembly)) for name, pattern in INSTRUCTIONS.items()}
        print(json.dumps({"name": kernel.name, "bytes": len(kernel.kernel), "is_vectorized": is_vectorized, **counts}))
