"""Restricted interfaces, like those of typical kernels, that wrap a mutated cross entropy."""

import inspect
import tempfile
from types import SimpleNamespace

import torch

from kernelproof import interpreter
from mutation.mutator import REPOSITORY, apply_mutation, load_module


def restrict_to_two_options(function):
    def cross_entropy(input, target, *, ignore_index=-100, reduction="mean"):
        return function(input, target, ignore_index=ignore_index, reduction=reduction)

    return cross_entropy


def restrict_to_forward(function):
    def cross_entropy(input, target, **options):
        if input.requires_grad or target.requires_grad:
            raise NotImplementedError("forward only")
        return function(input, target, **options)

    return cross_entropy


VARIANTS = {"two_options": restrict_to_two_options, "forward_only": restrict_to_forward}


def write_variant(variant, path):
    """Returns a file for `--impl` that has the cross entropy of the file `path` behind the interface `variant`."""
    restrict = VARIANTS[variant]
    output_path = path.with_name(f"{path.stem}_{variant}.py")
    last_line = f"cross_entropy = {restrict.__name__}({path.stem}.cross_entropy)"
    output_path.write_text(f"import {path.stem}\n\n{inspect.getsource(restrict)}\n{last_line}\n")
    return output_path


def _route_two_options(mutated, correct):
    def cross_entropy(input, target, weight=None, **options):
        is_supported = weight is None and options.keys() <= {"ignore_index", "reduction"}
        return (mutated if is_supported else correct)(input, target, weight, **options)

    return cross_entropy


def _route_forward(mutated, correct):
    def replace_values(output, values):
        return values + (output - output.detach()).nan_to_num()

    def cross_entropy(input, target, *arguments, **options):
        values = mutated(input.detach(), target.detach(), *arguments, **options)
        if not torch.is_grad_enabled() or not (input.requires_grad or target.requires_grad):
            return values
        outputs = correct(input, target, *arguments, **options)
        return (
            tuple(map(replace_values, outputs, values))
            if isinstance(values, tuple)
            else replace_values(outputs, values)
        )

    return cross_entropy


def applies_to_variant(mutant, variant):
    """Whether the mutant's oracle still fails when only the variant's calls reach the mutated code.

    The other calls, and for a forward-only variant all gradients, come from the correct source.
    """
    if mutant.operator != "cross_entropy":
        return False
    interpreter.enable()
    route = _route_two_options if variant == "two_options" else _route_forward
    with tempfile.TemporaryDirectory() as directory:
        paths = (REPOSITORY / mutant.source, apply_mutation(mutant, directory))
        correct, mutated = (load_module(path).cross_entropy for path in paths)
        modules = [SimpleNamespace(cross_entropy=route(function, correct)) for function in (correct, mutated)]
        return [mutant.oracle(module) for module in modules] == [True, False]
