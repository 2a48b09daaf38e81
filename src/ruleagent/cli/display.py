"""How each command's result looks. Modules that are slow to load are imported where they are used."""

import re
import sys
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from ruleagent.cli.terminal import console, plain, print_line
from ruleagent.core.settings import ACCOUNT_ISSUES, DEFAULT_DROPS
from ruleagent.report import Json
from ruleagent.report.wording import describe_served, objective_flags, shortened, window_dates, window_gain

if TYPE_CHECKING:
    import pyarrow as pa

    from ruleagent import Rule, Run
    from ruleagent.api.demo import PlantedNoiseMatch

_BARS = "▁▂▃▄▅▆▇█"
# These keep a curve, or a row of `explain`, to about one line of a terminal.
_MAX_CURVE_POINTS, _SPARKLINE_WIDTH, _MAX_OTHER_COLUMNS = 5, 9, 3
# These keep a list to about a screen. Files and --json have the rest.
_MAX_ACCOUNT_LINES, _MAX_ACCOUNT_LINES_IN_RUN, _MAX_APPLIED_RULES = 20, 5, 50
# In characters. `audit` and the report have the rest.
_MAX_EVIDENCE = 200
_VERDICT_STYLES = {"helped": "bold green", "hurt": "bold red"}
_STOP_REASONS = {
    "call_budget": " The search ended at --max-llm-calls.",
    "model_stuck": " The search ended as its replies were of no use; see llm.jsonl.",
}

_Curve = Sequence[Sequence[float]]


def _print_table(headings: Iterable[str], rows: Iterable[Iterable[object]], text_columns: int = 1) -> None:
    """Prints a table whose first `text_columns` are aligned left, and the rest right. None is left blank."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(plain(heading), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(plain("" if cell is None else cell) for cell in row))
    console().print(table)


def _rule_list(texts: dict[str, Text]) -> Table:
    """A grid of rule IDs in bold, each with its text beside it, which wraps with a hanging indent."""
    grid = Table.grid(padding=(0, 1, 0, 0))
    for rule_id, text in texts.items():
        grid.add_row(plain(rule_id, "bold"), text)
    grid.columns[-1].overflow = "fold"
    return grid


def _describe_rule(rule: "Rule", remark: str = "") -> Text:
    """A rule's label, and beneath it a line with its condition, its factor, its kind and `remark`."""
    parts = [plain(rule.when, "cyan")] if rule.when else []
    if rule.weight is not None:
        parts.append(plain(f"-> weight {rule.weight:g}"))
    if rule.by is not None:
        parts.append(plain("by ") + plain(rule.by, "cyan"))
    if rule.curve is not None:
        parts.append(plain(describe_curve(rule.curve)))
    if rule.half_life is not None:
        floor = f", floor {rule.floor:g}" if rule.floor else ""
        parts.append(plain(f"{_decay_sparkline(rule.floor)} half-life {rule.half_life:.15g}{floor}".lstrip()))
    if parts and rule.kind != "noisy":
        parts.append(plain(f"[{rule.kind}]", "magenta"))
    if remark:
        parts.append(plain(remark))
    return Text("\n").join(filter(None, (plain(rule.label, "bold"), Text(" ").join(parts))))


