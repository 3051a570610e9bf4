"""Renders a benchmark's results, and compares two."""

import json
from collections.abc import Iterator

from ..reports.regression.changes import Change
from ..reports.regression.compare import has_memory_grown
from ..reports.terminal import format_identifier, format_table
from ..schema.benchmark import Results, Time, Timing

ROOFLINE_NAME = "floor"
PHASES = ("forward", "backward", "both", "wall")
# A time has grown if it exceeds this factor and step, plus the interquartile ranges of both runs.
TIME_FACTOR, TIME_STEP_MS = 1.1, 0.005


def _format_time(time: Time | None) -> str:
    return "-" if time is None else f"{time.median:.3f} ±{time.spread / 2 / max(time.median, 1e-9):.0%}"


def render_timings(timings: list[Timing]) -> str:
    """Renders the `timings` of one case as a table."""
    roofline_time = next(timing for timing in timings if timing.implementation == ROOFLINE_NAME).times["both"].median
    rows = [["", *(f"{phase} ms" for phase in PHASES), "x floor", "peak MiB", "result"]]
    for timing in timings:
        ratio = f"{timing.times['both'].median / roofline_time:.2f}" if timing.times else "-"
        peak = "-" if timing.peak_bytes is None else f"{timing.peak_bytes / 2**20:.0f}"
        outcome = "WRONG" if timing.outcome == "wrong" else format_identifier(timing.outcome)
        result = "" if timing.implementation == ROOFLINE_NAME else ": ".join(filter(None, (outcome, timing.note[:100])))
        times = (_format_time(timing.times.get(phase)) for phase in PHASES)
        rows.append([f"  {timing.implementation}", *times, ratio, peak, result])
    return f"{timings[0].case}\n{format_table(rows)}\n"


def _compare_timings(old: Timing, new: Timing | None, same_device: bool) -> Iterator[Change]:
    location = f"{old.implementation}: {old.case}"
    if new is None or (old.times and not new.times):
        yield Change(bool(old.times), "coverage lost", location, "absent" if new is None else new.note)
        return
    if old.outcome != new.outcome and (old.outcome == "right" or new.outcome == "wrong"):
        yield Change(True, "new failure", location, new.note)
    if old.peak_bytes is not None and has_memory_grown(old.peak_bytes, new.peak_bytes or 0):
        yield Change(True, "memory grew", location, f"{old.peak_bytes:,} bytes, now {new.peak_bytes:,}")
    for phase, before in old.times.items() if same_device else ():
        after = new.times[phase]
        margin = TIME_STEP_MS + before.spread + after.spread
        detail = f"{phase}: {before.median:.3f} ms, now {after.median:.3f}"
        if after.median > TIME_FACTOR * before.median + margin:
            yield Change(True, "slower", location, detail)
        elif before.median > TIME_FACTOR * after.median + margin:
            yield Change(False, "faster", location, detail)


def _get_timing_key(timing: Timing) -> tuple[str, str]:
    return timing.implementation, json.dumps(timing.case.to_dict(), sort_keys=True)  # a tool may have sorted a file


def compare_results(baseline: Results, new: Results) -> list[Change]:
    same_device = (baseline.platform.device_name, baseline.interpreter) == (new.platform.device_name, new.interpreter)
    after = {_get_timing_key(timing): timing for timing in new.timings}
    changes = [
        change
        for old in baseline.timings
        if old.implementation != ROOFLINE_NAME
        for change in _compare_timings(old, after.get(_get_timing_key(old)), same_device)
    ]
    return changes if same_device else [*changes, Change(False, "not compared", "time", "the devices differ")]
