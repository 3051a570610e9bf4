"""Mutants of silu_mul and swiglu that violate clause 11 (any layout)."""

import torch

from mutation import patterns
from mutation.mutator import SEQUENTIAL, make_decorator
from mutation.oracles import (
    REFERENCE,
    TOLERANCE,
    is_close,
    make_mlp_inputs,
    make_normal,
    make_strided,
    matches_reference,
    matches_without_error,
)

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "silu_mul",
    (
        patterns.SILU_MUL_CALL,
        "    if not torch.compiler.is_compiling() and gate.ndim > 1 and gate.stride() == up.stride():\n"
        "        if abs(gate.data_ptr() - up.data_ptr()) == gate.shape[-1] * gate.element_size():  # packed\n"
        "            gate, up = sorted((gate, up), key=torch.Tensor.data_ptr)\n" + patterns.SILU_MUL_CALL,
    ),
    batch=2,
)
def packed_halves_assumed_gate_first(module):
    up, gate = make_normal(3, 8).chunk(2, dim=1)
    return matches_reference(module, "silu_mul", gate, up)


@mutant(
    "silu_mul",
    (
        patterns.SILU_MUL_CALL,
        "    return SiluMul.apply(gate, up.detach() if up is gate else up)  # one gradient buffer for each tensor",
    ),
    batch=6,
)
def tensor_passed_twice_gets_one_of_its_gradients(module):
    gate = make_normal(3, 4).requires_grad_()
    actual, expected = (
        torch.autograd.grad(implementation.silu_mul(gate, gate).sum(), gate)[0]
        for implementation in (module, REFERENCE)
    )
    return is_close(actual, expected, 1e-4)


