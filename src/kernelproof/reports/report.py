"""The JSON Schema of report.json."""

from typing import Any

from ..schema.report import Report


def schema() -> dict[str, Any]:
    """Returns the contents of docs/report.schema.json."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Report.model_json_schema(mode="serialization")
