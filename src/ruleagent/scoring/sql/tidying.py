"""Readies a typed query for a reviewer: says what each step gives, and removes what nobody would write."""

import re

from sqlglot import exp

from ruleagent.logs.dialects import DERIVED, commented
from ruleagent.logs.times import LATE
from ruleagent.rules.signals.query import ENDING, EVENTS, SIGNALS, TIME
from ruleagent.scoring.sql.drops import DROPPING, KEPT, MARKED
from ruleagent.scoring.sql.events import ALL_ROWS, DEDUPLICATED
from ruleagent.scoring.sql.source import LOG
from ruleagent.scoring.sql.weights import WEIGHTS

# What each step gives, by a pattern of its name.
_PURPOSES = {
    "ra_(items|users)_keyed": "The side table, with its IDs as text.",
    "ra_(items|users)_faults": "No ID may have two different rows, and some ID of the log must have one.",
    "ra_(items|users)_checked": "Stops the query at any such fault.",
    "ra_(items|users)": "Numbers the rows of each ID, so that the join takes one.",
    ALL_ROWS: "Each row, with what the rules read. Times are in microseconds.",
    "ra_copies": "How often each row is in the log, and in the history.",
    DEDUPLICATED: "A row that is in both counts once, if the history covers the log.",
    f"{DERIVED}[0-9]+": "A derived column.",
    f"ra_rows|{KEPT}": "The rows that are interactions.",
    f"{DROPPING}[0-9]+": "Adds to each row what the drop rules need to know.",
    MARKED: "The number of the first rule that drops each row.",
    EVENTS: "The interactions that count. Times are in microseconds.",
    ".*_values": "The values that percentiles are taken of.",
    ".*_ranks": "How many values are at most each one.",
    ".*_percentiles": "The percentiles, by nearest rank.",
    "ra_moments": "One row for each user, item and time.",
    "ra_gaps": "The time since the user's previous event, and until the next.",
    "ra_bursts": "How much the user did at that time, or in the minute around it.",
    "ra_pairs": "One row for each pair of a user and an item.",
    "ra_days": "This step and the next two find the end of the log, which ages count from. A day is 864e8.",
    "ra_late_days": f"The days by which {LATE}% of the events are over.",
    ENDING: "The last event, but for a few stray ones that follow a long silence.",
    "ra_by_(user|item)": "The medians.",
    "ra_losses": "The signals that a model gave each pair.",
    SIGNALS: "What the rules read of each pair.",
    "ra_factors": "Each rule's factor. A missing value gives 1.",
    "ra_tree_factors": "In a tree of rules, the lowest factor counts. 2e12 stands for no factor.",
    "ra_compared": "What gave the lowest factor.",
    WEIGHTS: "The factors multiply. ra_rule has the lowest one, or else the first that raises the weight.",
}


def tidy(query: exp.Query) -> exp.Query:
    """The query with a comment on each step, and without needless aliases, brackets and times."""
    for step in query.ctes:
        commented(step, next(text for name, text in _PURPOSES.items() if re.fullmatch(name, step.alias)))
    if not reads_times(query):
        # Then their type does not matter.
        for alias in [node for node in query.find_all(exp.Alias) if node.alias == TIME]:
            alias.pop()
    for select in query.find_all(exp.Select):
        _unqualify(select)
        # The alias may also stand in text that is already written.
        is_needed = any(LOG in node.name for node in select.find_all(exp.Var)) or any(
            node.table == LOG for node in select.find_all(exp.Column)
        )
        if (table := select.args["from_"].this if select.args.get("from_") else None) and table.alias == LOG:
            table.set("alias", table.args["alias"] if is_needed else None)
    for brackets in list(query.find_all(exp.Paren)):
        is_product = isinstance(brackets.this, exp.Mul | exp.Div)
        if is_product and isinstance(brackets.parent, exp.Add | exp.Sub | exp.Predicate):
            brackets.replace(brackets.this)
    return query


def reads_times(query: exp.Query) -> bool:
    """Whether any step reads the times, beyond the test that a row has one."""
    written = (node.name for node in query.find_all(exp.Column, exp.Var))
    return any(re.search(rf"\b{TIME}\b", text) for text in written)


def _unqualify(select: exp.Select) -> None:
    """Removes the table's name from the columns of a SELECT that has only one to choose from."""
    source, joined = select.args.get("from_"), [join.this.name for join in select.args.get("joins") or ()]
    if source is None or not isinstance(source.this, exp.Table) or joined not in ([], [ENDING]):
        return
    alias = source.this.alias_or_name
    for node in select.find_all(exp.Column):
        if node.table == alias and node.parent_select is select:
            node.set("table", None)
