"""The tables of docs/study.md, from stored results. With no result, a cell is empty and a row is left out."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from common import STUDY_LOGS

from study.plan import BACKBONES, EXPERIMENTS, FORGOTTEN, FROM_SUBSET, NOISY_LOGS, RIVALS, STRATEGIES, TIMED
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
    "hand": "Drop low ratings",
    "target": "Target only",
    "oracle": "Noise removed",
}
REAL_ARMS = ("plain", *RIVALS, "hand", "target", "rules")
_METRICS = {"recall@20": "Recall@20", "ndcg@20": "NDCG@20"}


def tables(rows: list[Row], timed: list[Row]) -> dict[str, str]:
    small, full = ("plain", *RIVALS, "published", "rules"), ("plain", *RIVALS, "published", *FROM_SUBSET)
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
        "real": _real(rows),
        "noise": _noise(rows),
        "detection": _detection(rows),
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


def _fewest_seeds(arms: Iterable[Runs]) -> int | str:
    return min((len(runs) for runs in arms if runs), default="")


def _noisy_logs(rows: list[Row]) -> list[str]:
    """Those that have a result."""
    return [log for log in NOISY_LOGS if any(row["data"] == log for row in rows)]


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

    header = (heading for name in _METRICS.values() for heading in (f"Paper's {name}", "Ours", "Share"))
    return _table(["Set", "Model", *header], lines(), 2)


def _best(rows: list[Row]) -> str:
    def lines() -> Iterator[list[object]]:
        for data in ("beauty-small", "beauty", "yelp2018"):
            gmf = Runs.among(rows, data, "gmf", "plain")
            plain, rules = (Runs.among(rows, data, "auto", arm) for arm in ("plain", "rules"))
            if not (plain or rules):
                continue
            chosen = Counter(row["settings"]["model"] for row in plain.rows.values()).most_common()
            names = ", ".join(f"`{name}`" + f" {count}" * (len(plain) > 1) for name, count in chosen)
            for metric in GROUPED_METRICS:
                yield [
                    *(data, names, _METRICS[metric], f"{best_published(data, metric):.5f}"),
                    *(_with_interval(rules, metric), _mean(gmf, metric), _mean(plain, metric)),
                    *(_gain(plain.gain_over(gmf, metric)), _gain(rules.gain_over(plain, metric))),
                ]

    header = ["Set", "Chosen", "Metric", "Paper's best", "Ours", "Plain `gmf`", "Plain, chosen"]
    return _table([*header, "From the backbone", "From the rules"], lines(), 3)


def _beside_paper(rows: list[Row], data: str, models: Iterable[str], arms: tuple[str, ...]) -> str:
    def line(model: str, arm: str) -> list[object]:
        name, _, preset = model.partition(" ")
        runs, plain = (Runs.among(rows, data, model, name) for name in (arm, "plain"))
        paper = PUBLISHED.get((data, name, "rules" if arm == "subset" else arm))
        theirs = [f"{value:.5f}" for value in paper.values()] if paper else ["", ""]
        gain = paper and paper["ndcg@20"] / PUBLISHED[data, name, "plain"]["ndcg@20"] - 1
        label = LABELS[arm] + ", `--preset paper`" * bool(preset)
        if arm in ("rules", *FROM_SUBSET):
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
    header = ["Paper's Recall@20", "NDCG@20", "Gain", "Our Recall@20", "NDCG@20", "Gain", "Seeds"]
    return _table(["Model", "Arm", *header], lines, 2)


def _eraser_quality(rows: list[Row]) -> str:
    def lines() -> Iterator[list[object]]:
        for cell in EXPERIMENTS[TIMED]:
            plain, *others = (
                Runs.among(rows, cell.data, cell.model, arm)
                for arm in ("plain", "retrained", "control", "alpha 0.01")
            )
            if not any((plain, *others)):
                continue
            yield [
                *(cell.data, LABELS[FORGOTTEN[cell.data]], f"`{cell.model}`", _mean(plain)),
                *(_gain(runs.gain_over(plain)) for runs in others),
                *(_mean(runs, "seconds", 2) for runs in (plain, others[0], others[2])),
            ]

    header = ["Plain", "Retrained", "Control", "LossEraser", "Seconds: plain", "Retrained", "LossEraser"]
    return _table(["Log", "Forgetting", "Model", *header], lines(), 3)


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


def _real(rows: list[Row]) -> str:
    def cells(log: str, arm: str) -> tuple[str, str]:
        runs, rules = (Runs.among(rows, log, "mf", name) for name in (arm, "rules"))
        return _mean(runs), "" if arm == "rules" else _gain(rules.gain_over(runs))

    arms = [arm for arm in REAL_ARMS if any(Runs.among(rows, log, "mf", arm) for log in STUDY_LOGS)]
    lines = [[LABELS[arm], *(cell for log in STUDY_LOGS for cell in cells(log, arm))] for arm in arms]
    if lines:
        seeds = (_fewest_seeds(Runs.among(rows, log, "mf", arm) for arm in arms) for log in STUDY_LOGS)
        lines.append(["Seeds", *(cell for count in seeds for cell in (count, ""))])
    return _table(["Arm", *(cell for log in STUDY_LOGS for cell in (log, "Margin"))], lines)


def _noise(rows: list[Row]) -> str:
    arms = ("plain", *RIVALS, "rules", "oracle")

    def line(log: str) -> list[object]:
        runs = {arm: Runs.among(rows, log, "mf", arm) for arm in arms}
        rivals = [runs[name] for name in RIVALS]
        best = max(rivals, key=lambda rival: rival.mean("validation_ndcg@20")) if all(rivals) else Runs({})
        margins = (_gain(runs["rules"].gain_over(other)) for other in (runs["plain"], best))
        chosen = next((LABELS[name] for name in RIVALS if runs[name] is best), "")
        return [log, *map(_mean, runs.values()), chosen, *margins, _fewest_seeds(runs.values())]

    header = ["Log and noise", *map(LABELS.get, arms), "Best rival", "Over plain", "Over that rival", "Seeds"]
    return _table(header, map(line, _noisy_logs(rows)))


def _detection(rows: list[Row]) -> str:
    arms = ("plain", *RIVALS, "rules")
    lines = (
        [log, *(_mean(Runs.among(rows, log, "mf", arm), "auc", 3) for arm in arms)]
        for log in _noisy_logs(rows)
    )
    return _table(["Log and noise", *map(LABELS.get, arms)], lines)
