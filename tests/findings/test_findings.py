"""Confirms each bug in docs/findings.md without the suite, by comparing a library's result with the exact value.

A test passes as long as its bug exists. Run with `pytest tests/findings -m slow -s` to see the numbers.
Without a GPU, the Triton libraries run under the interpreter.
"""

import math
from functools import partial
from importlib import import_module

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

pytestmark = pytest.mark.slow
HALF, BF16 = torch.float16, torch.bfloat16


def is_wrong(actual, expected, rtol=0.05):
    actual = float(actual)
    print(f"\ngot {actual:.6g}, expected {expected:.6g}")
    return not abs(actual - expected) <= rtol * abs(expected)


@pytest.fixture
def device_type(device):
    """Makes `device` the default device, and yields its type."""
    with torch.device(device):
        yield device.type


@pytest.fixture
def require_gpu(device_type):
    if device_type != "cuda":
        pytest.skip("needs a GPU")


def import_library(name):
    pytest.importorskip(name.partition(".")[0])
    return import_module(name)


@pytest.fixture
def liger(device_type):
    return import_library("liger_kernel.transformers.functional")


@pytest.fixture
def cce(device_type):
    stance = "force_eager" if device_type == "cpu" else "default"  # the library's backward compiles a sort
    with torch.compiler.set_stance(stance):
        yield import_library("cut_cross_entropy").linear_cross_entropy


@pytest.fixture
def fla(device_type):
    return import_library("fla.modules")


@pytest.fixture
def chunked(device_type):
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        pytest.skip(f"torch {torch.__version__} has no chunked linear_cross_entropy")
    return partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())


def make_leaf(values, dtype=torch.float32):
    return torch.as_tensor(values, dtype=dtype).clone().requires_grad_()


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def make_labels(row_count):
    return torch.zeros(row_count, dtype=torch.int64)


def get_gradient(loss, tensor, upstream=1.0):
    return torch.autograd.grad(loss, tensor, torch.full_like(loss, upstream), retain_graph=True)[0].clone()


def make_negated_view(tensor):
    """Returns the values of `tensor`, stored with the other sign, as `complex.conj().imag` has them."""
    return torch._neg_view(-tensor)


@pytest.mark.usefixtures("device_type")
class TestPyTorch:
    def test_total_of_losses(self):
        assert is_wrong(
            F.cross_entropy(zeros(10, 1000, dtype=HALF), make_labels(10), label_smoothing=0.1), math.log(1000)
        )

    def test_total_of_weights(self):
        logits = zeros(65520, 2, dtype=HALF)
        assert is_wrong(get_gradient(F.cross_entropy(logits, make_labels(65520)), logits, 1024)[0, 1], 512 / 65520)

    def test_sum_of_exponentials(self, device_type):
        if device_type != "cpu":
            pytest.skip("the bug occurs only on the CPU")
        assert is_wrong(F.log_softmax(make_leaf([6, 0], BF16), 0)[0], -math.log1p(math.exp(-6)))

    def test_sum_of_exponentials_overflows(self, device_type):
        if device_type != "cpu":
            pytest.skip("the bug occurs only on the CPU")
        assert is_wrong(F.log_softmax(zeros(65520, dtype=HALF), 0)[0], -math.log(65520))

    def test_mean_rounded_before_scaling(self):
        input = make_leaf([2**-12] * 5000, HALF)
        loss = F.mse_loss(input, torch.zeros_like(input))
        assert is_wrong(get_gradient(loss, input, 32768)[0], 2 * 2**-12 * 32768 / 5000)

    def test_square_overflows(self):
        assert is_wrong(F.mse_loss(make_leaf([300, 0], HALF), zeros(2, dtype=HALF)), 45000)

    def test_beta_rounded(self):
        assert is_wrong(F.smooth_l1_loss(make_leaf([100], HALF), zeros(1, dtype=HALF), beta=1e5), 0.05)

    def test_delta_rounded(self):
        input = make_leaf([1] * 32, HALF)  # on the CPU, only the vectorised loop has the bug
        assert is_wrong(
            get_gradient(F.huber_loss(input, torch.zeros_like(input), delta=1e-7, reduction="none"), input, 4096)[0],
            4096e-7,
        )

    def test_gate_gradient_overflows(self):
        gate, sigmoid = make_leaf([-10], HALF), 1 / (1 + math.exp(10))
        assert is_wrong(get_gradient(F.silu(gate) * 300, gate, 300), 90000 * sigmoid * (1 - 10 * (1 - sigmoid)))

    @pytest.mark.skipif("2.13" < torch.__version__[:4] < "2.16", reason="not measured on this version")
    @pytest.mark.parametrize("loss_function", [F.mse_loss, F.smooth_l1_loss])
    def test_scalar_loss_retains_unreduced_buffer(self, loss_function):
        held_bytes = loss_function(zeros(256, 256), zeros(256, 256)).untyped_storage().nbytes()
        assert is_wrong(held_bytes, 4) == (torch.__version__ < "2.16")

    def test_linear_with_large_stride(self, device_type):
        if device_type != "cuda":
            pytest.skip("the bug occurs only on a GPU")
        matrix = torch.zeros(2**31 + 64, dtype=HALF).as_strided((2, 3), (1, 2**30 + 8)).fill_(1)
        assert is_wrong(F.linear(torch.ones(2, 3, dtype=HALF), matrix, torch.ones(2, dtype=HALF))[0, 0], 4)