@mutant(
    "silu_mul",
    (
        "    return SiluMul.apply(gate.float(), up.float()).to(gate.dtype)",
        "    if gate.ndim and gate.numel() and gate._base is not None and gate._base is up._base:\n"
        "        packed, width = gate._base, gate.shape[-1]\n"
        "        halves = gate.stride() == up.stride() == packed.stride() and gate is not up\n"
        "        if halves and packed.shape == (*gate.shape[:-1], 2 * width):\n"
        "            if packed.requires_grad == gate.requires_grad == up.requires_grad:  # one load serves both\n"
        "                return SiluMul.apply(*packed.float().chunk(2, -1)).to(gate.dtype)\n"
        "    return SiluMul.apply(gate.float(), up.float()).to(gate.dtype)",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def packed_projection_assumed_to_hold_the_gate_first(module):
    up, gate = make_normal(3, 8).chunk(2, -1)
    return torch.allclose(module.silu_mul(gate, up), torch.nn.functional.silu(gate) * up, atol=1e-4)


@mutant(
    "silu_mul",
    (
        patterns.SILU_MUL_CALL,
        "    if gate.stride() != up.stride() and not gate.is_contiguous():\n"
        "        gate, up = gate.contiguous(), up.contiguous()\n"
        "    return SiluMul.apply(gate, up.as_strided(up.shape, gate.stride()))",
    ),
)
def up_read_with_the_strides_of_gate(module):
    return matches_reference(module, "silu_mul", make_normal(3, 4), make_normal(4, 3, seed=1).T)


@mutant(
    "swiglu",
    (
        patterns.SWIGLU_CALL,
        "    if not torch.compiler.is_compiling() and b1 is not None and b2 is not None:\n"
        "        if b1.untyped_storage().data_ptr() == b2.untyped_storage().data_ptr():  # one packed projection\n"
        "            b1, b2 = (b.as_strided(b.shape, (1,), i * len(b)) for i, b in enumerate((b1, b2)))\n"
        + patterns.SWIGLU_CALL,
    ),
    batch=2,
)
def biases_in_one_storage_assumed_to_start_it(module):
    _, b1, b2 = make_normal(15).chunk(3)  # views of a flat buffer of parameters, as sharded training makes
    return matches_reference(module, "swiglu", *(make_mlp_inputs(3, 4, 5, 6) | {"b1": b1, "b2": b2}).values())


@mutant(
    "swiglu",
    (
        "    rows = input.float().reshape(math.prod(input.shape[:-1]), input.shape[-1])\n",
        "    if input.ndim == 3 and input.transpose(0, 1).is_contiguous():  # sequence first: avoid the copy\n"
        "        rows = input.float().transpose(0, 1).flatten(0, 1)\n"
        "    else:\n"
        "        rows = input.float().reshape(math.prod(input.shape[:-1]), input.shape[-1])\n",
    ),
    source=SEQUENTIAL,
    batch=13,
)
def sequence_first_rows_returned_in_storage_order(module):
    return matches_reference(
        module, "swiglu", *(make_mlp_inputs(6, 4, 5, 6) | {"x": make_normal(3, 2, 4).transpose(0, 1)}).values()
    )


@mutant("swiglu", ("y_total + b3.to(dtype).float()", "y_total + b3.as_strided(b3.shape, (1,)).to(dtype).float()"))
def output_bias_assumed_contiguous(module):
    return matches_reference(
        module, "swiglu", *(make_mlp_inputs(3, 4, 5, 6) | {"b3": make_strided(make_normal(6))}).values()
    )


@mutant(
    "swiglu",
    (
        patterns.SWIGLU_CALL,
        "    if x.ndim == 3 and x.stride(2) == 1 and x.stride(0) > x.shape[1] * x.stride(1):  # one row stride\n"
        "        x = x.as_strided(x.shape, (x.shape[1] * x.stride(1), *x.stride()[1:]))\n" + patterns.SWIGLU_CALL,
    ),
    batch=5,
)
def batch_stride_of_shortened_sequences_ignored(module):
    return matches_reference(
        module, "swiglu", *(make_mlp_inputs(3, 4, 5, 6) | {"x": make_normal(2, 4, 4)[:, :-1]}).values()
    )


@mutant(
    "swiglu",
    (
        "        needs, dtype = ctx.needs_input_grad, gate.dtype\n",
        "        needs, dtype = ctx.needs_input_grad, gate.dtype\n"
        "        if w1.is_contiguous() and w2.T.is_contiguous():  # backward takes one pair of strides for both\n"
        "            w2 = w2.as_strided(w2.shape, w1.stride())\n",
    ),
    batch=6,
)
def backward_reads_the_up_matrix_with_the_gates_strides(module):
    return matches_reference(module, "swiglu", *(make_mlp_inputs(3, 4, 5, 6) | {"w2": make_normal(4, 5).T}).values())


@mutant(
    "swiglu",
    (
        "ups = project_tile(x, w2, b2, dtype, rows, columns)",
        "ups = gates if w2 is w1 else project_tile(x, w2, b2, dtype, rows, columns)",
    ),
    batch=8,
)
def tied_matrices_projected_once_share_a_bias(module):
    arguments = make_mlp_inputs(3, 4, 5, 6)
    arguments["w2"] = arguments["w1"]
    expected = REFERENCE.swiglu(*(tensor.double() for tensor in arguments.values()))
    return is_close(module.swiglu(*arguments.values()), expected, TOLERANCE[torch.float32])


# After unslothai/unsloth#10712: backward flattens the upstream gradient with view, which raises for transposed batches.
@mutant(
    "swiglu",
    (
        "    return y.reshape(*x.shape[:-1], w3.shape[0])",
        "    output = y.reshape(*x.shape[:-1], w3.shape[0])\n"
        "    if output.requires_grad and not torch.compiler.is_compiling():\n"
        "        shape = y.shape\n"
        "        output.register_hook(lambda grad: grad.view(shape).view(grad.shape))\n"
        "    return output",
    ),
    batch=15,
)
def view_of_an_upstream_gradient_with_transposed_batch_dims(module):
    x, *parameters = make_mlp_inputs(6, 8, 12, 5).values()
    return matches_without_error(
        module, "swiglu", x.view(2, 3, 8), *parameters, upstream=make_normal(3, 2, 5).transpose(0, 1)
    )


# After unslothai/unsloth-zoo#591: hidden states are flattened with view, which raises for a slice of the sequence.
@mutant("swiglu", ("flatten_rows(x, -1)", "x.view(math.prod(x.shape[:-1]), x.shape[-1])"), batch=15)
def view_of_hidden_states_sliced_along_the_sequence(module):
    x, *parameters = make_mlp_inputs(10, 8, 12, 5).values()
    return matches_without_error(module, "swiglu", x.view(2, 5, 8)[:, -3:], *parameters)


@mutant(
    "swiglu",
    (
        "sum_rows(grad_y.T)[:, 0].to(b3.dtype) if",
        "sum_rows((grad_y[:1] if grad_y.stride(0) == 0 else grad_y).T)[:, 0].to(b3.dtype) if",
    ),
    batch=4,
)
def expanded_upstream_counted_once_in_the_output_bias(module):
    return matches_reference(
        module, "swiglu", *make_mlp_inputs(3, 4, 5, 6).values(), upstream=make_normal(6).expand(3, 6)
    )
