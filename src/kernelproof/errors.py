"""Exceptions that several layers raise, and the formatting of users' text in messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """An option or a user's file is invalid. The command prints the message without a traceback and exits with 4."""


class PlatformLimitError(Exception):
    """This machine cannot run a case, for a reason that does not depend on the implementation."""


def escape_unprintable(text: str) -> str:
    """Escapes terminal control characters, and characters that UTF-8 cannot encode. Newlines are kept."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def escape_line(text: str) -> str:
    """Escapes `text` and joins its lines, so that stored text cannot imitate other lines of the output."""
    return escape_unprintable(" ".join(text.splitlines()))


def parse_choice(label: str, name: object, choices: Iterable[str]) -> str:
    """Returns the choice that equals `name`, ignoring case and surrounding spaces, or raises UsageError."""
    normalized, choices = str(name).strip().lower(), list(choices)
    if normalized in choices:
        return normalized
    nearest = get_close_matches(normalized, choices, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices) or 'none'}"
    raise UsageError(f"unknown {label} {name!r}: {hint}")
