"""How each command's result looks."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from ruleagent.cli.accounts import show_accounts
from ruleagent.cli.terminal import console, plain

if TYPE_CHECKING:
    from ruleagent import Rule, Run
    from ruleagent.api.demo import Finding


# MERGED A curve or a decay on one line of the terminal.

_BARS = "▁▂▃▄▅▆▇█"
_MOST_POINTS, _WIDTH = 5, 9

Points = Sequence[Sequence[float]]


def curve_in_brief(curve: Points) -> str:
    """Such as `█▆▄▂ 1 at 0, 0.5 at 30`. A long curve keeps its ends and its extremes."""
    places = range(len(curve))
    if len(curve) > _MOST_POINTS:
        extremes = (extreme(places, key=lambda place: curve[place][1]) for extreme in (min, max))
        shown = sorted({0, len(curve) // 2, len(curve) - 1, *extremes})
    else:
        shown = list(places)
    text = ", ".join(f"{curve[place][1]:g} at {curve[place][0]:.15g}" for place in shown)
    text += f" ({len(curve)} points in all)" * (len(shown) < len(curve))
    return f"{line} {text}" if (line := sparkline(curve)) else text


def decay_in_brief(half_life: float, floor: float | None) -> str:
    """Such as `█▆▄▃▂ half-life 14, floor 0.02`."""
    text = f"half-life {half_life:.15g}" + (f", floor {floor:g}" if floor else "")
    return f"{decay_sparkline(floor)} {text}".lstrip()


def decay_sparkline(floor: float | None) -> str:
    """Over its first four half-lives."""
    return sparkline([(step, max(0.5 ** (step / 2), floor or 0)) for step in range(_WIDTH)])


def sparkline(curve: Points) -> str:
    """From 0 up, with the points evenly spaced. Empty where the terminal cannot show it."""
    options = console().options
    if options.ascii_only or options.legacy_windows:
        return ""
    factors = [factor for _, factor in curve]
    steps, top = max((_WIDTH - 1) // (len(factors) - 1), 1), max(*factors, 1)
    heights = [one + (two - one) * step / steps for one, two in pairwise(factors) for step in range(steps)]
    heights = [*heights[:: len(heights) // (2 * _WIDTH) + 1], factors[-1]]
    return "".join(_BARS[round(height / top * (len(_BARS) - 1))] for height in heights)


_MOST_ACCOUNTS = 5
_VERDICT_STYLES = {"helped": "bold green", "hurt": "bold red"}

_MOST_APPLIED = 50


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for index, heading in enumerate(headings):
        table.add_column(plain(heading), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console().print(table)


def hanging(rows: Iterable[Sequence[Text]]) -> Table:
    """The last cell of a row wraps within its own column."""
    grid = Table.grid(padding=(0, 1, 0, 0))
    for row in rows:
        grid.add_row(*row)
    grid.columns[-1].overflow = "fold"
    return grid


def rule_lines(rule: "Rule", remark: str = "") -> Text:
    """Its words, and beneath them what it tests and gives."""
    parts = [plain(rule.when, "cyan")] if rule.when else []
    if rule.weight is not None:
        parts.append(plain(f"-> weight {rule.weight:g}"))
    if rule.curve is not None:
        parts += [plain("by ") + plain(rule.by, "cyan"), plain(curve_in_brief(rule.curve))]
    if rule.half_life is not None:
        parts += [plain("by ") + plain(rule.by, "cyan"), plain(decay_in_brief(rule.half_life, rule.floor))]
    if parts and rule.kind != "noisy":
        parts.append(plain(f"[{rule.kind}]", "magenta"))
    if remark:
        parts.append(plain(remark))
    return Text("\n").join(filter(None, (plain(rule.label, "bold"), Text(" ").join(parts))))


_ENDINGS = {
    "call_budget": " The search ended at --max-llm-calls.",
    "model_stuck": " The search ended as its replies were of no use; see llm.jsonl.",
}


def _llm_line(llm: dict[str, Any], search: dict[str, Any]) -> str:
    line = (
        "{model}: {calls:,} calls ({cached_calls:,} from the cache), {prompt_tokens:,} tokens in and "
        "{completion_tokens:,} out."
    ).format(**llm)
    if "kept_by_model" in search:
        line += " Of its {trials_by_model:,} change(s), {kept_by_model} held up.".format(**search)
    if llm["steps_by_builtin"]:
        line += f" The built-in reasoner stood in at {llm['steps_by_builtin']} of {search['actions']} steps."
    if llm["reviews_kept"]:
        line += f" The model's reviews override the rules for {llm['reviews_kept']:,} pairs."
    return line + _ENDINGS.get(search["stopped_by"], "")


def show_run(run: "Run") -> None:
    screen, summary = console(), run.summary
    shares = {rule["id"]: rule["share_of_rows"] for rule in summary["rules"]}

    def grow(tree: Tree, rules: Iterable["Rule"]) -> Tree:
        for rule in rules:
            everywhere = rule.by is not None and shares[rule.id] == 1
            share = "" if everywhere else f"({shares[rule.id]:.1%} of rows)"
            grow(tree.add(hanging([(plain(rule.id, "bold"), rule_lines(rule, share))])), rule.children)
        return tree

    if run.rules.rules:
        screen.print(grow(Tree(plain("Rules", "bold")), run.rules.rules))
        screen.print()
    _show_worth(summary)
    if gains := summary.get("gain_by_kind"):
        _show_gains(gains)
    if (accounts := summary.get("accounts")) and accounts["flagged"]:
        advice = " They are not scored" + (
            ", or trained on." if accounts["dropped"] else ". To drop them all, pass --drop-accounts."
        )
        show_accounts(run.accounts, _MOST_ACCOUNTS, "accounts.parquet", advice)
        screen.print()
    _show_arms(summary)
    _show_setup(summary)
    if summary.get("llm"):
        screen.print(plain(_llm_line(summary["llm"], summary["search"])))
    screen.print(plain(summary["sentence"], _VERDICT_STYLES.get(run.verdict, "bold")))


def _show_worth(summary: dict[str, Any]) -> None:
    from ruleagent.backtest.verdict import together

    measured = [rule for rule in summary["rules"] if "margin" in (rule["worth"] or ())]
    # A lone rule is worth what the verdict says.
    if len(measured) < 2:
        return
    rows = ([rule["id"], rule["standing"], *_margin_cells(rule["worth"]["margin"])] for rule in measured)
    print_table(["Rule", "Beside the others", "NDCG@20 over them", "95% interval"], rows, text_columns=2)
    console().print(plain(together(summary["verdict"], {rule["id"]: rule["standing"] for rule in measured})))
    console().print()


def _margin_cells(margin: dict[str, float]) -> list[str]:
    from ruleagent.backtest.verdict import Margin

    gain, low, high = Margin(**margin).shown
    return [gain, f"{low} to {high}"]


def _show_gains(gains: dict[str, dict[str, float]]) -> None:
    rows = ([kind, *_margin_cells(gain)] for kind, gain in gains.items())
    print_table(["Kind of rule", "NDCG@20 gained", "95% interval"], rows)
    console().print()


def _show_arms(summary: dict[str, Any]) -> None:
    cleans, margins = summary["verdict"] != "no_rules", summary["interval"]

    def row(name: str, metrics: dict[str, float]) -> list[str]:
        trending = name == "popular" and summary["arms"][name]["model"] == "trending"
        cells = [
            name.replace("_", " ") + " (trending)" * trending,
            *(f"{value:.4f}" for value in metrics.values()),
        ]
        return cells + (_margin_cells(margins[name])[:1] if cleans and name in margins else [])

    print_table(
        ["On test", *summary["test"]["plain"], *["cleaned's margin"] * cleans],
        (row(name, metrics) for name, metrics in summary["test"].items() if cleans or name != "cleaned"),
    )
    console().print()


def _show_setup(summary: dict[str, Any]) -> None:
    """The windows with their gains, what counted as a hit, and what is served."""
    from ruleagent.report.wording import objective_flags, on_served, window_dates, window_gain

    lines = []
    if windows := summary.get("windows"):
        horizon, first = summary["data"]["split"]["horizon"], window_dates(windows)[0]
        lines += [f"{len(windows)} test window(s) of {horizon}, from {first}."]
        if summary["verdict"] != "no_rules":
            lines[-1] += f" Gain over plain in each: {', '.join(map(window_gain, windows))}."
    if flags := objective_flags(summary["settings"]):
        lines += [f"Judged with {' '.join(flags)}."]
    if served := on_served(summary):
        lines += [f"What recommend serves is {served}."]
    if lines:
        console().print(*map(plain, lines), "", sep="\n")


def show_application(summary: dict[str, Any]) -> None:
    rules = [rule for place, rule in enumerate(summary["rules"]) if place < _MOST_APPLIED or rule["drifted"]]
    curves = any(rule["by"] for rule in rules)

    def name(rule: dict[str, Any]) -> tuple[Text, Text]:
        tested = " ".join(filter(None, (rule["when"], rule["by"] and f"by {rule['by']}")))
        return plain(rule["id"], "bold"), plain(rule["label"] or tested)

    def row(rule: dict[str, Any]) -> list[str]:
        weight = "" if rule["weight"] is None else f"{rule['weight']:g}"
        before = "-" if rule["before"] is None else f"{rule['before']:.1%}"
        if rule["curve"]:
            weight = sparkline(rule["curve"]) or "curve"
        if rule["half_life"]:
            weight = decay_sparkline(rule["floor"]) or "decay"
        means = (rule["mean_factor_before"], rule["mean_factor_now"])
        mean = " -> ".join(f"{each:.3f}" for each in means if each is not None)
        return [
            rule["id"],
            weight,
            before,
            f"{rule['now']:.1%}",
            *[mean] * curves,
            "drifted" * rule["drifted"],
        ]

    if rules:
        console().print(hanging(map(name, rules)), "")
        headings = ["Rule", "Weight", "Pairs before", "Pairs now", *["Mean factor"] * curves, ""]
        print_table(headings, map(row, rules))
    if others := len(summary["rules"]) - len(rules):
        console().print(f"{others:,} more rules have not drifted. --json lists them all.")
        console().print()
    counts = (
        "{rows:,} rows: {removed_rows:,} at weight 0, {down_weighted_rows:,} down-weighted, "
        "{skipped_rows:,} skipped."
    )
    console().print(plain(counts.format(**summary), "bold"))


def warn_of_drift(summary: dict[str, Any]) -> None:
    if drifted := [rule["id"] for rule in summary["rules"] if rule["drifted"]]:
        text = (
            f"Warning: The share or mean factor of rule(s) {', '.join(drifted)} has drifted. "
            "See whether the logging changed, and test the rules on this log with check."
        )
        console(stderr=True).print(plain(text, "yellow"))


def show_query(query: str) -> None:
    """A terminal gets no control signs. A pipe gets the query exactly, as a value may hold one."""
    if sys.stdout.isatty():
        query = "\n".join(plain(line).plain for line in query.split("\n"))
    sys.stdout.buffer.write(query.encode())


@contextmanager
def showing_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        console(stderr=True).print(plain(f"Note: {warning.message}", "yellow"))


def show_findings(findings: Sequence["Finding"]) -> None:
    console().print()
    console().print(plain("The log is simulated, so we know what was planted, and how much the rules found:"))
    print_table(
        ["Planted", "Closest rule", "Rows", "Found", "Precision"],
        (
            [
                found.kind,
                found.rule or "none",
                f"{found.rows:,}",
                f"{found.recall:.0%}",
                f"{found.precision:.0%}" if found.rule else "-",
            ]
            for found in findings
        ),
        text_columns=2,
    )


def show_inspection(report: dict[str, Any]) -> None:
    from ruleagent.api.inspection import inspection_lines

    screen, lines = console(), inspection_lines(report)
    width = max(len(name) for name, _ in lines) + 2
    for name, value in lines:
        screen.print(plain(name.ljust(width), "bold") + plain(value))
    for note in report["notes"]:
        screen.print(plain(f"Note: {note}", "yellow"))


def show_recommendations(rows: list[dict[str, Any]]) -> None:
    if not rows:
        console(stderr=True).print(plain("Note: No item is left to recommend to this user.", "yellow"))
        return
    named = ["item", "title"] if "title" in rows[0] else ["item"]
    cells = (
        [*("" if row[name] is None else row[name] for name in named), f"{row['score']:.4f}"] for row in rows
    )
    print_table([*map(str.capitalize, named), "Score"], cells, len(named))
    if rows[0]["fallback"]:
        console().print(
            plain("Fallback: these come from a list, as the model has no rows from this user.", "yellow")
        )
