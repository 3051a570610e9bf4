"""Renders the text that a user pastes: the code that reproduces a finding, and waivers as TOML."""

import json
import pprint
from typing import Any

from ..schema.finding import UNNAMED_FUNCTION, Finding
from ..schema.waiver import Waiver


def format_reproducer(finding: Finding, implementation: str, device: str, profile: str) -> str:
    case = pprint.pformat(finding.case.to_dict(), width=110, sort_dicts=False).replace("\n", "\n       ")
    keywords = f"trial={finding.trial!r}, impl={implementation!r}, device={device!r}, profile={profile!r}"
    call = f"kernelproof.reproduce(case, {keywords})"
    if implementation == UNNAMED_FUNCTION:
        call = f"def reproduce_with(function):\n    {call.replace(repr(UNNAMED_FUNCTION), 'function')}"
    return f"import kernelproof\ncase = {case}\n{call}"


def _format_toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {_format_toml_value(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)  # JSON's strings, numbers and arrays are valid TOML


def format_waiver(waiver: Waiver) -> str:
    fields = waiver.model_dump(mode="json", exclude_defaults=True)
    return "\n".join(["[[waiver]]", *(f"{key} = {_format_toml_value(value)}" for key, value in fields.items())])


def format_suggested_waivers(finding: Finding) -> str:
    """Formats the waivers of `finding` and of its secondary failures. A report of release 0.1.0 has only `scope`."""
    waivers = (waiver for item in finding.self_and_related for waiver in item.suggested_waivers or [item.scope])
    return "\n\n".join(map(format_waiver, waivers))
