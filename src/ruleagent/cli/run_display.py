"""A finished run on one screen, in the order of its report."""

import textwrap
from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from ruleagent.api.demo import PlantedNoiseMatch
from ruleagent.backtest.verdict import HARMS, Margin
from ruleagent.cli.layout import print_table, rule_list
from ruleagent.cli.terminal import console, plain, print_line
from ruleagent.report import Json, story
from ruleagent.report.wording import shortened, signed_percent
from ruleagent.rules.amounts import counted
from ruleagent.rules.labels import label_of
from ruleagent.rules.schema import paths
from ruleagent.rules.vocabulary import Vocabulary
from ruleagent.runs.run import Run

# What keeps a run to about 40 lines of 100 columns. The report and --json have the rest.
_RULE_LINES, _WIDTH, _MAX_PROBLEMS, _MAX_WINDOWS, _MAX_TEXT = 20, 100, 6, 12, 280
_TONES = {"good": "bold green", "mixed": "bold yellow", "bad": "bold red", "neutral": "bold"}
_STOP_REASONS = {
    "call_budget": " The search ended at --max-llm-calls.",
    "model_stuck": " The search ended as its replies were of no use; see llm.jsonl.",
}


def show_run(run: Run) -> None:
    """Prints the verdict and its limits, what is wrong with the log, the rules, and each window's gain."""
    summary = run.summary
    _show_verdict(summary)
    _show_problems(summary)
    _show_for_review(summary)
    _show_rules(run)
    if summary["windows"] and summary["verdict"] != "no_rules":
        gains = list(map(signed_percent, story.window_gains(summary, "plain")))
        which = "each window" if len(gains) <= _MAX_WINDOWS else f"the last {_MAX_WINDOWS} windows"
        _print_heading(f"The gain over no weights in {which}: ", ", ".join(gains[-_MAX_WINDOWS:]))
    if summary["llm"]:
        print_line()
        print_line(_describe_llm_usage(summary["llm"], summary["search"]))


def _print_heading(heading: str, rest: str = "") -> None:
    print_line()
    console().print(plain(heading, "bold") + plain(rest))


def _print_figures(lines: Sequence[tuple[str, str]]) -> None:
    """Prints figures aligned on the right, each with its words beside it."""
    grid = Table.grid(padding=(0, 2, 0, 0))
    grid.add_column(justify="right", no_wrap=True)
    grid.add_column(overflow="fold")
    for figure, words in lines:
        grid.add_row(plain(f"  {figure}", "bold"), plain(words))
    console().print(grid)


def _show_verdict(summary: Json) -> None:
    """Prints the headline, the margins that bear it out, and what they cannot speak for."""
    verdict, margins, names = summary["verdict"], story.margins_of(summary), story.names_of(summary)
    tone, headline = story.headline(verdict, margins, names)
    if verdict == "no_rules" and summary["search"] is None:
        headline = "No weights were applied."
    print_line(headline, _TONES[tone])
    if leading := story.leading_margins(verdict, margins, names):
        _print_figures([(own.formatted[0], f"{over} ({story.likely_range(own)})") for own, over in leading])
        print_line(f"Gains are in ranking quality (NDCG@20), on {story.tested_on(summary)}.")
    for sentence in story.limits(summary):
        print_line(sentence)


def _show_problems(summary: Json) -> None:
    """Prints a line for each kind of fault in the log, and what dropping rows did."""
    if not (problems := story.problems(summary)):
        _print_heading("The audit found nothing wrong with the log.")
        return
    _print_heading("What is wrong with the log")
    shown, rest = problems[:_MAX_PROBLEMS], problems[_MAX_PROBLEMS:]
    lines = [(counted(own.rows, "row"), f"{own.name} ({own.outcome})") for own in shown]
    if rest:
        lines.append((counted(sum(own.rows for own in rest), "row"), counted(len(rest), "other finding")))
    _print_figures(lines)
    if effect := story.drop_effect(summary):
        print_line(effect)


def _show_for_review(summary: Json) -> None:
    """Prints what a language model has left for the log's owner: its drop rules, and its questions."""
    if own := [rule for rule in summary["audit"]["drop"] if rule.get("author")]:
        _print_heading("Drop rules by the language model. Delete from rules.yaml any that is wrong.")
        texts = {
            rule["id"]: plain(shortened(rule["when"], _MAX_TEXT), "cyan")
            + plain(f" ({rule['rows']:,} rows)")
            + Text("\n")
            + plain(rule["why"])
            for rule in own
        }
        console().print(rule_list(texts))
    for question in (summary["search"] or {}).get("questions", ()):
        console().print(plain("The language model asks: ", "bold") + plain(question))


def _show_rules(run: Run) -> None:
    """Prints as many rules as fit, each with its share of rows and its gain over the other rules."""
    measured, texts, lines = run.summary["rules"], dict[str, Text](), 0
    for path, figures in zip(paths(run.rules.rules), measured, strict=True):
        label = shortened(path[-1].label or label_of(path, Vocabulary()), _MAX_TEXT)
        lines += len(textwrap.wrap(label, max(min(console().width, _WIDTH) - len(figures["id"]) - 2, 1))) + 1
        if lines > _RULE_LINES:
            break
        facts = [story.reach_of(path[-1], figures), *[f"It is within rule {own.id}." for own in path[-2:-1]]]
        if "margin" in (figures["worth"] or ()) and not story.touches_nothing(figures):
            gain = Margin(**figures["worth"]["margin"]).formatted[0]
            facts.append(f"{figures['standing'].capitalize()} ({gain}).")
        style = "red" if figures["standing"] == HARMS else "dim"
        texts[figures["id"]] = Text("\n").join([plain(label), plain(" ".join(facts), style)])
    if not texts:
        return
    _print_heading("The rules")
    console().print(rule_list(texts))
    if rest := len(measured) - len(texts):
        print_line(f"The report and --json have {counted(rest, 'more rule')}.")
    if any(rule["standing"] == HARMS for rule in measured) and (advice := story.together(run.summary)):
        print_line(advice)


def _describe_llm_usage(llm: Json, search: Json) -> str:
    """One line on the language model's calls, its tokens and what it contributed to the search."""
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
    return line + _STOP_REASONS.get(search["stopped_by"], "")


def show_test_metrics(summary: Json) -> None:
    """Prints each arm's metrics on the test rows."""
    rows = (
        [arm.replace("_", " "), *(f"{value:.4f}" for value in metrics.values())]
        for arm, metrics in summary["test"].items()
        if arm != "cleaned" or summary["verdict"] != "no_rules"
    )
    print_line()
    print_table(["On test", *summary["test"]["plain"]], rows)


def show_planted_noise(findings: Sequence[PlantedNoiseMatch]) -> None:
    """Prints each kind of noise in the demo's log, with the recall and precision of its closest rule."""
    rows = []
    for found in findings:
        name = found.rule and found.rule.split()[0]
        rule = {None: "none", "drop": "a drop rule"}.get(name, f"rule {name}")
        precision = f"{found.precision:.0%}" if found.rule else "-"
        rows.append([found.kind, rule, f"{found.rows:,}", f"{found.recall:.0%}", precision])
    print_line()
    print_table(["Planted in this simulated log", "Found by", "Rows", "Found", "Precision"], rows, 2)