class TestChunkedPyTorch:
    def test_every_row_ignored(self, chunked):
        input = make_leaf([[1]])
        assert get_gradient(chunked(input, zeros(2, 1), make_labels(1) - 100), input).isnan().all()

    def test_loss_summed_in_16_bits(self, chunked):
        loss = chunked(zeros(1024, 1, dtype=BF16), zeros(1024, 1, dtype=BF16), make_labels(1024), reduction="sum")
        assert is_wrong(loss, 1024 * math.log(1024))

    def test_weight_gradient_summed_in_16_bits(self, chunked):
        matrix = zeros(1024, 1, dtype=BF16)
        loss = chunked(make_leaf([[1]] * 1024, BF16), matrix, make_labels(1024), reduction="sum")
        assert is_wrong(get_gradient(loss, matrix)[0], -1023)

    def test_loss_scaling(self, chunked):
        input = zeros(20000, 1, dtype=HALF)
        loss = chunked(input, make_leaf([[0], [2**-11]], HALF), make_labels(20000))
        assert is_wrong(get_gradient(loss, input, 32768)[0, 0], 32768 / 20000 * 2**-12)

    def test_masked_class_and_ignored_row(self, chunked):
        bias = torch.tensor([-math.inf, 0, 0])  # an ignored row reads class 0, and multiplies it by 0
        assert is_wrong(chunked(zeros(2, 1), zeros(3, 1), torch.tensor([1, -100]), linear_bias=bias), math.log(2))

    def test_too_many_targets(self, chunked):
        assert is_wrong(chunked(zeros(1, 1), zeros(2, 1), make_labels(2)), math.log(2))

    def test_too_many_class_weights(self, chunked):
        assert chunked(zeros(1, 1), zeros(2, 1), make_labels(1), weight=torch.ones(3)).isfinite()

    def test_tangent_dropped_without_requires_grad(self, chunked):
        with forward_ad.dual_level():
            input = forward_ad.make_dual(torch.zeros(1, 2), torch.eye(1, 2))
            assert forward_ad.unpack_dual(chunked(input, torch.eye(2), make_labels(1))).tangent is None

    def test_graph_break(self, chunked):
        torch.compiler.reset()
        traced = torch.compile(lambda *arguments: chunked(*arguments), fullgraph=True, backend="eager")
        with pytest.raises(Exception, match="warn"):
            traced(zeros(1, 1), zeros(2, 1), make_labels(1))


def compile_function(function):
    torch.compiler.reset()
    return torch.compile(lambda *arguments, **keywords: function(*arguments, **keywords))


@pytest.mark.usefixtures("device_type")
class TestCompiledPyTorch:
    def test_total_of_smoothed_losses(self, device_type):
        if device_type != "cpu":
            pytest.skip("a GPU fuses this size into one kernel, which keeps the total in float32")
        loss = compile_function(F.cross_entropy)(zeros(10, 1000, dtype=HALF), make_labels(10), label_smoothing=0.1)
        assert is_wrong(loss, math.log(1000))

    def test_total_of_weights(self):
        logits = zeros(65520, 2, dtype=HALF)
        loss = compile_function(F.cross_entropy)(logits, make_labels(65520))
        assert is_wrong(torch.autograd.grad(1024 * loss, logits)[0][0, 1], 512 / 65520)

    def test_negative_target(self, device_type):
        if device_type != "cuda":
            pytest.skip("the bug occurs only on a GPU")
        assert compile_function(F.cross_entropy)(zeros(2, 2), make_labels(2) - 1).isfinite()

    def test_negative_beta(self):
        assert compile_function(F.smooth_l1_loss)(zeros(2), zeros(2), beta=-1.0).isfinite()

    def test_no_elements(self):
        with pytest.raises(Exception, match="ZeroDivisionError"):
            compile_function(F.mse_loss)(zeros(0), zeros(0)).backward()

    def test_weighted_probabilities_of_dynamic_shape(self):
        if torch.__version__ >= "2.13":
            pytest.skip("torch 2.13 fixed the bug")
        weight = torch.ones(2)
        torch._dynamo.maybe_mark_dynamic(weight, 0)
        with pytest.raises(Exception, match="symbolic sizes"):
            compile_function(F.cross_entropy)(zeros(1, 2), torch.full((1, 2), 0.5), weight)


