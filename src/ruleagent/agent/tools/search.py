"""A search that a language model drives. Its calls become the agent's own actions, behind the same gate."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count

from pydantic import ValidationError

from ruleagent.agent.actions import Actions
from ruleagent.agent.memory import Action, Outcome, Proposal, Trial
from ruleagent.agent.tools.arguments import Change, Commit, TryRules, Wording
from ruleagent.agent.tools.profiling import Profiler, column_line, hint_lines, signal_lines
from ruleagent.agent.tools.rows import RowView
from ruleagent.agent.tools.rule_changes import Draft, Drafter, path_of, read_changes, relabelled
from ruleagent.agent.tools.session import Result, Session
from ruleagent.agent.tools.view import LogView
from ruleagent.backtest.gate import ChangeKind, Effect, pass_mark
from ruleagent.core.errors import InputError, one_line
from ruleagent.learning.proposals import Assessor
from ruleagent.learning.selection import strict_criterion
from ruleagent.rules.editing import Tree, update_by_id, without_factors, without_labels
from ruleagent.rules.schema import DropRule, Rule, condition_of, count_rules, paths
from ruleagent.rules.signals.terms import Column

# An owner will read no more than these.
_MOST_DROP_RULES, _MOST_QUESTIONS = 20, 10
_RELEARNED = (
    "Next, the learner starts again on the rows that are left, so its rules may change. See describe."
)


@dataclass
class SearchTally:
    """How many rules and bins have been tested on one log. More tests raise the bar that a rule must pass."""

    trials: int = 0
    # Sets of pairs whose gradient a profile has shown.
    looks: int = 0


@dataclass(eq=False)
class _TrialRecord:
    """One call of `try_rules`, with what is needed to commit it later or to try it again."""

    number: int
    call: TryRules
    # The ids that its new rules were given.
    new_ids: list[str]
    # The model's drop rules and the weight rules at the time. A trial of drop rules needs no weights.
    against: tuple[tuple[DropRule, ...], Tree]
    proposal: Proposal
    # None if it passed.
    refusal: str | None
    effect: Effect | None = None
    # For a trial of drop rules: all that the model would then have.
    drop_rules: tuple[DropRule, ...] | None = None
    committed: bool = False
    # For a trial of weights: whether the drop rules have changed since, and with them the rules' ids.
    outdated: bool = False

    def __str__(self) -> str:
        fate = "committed" if self.committed else f"failed, as {self.refusal}" if self.refusal else "passed"
        return f"Trial {self.number}, {one_line(self.proposal.change, 300)}: {one_line(fate, 200)}."


class _Weights:
    """The agent after its loop, with what the tools compute from the rules that it has in force."""

    def __init__(self, agent: Actions, withheld: tuple[str, ...], shows_rows: bool) -> None:
        self.agent, self.trials = agent, agent.learner.trials
        self.view = LogView(agent.learner.matcher, agent.profile.ignoring_columns(withheld), shows_rows)
        self._assessors = lru_cache(2)(
            lambda rules: agent.learner.assessor(self.trials.in_force.with_rules(rules))
        )
        self.hints = lru_cache(1)(
            lambda rules: hint_lines(self.view, self._assessors(rules).residuals, self.trials.seed)
        )
        self.new_ids = map(str, count(len(self.rules) + 1))

    @property
    def rules(self) -> Tree:
        return self.trials.in_force.rules

    def assessor(self, rules: Tree) -> Assessor:
        """The learner's scorer of proposed rules, beside these. The latest two are cached."""
        return self._assessors(without_labels(rules))

    def draft(self, call: TryRules, new_ids: Iterator[str], tally: SearchTally) -> Draft:
        """Reads a call's changes, counts them in the tally, and learns their numbers."""
        changes = read_changes(call, self.rules, self.view, new_ids)
        tally.trials += max(sum(not change.only_renames for change in changes), bool(call.retire))
        bar = strict_criterion(tally.trials + tally.looks)
        draft = Drafter(self.view, self.trials.in_force, self.assessor, bar).draft(changes, call.retire)

        def gain_without(rule: Rule) -> float:
            fewer = self.trials.in_force.with_rules(without_factors(draft.tree, {rule.id}), draft.halves)
            return effect.log_rank_gain if (effect := self.trials.effect(fewer, self.trials.in_force)) else -1

        while count_rules(draft.tree) > self.agent.profile.max_rules:
            if not (among := [rule for rule in draft.tree if rule.id not in draft.ids and not rule.children]):
                break
            gone = max(among, key=gain_without)
            words = (*draft.changes, f"retire {self.view.name_of(gone)} to make room")
            draft = replace(draft, tree=update_by_id(draft.tree, {gone.id: None}), changes=words)
        return draft

    def pass_mark(self, trial: int) -> float:
        """The z that the nth trial of a new rule must reach, rounded for showing."""
        return round(pass_mark(ChangeKind.NEW_RULE, trial, self.trials.scored_users), 2)

    def with_labels(self, tree: Tree, labels: Sequence[Wording]) -> tuple[Tree, list[str]]:
        """The tree with a model's new labels, and a remark for each label that was not taken."""
        remarks = []
        for wording in labels:
            if not self.view.shows(*(path := path_of(wording.id, tree))):
                raise InputError(f"Rule {wording.id} reads a withheld column, so it keeps its label.")
            rule, remark = relabelled(path, wording.label, wording.why, self.view.vocabulary)
            tree = update_by_id(tree, {rule.id: rule})
            remarks += [remark] if remark else []
        return tree, remarks


