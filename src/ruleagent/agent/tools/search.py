"""A search that a language model drives: it proposes rules, the learner fits them, and the gate decides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count
from typing import Any

from ruleagent.agent.memory import Action, Outcome, Proposal, SearchOutcome, Step, Trial
from ruleagent.agent.profile import Profile
from ruleagent.agent.tools.arguments import Commit, TryRules, Wording
from ruleagent.agent.tools.profiling import Profiler, column_line, hint_lines, signal_lines
from ruleagent.agent.tools.rule_changes import Draft, Drafter, path_of, read_changes, relabelled
from ruleagent.agent.tools.view import LogView
from ruleagent.backtest.gate import ChangeKind, Effect, pass_mark
from ruleagent.backtest.trials import Trials
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.progress import Reporter
from ruleagent.learning.learner import Learner
from ruleagent.learning.proposals import Assessor
from ruleagent.learning.selection import strict_criterion
from ruleagent.rules.editing import Tree, renumbered, update_by_id, without_factors, without_labels
from ruleagent.rules.judgement import judge, weights_of
from ruleagent.rules.schema import Rule, condition_of, count_rules, paths
from ruleagent.rules.signals.terms import Column

Result = dict[str, Any]


@dataclass
class SearchTally:
    """How many rules and bins have been tested on one log. More tests raise the bar that a rule must pass."""

    trials: int = 0
    # Sets of pairs whose gradient a profile has shown.
    looks: int = 0


@dataclass(frozen=True, eq=False)
class _TrialRecord:
    """One call of `try_rules`, with what is needed to commit it later or to try it again."""

    number: int
    call: TryRules
    # The ids that its new rules were given.
    new_ids: list[str]
    # The rules that were in force, and its place among the search's steps.
    against: Tree
    step: int
    draft: Draft
    # None where nothing was trained.
    effect: Effect | None
    # None if it passed.
    refusal: str | None


class ToolSearch:
    """The state behind the tools. It goes on from what the agent found, and is given no test rows."""

    def __init__(
        self,
        start: SearchOutcome,
        trials: Trials,
        profile: Profile,
        learner: Learner,
        view: LogView,
        tally: SearchTally,
        reporter: Reporter,
    ) -> None:
        self._start, self._profile, self._trials, self._view = start, profile, trials, view
        self._tally, self._reporter = tally, reporter
        self._steps, self._new_ids = list(start.steps), map(str, count(len(start.rules) + 1))
        self._records, self._committed = list[_TrialRecord](), set[int]()
        self._assessors = lru_cache(2)(lambda rules: learner.assessor(trials.in_force.with_rules(rules)))
        self._hints = lru_cache(1)(
            lambda rules: hint_lines(view, self._assessors(rules).residuals, trials.seed)
        )

    @property
    def rules(self) -> Tree:
        return self._trials.in_force.rules

    @property
    def discovery(self) -> SearchOutcome:
        """The result so far: the rules in force, with the agent's steps and then the model's."""
        return replace(self._start, rules=renumbered(self.rules), steps=self._steps)

    def describe(self) -> Result:
        """The `describe` tool: the task, columns, signals, rules, hints, last 40 trials and budget."""
        view, profile = self._view, self._profile
        self._reporter.tell("doing", "Looking at what the rules leave")
        return {
            "task": str(view.profile),
            "columns": [column_line(Column(name), view) for name in view.columns],
            "signals": signal_lines(view.matcher.signals, view.profile, profile.gradient_model),
            "rules": view.describe_rules(self.rules),
            "hints": self._hints(without_labels(self.rules)),
            "trials": [self._summary_line(record) for record in reversed(self._records[-40:])],
            "budget": {
                "room_for_rules": profile.max_rules - count_rules(self.rules),
                "trials_so_far": self._tally.trials,
                "next_pass_mark": self._pass_mark(self._tally.trials + 1),
            },
        }

    def profile(self, expression: str, within: str | None) -> Result:
        """The `profile` tool: the training pairs in bins of an expression, with the gradient left in each."""
        result, looks = Profiler(self._view, self._assessor(self.rules).residuals).profile(expression, within)
        self._tally.looks += looks
        return result

    def try_rules(self, call: TryRules, reason: str) -> Result:
        """The `try_rules` tool: fits and measures a change to the rules, without keeping it."""
        record = self._run_trial(call, self._new_ids, reason)
        draft, refusal = record.draft, record.refusal
        result: Result = {"trial": record.number, "passed": refusal is None, "change": str(draft)}
        if draft.ids:
            rules = self._view.describe_rules(draft.tree)
            result["rules"] = [rule for rule in rules if rule["id"] in draft.ids]
        if effect := record.effect:
            gain = f"{effect.ndcg_gain / max(self._trials.metrics['ndcg@20'], 1e-9):+.1%}"
            mark = "no measurable loss" if draft.simplifies else self._pass_mark(self._tally.trials)
            result |= {"ndcg_gain": gain, "z": round(effect.z, 2), "pass_mark": mark}
        left_out = [f"Left out {change}, as {why}." for change, why in draft.refusals if draft.changes]
        result |= {"notes": [*left_out, *draft.remarks]} if left_out or draft.remarks else {}
        return result | ({"next": "Call commit to keep it."} if refusal is None else {"why": refusal})

    def commit(self, call: Commit, reason: str) -> Result:
        """The `commit` tool: puts in force a trial that passed, new labels, or both."""
        if call.trial is None and not call.labels:
            raise InputError("Give the number of a trial that passed, or labels for rules in force.")
        record = None if call.trial is None else self._committable_trial(call.trial, reason)
        tree = self._with_latest_labels(record) if record else self.rules
        tree, remarks = self._with_labels(tree, call.labels)
        before = self._trials.metrics["ndcg@20"]
        self._trials.adopt(self._trials.in_force.with_rules(tree, record.draft.halves if record else None))
        change, after = str(record.draft) if record else "new labels", self._trials.metrics
        text = f"Kept: {change} (validation NDCG@20 {before:.4f} -> {after['ndcg@20']:.4f})."
        kept = (self._take_from_its_step(record),) if record else ()
        self._committed |= {call.trial, record.number} if record and call.trial else set()
        self._log_step(Action.EVALUATION, reason, Outcome(text, changed=True, validation=after, trials=kept))
        self._reporter.tell("result", text)
        return {"committed": change, "rules": self._view.describe_rules(tree), "notes": remarks}

    def uncommitted(self) -> list[int]:
        """The numbers of the trials that showed a gain and have not been committed, the highest z first."""
        committed = [self._records[number - 1].call for number in self._committed]
        gains = {
            record.number: record.effect.z
            for record in self._records
            if record.effect and not (record.refusal or record.draft.simplifies or record.call in committed)
        }
        return sorted(gains, key=gains.__getitem__, reverse=True)

    def _assessor(self, rules: Tree) -> Assessor:
        """The learner's scorer of proposed rules, beside these. The latest two are cached."""
        return self._assessors(without_labels(rules))

    def _run_trial(self, call: TryRules, new_ids: Iterator[str], reason: str) -> _TrialRecord:
        """Reads a call's changes, learns their numbers, puts them to the gate, and records what happened."""
        changes, number = read_changes(call, self.rules, self._view, new_ids), len(self._records) + 1
        self._tally.trials += max(sum(not change.only_renames for change in changes), bool(call.retire))
        self._reporter.tell("doing", f"Trial {number}: learning the numbers")
        bar = strict_criterion(self._tally.trials + self._tally.looks)
        draft = Drafter(self._view, self.rules, self._assessor, bar).draft(changes, call.retire)
        self._reporter.tell("doing", f"Trial {number}: training")
        draft = self._within_rule_limit(draft)
        effect, refusal = self._judge(draft)
        ids = [change.id for change in changes if not change.former]
        record = _TrialRecord(number, call, ids, self.rules, len(self._steps), draft, effect, refusal)
        self._records.append(record)
        by, rules = self._start.reasoner, self.rules
        trials = [Trial(Proposal(rules, f"add {name}", by=by), rules, why) for name, why in draft.refusals]
        if draft.changes:
            why = refusal or "it passed, but was not committed"
            trials.insert(0, Trial(Proposal(draft.tree, str(draft), by=by), rules, why, effect, effect))
        self._log_step(Action.TRAINING, reason, Outcome(self._summary_line(record), trials=tuple(trials)))
        return record

    def _within_rule_limit(self, draft: Draft) -> Draft:
        """The draft with its least useful older rules retired, for as long as it has too many rules."""
        trials = self._trials

        def gain_without(rule: Rule) -> float:
            fewer = trials.in_force.with_rules(without_factors(draft.tree, {rule.id}), draft.halves)
            return effect.log_rank_gain if (effect := trials.effect(fewer, trials.in_force)) else -1

        while count_rules(draft.tree) > self._profile.max_rules:
            if not (among := [rule for rule in draft.tree if rule.id not in draft.ids and not rule.children]):
                break
            gone = max(among, key=gain_without)
            changes = (*draft.changes, f"retire {self._view.name_of(gone)} to make room")
            draft = replace(draft, tree=update_by_id(draft.tree, {gone.id: None}), changes=changes)
        return draft

    def _pass_mark(self, trial: int) -> float:
        """The z that the nth trial of a new rule must reach, rounded for showing."""
        return round(pass_mark(ChangeKind.NEW_RULE, trial, self._trials.scored_users), 2)

    def _judge(self, draft: Draft) -> tuple[Effect | None, str | None]:
        """Returns a draft's effect, if it had to be trained, and why it is refused, if it is."""
        if not draft.changes:
            return None, "; ".join(why for _, why in draft.refusals)
        judgement = judge(draft.tree, self._view.matcher)
        if without_labels(draft.tree) == without_labels(self.rules) and draft.simplifies:
            return None, None
        if why := self._profile.broken_limit(judgement):
            return None, why
        if not draft.simplifies and (judgement.weights == weights_of(self.rules, self._view.matcher)).all():
            return None, "it changes no weight"
        weighting = self._trials.in_force.with_rules(draft.tree, draft.halves)
        kind = ChangeKind.SIMPLIFICATION if draft.simplifies else ChangeKind.NEW_RULE
        effect, refusal = self._trials.judge(weighting, kind, self._tally.trials)
        if refusal and not draft.simplifies and draft.tree[-1].id in draft.ids:
            refusal += self._view.advice_on_overlap(condition_of(draft.tree[-1]), draft.tree[:-1])
        return effect, refusal

    def _committable_trial(self, number: int, reason: str) -> _TrialRecord:
        """The record of a trial that passed. If the rules have changed since, it must pass a new trial."""
        if not 0 < number <= len(self._records):
            raise InputError(f"There is no trial {number}. Pass a number that try_rules gave.")
        record = self._records[number - 1]
        if number in self._committed:
            raise InputError(f"Trial {number} has been committed already.")
        if record.refusal:
            raise InputError(f"Trial {number} did not pass: {record.refusal}.")
        if without_labels(record.against) != without_labels(self.rules):
            record = self._run_trial(record.call, iter(record.new_ids), reason)
        if why := record.refusal:
            raise InputError(f"The rules have changed since trial {number}, and now it falls short: {why}.")
        return record

    def _with_latest_labels(self, record: _TrialRecord) -> Tree:
        """A trial's rules, in which those that it did not touch have any labels given to them since."""
        own_fields = partial(Rule.model_dump_json, exclude={"children"})
        versions = zip(paths(record.against), paths(self.rules), strict=True)
        latest = {own_fields(old[-1]): new[-1] for old, new in versions}
        tree = record.draft.tree
        return update_by_id(tree, {rule.id: latest.get(own_fields(rule), rule) for *_, rule in paths(tree)})

    def _with_labels(self, tree: Tree, labels: Sequence[Wording]) -> tuple[Tree, list[str]]:
        """The tree with a model's new labels, and a remark for each label that was not taken."""
        remarks = []
        for wording in labels:
            if not self._view.shows(*(path := path_of(wording.id, tree))):
                raise InputError(f"Rule {wording.id} reads a withheld column, so it keeps its label.")
            rule, remark = relabelled(path, wording.label, wording.why, self._view.vocabulary)
            tree = update_by_id(tree, {rule.id: rule})
            remarks += [remark] if remark else []
        return tree, remarks

    def _take_from_its_step(self, record: _TrialRecord) -> Trial:
        """Removes a committed trial from the step that ran it, to count it once, and returns it as kept."""
        step = self._steps[record.step]
        trial, *others = step.outcome.trials
        self._steps[record.step] = replace(step, outcome=replace(step.outcome, trials=tuple(others)))
        return replace(trial, kept=True, why="passed the gate" if trial.tried else "only words changed")

    def _log_step(self, action: Action, reason: str, outcome: Outcome) -> None:
        self._steps.append(Step(len(self._steps), action, reason or "The model asked for it.", None, outcome))

    def _summary_line(self, record: _TrialRecord) -> str:
        """One line on a trial: its number, its change, and whether it passed, failed or was committed."""
        fate = f"failed, as {record.refusal}" if record.refusal else "passed"
        fate = "committed" if record.number in self._committed else fate
        return f"Trial {record.number}, {one_line(str(record.draft), 300)}: {one_line(fate, 200)}."
