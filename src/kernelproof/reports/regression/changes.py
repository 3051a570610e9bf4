"""A difference between two runs, and how `compare` prints a list of them."""

import re
from typing import NamedTuple

from ...errors import escape_line
from ..terminal import format_table


class Change(NamedTuple):
    is_regression: bool
    kind: str
    location: str
    detail: str


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_{}\[\]<>()#!|&~@$])", r"\\\1", escape_line(text))


def render_changes(changes: list[Change], *, markdown: bool = False) -> str:
    regression_count = sum(change.is_regression for change in changes)
    headline = f"{regression_count} regression{'s' * (regression_count > 1)}" if regression_count else "no regression"
    rows = [change[1:] for change in sorted(changes, key=lambda change: not change.is_regression)]
    if not markdown:
        return "\n".join([format_table(rows, left_column_count=3), headline] if rows else [headline])
    lines = [
        "",
        "| Change | Where | Detail |",
        "|---|---|---|",
        *(f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows),
    ]
    return "\n".join([f"### kernelproof: {headline}", *(lines if rows else [])])
