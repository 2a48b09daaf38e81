"""The tables of docs/study.md, from stored results. With no result, a cell is empty and a row is left out."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from study.plan import BACKBONES, EXPERIMENTS, FIXED, FORGOTTEN, FROM_SUBSET, SEARCHES, STRATEGIES, TIMED
from study.pooling import GROUPED_METRICS, Estimate, Runs
from study.published import PUBLISHED, best_published
from study.store import Row

LABELS = {
    "plain": "Plain",
    "tce": "T-CE",
    "deca": "DeCA",
    "bod": "BOD",
    "dcf": "DCF",
    "pld": "PLD",
    "published": "The paper's Rule-1.1.1",
    "rules": "RuleAgent",
    "subset": "Rules from 100 users, unconfirmed",
    "confirmed": "RuleAgent, from 100 users",
    "hand": "Low ratings",
    "oracle": "The added pairs",
}
_METRICS = {"recall@20": "Recall@20", "ndcg@20": "NDCG@20"}


def tables(rows: list[Row], timed: list[Row]) -> dict[str, str]:
    small, full = (*FIXED, "rules"), (*FIXED, *FROM_SUBSET)
    beside_paper = partial(_beside_paper, rows)
    return {
        "plain": _plain(rows),
        "best": _best(rows),
        **{
            data: beside_paper(data, BACKBONES, small)
            for data in ("beauty-small", "yelp2018-small", "gowalla-small")
        },
        **{data: beside_paper(data, BACKBONES[:2], full) for data in ("beauty", "yelp2018", "gowalla")},
        "eraser quality": _eraser_quality(timed),
        "eraser alpha": _eraser_alpha(timed),
    }


def _table(header: Iterable[str], lines: Iterable[Iterable[object]], labels: int = 1) -> str:
    header = list(header)
    rule = "|" + "---|" * labels + "--:|" * (len(header) - labels)
    first, *rest = ("| " + " | ".join(map(str, line)) + " |" for line in (header, *lines))
    return "\n".join([first, rule, *rest])


def _mean(runs: Runs, name: str = "ndcg@20", digits: int = 4) -> str:
    return f"{runs.mean(name):.{digits}f}" if runs else ""


def _with_interval(runs: Runs, metric: str) -> str:
    return f"{runs.mean(metric):.4f} ± {runs.estimate(metric).half_width:.4f}" if runs else ""


def _gain(gain: Estimate | None) -> str:
    """In bold where the interval leaves out 0."""
    if gain is None:
        return ""
    if gain.low == gain.high == 0:
        return "0"
    text = f"{gain.mean:+.1%} ± {100 * gain.half_width:.1f}"
    return f"**{text}**" if gain.low > 0 or gain.high < 0 else text


def _plain(rows: list[Row]) -> str:
    def lines() -> Iterator[list[object]]:
        for data, models in (("beauty-small", BACKBONES), ("beauty", BACKBONES[:2]), ("yelp2018", ("gmf",))):
            for model in models:
                runs, line = Runs.among(rows, data, model, "plain"), [data, f"`{model}`"]
                if not runs:
                    continue
                for metric, paper in PUBLISHED[data, model, "plain"].items():
                    line += [f"{paper:.5f}", _with_interval(runs, metric), f"{runs.mean(metric) / paper:.0%}"]
                yield line

    header = (heading for name in _METRICS.values() for heading in (f"Paper's {name}", "Ours", "Ratio"))
    return _table(["Set", "Model", *header], lines(), 2)


def _best(rows: list[Row]) -> str:
    def lines() -> Iterator[list[object]]:
        for data in ("beauty-small", "beauty"):
            gmf = Runs.among(rows, data, "gmf", "plain")
            plain, rules = (Runs.among(rows, data, "auto", arm) for arm in ("plain", "rules"))
            if not (plain or rules):
                continue
            chosen = Counter(row["settings"]["model"] for row in plain.rows.values()).most_common()
            names = ", ".join(f"`{name}`" + f" {count}" * (len(plain) > 1) for name, count in chosen)
            for metric in GROUPED_METRICS:
                yield [
                    *(data, names, _METRICS[metric], f"{best_published(data, metric):.5f}"),
                    *(_mean(gmf, metric), _with_interval(plain, metric), _with_interval(rules, metric)),
                    *(_gain(plain.gain_over(gmf, metric)), _gain(rules.gain_over(plain, metric))),
                ]

    header = ["Set", "Chosen", "Metric", "Paper's best", "Plain `gmf`", "Chosen, plain", "Chosen, with rules"]
    return _table([*header, "Gain from the model", "Gain from the rules"], lines(), 3)


def _beside_paper(rows: list[Row], data: str, models: Iterable[str], arms: tuple[str, ...]) -> str:
    def line(model: str, arm: str) -> list[object]:
        name, _, preset = model.partition(" ")
        runs, plain = (Runs.among(rows, data, model, name) for name in (arm, "plain"))
        paper = PUBLISHED.get((data, name, "rules" if arm == "subset" else arm))
        theirs = [f"{value:.5f}" for value in paper.values()] if paper else ["", ""]
        gain = paper and paper["ndcg@20"] / PUBLISHED[data, name, "plain"]["ndcg@20"] - 1
        label = LABELS[arm] + ", `--preset paper`" * bool(preset)
        if arm in SEARCHES:
            label += f" (rules in {sum(bool(row['rules']) for row in runs.rows.values())} of {len(runs)})"
        ours = [
            *(_mean(runs, metric) for metric in _METRICS),
            "" if arm == "plain" else _gain(runs.gain_over(plain)),
        ]
        return [f"`{name}`", label, *theirs, f"{gain:+.1%}" if gain else "", *ours, len(runs)]

    def wanted() -> Iterator[tuple[str, str]]:
        for model in models:
            yield from ((model, arm) for arm in arms)
            if "rules" in arms:
                yield from ((f"{model} paper", arm) for arm in ("plain", "rules"))

    lines = (line(model, arm) for model, arm in wanted() if Runs.among(rows, data, model, arm))
    header = [f"{whose} {name}" for whose in ("Paper's", "Our") for name in (*_METRICS.values(), "gain")]
    return _table(["Model", "Method", *header, "Seeds"], lines, 2)


def _eraser_quality(rows: list[Row]) -> str:
    def lines() -> Iterator[list[object]]:
        for cell in EXPERIMENTS[TIMED]:
            plain, *others = (
                Runs.among(rows, cell.data, cell.model, arm)
                for arm in ("plain", "retrained", "control", "alpha 0", "alpha 0.01")
            )
            if not any((plain, *others)):
                continue
            yield [
                *(cell.data, LABELS[FORGOTTEN[cell.data]], f"`{cell.model}`", _mean(plain)),
                *(_gain(runs.gain_over(plain)) for runs in others),
                *(_mean(runs, "seconds", 2) for runs in (others[0], *others[2:])),
            ]

    header = ["Plain", "Retrained", "Control", "Alpha 0", "Alpha 0.01"]
    header += [f"Seconds: {name}" for name in ("retrained", "alpha 0", "alpha 0.01")]
    return _table(["Log", "Pairs to forget", "Model", *header], lines(), 3)


def _eraser_alpha(rows: list[Row]) -> str:
    def against_alpha_0(arm: str, name: str) -> list[float]:
        pairs = (
            [Runs.among(rows, cell.data, cell.model, name) for name in (arm, "alpha 0")]
            for cell in EXPERIMENTS[TIMED]
        )
        return [own.mean(name) / base.mean(name) - 1 for own, base in pairs if own and base]

    def summary(changes: list[float], digits: int) -> str:
        mean, least, most = (
            f"{x:+.{digits}%}" for x in (sum(changes) / len(changes), min(changes), max(changes))
        )
        return f"{mean} ({least} to {most})"

    columns = (("validation_ndcg@20", 2), ("ndcg@20", 2), ("seconds", 0))
    lines = (
        [arm.capitalize(), *(summary(against_alpha_0(arm, name), digits) for name, digits in columns)]
        for arm in STRATEGIES[STRATEGIES.index("alpha 0") + 1 :]
        if against_alpha_0(arm, "ndcg@20")
    )
    return _table(["Against alpha 0", "Validation NDCG@20", "Test NDCG@20", "Time"], lines)
