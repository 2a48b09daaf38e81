"""A search that a model drives. It supplies ideas and words; the learner and the trials supply the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count
from typing import Any

from ruleagent.agent.memory import Action, Discovery, Outcome, Proposal, Step, Trial
from ruleagent.agent.profile import Profile
from ruleagent.agent.tools import profiling as describing
from ruleagent.agent.tools.arguments import Commit, TryRules, Wording
from ruleagent.agent.tools.profiling import Profiler
from ruleagent.agent.tools.rule_changes import Draft, Drafter, Wish, path_of, wishes_in, with_words_of, worded
from ruleagent.agent.tools.view import View
from ruleagent.backtest.gate import ChangeKind, Effect, pass_mark
from ruleagent.backtest.trials import Trials, Weighting
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.progress import Reporter
from ruleagent.learning.learner import Learner
from ruleagent.learning.proposals import Assessor
from ruleagent.learning.selection import strict_bar
from ruleagent.rules.editing import Tree, renumbered, with_each, without, without_words
from ruleagent.rules.judgement import judge, weights_of
from ruleagent.rules.schema import Rule, condition_of, paths

Result = dict[str, Any]
_SHOWN_TRIALS = 40


@dataclass
class Tally:
    """All that has been asked of one log. The best of many tries is lucky, as is that of many looks."""

    trials: int = 0
    # Sets of pairs whose gradient a profile has shown.
    looks: int = 0


@dataclass(frozen=True, eq=False)
class Finding:
    shortfall: str | None = None
    # None where nothing was trained.
    effect: Effect | None = None
    # The z that it needed, if it had to gain.
    pass_mark: float | None = None


@dataclass(frozen=True, eq=False)
class _Record:
    number: int
    call: TryRules
    wishes: list[Wish]
    against: Tree
    draft: Draft
    finding: Finding

    @property
    def passed(self) -> bool:
        return self.finding.shortfall is None

    @property
    def change(self) -> str:
        return "; ".join(self.draft.changes or (wish for wish, _ in self.draft.refusals))


class Search:
    """It goes on from what the agent found alone. Like the agent, it is given no test rows."""

    def __init__(
        self,
        start: Discovery,
        trials: Trials,
        profile: Profile,
        learner: Learner,
        view: View,
        tally: Tally,
        reporter: Reporter,
    ) -> None:
        self._start, self._profile, self._trials, self._view = start, profile, trials, view
        self._tally, self._reporter = tally, reporter
        self._steps, self._new_ids = list(start.steps), map(str, count(len(start.rules) + 1))
        self._records: list[_Record] = []
        # For each trial, its place among the steps; and those that were committed.
        self._step_of, self._kept = dict[int, int](), set[int]()
        self._assessors = lru_cache(2)(lambda rules: learner.assessor(trials.in_force.with_rules(rules)))
        self._hints = lru_cache(1)(
            lambda rules: describing.hint_lines(view, self._assessors(rules).leftovers, trials.seed)
        )

    @property
    def rules(self) -> Tree:
        return self._trials.in_force.rules

    @property
    def discovery(self) -> Discovery:
        return replace(self._start, rules=renumbered(self.rules), steps=self._steps)

    def describe(self) -> Result:
        view, profile = self._view, self._profile
        self._reporter.tell("doing", "Looking at what the rules leave")
        return {
            "task": str(view.profile),
            "columns": describing.column_lines(view),
            "signals": describing.signal_lines(view.matcher.signals, view.profile, profile.gradient_model),
            "rules": view.rules(self.rules),
            "hints": self._hints(without_words(self.rules)),
            "trials": [self._line_of(record) for record in self._records[: -_SHOWN_TRIALS - 1 : -1]],
            "budget": {
                "room_for_rules": profile.max_rules - len(list(paths(self.rules))),
                "trials_so_far": self._tally.trials,
                "next_pass_mark": round(self._pass_mark(self._tally.trials + 1), 2),
            },
        }

    def profile(self, expression: str, within: str | None) -> Result:
        result, looks = Profiler(self._view, self._assessor(self.rules).leftovers).profile(expression, within)
        self._tally.looks += looks
        return result

    def try_rules(self, call: TryRules, reason: str) -> Result:
        return self._result_of(self._tried(call, self._new_ids, reason))

    def commit(self, call: Commit, reason: str) -> Result:
        if call.trial is None and not call.labels:
            raise InputError("Give the number of a trial that passed, or labels for rules in force.")
        record = None if call.trial is None else self._standing(call.trial, reason)
        tree = with_words_of(record.draft.tree, record.against, self.rules) if record else self.rules
        tree, remarks = self._reworded(tree, call.labels)
        before = self._trials.metrics["ndcg@20"]
        self._trials.adopt(self._weighting(replace(record.draft, tree=tree) if record else Draft(tree)))
        change, after = record.change if record else "new labels", self._trials.metrics
        text = f"Kept: {change} (validation NDCG@20 {before:.4f} -> {after['ndcg@20']:.4f})."
        kept = (self._moved_to_its_commit(record),) if record else ()
        self._kept |= {call.trial, record.number} if record and call.trial else set()
        self._log(Action.EVALUATION, reason, Outcome(text, changed=True, validation=after, trials=kept))
        self._reporter.tell("result", text)
        return {"committed": change, "rules": self._view.rules(tree), "notes": remarks}

    def uncommitted(self) -> list[int]:
        """The trials that showed a gain and have not been kept, the surest first."""
        committed = [self._records[number - 1].call for number in self._kept]
        gains = {
            record.number: record.finding.effect.z
            for record in self._records
            if record.passed and record.finding.effect and record.finding.pass_mark
            if record.number not in self._kept and record.call not in committed
        }
        return sorted(gains, key=gains.__getitem__, reverse=True)

    def _assessor(self, rules: Tree) -> Assessor:
        return self._assessors(without_words(rules))

    def _tried(self, call: TryRules, new_ids: Iterator[str], reason: str) -> _Record:
        wishes, number = wishes_in(call, self.rules, self._view, new_ids), len(self._records) + 1
        self._tally.trials += max(sum(not wish.only_renames for wish in wishes), bool(call.retire))
        self._reporter.tell("doing", f"Trial {number}: learning the numbers")
        bar = strict_bar(self._tally.trials + self._tally.looks)
        drafter = Drafter(self._view, self.rules, self._assessor, bar)
        draft = drafter.draft(wishes, call.retire)
        self._reporter.tell("doing", f"Trial {number}: training")
        draft = self._with_room(draft)
        record = _Record(number, call, wishes, self.rules, draft, self._finding(draft))
        self._records.append(record)
        refused = [self._trial(f"add {wish}", self.rules, Finding(why)) for wish, why in draft.refusals]
        tried = [self._trial(record.change, draft.tree, record.finding)] if draft.changes else []
        self._step_of[number] = len(self._steps)
        self._log(Action.TRAINING, reason, Outcome(self._line_of(record), trials=(*tried, *refused)))
        return record

    def _with_room(self, draft: Draft) -> Draft:
        """Where the rules are at their limit, the least useful gives way. The whole must still gain."""
        while len(list(paths(draft.tree))) > self._profile.max_rules:
            if not (among := [rule for rule in draft.tree if rule.id not in draft.ids and not rule.children]):
                break
            gone = max(among, key=partial(self._gain_without, draft))
            changes = (*draft.changes, f"retire {self._view.name_of(gone)} to make room")
            draft = replace(draft, tree=with_each(draft.tree, {gone.id: None}), changes=changes)
        return draft

    def _gain_without(self, draft: Draft, rule: Rule) -> float:
        fewer = self._weighting(replace(draft, tree=without(draft.tree, {rule.id})))
        effect = self._trials.effect(fewer, self._trials.in_force)
        return effect.log_rank_gain if effect else -1

    def _weighting(self, draft: Draft) -> Weighting:
        return self._trials.in_force.with_rules(draft.tree, draft.halves)

    def _pass_mark(self, trial: int) -> float:
        return pass_mark(ChangeKind.NEW_RULE, trial, self._trials.scored_users)

    def _finding(self, draft: Draft) -> Finding:
        if not draft.changes:
            return Finding("; ".join(why for _, why in draft.refusals))
        judgement = judge(draft.tree, self._view.matcher)
        if without_words(draft.tree) == without_words(self.rules) and draft.simplifies:
            return Finding()
        if why := self._profile.broken_limit(judgement):
            return Finding(why)
        if not draft.simplifies and (judgement.weights == weights_of(self.rules, self._view.matcher)).all():
            return Finding("it changes no weight")
        kind, tries = (
            ChangeKind.SIMPLIFICATION if draft.simplifies else ChangeKind.NEW_RULE,
            self._tally.trials,
        )
        effect, refusal = self._trials.judge(self._weighting(draft), kind, tries)
        finding = Finding(refusal, effect, None if draft.simplifies else self._pass_mark(tries))
        if refusal is None or draft.simplifies or draft.tree[-1].id not in draft.ids:
            return finding
        advice = self._view.advice_on_overlap(condition_of(draft.tree[-1]), draft.tree[:-1])
        return replace(finding, shortfall=refusal + advice)

    def _standing(self, number: int, reason: str) -> _Record:
        """The trial, if it passed. If the rules have changed since, it must pass again."""
        if not 0 < number <= len(self._records):
            raise InputError(f"There is no trial {number}. Pass a number that try_rules gave.")
        record = self._records[number - 1]
        if number in self._kept:
            raise InputError(f"Trial {number} has been committed already.")
        if not record.passed:
            raise InputError(f"Trial {number} did not pass: {record.finding.shortfall}.")
        if without_words(record.against) == without_words(self.rules):
            return record
        again = self._tried(record.call, (wish.id for wish in record.wishes if not wish.former), reason)
        if not again.passed:
            why = again.finding.shortfall
            raise InputError(f"The rules have changed since trial {number}, and now it falls short: {why}.")
        return again

    def _reworded(self, tree: Tree, labels: Sequence[Wording]) -> tuple[Tree, list[str]]:
        remarks = []
        for each in labels:
            if not self._view.shows(*(path := path_of(each.id, tree))):
                raise InputError(f"Rule {each.id} reads a withheld column, so it keeps its label.")
            rule, remark = worded(path, each.label, each.why, self._view.vocabulary)
            tree = with_each(tree, {rule.id: rule})
            remarks += [remark] if remark else []
        return tree, remarks

    def _trial(self, change: str, rules: Tree, finding: Finding) -> Trial:
        proposal = Proposal(rules, change, by=self._start.reasoner)
        why = finding.shortfall or "it passed, but was not committed"
        return Trial(proposal, self.rules, False, why, finding.effect, finding.effect)

    def _moved_to_its_commit(self, record: _Record) -> Trial:
        step = self._steps[self._step_of[record.number]]
        trial, *others = step.outcome.trials
        self._steps[step.number] = replace(step, outcome=replace(step.outcome, trials=tuple(others)))
        return replace(trial, kept=True, why="passed the gate" if trial.tried else "only words changed")

    def _log(self, action: Action, reason: str, outcome: Outcome) -> None:
        self._steps.append(Step(len(self._steps), action, reason or "The model asked for it.", None, outcome))

    def _line_of(self, record: _Record) -> str:
        fate = "passed" if record.passed else f"failed, as {record.finding.shortfall}"
        fate = "committed" if record.number in self._kept else fate
        return f"Trial {record.number}, {one_line(record.change, 300)}: {one_line(fate, 200)}."

    def _result_of(self, record: _Record) -> Result:
        draft, finding = record.draft, record.finding
        result: Result = {"trial": record.number, "passed": record.passed, "change": record.change}
        if draft.ids:
            result["rules"] = [rule for rule in self._view.rules(draft.tree) if rule["id"] in draft.ids]
        if effect := finding.effect:
            gain = f"{effect.ndcg_gain / max(self._trials.metrics['ndcg@20'], 1e-9):+.1%}"
            result |= {"ndcg_gain": gain, "z": round(effect.z, 2)}
            result["pass_mark"] = round(finding.pass_mark, 2) if finding.pass_mark else "no measurable loss"
        left_out = [f"Left out {wish}, as {why}." for wish, why in draft.refusals if draft.changes]
        result |= {"notes": [*left_out, *draft.remarks]} if left_out or draft.remarks else {}
        return result | ({"next": "Call commit to keep it."} if record.passed else {"why": finding.shortfall})