class TestLiger:
    def test_logits_overwritten(self, liger):
        logits = make_leaf([[3, 3]])
        liger.liger_cross_entropy(logits, make_labels(1))
        assert is_wrong(logits[0, 1], 3)

    def test_gate_overwritten(self, liger):
        gate = make_leaf([[3]])
        get_gradient(liger.liger_swiglu(gate, make_leaf([[2]])), gate)
        assert is_wrong(gate, 3)

    def test_second_backward(self, liger):
        matrix = zeros(2, 1)
        loss = liger.liger_fused_linear_cross_entropy(make_leaf([[1]]), matrix, make_labels(1))
        assert is_wrong([get_gradient(loss, matrix, 3) for _ in range(2)][1][1], 1.5)

    def test_frozen_input(self, liger):
        matrix = zeros(2, 1)
        liger.liger_fused_linear_cross_entropy(torch.ones(1, 1), matrix, make_labels(1)).backward()
        assert matrix.grad is None

    @pytest.mark.usefixtures("require_gpu")
    def test_loss_scaling(self, liger):
        logits = zeros(2048, 32000, dtype=HALF)
        loss = liger.liger_cross_entropy(logits, make_labels(2048))
        assert is_wrong(get_gradient(loss, logits, 32768)[0, 1], 32768 / 2048 / 32000)

    def test_masked_vocabulary(self, liger):
        logits = make_leaf([[-math.inf] * 40000 + [0] * 30000])
        assert is_wrong(liger.liger_cross_entropy(logits, make_labels(1) + 69999), math.log(30000))

    def test_stride_of_zero(self, liger):
        logits = torch.zeros(1, 2).expand(2, 2).requires_grad_()
        loss = liger.liger_cross_entropy(logits, torch.tensor([0, 1]))
        assert is_wrong(get_gradient(loss, logits)[0, 1], 0.25)

    def test_stepped_logits(self, liger):
        logits = torch.zeros(2, 4)[:, ::2].requires_grad_()
        assert is_wrong(get_gradient(liger.liger_cross_entropy(logits, make_labels(2)), logits)[0, 1], 0.25)

    def test_swiglu_second_backward(self, liger):
        gate = make_leaf([[0]])
        output = liger.liger_swiglu(gate, make_leaf([[2]]))
        assert is_wrong([get_gradient(output, gate) for _ in range(2)][1], 1)

    @pytest.mark.usefixtures("require_gpu")
    def test_total_of_weights(self, liger):
        loss = liger.liger_cross_entropy(zeros(70000, 2, dtype=HALF), make_labels(70000), torch.ones(2, dtype=HALF))
        assert is_wrong(loss, math.log(2))

    def test_smoothing_with_a_rounded_total_of_weights(self, liger):
        weight = torch.tensor([1, 1 + 2**-7], dtype=BF16)
        loss = liger.liger_cross_entropy(make_leaf([[-200, -200]], BF16), make_labels(1), weight, label_smoothing=0.5)
        assert is_wrong(loss, (1 + 2**-9) * math.log(2))

    @pytest.mark.parametrize(("accum_dtype", "has_bug"), [(None, True), (torch.float32, False)])
    def test_weight_gradient_summed_in_16_bits(self, liger, accum_dtype, has_bug):
        matrix = zeros(4096, 1, dtype=BF16)
        input = make_leaf([[1]] * 1024, BF16)
        options = {"reduction": "sum", "accum_dtype": accum_dtype}
        loss = liger.liger_fused_linear_cross_entropy(input, matrix, make_labels(1024), **options)
        assert is_wrong(get_gradient(loss, matrix)[0], -1024 * 4095 / 4096) == has_bug

    def test_no_rows(self, liger):
        with pytest.raises(RuntimeError):
            liger.liger_cross_entropy(zeros(0, 100), make_labels(0))

    def test_wide_gate(self, liger):
        with pytest.raises(RuntimeError):
            liger.liger_swiglu(zeros(1, 65537), zeros(1, 65537))

    def test_unknown_reduction(self, liger):
        assert liger.liger_cross_entropy(zeros(1, 2), make_labels(1), reduction="average").isfinite()

    @pytest.mark.usefixtures("require_gpu")  # the interpreter raises for the out-of-bounds access
    def test_negative_target(self, liger):
        assert liger.liger_fused_linear_cross_entropy(zeros(2, 1), zeros(2, 1), torch.tensor([0, -1])).isfinite()


