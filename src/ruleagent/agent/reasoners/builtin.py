"""The default reasoner. Its ideas come from the learner's gradient, so it needs no key and no network."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from ruleagent.agent.memory import Memory, Proposal
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import Reasoner, ReasonerContext
from ruleagent.backtest.gate import ChangeKind
from ruleagent.backtest.trials import Weighting
from ruleagent.learning.learner import MAX_LEARNED_RULES, Learner
from ruleagent.learning.writing import is_fittable, raised_to_power, with_factors
from ruleagent.rules.conditions import join, parts_of
from ruleagent.rules.editing import Tree, renumbered, update_by_id
from ruleagent.rules.schema import NOISE_KINDS, Rule, condition_of, count_rules, factors_of, paths
from ruleagent.rules.signals.catalogue import FIT

# A third round of growth seldom adds anything, and a large log cannot afford it.
_ROUNDS_OF_GROWTH = {"full": 3, "light": 2}
# Each costs a training, and a round keeps only one.
_LOSS_RULES_AT_ONCE = 3
# A loss threshold is worth a training if its pairs have so many standard errors of harmful gradient.
_LEAST_GRADIENT_Z = 2.0
# A noise rule with a factor this low is also tried at 0.
_NEARLY_REMOVED = 0.25
# The powers that a rule's factors are raised to, where the model is not the ALS that they were fitted on.
_STRENGTHS = {"weaken": 0.5, "strengthen": 1.6}

_MAY_REMOVE = (*NOISE_KINDS, "weak")


class BuiltinReasoner(Reasoner):
    """Proposes the learner's changes to the rules in a fixed order, with no language model."""

    name = "builtin"
    # The schedule, and the learner that it was made for: there is a new one when the drop rules change.
    _rounds: tuple[Learner, Iterator[list[Proposal]]] | None = None

    def propose(self, profile: Profile, memory: Memory, learner: Learner) -> list[Proposal] | None:
        if self._rounds is None or self._rounds[0] is not learner:
            self._rounds = learner, _ProposalSchedule(profile, memory, learner, self.recipe_only).rounds()
        return next(self._rounds[1], None)


class RecipeReasoner(BuiltinReasoner):
    """Proposes only the standard weights that an expert would try, for the verdict's recipe arm."""

    recipe_only = True


def open_builtin_reasoner(_: ReasonerContext) -> nullcontext[BuiltinReasoner]:
    return nullcontext(BuiltinReasoner())


