"""Helpers for oracles. They compare with float64 PyTorch and share no code with the suite that the mutants test."""

import contextlib
import itertools
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

# Relative to a tensor's largest element, and several roundings wide: a mutant must have a large error.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def make_normal(*shape, dtype=torch.float32, scale=1.0, shift=0.0, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale + shift).to(dtype)


def make_pair(*shape, **options):
    return make_normal(*shape, seed=1, **options), make_normal(*shape, seed=2, **options)


def make_labels(row_count, class_count):
    return torch.randint(class_count, (row_count,), generator=torch.Generator().manual_seed(3))


def make_class_weights(class_count):
    return torch.linspace(0.25, 3, class_count)


def make_loss_inputs(row_count, class_count, **options):
    return make_normal(row_count, class_count, **options), make_labels(row_count, class_count)


def make_linear_inputs(row_count, hidden_size, class_count, dtype=torch.float32):
    """The arguments of linear_cross_entropy."""
    matrix = make_normal(class_count, hidden_size, dtype=dtype, scale=hidden_size**-0.5, seed=1)
    return make_normal(row_count, hidden_size, dtype=dtype), matrix, make_labels(row_count, class_count)


def make_mlp_inputs(row_count, input_size, hidden_size, output_size, dtype=torch.float32):
    """The arguments of swiglu, by name."""
    arguments = {"x": make_normal(row_count, input_size, dtype=dtype)}
    shapes = [(hidden_size, input_size), (hidden_size, input_size), (output_size, hidden_size)]
    for layer, (fan_out, fan_in) in enumerate(shapes, start=1):
        arguments[f"w{layer}"] = make_normal(fan_out, fan_in, dtype=dtype, scale=fan_in**-0.5, seed=layer)
        arguments[f"b{layer}"] = make_normal(fan_out, dtype=dtype, seed=layer + 3)
    return arguments


def make_strided(tensor):
    """The same values, with a stride of 2 in the last dimension."""
    return torch.stack([tensor, torch.zeros_like(tensor)], dim=-1)[..., 0]


def compute_cross_entropy(input, target, weight=None, *, z_loss=0.0, softcap=None, return_log_probs=False, **options):
    dim = 0 if input.ndim == 1 else 1
    logits = input if softcap is None else softcap * torch.tanh(input / softcap)
    loss = functional.cross_entropy(logits, target, weight, **options)
    if z_loss:
        lse = logits.logsumexp(dim)
        is_valid = torch.ones_like(lse) if target.is_floating_point() else target != options.get("ignore_index", -100)
        penalties = z_loss * lse.square() * is_valid
        reduced = {"none": penalties, "sum": penalties.sum(), "mean": penalties.sum() / is_valid.sum()}
        loss = loss + reduced[options.get("reduction", "mean")]
    return (loss, logits.log_softmax(dim)) if return_log_probs else loss


def compute_linear_cross_entropy(input, linear_weight, target, *, linear_bias=None, **options):
    return compute_cross_entropy(functional.linear(input, linear_weight, linear_bias), target, **options)


def compute_swiglu(x, w1, b1, w2, b2, w3, b3):
    return functional.linear(functional.silu(functional.linear(x, w1, b1)) * functional.linear(x, w2, b2), w3, b3)


REFERENCE = SimpleNamespace(
    log_softmax=lambda input, dim=-1: input.log_softmax(dim),
    cross_entropy=compute_cross_entropy,
    linear_cross_entropy=compute_linear_cross_entropy,
    silu_mul=lambda gate, up: functional.silu(gate) * up,
    swiglu=compute_swiglu,
    smooth_l1_loss=functional.smooth_l1_loss,
    huber_loss=functional.huber_loss,
    l1_loss=functional.l1_loss,
    mse_loss=functional.mse_loss,
)


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def run_forward_backward(function, arguments, options, upstream=None, frozen=(), autocast=None):
    """The outputs, then the gradient of each floating-point argument whose position or name is not frozen."""
    values = dict(enumerate(arguments)) | options
    differentiable_keys = [key for key, value in values.items() if is_float(value) and key not in (*frozen, "weight")]
    values |= {key: values[key].detach().requires_grad_() for key in differentiable_keys}
    with torch.autocast("cpu", dtype=autocast, enabled=autocast is not None):
        outputs = function(*(values[index] for index in range(len(arguments))), **{key: values[key] for key in options})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    upstreams = [make_upstream(output, upstream) for output in outputs]
    gradients = torch.autograd.grad(outputs, [values[key] for key in differentiable_keys], upstreams, allow_unused=True)
    return [*(output.detach() for output in outputs), *gradients]


