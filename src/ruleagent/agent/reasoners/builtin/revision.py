"""Proposals that rework the rules in force: removal, other weights and thresholds, merges and retirements."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from ruleagent.agent.memory import Proposal
from ruleagent.agent.reasoners.builtin.growth import overlap
from ruleagent.agent.reasoners.builtin.weights import scaled
from ruleagent.agent.trials.screening import Screen
from ruleagent.rules.conditions import Comparison, Condition, join, parts_of
from ruleagent.rules.editing import Tree, replaced, rewritten, substituted
from ruleagent.rules.schema import NOISE_KINDS, Rule, condition_of, factors_of, paths

_SIMILAR_PAIRS = 0.5
_NEARLY_REMOVED = 0.25
# Its children stay, within its condition.
_RETIRED = {"weight": None, "by": None, "curve": None, "label": "", "why": ""}


@dataclass(frozen=True, eq=False)
class Revisions:
    rules: Tree
    # The learner's. Their numbers are already better than a trial could make them.
    learned: list[Rule]
    screen: Screen

    def removals(self) -> Iterator[Proposal]:
        """Weight 0 takes a pair out of the model. That is a jump, which no gradient sees."""
        for rule in self.rules:
            least = min(factors_of(rule), default=0)
            if not (self._is_learned(rule) and rule.kind in NOISE_KINDS and 0 < least <= _NEARLY_REMOVED):
                continue
            if rule.curve is None:
                zeroed, change = rule.model_copy(update={"weight": 0.0}), f"remove the pairs with {rule.when}"
            else:
                curve = tuple((x, y * (y > least)) for x, y in rule.curve)
                zeroed, change = rule.model_copy(update={"curve": curve}), f"take the curve on {rule.by} to 0"
            yield Proposal(replaced(self.rules, rule.id, zeroed), change)

    def adjustments(self) -> Iterator[Proposal]:
        for rule, parent, condition, weight in self._open():
            floor = max((child.weight for child in rule.children if child.weight is not None), default=-1)
            ceiling = 1 if parent is None or parent.weight is None else parent.weight
            name = _name(rule, parent)
            for other in dict.fromkeys((scaled(weight, 0.65), scaled(weight, 1.5), scaled(weight, 0.25))):
                if other != weight and weight < 1 and floor < other < ceiling:
                    revised = replaced(self.rules, rule.id, rewritten(rule, condition, other))
                    yield Proposal(revised, f"move {name} from weight {weight:g} to {other:g}")
            clauses = parts_of(condition, "and")
            for index, clause in enumerate(clauses):
                for moved in self.screen.neighbours(clause) if isinstance(clause, Comparison) else ():
                    new = rewritten(rule, join("and", *clauses[:index], moved, *clauses[index + 1 :]), weight)
                    yield Proposal(replaced(self.rules, rule.id, new), f"change {name} to {new.when}")

    def simplifications(self) -> Iterator[Proposal]:
        for rule, parent, condition, weight in self._open():
            name, clauses = _name(rule, parent), parts_of(condition, "and")
            yield Proposal(replaced(self.rules, rule.id, rule.model_copy(update=_RETIRED)), f"retire {name}")
            for clause in clauses if len(clauses) > 1 else ():
                shorter = rewritten(rule, join("and", *(kept for kept in clauses if kept != clause)), weight)
                yield Proposal(replaced(self.rules, rule.id, shorter), f"shorten {name} to {shorter.when}")
        for *_, rule in paths(self.rules):
            if rule.curve is not None and not self._is_learned(rule):
                retired = replaced(self.rules, rule.id, rule.model_copy(update=_RETIRED))
                yield Proposal(retired, f"retire the curve on {rule.by}")
        yield from self._merges()

    def _merges(self) -> Iterator[Proposal]:
        """Two siblings that say much the same become one rule, at the weight of either."""
        judgement = self.screen.judgement
        leaves = [entry for entry in self._open() if not entry[0].children]
        for (kept, parent, first, weight), (gone, other_parent, second, _) in permutations(leaves, 2):
            shared = overlap(*(judgement.fires[judgement.index_of(rule.id)] for rule in (kept, gone)))
            if parent == other_parent and shared >= _SIMILAR_PAIRS:
                merged = rewritten(kept, self._either(first, second), weight)
                outcome: dict[str, Tree] = {kept.id: (merged,), gone.id: ()}
                yield Proposal(substituted(self.rules, outcome), f"merge {second} into {first}")

    def _either(self, first: Condition, second: Condition) -> Condition:
        """Of two thresholds on one side of one signal, the broader says it all."""
        match first, second:
            case Comparison(term) as one, Comparison() as other if one.side:
                if (term, one.side) == (other.term, other.side):
                    return max(one, other, key=lambda threshold: self.screen.matcher.mask(threshold).sum())
        return join("or", first, second)

    def _open(self) -> Iterator[tuple[Rule, Rule | None, Condition, float]]:
        """Each rule whose weight was not learned, with its parent, its condition and that weight."""
        for *above, rule in paths(self.rules):
            if rule.weight is not None and (condition := condition_of(rule)) and not self._is_learned(rule):
                yield rule, above[-1] if above else None, condition, rule.weight

    def _is_learned(self, rule: Rule) -> bool:
        return not rule.label and any((rule.when, rule.by) == (each.when, each.by) for each in self.learned)


def _name(rule: Rule, parent: Rule | None) -> str:
    return f"{rule.when} (under {parent.when})" if parent and parent.when else str(rule.when)
