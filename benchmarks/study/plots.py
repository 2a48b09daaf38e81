"""The plots of docs/study.md, from stored results."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from study.plan import BACKBONES, FORGOTTEN, RIVALS
from study.pooling import Runs
from study.published import PUBLISHED
from study.store import Row
from study.tables import LABELS

_GREY, _BLUE, _ORANGE = "#7b8794", "#1c64c8", "#d9730d"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ruleagent",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def draw_all(rows: list[Row], timed: list[Row], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with rc_context(_STYLE):
        for name, figure in (("table2", _table2(rows)), ("figure3", _figure3(timed))):
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


def _panels(count: int, **sharing: bool) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    return figure, list(figure.subplots(1, count, **sharing))


def _gains(axes: Axes, rows: list[Row], data: str, model: str, arms: tuple[str, ...]) -> None:
    plain = Runs.among(rows, data, model, "plain")
    axes.axvline(0, color=_GREY, linewidth=0.8)
    for place, arm in enumerate(arms):
        if gain := Runs.among(rows, data, model, arm).gain_over(plain):
            axes.errorbar(
                gain.mean, place, xerr=gain.half_width, fmt="o", color=_BLUE if arm == "rules" else _GREY
            )
    axes.set_yticks(range(len(arms)), [LABELS[arm] for arm in arms])
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.xaxis.set(major_formatter=PercentFormatter(1, 0), major_locator=MaxNLocator(5, steps=[1, 2, 5, 10]))


def _table2(rows: list[Row]) -> Figure:
    figure, panels = _panels(len(BACKBONES), sharex=True, sharey=True)
    arms = (*RIVALS, "published", "rules")
    for axes, model in zip(panels, BACKBONES, strict=True):
        _gains(axes, rows, "beauty-small", model, arms)
        plain = PUBLISHED["beauty-small", model, "plain"]["ndcg@20"]
        for place, arm in enumerate(arms):
            if paper := PUBLISHED.get(("beauty-small", model, arm)):
                axes.plot(paper["ndcg@20"] / plain - 1, place, "x", color=_ORANGE, zorder=3)
        axes.set_title(model)
    figure.supxlabel(
        "Gain in NDCG@20 over plain on beauty-small. Dots are ours, and crosses the paper's.", size=9
    )
    return figure


def _figure3(rows: list[Row]) -> Figure:
    figure, panels = _panels(len(FORGOTTEN))
    marks = {
        "plain": ("Plain", "o", _GREY),
        "retrained": ("Retrained", "s", _ORANGE),
        "alpha 0": ("LossEraser, alpha 0", "+", _BLUE),
        "alpha 0.01": ("LossEraser, alpha 0.01", "D", _BLUE),
    }
    for axes, data in zip(panels, FORGOTTEN, strict=True):
        for arm, (label, marker, colour) in marks.items():
            if runs := Runs.among(rows, data, "gmf paper", arm):
                axes.plot(runs.mean("seconds"), runs.mean("ndcg@20"), marker, color=colour, label=label)
        axes.margins(0.2)
        axes.set(title=data, xlabel="Seconds", xlim=(0, None))
    panels[0].set_ylabel("Test NDCG@20")
    if panels[0].lines:
        figure.legend(handles=list(panels[0].lines), loc="outside right center", frameon=False)
    return figure