class ToolSearch:
    """The state behind the tools. It is given no test rows."""

    def __init__(self, session: Session, withheld: tuple[str, ...], name: str, tally: SearchTally) -> None:
        """`name` is the reasoner's, for the record of each proposal."""
        self._session, self._name, self._tally = session, name, tally
        self.rows, self._records = RowView(session, withheld), list[_TrialRecord]()
        self._drop_ids = (f"model-{number}" for number in count(1))
        shows_rows = session.settings.show_rows
        self._weights_of: Callable[[Actions], _Weights] = lru_cache(1)(
            lambda agent: _Weights(agent, withheld, shows_rows)
        )

    @property
    def _weights(self) -> _Weights:
        """The weight rules. Asking for them runs the learner, unless it has run on these rows."""
        return self._weights_of(self._session.agent())

    def state_for(self, tool: str) -> str:
        """Text that changes whenever this tool might answer the same call differently."""
        rules = self._weights.rules if self._session.is_learned or tool == "describe" else None
        return repr((self._session.drop_rules, rules, len(self._records) * (tool == "describe")))

    def describe(self) -> Result:
        """The `describe` tool: the task, columns, signals, rules, scores, hints, last trials and budget."""
        weights = self._weights
        view, profile = weights.view, weights.agent.profile
        scores = self._session.baseline_scores() | {"rules_in_force": weights.trials.metrics["ndcg@20"]}
        self._session.reporter.tell("doing", "Looking at what the rules leave")
        return {
            "task": str(view.profile),
            "columns": [column_line(Column(name), view) for name in view.columns],
            "signals": signal_lines(view.matcher.signals, view.profile, profile.gradient_model),
            "rules": view.describe_rules(weights.rules),
            "validation_ndcg@20": {name: round(score, 4) for name, score in scores.items()},
            "hints": weights.hints(without_labels(weights.rules)),
            "trials": list(map(str, reversed(self._records[-40:]))),
            "budget": {
                "room_for_rules": profile.max_rules - count_rules(weights.rules),
                "trials_so_far": self._tally.trials,
                "next_pass_mark": weights.pass_mark(self._tally.trials + 1),
            },
        }

    def profile(self, expression: str, within: str | None) -> Result:
        """The `profile` tool. It suggests a rule for the clearest bin only if that passes a dry run."""
        weights = self._weights
        profiler = Profiler(weights.view, weights.assessor(weights.rules))
        table = profiler.profile(expression, within)
        self._tally.looks += profiler.looks
        if profiler.idea is None:
            return table | {"next": "No bin has a clear gradient. Look elsewhere."}
        tally = replace(self._tally)
        try:
            draft = weights.draft(TryRules(rules=(Change(when=str(profiler.idea)),)), iter(["new"]), tally)
        except (InputError, ValidationError):
            return table
        proposal = draft.proposals(weights.trials.in_force, self._name, tally.trials)[-1]
        if (why := weights.agent.objection_to(proposal)) is None:
            if (why := weights.agent.put_to_gate(proposal)[1]) is None:
                return table | {"next": f"This will pass try_rules: when {profiler.idea}"}
            # The gate was asked, which is one more chance for luck. One that passes counts when it is tried.
            self._tally.trials += 1
        return table | {"next": f"A rule on the clearest bin, {profiler.idea}, would fail: {why}."}

    def try_rules(self, call: TryRules, reason: str) -> Result:
        """The `try_rules` tool: measures a change to the weight or drop rules, and keeps nothing."""
        record, details = self._run_trial(call, None, reason)
        verdict = {"why": record.refusal} if record.refusal else {"next": "Call commit to keep it."}
        return {"trial": record.number, "passed": not record.refusal, "change": record.proposal.change} | (
            details | verdict
        )

    def commit(self, call: Commit, reason: str) -> Result:
        """The `commit` tool: puts in force a trial that passed, new labels, or both."""
        if call.trial is None and not call.labels:
            raise InputError("Give the number of a trial that passed, or labels for rules in force.")
        records = [] if call.trial is None else self._committable_trial(call.trial, reason, bool(call.labels))
        if records and (drop_rules := records[-1].drop_rules) is not None:
            self._session.set_drop_rules(drop_rules)
            for record in self._records:
                record.outdated = record.drop_rules is None
            self._record_drop_trial(records[-1], reason, kept=True)
            result: Result = {"committed": records[-1].proposal.change, "next": _RELEARNED}
        else:
            result = self._commit_weights(records[-1] if records else None, call.labels, reason)
        for record in records:
            record.committed = True
        return result

    def ask_owner(self, question: str) -> Result:
        """The `ask_owner` tool."""
        questions, text = self._session.questions, one_line(question, 500)
        if len(questions) == _MOST_QUESTIONS:
            raise InputError(f"You have left {_MOST_QUESTIONS} questions, which is the limit.")
        questions += [text] * (text not in questions)
        return {"noted": "The owner reads it after the run. Go on without the answer."}

    def uncommitted(self) -> list[int]:
        """The trials that showed a gain and can still be committed, the highest z first."""
        gains = {
            record.number: record.effect.z
            for record in self._left_open()
            if record.effect
            and record.proposal.kind is ChangeKind.NEW_RULE
            and not self._why_obsolete(record)
        }
        return sorted(gains, key=gains.__getitem__, reverse=True)

    def uncommitted_drops(self) -> list[int]:
        """The latest trial of drop rules, if it passed and was not committed. Earlier ones were drafts."""
        latest = [record for record in self._records if record.call.drop][-1:]
        return [record.number for record in latest if record in self._left_open()]

    def close(self) -> None:
        """Records the trials that passed and were never committed, as no evaluation has."""
        why = "it passed, but was not committed"
        if left := [Trial(own.proposal, (), why, own.effect, own.effect) for own in self._left_open()]:
            outcome = Outcome(f"Left out {len(left)} change(s) that had passed.", trials=tuple(left))
            self._session.history.record(Action.EVALUATION, "The search has ended.", outcome)
        for record in self._left_open():
            record.refusal = "the search has ended"

    def _left_open(self) -> list[_TrialRecord]:
        committed = [record.call for record in self._records if record.committed]
        return [record for record in self._records if not record.refusal and record.call not in committed]

    def _run_trial(self, call: TryRules, ids: list[str] | None, reason: str) -> tuple[_TrialRecord, Result]:
        """Runs a call's trial, and gives its details. `ids` are for its new rules, if it is run again."""
        own = {rule.id for rule in self._session.drop_rules}
        if not (call.drop or own.intersection(call.retire)):
            record, details = self._try_weights(call, iter(ids) if ids else self._weights.new_ids, reason)
        elif call.rules or not own.issuperset(call.retire):
            raise InputError("Try drop rules and weight rules in separate calls. Drop rules come first.")
        else:
            record, details = self._try_drops(call, iter(ids) if ids else self._drop_ids, reason)
        self._records.append(record)
        return record, details

    def _try_weights(
        self, call: TryRules, new_ids: Iterator[str], reason: str
    ) -> tuple[_TrialRecord, Result]:
        """A rule reflection and a training. If the gate refuses, an evaluation rolls the change back."""
        weights, number = self._weights, len(self._records) + 1
        agent, against = weights.agent, (self._session.drop_rules, weights.rules)
        self._session.reporter.tell("doing", f"Trial {number}: learning the numbers")
        draft = weights.draft(call, new_ids, self._tally)
        proposals = draft.proposals(weights.trials.in_force, self._name, max(self._tally.trials, 1))
        refused, effect = agent.propose(proposals, reason).trials, None
        if agent.memory.rules.pending:
            self._session.reporter.tell("doing", f"Trial {number}: training")
            agent.perform(Action.TRAINING, reason)
            effect, refusal = agent.put_to_gate(proposals[-1])
            if refusal:
                agent.perform(Action.EVALUATION, reason)
        else:
            refusal = refused[-1].why if draft.changes else "; ".join(trial.why for trial in refused)
        if refusal and effect and not draft.simplifies and draft.tree[-1].id in draft.ids:
            refusal += weights.view.advice_on_overlap(condition_of(draft.tree[-1]), draft.tree[:-1])
        described = (rule for rule in weights.view.describe_rules(draft.tree) if rule["id"] in draft.ids)
        details: Result = {"rules": list(described)} if draft.ids else {}
        if effect:
            gain = f"{effect.ndcg_gain / max(weights.trials.metrics['ndcg@20'], 1e-9):+.1%}"
            mark = "no measurable loss" if draft.simplifies else weights.pass_mark(self._tally.trials)
            details |= {"ndcg_gain": gain, "z": round(effect.z, 2), "pass_mark": mark}
        left_out = [f"Left out {change}, as {why}." for change, why in draft.refusals if draft.changes]
        details |= {"notes": [*left_out, *draft.remarks]} if left_out or draft.remarks else {}
        ids = [own for own in draft.ids if own not in {change.id for change in call.rules}]
        proposal = replace(proposals[-1], change=str(draft))
        return _TrialRecord(number, call, ids, against, proposal, refusal, effect), details

    def _try_drops(self, call: TryRules, new_ids: Iterator[str], reason: str) -> tuple[_TrialRecord, Result]:
        """Measures all the model's drop rules together, so that slight harms cannot add up."""
        before, new = self._session.drop_rules, self.rows.read_drop_rules(call.drop, new_ids)
        rules = (*(rule for rule in before if rule.id not in call.retire), *new)
        if len(rules) > _MOST_DROP_RULES:
            raise InputError(f"You may have {_MOST_DROP_RULES} drop rules. Merge some, with 'or' or 'in'.")
        details, refusal = self.rows.judge_drop_rules(rules, len(new)) if new else ({}, None)
        words = [*(f"retire {name}" for name in call.retire), *(f"drop: {rule.label}" for rule in new)]
        proposal, ids = Proposal((), "; ".join(words), by=self._name), [rule.id for rule in new]
        record = _TrialRecord(len(self._records) + 1, call, ids, (before, ()), proposal, refusal, None, rules)
        if refusal:
            self._record_drop_trial(record, reason, kept=False)
        return record, details

    def _record_drop_trial(self, record: _TrialRecord, reason: str, kept: bool) -> None:
        trial = Trial(record.proposal, (), record.refusal or "it does no clear harm", kept=kept)
        text = f"{'Kept' if kept else 'Refused'}: {record.proposal.change}."
        self._session.history.record(Action.EVALUATION, reason, Outcome(text, kept, trials=(trial,)))
        if kept:
            self._session.reporter.tell("result", text)

    def _commit_weights(self, record: _TrialRecord | None, labels: Sequence[Wording], reason: str) -> Result:
        """Has an evaluation keep a trial's rules, and gives them any new labels."""
        weights = self._weights
        agent, tree = weights.agent, weights.rules
        if record:
            # Rules that the trial did not touch keep any labels that were given since.
            own_fields = partial(Rule.model_dump_json, exclude={"children"})
            versions = zip(paths(record.against[1]), paths(tree), strict=True)
            latest, tree = {own_fields(old[-1]): new[-1] for old, new in versions}, record.proposal.rules
            tree = update_by_id(tree, {own.id: latest.get(own_fields(own), own) for *_, own in paths(tree)})
        tree, remarks = weights.with_labels(tree, labels)
        if record:
            if [own.rules for own in agent.memory.rules.pending] != [record.proposal.rules]:
                agent.propose([record.proposal], reason)
                agent.perform(Action.TRAINING, reason)
            outcome = agent.perform(Action.EVALUATION, reason)
            if not (outcome and outcome.changed):
                raise InputError(f"Trial {record.number} no longer passes the gate. Try it again.")
            self._session.reporter.tell("result", outcome.text)
        agent.reword(tree)
        change = record.proposal.change if record else "new labels"
        return {"committed": change, "rules": weights.view.describe_rules(tree), "notes": remarks}

    def _committable_trial(self, number: int, reason: str, with_labels: bool) -> list[_TrialRecord]:
        """The record of a trial that passed; and, if the rules have changed since, that of a new trial."""
        if not 0 < number <= len(self._records):
            raise InputError(f"There is no trial {number}. Pass a number that try_rules gave.")
        record = self._records[number - 1]
        if record.committed:
            raise InputError(f"Trial {number} has been committed already.")
        if record.refusal:
            raise InputError(f"Trial {number} did not pass: {record.refusal}.")
        if why := self._why_obsolete(record):
            raise InputError(f"Trial {number} is out of date, as {why}. Call describe, and try it anew.")
        if with_labels and record.drop_rules is not None:
            raise InputError("Commit drop rules without labels, which are for weight rules.")
        drop_rules, rules = record.against
        in_force = () if record.drop_rules is not None else self._weights.rules
        if (drop_rules, without_labels(rules)) == (self._session.drop_rules, without_labels(in_force)):
            return [record]
        again, _ = self._run_trial(record.call, record.new_ids, reason)
        if why := again.refusal:
            raise InputError(f"The rules have changed since trial {number}, and now it falls short: {why}.")
        return [record, again]

    def _why_obsolete(self, record: _TrialRecord) -> str | None:
        """Why a trial's call can no longer be run: its ids mean other rules by now, or none."""
        session = self._session
        if record.drop_rules is not None:
            ids = {rule.id for rule in session.drop_rules}
        elif record.outdated:
            return "the weights have been learned again since"
        else:
            ids = {rule.id for *_, rule in paths(self._weights.rules)}
        named = [*record.call.retire, *filter(None, (change.id for change in record.call.rules))]
        return next((f"rule {name} has gone since" for name in named if name not in ids), None)