def make_upstream(output, upstream):
    if upstream is None:  # values that every dtype represents exactly
        return make_normal(*output.shape, dtype=torch.bfloat16, seed=9).to(output.dtype)
    return upstream.to(output.dtype) if torch.is_tensor(upstream) else torch.full_like(output, upstream)


def to_float64(value):
    if not torch.is_tensor(value):
        return value
    return value.to(torch.float64 if is_float(value) else value.dtype, copy=True)


def is_close(actual, expected, tolerance):
    if actual is None or actual.shape != expected.shape:
        return False
    finite = expected[expected.isfinite()]
    limit = tolerance * finite.abs().max().item() if finite.numel() else 0.0
    return torch.allclose(actual.double(), expected.double(), rtol=0, atol=limit, equal_nan=True)


def matches_reference(module, operator, *arguments, upstream=None, frozen=(), autocast=None, tolerance=None, **options):
    """Whether every output and gradient is close to float64 PyTorch's."""
    float64_options = {key: to_float64(value) for key, value in options.items()}
    float64_arguments = [to_float64(value) for value in arguments]
    expected = run_forward_backward(getattr(REFERENCE, operator), float64_arguments, float64_options, upstream, frozen)
    actual = run_forward_backward(getattr(module, operator), arguments, options, upstream, frozen, autocast)
    tolerance = tolerance or TOLERANCE[autocast or arguments[0].dtype]
    return all(is_close(*tensors, tolerance) for tensors in zip(actual, expected, strict=True))


def matches_without_error(module, operator, *arguments, **options):
    """For mutants that raise. Other oracles let an exception propagate, since it indicates a broken edit."""
    try:
        return matches_reference(module, operator, *arguments, **options)
    except (RuntimeError, ValueError, IndexError):
        return False


def raises_error(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (RuntimeError, ValueError, IndexError):
        return True
    return False


def raises_or_returns_nan(function, *arguments, **options):
    return raises_error(function, *arguments, **options) or bool(function(*arguments, **options).isnan().any())


def is_backward_repeatable(output, leaf):
    upstream = torch.full_like(output, 3)
    first = torch.autograd.grad(output, leaf, upstream, retain_graph=True)[0].clone()
    return is_close(torch.autograd.grad(output, leaf, upstream)[0], first, TOLERANCE[leaf.dtype])


@contextlib.contextmanager
def poison_allocations():
    """In deterministic mode torch.empty fills its memory with NaN."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled)


def measure_memory(function):
    """The peak bytes that `function` allocates, and the bytes still allocated while its result is alive."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = function()
    del result
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    allocated_bytes = list(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return SimpleNamespace(peak_bytes=max(allocated_bytes), retained_bytes=allocated_bytes[-1])


def compile_operator(module, operator):
    """A namespace with `operator` compiled as one graph. The eager backend skips code generation."""
    torch.compiler.reset()
    return SimpleNamespace(**{operator: torch.compile(getattr(module, operator), backend="eager", fullgraph=True)})


def runs_without_host_sync(function, *arguments, **options):
    """Reading a value, or a shape that depends on values, synchronizes the host with an accelerator."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        run_forward_backward(function, arguments, options)
    return not {"aten::_local_scalar_dense", "aten::nonzero"} & {event.name for event in profiler.events()}
