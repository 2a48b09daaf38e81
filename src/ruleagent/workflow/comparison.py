"""Which arms a run compares, and what each rule and each kind of rule adds to the cleaned one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial

from ruleagent.backtest.ablation import Worth, gain_over, worth_over
from ruleagent.backtest.arms import Arm, ArmComparison, TunedArm
from ruleagent.backtest.decision import Margin, Verdict, decide
from ruleagent.backtest.popular import Popularity
from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import stream
from ruleagent.models.base import RefitSettings, Scorer
from ruleagent.models.denoisers import describe_effect
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import factors_of, paths
from ruleagent.training.trainer import fit_scorer
from ruleagent.workflow.baseline import baseline_weights
from ruleagent.workflow.prepare import Prepared
from ruleagent.workflow.search import SearchResult


@dataclass(frozen=True, eq=False)
class Comparison:
    # Where nothing was cleaned, "cleaned" is the very arm that "plain" is.
    arms: dict[str, Arm]
    gain_by_kind: dict[str, Margin]
    # By rule id.
    worth: dict[str, Worth]

    @cached_property
    def margins(self) -> dict[str, Margin]:
        """The cleaned arm's, over each of the others."""
        cleaned = self.arms["cleaned"].ndcg
        return {
            name: Margin.between(cleaned, arm.ndcg) for name, arm in self.arms.items() if name != "cleaned"
        }

    @property
    def verdict(self) -> Verdict:
        return decide(self.margins, self.arms["cleaned"] is not self.arms["plain"])


def compare(
    prepared: Prepared, found: SearchResult, seen: PairMatcher, final_weights: Floats
) -> tuple[Comparison, Scorer]:
    """Also gives the model refitted on all rows. `seen` is on train plus validation."""
    split, seed, effort = prepared.split, prepared.settings.seed, prepared.effort
    plain, workers = found.plain.backbone.plain, found.plain.workers
    contest = ArmComparison(split.validation, split.test, plain, seed, effort, workers, prepared.reporter)
    parts = (found.matcher, seen)
    tuned = _tuned_arms(prepared, found, contest, parts)
    lists = {}
    if found.reported or found.rules:
        target = split.target
        sources = (Popularity(part.signals.pairs, part.mask(target) if target else None) for part in parts)
        lists["popular"] = contest.popular(*sources)

    cleaned = tuned.get("cleaned", tuned["plain"])
    seeds = effort.seeds_to_compare if len(tuned) + len(lists) > 1 else effort.seeds_alone
    everything = split.everything.interactions
    settings = cleaned.tuned.settings
    if found.confirmed and found.confirmed.settings and plain is found.plain.backbone.for_search:
        settings = found.confirmed.settings
    refit = partial(fit_scorer, everything, final_weights, settings, stream(seed, "refit"))
    scored, model = contest.score(tuned, seeds, refit, ("plain", "cleaned") if found.reported else ())
    arms = dict.fromkeys(("plain", "cleaned"), scored["plain"]) | scored | lists

    by_kind, by_rule = _ablations(found, contest, cleaned, seen)
    gains = {kind: gain_over(arms["cleaned"], without) for kind, without in by_kind.items()}
    worth = {name: worth_over(arms["cleaned"], without) for name, without in by_rule.items()}
    return Comparison(arms, gains, worth), model


def _tuned_arms(
    prepared: Prepared, found: SearchResult, contest: ArmComparison, parts: tuple[PairMatcher, PairMatcher]
) -> dict[str, TunedArm]:
    """`parts` are train, and train plus validation."""
    settings, target, baseline = prepared.settings, prepared.split.target, prepared.request.baseline
    tuned = {"plain": contest.plain()}
    if settings.denoiser is not None:
        tuned["cleaned"] = contest.denoised(settings.denoiser)
        prepared.reporter.note(describe_effect(settings.denoiser, tuned["cleaned"].tuned.settings.epochs))
    if found.rules or found.reviews:
        weights = [_weights(found, found.rules, part) for part in parts]
        tuned |= {"cleaned": contest.cleaned(*weights), "shuffled": contest.shuffled(*weights)}
    if target is not None and (found.reported or found.rules):
        tuned["target_only"] = contest.target_only(*(part.mask(target) for part in parts))
    if found.recipe is not None:
        tuned["recipe"] = contest.weighted("recipe", *(weights_of(found.recipe, part) for part in parts))
    if baseline is not None:
        prepared.reporter.tell("doing", "Verdict: weighting by the baseline")
        current = baseline_weights(baseline, prepared, found.plain)
        tuned["current"] = contest.weighted("current", *current)
    return tuned


def _ablations(
    found: SearchResult, contest: ArmComparison, cleaned: TunedArm, seen: PairMatcher
) -> tuple[dict[str, Arm], dict[str, Arm]]:
    """The cleaned arm without each kind and, for a report, without each rule."""
    weighing = [rule for *_, rule in paths(found.rules) if factors_of(rule)]
    if not weighing:
        return {}, {}

    def without(ids: Collection[str]) -> Callable[[], Floats]:
        return lambda: _weights(found, _silenced(found.rules, ids), seen)

    kinds: dict[str, list[str]] = {}
    for rule in weighing:
        kinds.setdefault(rule.kind, []).append(rule.id)
    contest.reporter.tell("doing", "Verdict: scoring without each part of the rules")
    few, every = contest.effort.seeds_alone, contest.effort.seeds_to_compare
    # More seeds cost nothing where only the plain arm is left, and little for a model fitted in one go.
    cheap = (len(kinds) == 1 and not found.reviews) or isinstance(cleaned.tuned.settings, RefitSettings)
    by_kind = contest.ablations(
        cleaned, {kind: without(ids) for kind, ids in kinds.items()}, every if cheap else few
    )
    if not found.reported:
        return by_kind, {}
    # The only rule of a kind is worth what its kind is, so the two figures agree.
    alone = {kinds[kind][0]: arm for kind, arm in by_kind.items() if len(kinds[kind]) == 1}
    others = {rule.id: without([rule.id]) for rule in weighing if len(kinds[rule.kind]) > 1}
    return by_kind, alone | contest.ablations(cleaned, others, few)


def _weights(found: SearchResult, rules: Tree, matcher: PairMatcher) -> Floats:
    return found.reviews.weights_under(rules, matcher)


def _silenced(rules: Tree, ids: Collection[str]) -> Tree:
    """Those rules give no factor, but still narrow their children."""
    silent = {"weight": None, "by": None, "curve": None}
    rebuilt = (
        rule.model_copy(
            update={"children": _silenced(rule.children, ids)} | (silent if rule.id in ids else {})
        )
        for rule in rules
    )
    return tuple(rule for rule in rebuilt if rule.children or factors_of(rule))
