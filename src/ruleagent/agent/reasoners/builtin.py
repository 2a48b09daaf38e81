"""The default reasoner. Its ideas come from the learner's gradient, so it needs no key and no network."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from ruleagent.agent.memory import Discovery, Memory, Plan, Proposal, ReasonerUsage
from ruleagent.agent.planning import plan
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import ReasonerContext, SearchOpener
from ruleagent.backtest.gate import ChangeKind
from ruleagent.backtest.trials import Weighting
from ruleagent.learning.learner import MOST_RULES, Learner
from ruleagent.learning.writing import can_move, raised, rounded, with_factors
from ruleagent.rules.conditions import join, parts_of
from ruleagent.rules.editing import Tree, added, with_each
from ruleagent.rules.reviews import Review
from ruleagent.rules.schema import NOISE_KINDS, Rule, condition_of, factors_of, paths
from ruleagent.rules.signals.catalogue import FIT

# A third round of growth seldom adds anything, and a large log cannot afford it.
_ROUNDS_OF_GROWTH = {"full": 3, "light": 2}
_LOSS_RULES_AT_ONCE = 3
# A loss threshold is worth a training if its pairs have so many standard errors of harmful gradient.
_LEAST_GRADIENT_Z = 2.0
_NEARLY_REMOVED = 0.25
_STRENGTHS = {"weaken": 0.5, "strengthen": 1.6}


class BuiltinReasoner:
    name = "builtin"
    shown_losses = False
    recipe_only = False
    _agenda: Iterator[list[Proposal]] | None = None

    def plan(self, profile: Profile, memory: Memory) -> Plan | None:
        return plan(memory)

    def propose(self, profile: Profile, memory: Memory, learner: Learner) -> list[Proposal] | None:
        self._agenda = self._agenda or _Agenda(profile, memory, learner, self.recipe_only).rounds()
        return next(self._agenda, None)

    def review(self, profile: Profile, memory: Memory) -> list[Review]:
        return []

    def explore(self, found: Discovery, open_search: SearchOpener, deadline: float) -> Discovery:
        return found

    def take_fallbacks(self) -> tuple[str, ...]:
        return ()

    def usage(self) -> ReasonerUsage:
        return ReasonerUsage()


class RecipeReasoner(BuiltinReasoner):
    recipe_only = True


def opened(_: ReasonerContext) -> nullcontext[BuiltinReasoner]:
    return nullcontext(BuiltinReasoner())


@dataclass(eq=False)
class _Agenda:
    """What is proposed at each rule reflection in turn. Each round starts from the rules then in force."""

    profile: Profile
    memory: Memory
    learner: Learner
    recipe_only: bool

    def rounds(self) -> Iterator[list[Proposal]]:
        # The learner would make up for a given rule that harms, so such rules are retired before it runs.
        yield from self._until_settled(self._simplifications)
        if self.profile.removal_only:
            yield from self._until_settled(self._loss_rules)
            yield from self._until_settled(self._simplifications)
            return
        given = self._in_force
        yield from self._recipe()
        if not self.profile.trains_als:
            yield from self._until_settled(self._spares)
        yield from () if self.recipe_only else self._growth()
        if self._in_force != given:
            yield from self._until_settled(self._simplifications)
        if not self.profile.trains_als:
            yield from self._until_settled(self._strengths)
        if not self.recipe_only:
            yield from self._until_settled(self._removals)

    @property
    def _in_force(self) -> Weighting:
        return self.learner.in_force

    @property
    def _room(self) -> int:
        """For top-level rules that the learner fits, beside the others."""
        fixed = self.learner.fixed(self._in_force.rules)
        return min(self.profile.max_rules - len(list(paths(fixed))), MOST_RULES)

    def _until_settled(self, changes: Callable[[], Iterable[Proposal]]) -> Iterator[list[Proposal]]:
        """An evaluation keeps one change, so those that only lost their turn are made again on top of it."""
        trials = self.memory.rules.trials
        first = len(trials)
        while True:
            settled = {trial.proposal.change for trial in trials[first:] if not trial.outranked}
            if not (proposals := [each for each in changes() if each.change not in settled]):
                return
            yield proposals

    def _learned(
        self, source: str, fit: Callable[[int], Weighting | None], kind: ChangeKind
    ) -> Generator[list[Proposal], None, Tree]:
        """Returns the rules that it would add."""
        before = self._in_force.rules
        if self._room <= 0 or (fitted := fit(self._room)) is None:
            return ()
        new = tuple(rule for rule in fitted.rules if _name(rule) not in map(_name, before))
        change = f"add {source}: {'; '.join(map(_name, new))}" if new else "fit the rules in force anew"
        yield [Proposal.of(fitted, change, kind)]
        return new

    def _recipe(self) -> Iterator[list[Proposal]]:
        start, timed = self._in_force, not self.recipe_only and self.learner.time_matters
        recipe = partial(self.learner.recipe, start, decay=timed or self.recipe_only, recency=timed)
        yield from self._learned("the recipe", recipe, ChangeKind.LEARNED)
        if self.learner.has_times and not (timed or self.recipe_only):
            # Signals that have not beaten their shadows must show as much as anyone's idea. The fit has the
            # same start as the last, or they would be credited with the gain from more steps.
            yield from self._learned(
                "recency", partial(recipe, decay=True, recency=True), ChangeKind.NEW_RULE
            )

    def _growth(self) -> Iterator[list[Proposal]]:
        """What the gate refuses is not offered again, so that the next best has its turn."""
        refused: Tree = ()
        for attempt in range(_ROUNDS_OF_GROWTH[self.learner.effort]):
            before = self._in_force
            grow = partial(self.learner.growth, before, refused=refused, attempt=attempt)
            new = yield from self._learned("what the gradient points to", grow, ChangeKind.LEARNED)
            if not new:
                return
            refused += new if self._in_force is before else ()

    def _simplifications(self) -> Iterator[Proposal]:
        in_force, kind = self._in_force, ChangeKind.SIMPLIFICATION
        leaving_out = self.learner.simplifications(in_force)
        for *above, rule in paths(in_force.rules):
            name = _name(rule) + "".join(f" (under {parent.when})" for parent in above[-1:] if parent.when)
            if factors_of(rule):
                yield Proposal.of(leaving_out(rule), f"retire {name}", kind)
            clauses = parts_of(condition, "and") if (condition := condition_of(rule)) else ()
            for clause in clauses if len(clauses) > 1 else ():
                when = str(join("and", *(kept for kept in clauses if kept != clause)))
                shorter = self._edited(rule, lambda own, when=when: own.model_copy(update={"when": when}))
                yield Proposal.of(shorter, f"shorten {name} to {when}", kind)

    def _spares(self) -> Iterator[Proposal]:
        """The rules were learned on ALS, and another model may need one that ALS does not."""
        in_force = self._in_force
        has_room = len(list(paths(in_force.rules))) < self.profile.max_rules
        for rule in self.learner.spares(in_force.rules) if has_room else ():
            # An expert would know of every spare rule but that on `fit`.
            if not (self.recipe_only and rule.by == FIT.name):
                rises = " that rises" * bool(rule.curve and rule.curve[0][1] < rule.curve[-1][1])
                grown = in_force.with_rules(added(in_force.rules, None, rule))
                yield Proposal.of(grown, f"add {_name(rule)}{rises}", ChangeKind.ADJUSTMENT)

    def _strengths(self) -> Iterator[Proposal]:
        for rule in filter(can_move, self._in_force.rules):
            for verb, exponent in () if rule.label else _STRENGTHS.items():
                changed = self._edited(rule, lambda own, exponent=exponent: rounded(raised(own, exponent)))
                yield Proposal.of(changed, f"{verb} {_name(rule)}", ChangeKind.ADJUSTMENT)

    def _removals(self) -> Iterator[Proposal]:
        """The pairs that confidence reflection trusts least get weight 0: a jump that no gradient sees."""

        def zeroed(rule: Rule) -> Rule:
            factors = factors_of(rule)
            return with_factors(rule, [factor * (factor > min(factors)) for factor in factors])

        for rule in (rule for rule in self._in_force.rules if rule.kind in NOISE_KINDS and can_move(rule)):
            if not rule.half_life and min(factors_of(rule)) <= _NEARLY_REMOVED:
                change = f"take {_name(rule)} down to 0" if rule.by else f"remove the pairs with {rule.when}"
                yield Proposal.of(self._edited(rule, zeroed), change, ChangeKind.ADJUSTMENT)

    def _loss_rules(self) -> Iterator[Proposal]:
        in_force = self._in_force
        for condition, _, z in self.learner.removals(self.profile.max_drop)[:_LOSS_RULES_AT_ONCE]:
            if z >= _LEAST_GRADIENT_Z:
                rules = added(in_force.rules, None, Rule(id="new", when=str(condition), weight=0))
                yield Proposal(rules, f"add {condition} at weight 0")

    def _edited(self, rule: Rule, edit: Callable[..., Rule]) -> Weighting:
        """Without that rule's words, which would no longer be true."""

        def in_tree(rules: Tree) -> Tree:
            own = next(path[-1] for path in paths(rules) if path[-1].id == rule.id)
            return with_each(rules, {rule.id: edit(own).model_copy(update={"label": "", "why": ""})})

        return self._in_force.edited(in_tree)


def _name(rule: Rule) -> str:
    """It leaves out the numbers, which every fit may move."""
    if rule.by is None:
        return str(rule.when)
    return f"a curve on {rule.by}" + (f" where {rule.when}" if rule.when else "")
