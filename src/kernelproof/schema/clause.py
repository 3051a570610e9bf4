"""The clauses of the contract. docs/contract.md states each in full under the same number."""

from enum import IntEnum

MARKERS = {
    "accuracy": "values and gradients are within their bounds",
    "contract": "behaviour besides the values: layouts, state, invalid arguments",
    "memory": "memory budgets",
    "compile": "torch.compile, launch counts, host synchronisation and graph capture",
}


class Clause(IntEnum):
    """Stored reports and waivers use these numbers, so a number is never given to another clause."""

    title: str
    marker: str

    def __new__(cls, number: int, marker: str = "", title: str = "") -> "Clause":
        clause = int.__new__(cls, number)
        clause._value_, clause.marker, clause.title = number, marker, title
        return clause

    VALUES = 1, "accuracy", "Values and gradients"
    TYPICAL_ERROR = 2, "accuracy", "Typical error"
    ROUNDING = 3, "accuracy", "Unbiased rounding"
    SIZES = 4, "accuracy", "Any size and rank"
    RANGE = 5, "accuracy", "Any data"
    ACCUMULATION = 6, "accuracy", "Long sums"
    OPTIONS = 7, "accuracy", "Options together"
    WORKLOADS = 8, "accuracy", "Production sizes"
    RESULT_METADATA = 9, "contract", "Shapes and dtypes of results"
    INPUTS_UNCHANGED = 10, "contract", "Inputs unchanged"
    LAYOUTS = 11, "contract", "Any layout"
    LARGE_OFFSETS = 12, "contract", "Offsets past 2^31"
    UPSTREAM = 13, "contract", "Any upstream gradient"
    FROZEN = 14, "contract", "Frozen inputs"
    AUTOCAST = 15, "contract", "Autocast"
    EMPTY = 16, "contract", "Nothing to count"
    MASKED = 17, "contract", "Masked classes"
    NAN = 18, "contract", "NaN reaches the result"
    SECOND_BACKWARD = 19, "contract", "Second backward"
    INDEPENDENT_CALLS = 20, "contract", "Independent calls"
    CHECKPOINT = 21, "contract", "Activation checkpointing"
    REPEATABLE = 22, "contract", "Repeatability"
    INVALID_ARGUMENTS = 23, "contract", "Bad arguments refused"
    LABEL_RANGE = 24, "contract", "Target out of range"
    STREAM = 25, "contract", "The caller's stream and device"
    FORWARD_PEAK = 26, "memory", "Peak of forward"
    TRAINING_PEAK = 27, "memory", "Peak of forward and backward"
    SAVED_FOR_BACKWARD = 28, "memory", "Held until backward"
    RETAINED_AFTER_BACKWARD = 29, "memory", "Held after backward"
    GROWTH = 30, "memory", "Linear growth"
    LEAK = 31, "memory", "No leak"
    BELOW_UNFUSED = 32, "memory", "Below unfused PyTorch"
    COMPILED = 33, "compile", "Compiled, static shapes"
    COMPILED_DYNAMIC = 34, "compile", "Compiled, dynamic shapes"
    COMPILED_INVALID_ARGUMENTS = 35, "compile", "Bad arguments refused when compiled"
    NO_SYNC = 36, "compile", "No host synchronisation"
    GRAPH_CAPTURE = 37, "compile", "Graph capture"
    ONE_LAUNCH = 38, "compile", "One launch"
    RESULT_IN_PLACE = 39, "contract", "Results changed in place"
    GRADIENT_ACCUMULATION = 40, "contract", "Gradient accumulation"
    LEADING_DIMENSIONS = 41, "contract", "More leading dimensions"
    TRANSFORMS = 42, "contract", "Other derivatives and vmap"
    SUBCLASSES = 43, "contract", "Negated views and sharded tensors"
    RECORDED_GRAPH = 44, "compile", "Recorded by make_fx"

    def __str__(self) -> str:
        return f"clause {self.value} ({self.title})"
