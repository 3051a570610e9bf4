"""Plots a bar for each implementation and case, as a multiple of the roofline baseline's time."""

from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from ..schema.benchmark import Results
from .results import ROOFLINE_NAME


def plot_results(results: Results, path: Path) -> None:
    timed = [timing for timing in results.timings if timing.times]
    medians: dict[str, dict[str, float]] = defaultdict(dict)  # by implementation and case
    for timing in timed:
        medians[timing.implementation][str(timing.case)] = timing.times["both"].median
    roofline_times = medians.pop(ROOFLINE_NAME, {})
    wrong = {(timing.implementation, str(timing.case)) for timing in timed if timing.outcome == "wrong"}
    cases, slot_count = list(roofline_times), len(medians) + 1
    figure = Figure(figsize=(11, 1.5 + 0.18 * len(cases) * slot_count), layout="constrained")
    axes = figure.subplots()
    for index, (name, times) in enumerate(medians.items()):
        positions = [cases.index(case) + (index - (len(medians) - 1) / 2) / slot_count for case in times]
        ratios = [time / roofline_times[case] for case, time in times.items()]
        bars = axes.barh(positions, ratios, height=1 / slot_count, label=Path(name).name.replace("$", r"\$"))
        labels = [f"{time:.3g} ms{' (wrong)' * ((name, case) in wrong)}" for case, time in times.items()]
        axes.bar_label(bars, labels, padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(cases)), cases, fontsize=8)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    device_label = results.platform.device_name + ", under the Triton interpreter" * results.interpreter
    axes.set_xlabel(f"forward + backward, in multiples of the floor ({device_label})")
    figure.legend(loc="outside upper center", ncols=max(len(medians), 1))
    figure.savefig(path)
