"""Scenarios for a single call."""

import traceback

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..schema.case import Case
from ..schema.case_result import Measurement, make_failure
from ..schema.clause import Clause
from ..tensors.buffers import have_same_bits
from ..tensors.case_tensors import CaseTensors
from .calls import Results, get_backward_roots, run_backward, run_forward, run_forward_backward
from .context import ScenarioContext
from .exceptions import translate_implementation_errors
from .registry import scenario


@scenario("values", is_single_call=True)
def check_values(context: ScenarioContext, case: Case, *, bias: bool = False) -> list[Measurement]:
    case_tensors = context.make_tensors(case)
    return (
        context.compare_with_reference(case_tensors, run_forward_backward(context.function, case_tensors), bias=bias)
        + case_tensors.check_inputs_unchanged()
    )


@scenario("rounding", is_single_call=True)
def check_rounding(context: ScenarioContext, case: Case) -> list[Measurement]:
    return check_values(context, case, bias=True)


@scenario("forward", is_single_call=True)
def check_forward(context: ScenarioContext, case: Case) -> list[Measurement]:
    case_tensors = context.make_tensors(case)
    return (
        context.compare_with_reference(case_tensors, run_forward(context.function, case_tensors))
        + case_tensors.check_inputs_unchanged()
    )


@scenario("no_grad", is_single_call=True)
def check_no_grad(context: ScenarioContext, case: Case) -> list[Measurement]:
    with torch.no_grad():
        return check_forward(context, case)


@scenario("inference")
def check_inference_mode(context: ScenarioContext, case: Case) -> list[Measurement]:
    with torch.inference_mode():
        return check_forward(context, case)


@scenario("derived")
def check_non_leaf_inputs(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Passes non-leaf inputs, as a model does. Arguments with `may_share` are chunks of one tensor."""
    measurements = []
    shared = [argument.name for argument in context.operator.get_inputs(case) if argument.may_share]
    supports_halves = context.domain.contains_case(case.replace_fields(layouts=dict.fromkeys(shared, "half")))
    for dim, order in ((-1, 1), (-1, -1), (0, 1), (0, -1))[0 if supports_halves else 2 :]:
        case_tensors = context.make_tensors(case)
        inputs = {name: tensor.clone() for name, tensor in case_tensors.inputs.items()}
        for argument in (argument for argument in context.operator.get_inputs(case) if argument.may_share):
            if peer := case_tensors.operator.get_storage_peer(
                case.replace_fields(layouts={argument.name: "half"}), argument.name
            ):
                names = [peer, argument.name][::order]
                inputs |= zip(names, torch.cat([inputs[name] for name in names], dim).chunk(2, dim), strict=True)
        outputs = run_forward(context.function, case_tensors, case_tensors.alias_mutated(inputs))
        measurements += context.compare_with_reference(case_tensors, outputs | run_backward(case_tensors, outputs))
        changed = (
            name
            for name in inputs.keys() - case_tensors.mutated_tensors
            if not have_same_bits(inputs[name], case_tensors.inputs[name])
        )
        measurements += [
            make_failure("overwritten", f"{name} was overwritten", name, Clause.INPUTS_UNCHANGED) for name in changed
        ]
        if all(tensor._base is None for tensor in inputs.values()):
            break  # nothing is packed, so there is no other way to pack it
    return measurements


@scenario("default_dtype")
def check_default_dtypes(context: ScenarioContext, case: Case) -> list[Measurement]:
    """Changes torch's default dtype, which affects every buffer that is allocated without a dtype."""
    measurements, original_dtype = [], torch.get_default_dtype()
    for default in (torch.bfloat16, torch.float64):
        case_tensors = context.make_tensors(case)
        case_tensors.allocate_upstreams()
        torch.set_default_dtype(default)
        try:
            results = run_forward_backward(context.function, case_tensors)
        finally:
            torch.set_default_dtype(original_dtype)
        measurements += context.compare_with_reference(case_tensors, results)
    return measurements


def _forward_in_checkpoint(context: ScenarioContext, case_tensors: CaseTensors, *, reentrant: bool) -> Results:
    def call_function(*tensors: Tensor) -> tuple[Tensor, ...]:
        # The recomputation needs the original values, so mutated inputs are copied inside the checkpoint.
        arguments, keywords = case_tensors.bind_arguments(
            case_tensors.copy_mutated(dict(zip(case_tensors.inputs, tensors, strict=True)))
        )
        result: tuple[Tensor, ...] = context.function(*arguments, **keywords)
        return result

    def run_checkpoint(*_: object, **__: object) -> object:
        try:
            return checkpoint(
                call_function, *case_tensors.inputs.values(), use_reentrant=reentrant, preserve_rng_state=False
            )
        except BaseException as error:
            # In torch 2.11, checkpoint's saved tensor hooks stay installed while the traceback keeps its frame.
            traceback.clear_frames(error.__traceback__)
            raise

    return run_forward(run_checkpoint, case_tensors)


@scenario("checkpoint", rereads_inputs=True)
def check_checkpointing(context: ScenarioContext, case: Case) -> list[Measurement]:
    measurements = []
    for reentrant in (False, True):
        case_tensors = context.make_tensors(case)
        outputs = _forward_in_checkpoint(context, case_tensors, reentrant=reentrant)
        roots, upstream = get_backward_roots(case_tensors, outputs)
        with translate_implementation_errors():
            torch.autograd.backward(roots, upstream)  # reentrant checkpointing does not support autograd.grad
        gradients = {f"grad_{name}": leaf.grad for name, leaf in case_tensors.inputs_requiring_grad.items()}
        measurements += (
            context.compare_with_reference(case_tensors, outputs | gradients) + case_tensors.check_inputs_unchanged()
        )
    return measurements