class TestCutCrossEntropy:
    @pytest.mark.parametrize(("options", "has_bug"), [({}, True), ({"filter_eps": None}, False)])
    def test_small_terms_dropped(self, cce, options, has_bug):
        # All classes have equal weights, so the loss does not depend on the input.
        input, matrix = zeros(1, 16, dtype=BF16), make_leaf(torch.ones(8192, 16), BF16)
        actual = get_gradient(cce(input, matrix, make_labels(1), **options), input)[0, 0]
        assert is_wrong(1 + actual, 1) == has_bug

    def test_nan_is_lost(self, cce):
        matrix = torch.zeros(129, 16, dtype=BF16)
        matrix[128] = math.nan
        assert cce(torch.ones(1, 16, dtype=BF16), matrix, make_labels(1)).isfinite()

    def test_one_class_has_a_loss(self, cce):
        value = torch.full((1, 1), 1 + 2**-4 + 2**-6, dtype=BF16)
        assert is_wrong(1 + cce(value, 8 * value, make_labels(1)), 1, rtol=1e-3)

    def test_softcap_unmasks_padding(self, cce):
        loss = cce(zeros(1, 16, dtype=BF16), zeros(2, 16, dtype=BF16), make_labels(1), softcap=3.0)
        assert is_wrong(loss, math.log(2))

    @pytest.mark.usefixtures("require_gpu")
    def test_weight_gradient_summed_in_16_bits(self, cce):
        matrix = zeros(2, 16, dtype=BF16)
        loss = cce(torch.ones(2**17, 16, dtype=BF16), matrix, make_labels(2**17), reduction="sum")
        assert is_wrong(get_gradient(loss, matrix)[1, 0], 2**16)

    def test_every_row_ignored(self, cce):
        input = zeros(1, 16, dtype=BF16)
        with pytest.raises(ZeroDivisionError):
            cce(input, zeros(2, 16, dtype=BF16), make_labels(1) - 100).backward()

    def test_strided_matrix(self, cce):
        with pytest.raises(AssertionError):
            cce(zeros(1, 16, dtype=BF16), zeros(2, 32, dtype=BF16)[:, :16], make_labels(1)).backward()

    def test_autocast(self, cce, device_type):
        with torch.autocast(device_type, BF16), pytest.raises(AssertionError):
            cce(zeros(1, 16), zeros(2, 16), make_labels(1)).backward()

    def test_unreduced_loss_scaled_in_place(self, cce):
        loss = cce(zeros(1, 16, dtype=BF16), zeros(2, 16, dtype=BF16), make_labels(1), reduction="none")
        with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
            loss *= 2

    def test_negated_matrix(self, cce):
        input, matrix = torch.eye(1, 16, dtype=BF16), torch.eye(2, 16, dtype=BF16)
        assert is_wrong(cce(input, make_negated_view(matrix), make_labels(1)), math.log1p(1 / math.e))


class TestFla:
    @pytest.mark.usefixtures("require_gpu")
    def test_negative_target(self, fla):
        assert fla.FusedCrossEntropyLoss()(zeros(1, 2), make_labels(1) - 1).isfinite()

    @pytest.mark.usefixtures("require_gpu")
    def test_smoothing_above_one(self, fla):
        assert fla.FusedCrossEntropyLoss(label_smoothing=1.5)(zeros(1, 2), make_labels(1)).isfinite()

    def test_second_backward(self, fla):
        matrix = zeros(2, 1)
        loss = fla.FusedLinearCrossEntropyLoss()(make_leaf([[[1]]]), make_labels(1)[None], matrix)
        assert is_wrong([get_gradient(loss, matrix, 3) for _ in range(2)][1][1], 1.5)

    @pytest.mark.usefixtures("require_gpu")
    def test_loss_scaling(self, fla):
        input, matrix = zeros(1, 20000, 1, dtype=HALF), make_leaf([[0], [2**-11]], HALF)
        loss = fla.FusedLinearCrossEntropyLoss()(input, make_labels(20000)[None], matrix)
        assert is_wrong(get_gradient(loss, input, 32768)[0, 0], 32768 / 20000 * 2**-12)

    def test_unknown_reduction(self, fla):
        linear_loss = fla.fused_linear_cross_entropy.fused_linear_cross_entropy_loss
        assert linear_loss(zeros(1, 1), make_labels(1), zeros(2, 1), reduction="average").isfinite()

    def test_no_rows(self, fla):
        with pytest.raises(ZeroDivisionError):
            fla.FusedLinearCrossEntropyLoss()(zeros(1, 0, 1), make_labels(0)[None], zeros(2, 1))


