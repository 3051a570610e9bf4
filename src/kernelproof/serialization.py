"""Reads and writes the stored files. Reading validates data and never runs code."""

import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from .errors import UsageError, parse_choice

FORMAT = 1
MAX_BYTES = 64 << 20
MAX_DEPTH = 32
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
FREE_TEXT_TABLES = ("notes", "versions", "unsupported_counts", "tests")  # their keys are not normalized


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown keys, and suggests the nearest valid one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key in data.keys() - cls.__pydantic_fields__.keys():
                parse_choice("key", key, cls.__pydantic_fields__)
        return data


@contextmanager
def convert_to_usage_error(source: object) -> Iterator[None]:
    """Converts I/O, parsing and validation errors into a one-line UsageError that names `source`."""
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(str(part + 1 if isinstance(part, int) else part) for part in first_error["loc"])
        cause = first_error["msg"].removeprefix("Value error, ")
        if first_error["type"] not in ("value_error", "missing"):
            cause += f", not {repr(first_error['input'])[:60]}"
        raise UsageError(": ".join(filter(None, (str(source), location, cause)))) from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{source}: truncated, or not JSON: {error}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{source}: not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"{source}: {error.strerror}") from None
    except RecursionError:  # from a parser, whose own limit and message depend on the version of Python
        raise UsageError(f"{source}: {TOO_DEEP}") from None
    except ValueError as error:
        raise UsageError(f"{source}: {error}") from None


def _normalize_keys(value: Any, depth: int = 1) -> Any:
    if depth > MAX_DEPTH and isinstance(value, (list, dict)):
        raise ValueError(TOO_DEEP)
    if isinstance(value, list):
        return [_normalize_keys(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    normalized = {
        key.strip().lower(): item if key in FREE_TEXT_TABLES else _normalize_keys(item, depth + 1)
        for key, item in value.items()
    }
    if len(normalized) < len(value):
        raise ValueError(f"two of the keys {', '.join(value)} differ only in case or spaces")
    return normalized


def flatten_table(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of nested tables under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten_table(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def read_document(path: Path, *, toml: bool = False) -> dict[str, Any]:
    with convert_to_usage_error(path):
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
        data = _normalize_keys(tomllib.loads(text) if toml else json.loads(text))
        if not isinstance(data, dict):
            raise ValueError(f"holds a {type(data).__name__}, not an object")
        version = data.get("format", FORMAT)
        if isinstance(version, int) and version > FORMAT:
            raise ValueError(f"format {version} is newer than this kernelproof's {FORMAT}: upgrade kernelproof")
        return data


def load_model[M: BaseModel](model: type[M], path: Path, *, toml: bool = False) -> M:
    data = read_document(path, toml=toml)
    with convert_to_usage_error(path):
        return model.model_validate(data)


def write_text_atomically(path: Path, text: str) -> None:
    """Replaces `path` in one step, so that a reader never sees a partial file."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_text(text, encoding="utf-8", errors="replace")
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
