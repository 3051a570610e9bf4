"""Builds the cases that the options of `kernelproof bench` select."""

import json
from collections.abc import Iterator
from contextlib import suppress

from ..errors import UsageError, parse_choice
from ..operators.constraints import Sizes
from ..operators.spec import Operator
from ..schema.case import Case, Scalar
from ..serialization import convert_to_usage_error


def _parse_sizes(operator: Operator, text: str) -> Sizes:
    axes, parts = operator.ranks[0], text.lower().replace(",", "x").split("x")
    if len(parts) != len(axes) or not all(part.strip().isdecimal() and int(part) for part in parts):
        raise UsageError(f"--size {text}: {operator.name} takes {' x '.join(axes)}, each a positive integer")
    return dict(zip(axes, map(int, parts), strict=True))


def _add_feature(operator: Operator, case: Case, feature: str) -> Case:
    """Returns `case` with `feature`, which is spelled as in a waiver or in one of the short forms."""
    name, _, text = (part.strip().lower() for part in feature.partition("="))
    if name == "plain":
        return case
    if name == "bias":
        optional = (argument for argument in operator.arguments if argument.optional)
        return case.extend_fields(given=[argument.name for argument in optional if argument.differentiable])
    if name == "autocast":
        return case.replace_fields(autocast=text or operator.autocasts[-1])
    features = operator.get_features()
    full_names = {key.partition(".")[2]: key for key in features if key.startswith(("options.", "given."))}
    choices = [key for key in features if "." in key]
    name = parse_choice(f"feature of {operator.name}", full_names.get(name, name), choices)
    value: Scalar = text or features[name][0]
    with suppress(json.JSONDecodeError):
        value = json.loads(text)
    field, _, key = name.partition(".")
    return case.extend_fields(**{field: [key] if field in ("given", "frozen") else {key: value}})


def select_cases(
    operator: Operator, dtypes: list[str], sizes: list[str] | None, variants: list[str] | None, device: str
) -> Iterator[Case]:
    accelerator_sizes = operator.sizes.benchmark or [operator.sizes.memory]
    default_sizes = operator.sizes.medium[:1] if device == "cpu" else accelerator_sizes
    for case_sizes in [_parse_sizes(operator, text) for text in sizes] if sizes else default_sizes:
        for dtype in dtypes:
            cases = {}
            for variant in variants or ["plain"]:
                case = Case(operator=operator.name, dtype=dtype, sizes=dict(case_sizes), poison=False)
                for feature in variant.split(","):
                    case = _add_feature(operator, case, feature)
                if any(upstream.axes for upstream in operator.get_upstreams(case)):
                    case = case.extend_fields(data={"upstream": "random"} | case.data)
                with convert_to_usage_error(case):
                    operator.validate_case(case)
                cases[str(operator.normalize_case(case))] = operator.normalize_case(case)
            yield from cases.values()