SIGMOID_OF_ONE = 1 / (1 + 1 / math.e)
LOSSES = ["liger.cross_entropy", "liger.linear_loss", "fla.cross_entropy", "fla.linear_loss", "cce.linear_loss"]
GATES = ["liger.gate", "fla.gate"]


@pytest.fixture
def kernel(request):
    """The named kernel as a function of one 1 x 2 float16 tensor: the logits, or the gate with `up` = 1."""
    library_name = request.param.partition(".")[0]
    library = request.getfixturevalue(library_name)
    target, identity, up = make_labels(1), make_leaf(torch.eye(2), HALF), make_leaf([[1, 1]], HALF)
    return {
        "liger.cross_entropy": lambda x: library.liger_cross_entropy(x, target),
        "liger.linear_loss": lambda x: library.liger_fused_linear_cross_entropy(x, identity, target),
        "liger.gate": lambda x: library.liger_swiglu(x, up),
        # Unlike FusedCrossEntropyLoss, the function accepts CPU tensors.
        "fla.cross_entropy": lambda x: library.fused_cross_entropy.cross_entropy_loss(x, target)[0],
        "fla.linear_loss": lambda x: library.FusedLinearCrossEntropyLoss()(x[None], target[None], identity),
        "fla.gate": lambda x: library.activations.swiglu(x, up),
        "cce.linear_loss": lambda x: library(x, identity, target),
        "chunked.linear_loss": lambda x: library(x, identity, target),
    }[request.param]


class TestTransforms:
    """Bugs that the libraries share, since autograd and the dispatcher do not see a Triton launch."""

    @pytest.mark.parametrize(
        ("kernel", "expected"),
        [*((name, 0.25) for name in [*LOSSES, "chunked.linear_loss"]), *((name, 0.5) for name in GATES)],
        indirect=["kernel"],
    )
    def test_second_derivative_is_silently_zero(self, kernel, expected):
        input = zeros(1, 2, dtype=HALF)
        output = kernel(input.clone())
        upstream = torch.ones_like(output, requires_grad=True)  # with which `once_differentiable` would raise
        (first_derivative,) = torch.autograd.grad(output, input, upstream, create_graph=True)
        (first_derivative[0, 0] + 0 * input.sum()).backward()  # as a gradient penalty is added to another loss
        assert is_wrong(input.grad[0, 0], expected)

    @pytest.mark.parametrize("kernel", [*LOSSES, *GATES, "chunked.linear_loss"], indirect=True)
    def test_forward_mode_raises(self, kernel):
        """This is not a bug: the contract allows an error."""
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            kernel(forward_ad.make_dual(torch.zeros(1, 2, dtype=HALF), torch.ones(1, 2, dtype=HALF)))

    @pytest.mark.parametrize(
        ("kernel", "expected"),
        [*((name, -1.5) for name in LOSSES), *((name, 1.5) for name in GATES)],
        indirect=["kernel"],
    )
    def test_negated_upstream_gradient(self, kernel, expected):
        input = zeros(1, 2, dtype=HALF)
        output = kernel(input)
        (input_gradient,) = torch.autograd.grad(output, input, make_negated_view(torch.full_like(output, 3)))
        assert is_wrong(input_gradient[0, 0], expected)

    @pytest.mark.parametrize(
        ("kernel", "expected"),
        [
            ("fla.cross_entropy", -math.log(SIGMOID_OF_ONE)),
            ("fla.linear_loss", -math.log(SIGMOID_OF_ONE)),
            ("cce.linear_loss", -math.log(SIGMOID_OF_ONE)),
            *((name, SIGMOID_OF_ONE) for name in GATES),
        ],
        indirect=["kernel"],
    )
    def test_make_fx_drops_the_launch(self, kernel, expected):
        """Liger's losses are not affected: they call `item`, for which `make_fx` raises."""
        with torch.no_grad():
            graph = make_fx(kernel)(torch.tensor([[-3, 0]], dtype=HALF))
            assert is_wrong(graph(torch.tensor([[1, 0]], dtype=HALF)).flatten()[0], expected)
