"""The two kinds of plot on the performance page."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from measure import RECALL, Point, show

OURS, THEIRS = "#0b62c4", ["#d1640a", "#2a8a4a", "#8a8f98"]
# Text stays text, and ids are the same from run to run.
matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "axes.titlesize": 10}
matplotlib.rcParams |= {"axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left"}


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def ingest(groups: dict[str, dict[str, float]], path: Path) -> None:
    """A panel of rates for each group, whose first is Pennon's."""
    figure = Figure((7.5, 3.4), layout="constrained")
    panels = figure.subplots(len(groups), height_ratios=list(map(len, groups.values())))
    for panel, (title, rates) in zip(panels, groups.items(), strict=True):
        bars = panel.barh(list(rates), list(rates.values()), color=[OURS] + [THEIRS[-1]] * (len(rates) - 1))
        panel.bar_label(bars, list(map(show, rates.values())), padding=3)
        panel.set(title=f"{title}, rows/s", xticks=[], xmargin=0.12)
        panel.invert_yaxis()
        panel.spines["bottom"].set_visible(False)
    _save(figure, path)


def recall(groups: dict[str, dict[str, list[Point]]], path: Path) -> None:
    """A panel of curves for each group, whose first is Pennon's."""
    figure = Figure((7.5, 3.2), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True)
    for panel, (title, curves) in zip(panels, groups.items(), strict=True):
        for (name, points), colour, marker in zip(curves.items(), [OURS, *THEIRS], "os^", strict=False):
            times, recalls = [it.ms for it in points], [it.recall for it in points]
            panel.plot(times, recalls, color=colour, marker=marker, markersize=3.5, label=name)
        panel.axhline(RECALL, color=THEIRS[-1], linewidth=0.8, linestyle="--")
        panel.set(title=title, xlabel="p50, ms", xscale="log", ylim=(0.85, 1.004))
        panel.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=len(curves), frameon=False)
    panels[0].set_ylabel("Recall@10")
    _save(figure, path)