def describe_curve(curve: _Curve) -> str:
    """A curve on one line, as `█▆▄▂ 1 at 0, 0.5 at 30`. A long one keeps its ends, middle and extremes."""
    shown = list(range(len(curve)))
    if len(curve) > _MAX_CURVE_POINTS:
        extremes = (extreme(shown, key=lambda place: curve[place][1]) for extreme in (min, max))
        shown = sorted({0, len(curve) // 2, len(curve) - 1, *extremes})
    text = ", ".join(f"{curve[place][1]:g} at {curve[place][0]:.15g}" for place in shown)
    text += f" ({len(curve)} points in all)" * (len(shown) < len(curve))
    return f"{_sparkline(curve)} {text}".lstrip()


def _decay_sparkline(floor: float | None) -> str:
    """The sparkline of an exponential decay over its first four half-lives."""
    return _sparkline([(step, max(0.5 ** (step / 2), floor or 0)) for step in range(_SPARKLINE_WIDTH)])


def _sparkline(curve: _Curve) -> str:
    """A curve's factors as block characters, evenly spaced. Empty where the terminal cannot show those."""
    options = console().options
    if options.ascii_only or options.legacy_windows:
        return ""
    factors = [factor for _, factor in curve]
    steps, top = max((_SPARKLINE_WIDTH - 1) // (len(factors) - 1), 1), max(*factors, 1)
    heights = [one + (two - one) * step / steps for one, two in pairwise(factors) for step in range(steps)]
    heights = [*heights[:: len(heights) // (2 * _SPARKLINE_WIDTH) + 1], factors[-1]]
    return "".join(_BARS[round(height / top * (len(_BARS) - 1))] for height in heights)


def show_run(run: "Run") -> None:
    """Prints a finished run: the audit, its rules and their worth, flagged accounts, metrics and verdict."""
    summary = run.summary
    _show_audit_of_run(summary)
    _show_for_review(summary)
    shares = {rule["id"]: rule["share_of_rows"] for rule in summary["rules"]}

    def add_rules(tree: Tree, rules: Iterable["Rule"]) -> Tree:
        for rule in rules:
            everywhere = rule.by is not None and shares[rule.id] == 1
            share = "" if everywhere else f"({shares[rule.id]:.1%} of rows)"
            add_rules(tree.add(_rule_list({rule.id: _describe_rule(rule, share)})), rule.children)
        return tree

    if run.rules.rules:
        console().print(add_rules(Tree(plain("Rules", "bold")), run.rules.rules))
        print_line()
    _show_ablation(summary)
    if gains := summary["gain_by_kind"]:
        rows = ([kind, *_margin_cells(gain)] for kind, gain in gains.items())
        _print_table(["Kind of rule", "NDCG@20 gained", "95% interval"], rows)
        print_line()
    if (accounts := summary["accounts"]) and accounts["flagged"]:
        advice = " The flagged are not scored" + (
            ", or trained on."
            if accounts["dropped"]
            else ". If you agree with the reasons, --drop-accounts drops them."
        )
        show_accounts(run.accounts, "accounts.parquet", _MAX_ACCOUNT_LINES_IN_RUN, advice)
        print_line()
    _show_test_metrics(summary)
    _show_setup(summary)
    if summary["llm"]:
        print_line(_describe_llm_usage(summary["llm"], summary["search"]))
    print_line(summary["sentence"], _VERDICT_STYLES.get(run.verdict, "bold"))


def show_audit(audit: Json) -> None:
    """Prints each finding of `audit` with its evidence, examples and advice, and then the totals."""
    from ruleagent.auditing.listing import audit_headline

    for finding in audit["findings"]:
        issue, examples = finding["issue"], finding["examples"]
        print_line(issue + f" ({finding['rows']:,} of the rows)" * bool(finding["rows"]), "bold")
        print_line(finding["evidence"])
        advice = finding["advice"]
        if examples:
            _print_table(examples[0], (row.values() for row in examples), text_columns=len(examples[0]))
            by_default = " By default, discover drops these rows."
            advice += by_default if issue in DEFAULT_DROPS else f" To drop them, pass --drop default,{issue}."
        console().print(plain("What to do: ", "bold") + plain(advice), end="\n\n")
    print_line(audit_headline(audit), "bold")


def _show_audit_of_run(summary: Json) -> None:
    """Prints a line for each finding of a run's audit, with how many of its rows were dropped."""
    from ruleagent.auditing.listing import audit_headline

    audit = summary["audit"]
    # Accounts have a table of their own.
    if findings := [own for own in audit["findings"] if own["issue"] not in ACCOUNT_ISSUES]:
        rows = (
            [
                own["issue"],
                shortened(own["evidence"], _MAX_EVIDENCE),
                f"{own['rows']:,}",
                f"{own['dropped_rows']:,}",
            ]
            for own in findings
        )
        _print_table(["Issue", "Evidence", "Rows", "Dropped"], rows, text_columns=2)
    if audit["findings"] or audit["dropped_rows"]:
        print_line(
            f"{audit_headline(summary['data'] | audit)} Drop rules take {audit['dropped_rows']:,}.", "bold"
        )
        print_line()


def _show_for_review(summary: Json) -> None:
    """Prints what a language model has left for the log's owner: its drop rules, and its questions."""
    if own := [rule for rule in summary["audit"]["drop"] if rule.get("author")]:
        print_line("Drop rules by the language model. Delete from rules.yaml any that is wrong.", "bold")
        texts = {
            rule["id"]: plain(shortened(rule["when"], _MAX_EVIDENCE), "cyan")
            + plain(f" ({rule['rows']:,} rows)")
            + Text("\n")
            + plain(rule["why"])
            for rule in own
        }
        console().print(_rule_list(texts), end="\n\n")
    for question in (summary["search"] or {}).get("questions", ()):
        console().print(plain("The language model asks: ", "bold") + plain(question))


def _show_ablation(summary: Json) -> None:
    """Prints what each rule adds to NDCG@20, over a model trained with all the other rules."""
    from ruleagent.backtest.verdict import reconcile_standings

    measured = [rule for rule in summary["rules"] if "margin" in (rule["worth"] or ())]
    # A lone rule is worth what the verdict says.
    if len(measured) < 2:
        return
    rows = ([rule["id"], rule["standing"], *_margin_cells(rule["worth"]["margin"])] for rule in measured)
    _print_table(["Rule", "Beside the others", "NDCG@20 over them", "95% interval"], rows, text_columns=2)
    print_line(reconcile_standings(summary["verdict"], {rule["id"]: rule["standing"] for rule in measured}))
    print_line()


def _margin_cells(margin: dict[str, float]) -> list[str]:
    """Two table cells for a stored margin: the gain, and its confidence interval."""
    from ruleagent.backtest.verdict import Margin

    gain, low, high = Margin(**margin).formatted
    return [gain, f"{low} to {high}"]


def _show_test_metrics(summary: Json) -> None:
    """Prints each arm's metrics on the test rows, and the cleaned arm's margin over it."""
    has_rules, margins = summary["verdict"] != "no_rules", summary["interval"]
    rows = []
    for arm, metrics in summary["test"].items():
        if has_rules or arm != "cleaned":
            trending = arm == "popular" and summary["arms"][arm]["model"] == "trending"
            name = arm.replace("_", " ") + " (trending)" * trending
            gain = _margin_cells(margins[arm])[:1] if has_rules and arm in margins else []
            rows.append([name, *(f"{value:.4f}" for value in metrics.values()), *gain])
    _print_table(["On test", *summary["test"]["plain"], *["cleaned's margin"] * has_rules], rows)
    print_line()


def _show_setup(summary: Json) -> None:
    """Prints the test windows with their gains, what counted as a hit, and what `recommend` serves."""
    lines = []
    if windows := summary["windows"]:
        horizon, first = summary["data"]["split"]["horizon"], window_dates(windows)[0]
        lines += [f"{len(windows)} test window(s) of {horizon}, from {first}."]
        if summary["verdict"] != "no_rules":
            lines[-1] += f" Gain over plain in each: {', '.join(map(window_gain, windows))}."
    if flags := objective_flags(summary["settings"]):
        lines += [f"Judged with {' '.join(flags)}."]
    if served := describe_served(summary):
        lines += [f"What recommend serves is {served}."]
    if lines:
        console().print(*map(plain, lines), "", sep="\n")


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


def show_accounts(table: "pa.Table", file: str, limit: int = _MAX_ACCOUNT_LINES, advice: str = "") -> None:
    """Prints up to `limit` lines of flagged accounts, and then their count. `file` is where the rest are."""
    from ruleagent.auditing.listing import HEADINGS, count_accounts, finding_lines, headline

    screen, (lines, omitted) = console(), finding_lines(table, limit)
    if lines:
        shown = Table(box=None, pad_edge=False)
        # A ring's list of IDs would leave its reason no room.
        for heading, width in zip(HEADINGS, (None, 24, None, None), strict=True):
            shown.add_column(heading, overflow="fold", max_width=width if screen.is_terminal else None)
        for line in lines:
            shown.add_row(*map(plain, line))
        screen.print(shown)
    rest = f" {omitted:,} of them are only in {file}." * (omitted > 0)
    screen.print(plain(headline(count_accounts(table)), "bold") + plain(advice + rest))


def show_applied_rules(summary: Json) -> None:
    """Prints the result of `apply`: each rule's share of pairs before and now, and counts of rows."""
    if dropping := summary["drop"]:
        cells = (
            [rule["id"], rule["issue"], *_share_cells(rule), "drifted" * rule["drifted"]] for rule in dropping
        )
        _print_table(["Drop rule", "Issue", "Rows before", "Rows now", ""], cells, text_columns=2)
        print_line()
    rules = [
        rule for place, rule in enumerate(summary["rules"]) if place < _MAX_APPLIED_RULES or rule["drifted"]
    ]
    has_curves = any(rule["by"] for rule in rules)
    labels, rows = {}, []
    for rule in rules:
        tested = " ".join(filter(None, (rule["when"], rule["by"] and f"by {rule['by']}")))
        labels[rule["id"]] = plain(rule["label"] or tested)
        weight = "" if rule["weight"] is None else f"{rule['weight']:g}"
        if rule["curve"]:
            weight = _sparkline(rule["curve"]) or "curve"
        if rule["half_life"]:
            weight = _decay_sparkline(rule["floor"]) or "decay"
        shares, means = _share_cells(rule), (rule["mean_factor_before"], rule["mean_factor_now"])
        change = " -> ".join(f"{mean:.3f}" for mean in means if mean is not None)
        rows.append([rule["id"], weight, *shares, *[change] * has_curves, "drifted" * rule["drifted"]])
    if rules:
        console().print(_rule_list(labels), "")
        _print_table(["Rule", "Weight", "Pairs before", "Pairs now", *["Mean factor"] * has_curves, ""], rows)
    if others := len(summary["rules"]) - len(rules):
        print_line(f"{others:,} more rules have not drifted. --json lists them all.")
        print_line()
    counts = (
        "{rows:,} rows: {removed_rows:,} at weight 0, {down_weighted_rows:,} down-weighted, "
        "{skipped_rows:,} skipped."
    )
    print_line(counts.format(**summary), "bold")


def _share_cells(rule: Json) -> list[str]:
    return ["-" if share is None else f"{share:.1%}" for share in (rule["before"], rule["now"])]


def warn_of_drift(summary: Json) -> None:
    """Prints a warning that names the drifted rules in the result of `apply`, if there are any."""
    if drifted := [rule["id"] for rule in (*summary["drop"], *summary["rules"]) if rule["drifted"]]:
        text = (
            f"Warning: The share or mean factor of rule(s) {', '.join(drifted)} has drifted. "
            "See whether the logging changed, and test the rules on this log with check."
        )
        print_line(text, "yellow", stderr=True)


def show_query(query: str) -> None:
    """Prints an SQL query: exactly to a pipe, and with any control codes in it escaped to a terminal."""
    if sys.stdout.isatty():
        query = "\n".join(plain(line).plain for line in query.split("\n"))
    sys.stdout.buffer.write(query.encode())


def show_planted_noise(findings: Sequence["PlantedNoiseMatch"]) -> None:
    """Prints each kind of noise in the demo's log, with the recall and precision of its closest rule."""
    rows = []
    for found in findings:
        precision = f"{found.precision:.0%}" if found.rule else "-"
        rows.append([found.kind, found.rule or "none", f"{found.rows:,}", f"{found.recall:.0%}", precision])
    print_line()
    print_line("The log is simulated, so we know what was planted, and how much the rules found:")
    _print_table(["Planted", "Closest rule", "Rows", "Found", "Precision"], rows, text_columns=2)


def show_inspection(report: Json) -> None:
    """Prints the result of `inspect` as labelled lines, followed by its notes."""
    from ruleagent.api.inspection import inspection_lines

    lines = inspection_lines(report)
    width = max(len(name) for name, _ in lines) + 2
    for name, value in lines:
        console().print(plain(name.ljust(width), "bold") + plain(value))
    for note in report["notes"]:
        print_line(f"Note: {note}", "yellow")


def show_recommendations(rows: list[Json]) -> None:
    if not rows:
        print_line("Note: No item is left to recommend to this user.", "yellow", stderr=True)
        return
    names = ["item", "title"] if "title" in rows[0] else ["item"]
    cells = ([*(row[name] for name in names), f"{row['score']:.4f}"] for row in rows)
    _print_table([*map(str.capitalize, names), "Score"], cells, len(names))
    if rows[0]["fallback"]:
        print_line("Fallback: these come from a list, as the model has no rows from this user.", "yellow")


def explain_pair(run: "Run", rows: list[Json]) -> None:
    """Prints one user-item pair's weight, each rule's factor in it, and then the pair's scored `rows`."""
    from ruleagent.rules.schema import paths

    # Of a pair's rows, those that were neither skipped nor dropped have its weight.
    judged = max(rows, key=lambda row: -1 if row["ra_weight"] is None else row["ra_weight"])
    if judged["ra_weight"] is not None:
        print_line(f"Weight {judged['ra_weight']:.4g}, confidence {judged['ra_confidence']:.2f}", "bold")
    print_line(judged["ra_reason"])
    rules = {rule.id: rule for rule in run.rules.walk()}
    if factors := _parse_factors(judged, rules):
        ancestors = {path[-1].id: path[:-1] for path in paths(run.rules.rules)}
        table = Table("Factor", "Rule", box=None, pad_edge=False)
        for name, factor in factors.items():
            lines = [_describe_rule(rule := rules[name]), *[plain(rule.why, "dim")] * bool(rule.why)]
            parents = (parent for parent in ancestors[name] if parent.when)
            lines += [plain(f"Within {parent.id}: ") + plain(parent.when, "cyan") for parent in parents]
            table.add_row(plain(factor), _rule_list({name: Text("\n").join(lines)}))
        print_line()
        console().print(table)
    print_line()
    hidden = (
        "ra_confidence",
        "ra_rule",
        "ra_reason",
        *["ra_issue"] * (not any(row.get("ra_issue") for row in rows)),
    )
    _print_rows(rows, [name for name in rows[0] if name not in hidden])


def explain_user(run: "Run", rows: list[Json]) -> None:
    """Prints one user's scored `rows` with their weights and reasons, and then the rules that those name."""
    roles = run.summary["data"]["columns"]
    weights = [row["ra_weight"] for row in rows if row["ra_weight"] is not None]
    mean = f", with a mean weight of {sum(weights) / len(weights):.3g}" if weights else ""
    console().print(plain(f"User {rows[0][roles['user']]} has {len(rows):,} row(s){mean}.", "bold"), "")
    names = list(rows[0])
    own, titles = names[: names.index("ra_confidence")], names[names.index("ra_reason") + 1 :]
    titles = [name for name in titles if name != "ra_issue"]
    others = [name for name in own if name not in (roles["user"], roles["item"])]
    # A reason quotes the values that counted, so a wide log's other columns can go.
    others = others if len(others) <= _MAX_OTHER_COLUMNS else list(filter(None, [roles["time"]]))
    rules = {rule.id: rule for rule in run.rules.walk()}
    brief = [row | {"ra_reason": _reason_without_label(row, rules)} for row in rows]
    _print_rows(brief, [roles["item"], *titles, *others, "ra_weight", "ra_reason"])
    if used := {name for row in rows for name in _parse_factors(row, rules)}:
        print_line()
        console().print(_rule_list({name: _describe_rule(rules[name]) for name in rules if name in used}))


def _parse_factors(row: Json, rules: dict[str, "Rule"]) -> dict[str, str]:
    """Each rule's factor in a row's weight, by rule ID. A saved run has those only within `ra_reason`."""
    _, name, details = _parts_of_reason(row, rules)
    if name is None:
        return {}
    quoted, ids = "'[^']*'|\"[^\"]*\"", "|".join(map(re.escape, rules))
    stated = {name: ""}
    for found in re.finditer(rf"{quoted}|; rule ({ids}): |\(x(<?[0-9.e+-]+)\)", details):
        name = found[1] or name
        stated[name] = found[2] or stated.get(name, "")
    return {name: text or f"{rules[name].weight:g}" for name, text in stated.items()}


def _reason_without_label(row: Json, rules: dict[str, "Rule"]) -> str:
    """A scored row's `ra_reason`, shortened by leaving out the label of its first rule."""
    finding, name, details = _parts_of_reason(row, rules)
    return finding if name is None else f"{finding}rule {name}{details}"


def _parts_of_reason(row: Json, rules: dict[str, "Rule"]) -> tuple[str, str | None, str]:
    """A reason in parts: any finding of the audit, the ID of its first rule, and what follows that label."""
    from ruleagent.rules.reasons import heading

    reason = str(row["ra_reason"])
    for rule in rules.values() if row["ra_rule"] in rules else ():
        finding, found, details = reason.partition(f"{heading(rule)}:")
        if found and (not finding or row.get("ra_issue")):
            return finding, rule.id, f":{details}"
    return reason, None, ""


def _print_rows(rows: list[Json], columns: list[str]) -> None:
    """Prints these columns of scored rows as a table, with their weights rounded."""
    rows = [row | {"ra_weight": row["ra_weight"] and f"{row['ra_weight']:.4g}"} for row in rows]
    _print_table(columns, ([row[name] for name in columns] for row in rows), len(columns))