@dataclass(eq=False)
class _ProposalSchedule:
    """Yields the proposals of each rule reflection in turn, starting from the rules then in force."""

    profile: Profile
    memory: Memory
    learner: Learner
    recipe_only: bool
    # The changes of the current kind that the gate has kept or refused.
    _decided: frozenset[str] = frozenset()

    def rounds(self) -> Iterator[list[Proposal]]:
        """Yields the proposals for each rule reflection in turn, from the recipe to the simplifications."""
        # The learner would make up for a given rule that harms, so such rules are retired before it runs.
        yield from self._until_decided(self._simplifications)
        if self.profile.removal_only:
            yield from self._until_decided(self._loss_rules)
            yield from self._until_decided(self._simplifications)
            return
        given = self._in_force
        yield from self._recipe_rounds()
        if not self.profile.trains_als:
            yield from self._until_decided(self._spare_rules)
        yield from () if self.recipe_only else self._growth_rounds()
        if self._in_force != given:
            yield from self._until_decided(self._simplifications)
        if not self.profile.trains_als:
            yield from self._until_decided(self._strength_changes)
        if not self.recipe_only:
            yield from self._until_decided(self._zero_weights)

    @property
    def _in_force(self) -> Weighting:
        return self.learner.trials.in_force

    def _until_decided(self, changes: Callable[[], Iterable[Proposal]]) -> Iterator[list[Proposal]]:
        """Yields rounds of `changes` until each is kept or refused. Outranked ones are proposed again."""
        trials = self.memory.rules.trials
        first = len(trials)
        while True:
            self._decided = frozenset(
                trial.proposal.change for trial in trials[first:] if not trial.outranked
            )
            if not (proposals := [made for made in changes() if made.change not in self._decided]):
                return
            yield proposals

    def _fit_and_propose(
        self, source: str, fit: Callable[[int], Weighting | None], kind: ChangeKind
    ) -> Generator[list[Proposal], None, Tree]:
        """Calls `fit` with the room left for rules, proposes the result, and returns the added rules."""
        before = self._in_force.rules
        fixed = count_rules(self.learner.fixed_rules(before))
        room = min(self.profile.max_rules - fixed, MAX_LEARNED_RULES)
        if room <= 0 or (fitted := fit(room)) is None:
            return ()
        new = tuple(rule for rule in fitted.rules if _rule_name(rule) not in map(_rule_name, before))
        change = f"add {source}: {'; '.join(map(_rule_name, new))}" if new else "fit the rules in force anew"
        yield [_proposal(fitted, change, kind)]
        return new

    def _recipe_rounds(self) -> Iterator[list[Proposal]]:
        """Proposes the recipe. If that had no decay with age, proposes it again with decay and recency."""
        start, timed = self._in_force, not self.recipe_only and self.learner.time_matters
        recipe = partial(self.learner.recipe, start, decay=timed or self.recipe_only, recency=timed)
        yield from self._fit_and_propose("the recipe", recipe, ChangeKind.LEARNED)
        if self.learner.has_times and not (timed or self.recipe_only):
            # Time failed its permutation test, so it must show as much as any new rule. The fit has the
            # same start as the last, or time would be credited with the gain from more steps.
            # Reviews that have been kept since then stay.
            start = replace(start, reviews=self._in_force.reviews)
            with_time = partial(self.learner.recipe, start, decay=True, recency=True)
            yield from self._fit_and_propose("recency", with_time, ChangeKind.NEW_RULE)

    def _growth_rounds(self) -> Iterator[list[Proposal]]:
        """Proposes the rules that the gradient points to. Refused ones are not offered again."""
        refused: Tree = ()
        for attempt in range(_ROUNDS_OF_GROWTH[self.learner.trials.effort.level]):
            before = self._in_force
            grow = partial(self.learner.growth, before, refused=refused, attempt=attempt)
            new = yield from self._fit_and_propose("further rules", grow, ChangeKind.LEARNED)
            if not new:
                return
            refused += new if self._in_force is before else ()

    def _simplifications(self) -> Iterator[Proposal]:
        """Proposes to retire each rule in force, and to drop each clause of its condition."""
        in_force, kind = self._in_force, ChangeKind.SIMPLIFICATION
        leaving_out = self.learner.rule_remover(in_force)
        for *above, rule in paths(in_force.rules):
            name = _rule_name(rule) + (f" (under {above[-1].when})" if above and above[-1].when else "")
            # The other rules are fitted again for it, which is not worth doing twice.
            if factors_of(rule) and (change := f"retire {name}") not in self._decided:
                yield _proposal(leaving_out(rule), change, kind)
            clauses = parts_of(condition, "and") if (condition := condition_of(rule)) else ()
            for clause in clauses if len(clauses) > 1 else ():
                when = str(join("and", *(kept for kept in clauses if kept != clause)))
                shorter = self._with_rule_edited(rule, partial(Rule.model_copy, update={"when": when}))
                yield _proposal(shorter, f"shorten {name} to {when}", kind)

    def _spare_rules(self) -> Iterator[Proposal]:
        """Proposes standard rules that ALS did not need, as the model in use may."""
        in_force = self._in_force
        has_room = count_rules(in_force.rules) < self.profile.max_rules
        for rule in self.learner.preset_rules(in_force.rules) if has_room else ():
            # An expert would know of every spare rule but that on `fit`.
            if not (self.recipe_only and rule.by == FIT.name):
                rises = " that rises" * bool(rule.curve and rule.curve[0][1] < rule.curve[-1][1])
                grown = in_force.with_rules(renumbered((*in_force.rules, rule)))
                yield _proposal(grown, f"add {_rule_name(rule)}{rises}", ChangeKind.ADJUSTMENT)

    def _strength_changes(self) -> Iterator[Proposal]:
        """Proposes to weaken and to strengthen each learned rule."""
        for rule in filter(is_fittable, self._in_force.rules):
            for verb, power in () if rule.label else _STRENGTHS.items():
                changed = self._with_rule_edited(rule, partial(raised_to_power, exponent=power))
                yield _proposal(changed, f"{verb} {_rule_name(rule)}", ChangeKind.ADJUSTMENT)

    def _zero_weights(self) -> Iterator[Proposal]:
        """Proposes to take a noisy or weak rule's lowest factor to 0: a jump that descent cannot make."""

        def zeroed(rule: Rule) -> Rule:
            factors = factors_of(rule)
            return with_factors(rule, [factor * (factor > min(factors)) for factor in factors])

        for rule in (rule for rule in self._in_force.rules if rule.kind in _MAY_REMOVE and is_fittable(rule)):
            if not rule.half_life and min(factors_of(rule)) <= _NEARLY_REMOVED:
                name = _rule_name(rule)
                change = f"take {name} down to 0" if rule.by else f"remove the pairs with {name}"
                yield _proposal(self._with_rule_edited(rule, zeroed), change, ChangeKind.ADJUSTMENT)

    def _loss_rules(self) -> Iterator[Proposal]:
        """Proposes to remove the pairs beyond each of the most promising thresholds on a loss signal."""
        in_force = self._in_force
        for condition, _, z in self.learner.loss_thresholds(self.profile.max_drop)[:_LOSS_RULES_AT_ONCE]:
            if z >= _LEAST_GRADIENT_Z:
                rules = renumbered((*in_force.rules, Rule(id="new", when=str(condition), weight=0)))
                yield Proposal(rules, f"add {condition} at weight 0")

    def _with_rule_edited(self, rule: Rule, edit: Callable[..., Rule]) -> Weighting:
        """The weighting in force with one rule edited. Its label and why, no longer true, are cleared."""

        def in_tree(rules: Tree) -> Tree:
            own = next(path[-1] for path in paths(rules) if path[-1].id == rule.id)
            return update_by_id(rules, {rule.id: edit(own).model_copy(update={"label": "", "why": ""})})

        return self._in_force.edited(in_tree)


def _proposal(weighting: Weighting, change: str, kind: ChangeKind) -> Proposal:
    return Proposal(weighting.rules, change, kind, weighting)


def _rule_name(rule: Rule) -> str:
    """Names a rule by its condition or signal, without the numbers, which every fit may move."""
    if rule.by is None:
        return str(rule.when)
    return f"a curve on {rule.by}" + (f" where {rule.when}" if rule.when else "")
