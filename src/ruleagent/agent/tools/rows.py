"""The tools on single rows: the audit, SQL, a pair's events, and the checks on a model's drop rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.agent.tools.arguments import Drop
from ruleagent.agent.tools.query import run_query
from ruleagent.agent.tools.session import MOST_DROPPED, DropTrial, Result, Session
from ruleagent.agent.tools.view import OPT_IN, as_arrow, as_json, require_printable
from ruleagent.backtest.verdict import LEAST_HARM
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.errors import InputError, one_line, suggest
from ruleagent.core.random_streams import generator
from ruleagent.core.settings import ACCOUNT_ISSUES
from ruleagent.logs.events import pair_indices
from ruleagent.logs.formats.column_names import match_case
from ruleagent.rules.conditions import Condition, join, terms_in
from ruleagent.rules.matching import require_types
from ruleagent.rules.parser import parse_row_condition
from ruleagent.rules.schema import DropRule, conditions_in
from ruleagent.rules.signals.catalogue import needs_accounts
from ruleagent.rules.signals.terms import columns_of

# The evidence for these kinds of finding quotes users' IDs.
_NAMING_USERS = (*ACCOUNT_ISSUES, "placeholder", "burst")
_SHOWN_ITEMS, _SHOWN_ROWS, _SHOWN_EVENTS = 15, 3, 100
_USER, _WEIGHT = "user_number", "ra_weight"
_SCOPE = "Findings count the rows before the test. The other tools see the earlier ones, which train."


@dataclass(frozen=True, eq=False)
class RowView:
    """The training rows as a model may see them. Users go by numbers, as their IDs may be private."""

    session: Session
    withheld: tuple[str, ...]

    @cached_property
    def columns(self) -> list[str]:
        """The columns that a drop rule may read. With `--show-rows`, the item's ID is among them."""
        events, settings = self.session.training.events, self.session.settings
        opened = {events.roles.item} - set(events.ignored(settings.ignore)) if settings.show_rows else set()
        return [name for name in events.columns if name in opened or name not in self.withheld]

    def audit(self) -> Result:
        """The `audit` tool: the findings, the model's drop rules and, if rows may be seen, some of those."""
        session = self.session
        result: Result = {
            "findings": [self._describe_finding(finding) for finding in session.findings],
            "scope": _SCOPE,
            "your_drop_rules": [rule.model_dump(include={"id", "why"}) for rule in session.drop_rules],
        }
        if not session.settings.show_rows:
            return result | {"note": f"Rows and evidence are withheld, unless the owner passes {OPT_IN}."}
        table, weights = self._table(), self._weights()
        result["table"] = f"log({', '.join(table.column_names)}), with {len(table):,} rows"
        if self._shows_items and session.titles_of(session.training.item_ids) is not None:
            result["hint"] = "The audit reads no titles. Read them by query, for items that are no products."
        if weights is None:
            return result | {"commonest_items": self._top_items(self._left() * 1.0)}
        counts = session.training.event_counts[session.training.of_event]
        ordered = table.sort_by(_WEIGHT)
        return result | {
            "items_with_most_weight": self._top_items(np.nan_to_num(weights) / counts),
            "lightest_rows": as_json(ordered[:_SHOWN_ROWS]),
            "heaviest_rows": as_json(ordered[-_SHOWN_ROWS:]),
        }

    def query(self, sql: str) -> Result:
        """The `query` tool."""
        return run_query(self._table(), sql)

    def pair(self, user: int, item: str) -> Result:
        """The `pair` tool: a pair's events in order, with its weight and the reason once there are rules."""
        table, pairs, roles = self._table(), self.session.training, self.session.training.events.roles
        if roles.item in table.column_names:
            table = table.filter((pc.field(_USER) == user) & (pc.field(roles.item) == item))
        if not len(table) or roles.item not in table.column_names:
            raise InputError("There is no such training pair. Take its user and its item from a query.")
        table = table.sort_by(roles.time) if roles.time in table.column_names else table
        result: Result = {"events": as_json(table[:_SHOWN_EVENTS])}
        # A reason holds the values that its rules have tested.
        if self.session.is_learned and self._may_show_rules():
            learner = self.session.agent().learner
            own = learner.matcher.signals.pairs
            is_user = (
                own.user_ids.index(pairs.user_ids[int(np.argmax(self._user_numbers == user))]).as_py()
                == own.interactions.users
            )
            chosen = np.flatnonzero(is_user & (own.item_ids.index(item).as_py() == own.interactions.items))
            result["reason"] = learner.trials.in_force.judge(learner.matcher).reasons(chosen)[0].as_py()
        return result

    def read_drop_rules(self, asked: Sequence[Drop], new_ids: Iterator[str]) -> list[DropRule]:
        """Parses and checks the drop rules of a call, and marks them as the model's."""
        conditions = [
            self._condition(own.when) if own.when else self._of_findings(own.issue) for own in asked
        ]
        return [
            DropRule(
                id=next(new_ids),
                issue=own.issue or "other",
                label=one_line(own.label or own.why, 120),
                when=str(condition),
                why=one_line(own.why, 300),
                author=f"language model {self.session.settings.llm or 'of an MCP client'}",
            )
            for own, condition in zip(asked, conditions, strict=True)
        ]

    def judge_drop_rules(self, rules: tuple[DropRule, ...], new: int) -> tuple[Result, str | None]:
        """What the model's drop rules would take, the last `new` of them in detail; and any refusal."""
        trial, places, described = self.session.try_drop_rules(rules), self.session.dropped_by(rules), []
        for place, rule in list(enumerate(rules))[len(rules) - new :]:
            rows = places == place
            items = np.unique(self.session.training.events.items.codes[rows])
            own: Result = {"id": rule.id, "rows": int(rows.sum()), "items": len(items)}
            described.append(own | ({"most": self._top_items(rows * 1.0)} if self._shows_items else {}))
        result: Result = {"drop": described, "share_of_rows": f"{trial.share:.2%}"}
        if trial.effect and trial.effect.margin:
            result["ndcg_change"] = str(trial.effect.margin)
        if idle := [own["id"] for own in described if not own["rows"]]:
            return result, f"{idle[0]} takes no training row that is not dropped already"
        return result, _refusal_of(trial)

    @property
    def _shows_items(self) -> bool:
        """Whether items may be named as the audit names them: by ID, with titles and dates."""
        events, settings = self.session.training.events, self.session.settings
        quoted = {*events.title_columns, *events.roles.names}
        return settings.show_rows and quoted.isdisjoint(events.ignored(settings.ignore))

    @cached_property
    def _user_numbers(self) -> Ints:
        """Each user's number. They are shuffled, as the order of IDs that count up would give them away."""
        return generator(self.session.settings.seed, "user numbers").permutation(
            len(self.session.training.user_ids)
        )

    def _may_show_rules(self) -> bool:
        agent = self.session.agent()
        profile = agent.profile.ignoring_columns(self.withheld)
        return all(map(profile.allows, conditions_in(agent.memory.rules.in_force)))

    def _describe_finding(self, finding: Result) -> Result:
        """A finding with its evidence, unless that may quote a user's ID or an ignored column."""
        words = finding[
            "evidence" if self._shows_items and finding["issue"] not in _NAMING_USERS else "label"
        ]
        return {key: finding[key] for key in ("issue", "rows", "dropped")} | {"evidence": words}

    def _weights(self) -> Floats | None:
        """The weight of each row's pair, or NaN if the model drops it. None until there are rules."""
        if not self.session.is_learned:
            return None
        learner, pairs = self.session.agent().learner, self.session.training
        weights = np.full(len(pairs), np.nan)
        in_force = learner.trials.in_force.weights(learner.matcher)
        weights[pair_indices(learner.matcher.signals.pairs, pairs)] = in_force
        return weights[pairs.of_event]

    def _table(self) -> pa.Table:
        """The rows that are not dropped, in the columns that may be seen. It needs `--show-rows`."""
        pairs, settings = self.session.training, self.session.settings
        if not settings.show_rows:
            raise InputError(f"Rows are withheld. Only the owner can open them, with {OPT_IN}.")
        events, roles = pairs.events, pairs.events.roles
        columns = {_USER: pa.array(self._user_numbers[pairs.interactions.users[pairs.of_event]])}
        if roles.time and roles.time not in events.ignored(settings.ignore):
            columns[roles.time] = pa.array(events.known_times, pa.timestamp("us"))
        own = events.columns | {roles.item: events.items}
        columns |= {name: as_arrow(own[name]) for name in self.columns}
        if (weights := self._weights()) is not None:
            columns[_WEIGHT] = pa.array(weights.round(4))
        return pa.table(columns).filter(self._left())

    def _left(self) -> Mask:
        """Marks the training rows that the model's drop rules leave."""
        return self.session.dropped_by(self.session.drop_rules) < 0

    def _top_items(self, amounts: Floats) -> list[str]:
        """A line for each of the items with the largest sums of these amounts: its ID, title and rows."""
        if not self._shows_items:
            return []
        items = self.session.training.events.items
        sums, rows = np.bincount(items.codes, amounts), np.bincount(items.codes, amounts > 0)
        top = np.argsort(-sums, kind="stable")[: min(_SHOWN_ITEMS, np.count_nonzero(sums))]
        ids = items.labels.take(top)
        titles = [None] * len(ids) if (found := self.session.titles_of(ids)) is None else found.to_pylist()
        names = (" ".join(filter(None, both)) for both in zip(ids.to_pylist(), titles, strict=True))
        return [
            f"{one_line(name, 80)}: {count:,.0f} rows" for name, count in zip(names, rows[top], strict=True)
        ]

    def _condition(self, text: str) -> Condition:
        """Parses the condition of a drop rule, and checks that it reads only what is allowed."""
        condition, events = parse_row_condition(require_printable(text)), self.session.training.events
        for term in terms_in([condition]):
            if needs_accounts(term):
                raise InputError("To drop flagged accounts, give their issue and no condition.")
            for name in (match_case(column.name, events.columns) for column in columns_of(term)):
                if name in (events.roles.user, events.roles.time):
                    raise InputError("A drop rule cannot read the user or the time. Ask the owner instead.")
                if name not in self.columns:
                    why = "is ignored or withheld" if name in events.columns else "does not exist"
                    raise InputError(f"The column {name[:80]!r} {why}. {suggest(name[:80], self.columns)}")
        require_types([condition], events)
        return condition

    def _of_findings(self, issue: str | None) -> Condition:
        """The condition for all the rows of one kind that the audit has listed."""
        listed = [own for own in self.session.findings if own["when"] and not own["dropped"]]
        if not (own := [parse_row_condition(found["when"]) for found in listed if found["issue"] == issue]):
            kinds = ", ".join(dict.fromkeys(found["issue"] for found in listed)) or "none"
            raise InputError(f"A drop rule needs 'when', or the issue of a finding not yet dropped: {kinds}.")
        return join("or", *own)


def _refusal_of(trial: DropTrial) -> str | None:
    """Why drop rules do not pass, and what would. They need show no gain."""
    if trial.share > MOST_DROPPED:
        return (
            f"your drop rules would take {trial.share:.1%} of the rows together, and the limit is "
            f"{MOST_DROPPED:.0%}. Narrow them, or lower the weight of these rows instead"
        )
    if trial.effect and trial.effect.harms:
        return (
            f"your drop rules change validation NDCG@20 by {trial.effect.margin}. They pass with a loss "
            f"under {LEAST_HARM:.0%}, or with an interval that reaches 0. Narrow them"
        )
    return None
