"""The charts of a run as a whole."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from ruleagent.data.values import format_number, round_significant
from ruleagent.report import Json
from ruleagent.report.canvas import BLUE, GREY, INK, chart, panel, ticks


@chart
def mean_weight(figure: Figure, groups: Sequence[Json], label: str, top: float) -> None:
    axes = panel(figure, 0.7, 0.66, 1.4)
    names = [
        f"{each['least']:,}" + f"\N{EN DASH}{each['most']:,}" * (each["most"] > each["least"])
        for each in groups
    ]
    means = [1 - each["removed"] for each in groups]
    axes.bar_label(
        axes.bar(range(len(groups)), means, color=BLUE),
        [format_number(round_significant(mean, 2)) for mean in means],
        padding=2,
    )
    axes.set_xticks(
        range(len(groups)),
        [
            name.replace("\N{EN DASH}", "\N{EN DASH}\n") if max(map(len, names)) > 6 else name
            for name in names
        ],
    )
    axes.set(xlabel=label, ylim=(0, top * 1.2), yticks=[], ylabel="Mean weight")


@chart
def search(figure: Figure, scores: dict[int, float], kept: Sequence[int], last: int) -> None:
    """Validation NDCG@20 by action. Actions that kept a change are marked with their numbers."""
    axes, values = panel(figure, 0.85, 0.5, 1.65), list(scores.values())
    axes.step([*scores, last], [*values, values[-1]], where="post", color=INK, linewidth=1.3)
    axes.plot(list(scores), values, "o", color=GREY, markersize=4)
    for number in kept:
        place = (number, scores[number])
        axes.plot(*place, "o", color=BLUE)
        axes.annotate(str(number), place, (0, 6), textcoords="offset points", ha="center", color=BLUE)
    axes.set(xlabel="Action", ylabel="Validation NDCG@20")
    axes.margins(y=0.2)
    axes.xaxis.set_major_locator(ticks(6, integer=True))
    axes.yaxis.set_major_locator(ticks(4))
