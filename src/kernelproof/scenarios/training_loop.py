"""Scenarios for what a training loop does with a result, a gradient or a batch."""

from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..arrays import to_float64
from ..goldens.precision import EXACT, BoundedValue
from ..schema.case import Case
from ..schema.case_result import Measurement, make_failure
from ..tensors.case_tensors import CaseTensors
from .calls import get_backward_roots, map_outputs, run_backward, run_forward, run_forward_backward
from .context import ScenarioContext, create_reference
from .exceptions import suppress_implementation_errors, translate_implementation_errors
from .invalid_arguments import run_valid_call
from .registry import scenario

# Each micro-batch uses the inputs a second time at this point relative to the call. Autograd runs later uses first.
TIED_USES = (None, "before", "after")


@scenario("result_in_place")
def check_result_in_place(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Doubles each result in place before backward, and halves its upstream gradient.

    Only a result that backward may need, such as that of `log_softmax`, may make it raise.
    """

    def run_with_doubled(name: str) -> list[Measurement]:
        case_tensors = context.make_tensors(case)
        outputs = run_forward(context.function, case_tensors)
        original_outputs = {other: tensor.detach().clone() for other, tensor in outputs.items()}
        with translate_implementation_errors():
            outputs[name] *= 2
        return context.compare_with_reference(
            case_tensors, original_outputs | run_backward(case_tensors, outputs | {name: outputs[name] / 2})
        )

    run_valid_call(context, case)
    measurements = [Measurement("error", False)]
    for output in context.operator.get_differentiable_outputs(case):
        with suppress_implementation_errors() if output.may_be_saved else nullcontext():
            measurements += run_with_doubled(output.name)
    return measurements


@scenario("gradient_accumulation")
def check_gradient_accumulation(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Runs micro-batches into the `.grad` of parameters that have a second use, as tied embeddings do."""
    case_tensors, precision = (
        context.make_tensors(case),
        context.comparator.tolerances.get_precision(context.comparator.profile, case.dtype),
    )
    parameters = {
        name: torch.nn.Parameter(tensor.detach()) for name, tensor in case_tensors.inputs_requiring_grad.items()
    }
    hook_counts: Counter[str] = Counter()
    for name, parameter in parameters.items():
        parameter.register_post_accumulate_grad_hook(partial(lambda name, _: hook_counts.update([name]), name))
    terms: dict[str, list[BoundedValue]] = {name: [] for name in parameters}
    for tied_use in TIED_USES:
        case_tensors.refill_buffers()
        golden = create_reference(case_tensors.values, case_tensors.used_upstreams).evaluate_golden(precision)
        tied_gradients = {}
        for name, parameter in parameters.items():
            terms[name].append(gradient := golden[f"grad_{name}"])
            if tied_use:  # both terms have a similar magnitude, so that the sum shows an error in either
                tied_gradients[name] = torch.as_tensor(gradient.value / 2).to(parameter)
                terms[name].append(BoundedValue(to_float64(tied_gradients[name]), 0.0))
        _run_micro_batch(context, case_tensors, parameters, tied_gradients, tied_use)

    expected, results = {}, {}
    for name, parameter in parameters.items():
        total, magnitude = BoundedValue(0.0, 0.0), 0.0
        for term in terms[name]:
            total, magnitude = EXACT.add(total, term), magnitude + abs(term.value) + term.error
        # Each term is rounded, and so is each partial sum.
        rounding_error = len(terms[name]) * precision.operand(magnitude)
        expected[f"grad_{name}"] = BoundedValue(total.value, total.error + rounding_error)
        results[f"grad_{name}"] = parameter.grad
    measurements = context.compare_with(case, expected, results)
    for name in (name for name in parameters if hook_counts[name] != len(TIED_USES)):
        message = f"{len(TIED_USES)} backward passes accumulated into {name}.grad {hook_counts[name]} times"
        measurements.append(make_failure("malformed", f"{message}, where DDP and FSDP expect one each", f"grad_{name}"))
    return measurements


def _run_micro_batch(
    context: ScenarioContext,
    case_tensors: CaseTensors,
    parameters: dict[str, Any],
    tied_gradients: dict[str, Tensor],
    tied_use: str | None,
) -> None:
    def use_parameters(when: str) -> list[Tensor]:
        return [parameters[name].clone() for name in tied_gradients if tied_use == when]

    tied_outputs = use_parameters("before")
    outputs = run_forward(context.function, case_tensors, case_tensors.copy_mutated(case_tensors.inputs | parameters))
    tied_outputs += use_parameters("after")
    roots, upstream = get_backward_roots(case_tensors, outputs)
    gradients = [gradient.clone() for gradient in (*upstream, *tied_gradients.values())]
    with translate_implementation_errors():
        torch.autograd.backward([*roots, *tied_outputs], gradients)


@scenario("evaluation_first", shrink_attempts=0, needs_new_process=True)
def check_evaluation_first(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Evaluates under `inference_mode` before the first training step, so that lazily made state is made there."""
    with torch.inference_mode():
        run_forward(context.function, context.make_tensors(case))
    case_tensors = context.make_tensors(case.replace_fields(seed=case.seed + 1))
    return context.compare_with_reference(case_tensors, run_forward_backward(context.function, case_tensors))


@scenario("leading_dimensions", shrink_attempts=0)
def check_leading_dimensions(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Passes the rows as (2, rows / 2), which a kernel may reject.

    They are first contiguous, then all but the last position of a longer sequence, so that flattening them copies.
    """
    run_valid_call(context, case)
    operator, measurements = context.operator, [Measurement("wrong", False)]
    row_arguments = [argument.name for argument in operator.get_inputs(case) if operator.batch_axis in argument.axes]

    def unflatten_rows(tensor: Tensor, *, sliced: bool) -> Tensor:
        unflattened = tensor.unflatten(0, (2, -1))
        return torch.cat([unflattened, unflattened[:, :1]], 1)[:, :-1] if sliced else unflattened

    def flatten_rows(output: Any) -> Any:
        return output.flatten(0, 1) if isinstance(output, Tensor) and output.ndim > 1 else output

    def call_and_flatten(*arguments: Any, **keywords: Any) -> Any:
        return map_outputs(flatten_rows, context.function(*arguments, **keywords))

    for sliced in (False,) if context.domain.get_names("contiguous") else (False, True):
        case_tensors = context.make_tensors(case)
        inputs = case_tensors.inputs | {
            name: unflatten_rows(case_tensors.inputs[name], sliced=sliced) for name in row_arguments
        }
        with suppress_implementation_errors():
            outputs = run_forward(call_and_flatten, case_tensors, case_tensors.alias_mutated(inputs))
            measurements += context.compare_with_reference(case_tensors, outputs | run_backward(case_tensors, outputs))
    return measurements
