"""Which arms a run compares, and what each rule and each kind of rule adds to the cleaned one."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ruleagent.backtest.arms import Arm, ArmComparison, TunedArm, Weights, gain_over, worth_over
from ruleagent.backtest.folds import Fold
from ruleagent.backtest.verdict import Margin, Verdict, Worth, decide
from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import stream
from ruleagent.models.base import RefitSettings, Scorer
from ruleagent.models.denoisers import describe_effect
from ruleagent.models.trainer import fit_scorer, nearer_to_plain
from ruleagent.rules.editing import Tree, without
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.schema import factors_of, paths
from ruleagent.runs.steps.baseline import baseline_weights
from ruleagent.runs.steps.blending import Lists
from ruleagent.runs.steps.prepare import Prepared
from ruleagent.runs.steps.search import SearchResult


@dataclass(frozen=True, eq=False)
class Comparison:
    # Where nothing was cleaned, "cleaned" is the very arm that "plain" is.
    arms: dict[str, Arm]
    gain_by_kind: dict[str, Margin]
    # By rule id.
    worth: dict[str, Worth]
    lists: Lists
    # The list's part in what is served.
    share: float

    @cached_property
    def margins(self) -> dict[str, Margin]:
        """The cleaned arm's, over each alternative. What is served is none."""
        cleaned = self.arms["cleaned"]
        return {
            name: Margin.between(cleaned.ndcg, arm.ndcg, *cleaned.clusters)
            for name, arm in self.arms.items()
            if name not in ("cleaned", "served")
        }

    @property
    def verdict(self) -> Verdict:
        return decide(self.margins, self.arms["cleaned"] is not self.arms["plain"])


def compare(prepared: Prepared, found: SearchResult, final_weights: Floats) -> tuple[Comparison, Scorer]:
    """Also gives the model refitted on all rows."""
    split, seed, effort = prepared.split, prepared.settings.seed, prepared.effort
    plain, workers = found.plain.backbone.plain, found.plain.workers
    tuning, test = found.plain.ready(split.tuning), found.plain.ready(split.test)
    holdouts = ([fold.holdout for fold in folds] for folds in (tuning, test))
    contest = ArmComparison(next(holdouts), next(holdouts), plain, seed, effort, workers, prepared.reporter)
    tuned = _tuned_arms(prepared, found, contest, (tuning, test))
    cleaned = tuned.get("cleaned", tuned["plain"])
    seeds = effort.seeds_to_compare if len(tuned) > 1 else effort.seeds_alone

    lists, listed = Lists(prepared, found), {}
    for name, chosen in lists.arms.items():
        scorers = [lists.popularity(fold.matcher).scorer(chosen.settings) for fold in test]
        listed[name] = contest.listed(chosen.settings, chosen.ndcg, scorers)
    blend, blend_ndcg = lists.tune_share(cleaned, partial(found.reviews.weights_under, found.rules))
    tuned["served"] = replace(cleaned, serve=lists.blending(test, blend.share)) if blend.share else cleaned

    everything = split.everything.interactions
    settings = cleaned.tuned.settings
    if found.confirmed and found.confirmed.settings and plain is found.plain.backbone.for_search:
        settings = found.confirmed.settings
    refit = partial(fit_scorer, everything, final_weights, settings, stream(seed, "refit"))
    scored, model = contest.score(tuned, seeds, refit, ("plain", "cleaned") if found.reported else ())
    served = replace(scored.pop("served"), settings=blend, validation_ndcg=blend_ndcg)
    arms = dict.fromkeys(("plain", "cleaned"), scored["plain"]) | scored | listed | {"served": served}

    by_kind, by_rule = _ablations(found, contest, cleaned, test)
    gains = {kind: gain_over(arms["cleaned"], arm) for kind, arm in by_kind.items()}
    worth = {name: worth_over(arms["cleaned"], arm) for name, arm in by_rule.items()}
    return Comparison(arms, gains, worth, lists, blend.share), model


def _tuned_arms(
    prepared: Prepared, found: SearchResult, contest: ArmComparison, parts: tuple[list[Fold], list[Fold]]
) -> dict[str, TunedArm]:
    """`parts` are the tuning folds and the test folds."""
    settings, target, baseline = prepared.settings, prepared.split.target, prepared.request.baseline
    tuned = {"plain": contest.plain()}
    if settings.denoiser is not None:
        tuned["cleaned"] = contest.denoised(settings.denoiser)
        prepared.reporter.note(describe_effect(settings.denoiser, tuned["cleaned"].tuned.settings.epochs))

    def weighted(name: str, tuning: Weights, test: Weights) -> TunedArm:
        """Steep weights want settings far from the plain ones, so any arm may start from the learned ones."""
        mild = name != "cleaned" and nearer_to_plain(
            test[-1], tuned.get("cleaned", tuned["plain"]).weights(0)[-1]
        )
        return contest.weighted(name, tuning, test, None if mild else found.als)

    if found.rules or found.reviews:
        tuning, test = (_weights(found, found.rules, part) for part in parts)
        tuned["cleaned"] = weighted("cleaned", tuning, test)
        tuned["shuffled"] = contest.shuffled(tuning, tuned["cleaned"])
    if target is not None and (found.reported or found.rules):
        on_target = ([fold.matcher.mask(target) for fold in part] for part in parts)
        tuned["target_only"] = contest.target_only(*on_target)
    if found.recipe is not None:
        recipe = ([weights_of(found.recipe, fold.matcher) for fold in part] for part in parts)
        tuned["recipe"] = weighted("recipe", *recipe)
    if baseline is not None:
        prepared.reporter.tell("doing", "Verdict: weighting by the baseline")
        tuned["current"] = weighted("current", *baseline_weights(baseline, prepared, found.plain))
    return tuned


def _ablations(
    found: SearchResult, contest: ArmComparison, cleaned: TunedArm, test: Sequence[Fold]
) -> tuple[dict[str, Arm], dict[str, Arm]]:
    """The cleaned arm without each kind and, for a report, without each rule."""
    weighing = [rule for *_, rule in paths(found.rules) if factors_of(rule)]
    if not weighing:
        return {}, {}

    def lacking(ids: Collection[str]) -> Callable[[], Weights]:
        return lambda: _weights(found, without(found.rules, ids), test)

    kinds: dict[str, list[str]] = {}
    for rule in weighing:
        kinds.setdefault(rule.kind, []).append(rule.id)
    contest.reporter.tell("doing", "Verdict: scoring without each part of the rules")
    few, every = contest.effort.seeds_alone, contest.effort.seeds_to_compare
    # More seeds cost nothing where only the plain arm is left, and little for a model fitted in one go.
    cheap = (len(kinds) == 1 and not found.reviews) or isinstance(cleaned.tuned.settings, RefitSettings)
    by_kind = contest.ablations(
        cleaned, {kind: lacking(ids) for kind, ids in kinds.items()}, every if cheap else few
    )
    if not found.reported:
        return by_kind, {}
    # The only rule of a kind is worth what its kind is, so the two figures agree.
    alone = {kinds[kind][0]: arm for kind, arm in by_kind.items() if len(kinds[kind]) == 1}
    others = {rule.id: lacking([rule.id]) for rule in weighing if len(kinds[rule.kind]) > 1}
    return by_kind, alone | contest.ablations(cleaned, others, few)


def _weights(found: SearchResult, rules: Tree, folds: Sequence[Fold]) -> Weights:
    under = partial(found.reviews.weights_under, rules)
    return found.plain.workers.for_kernels().map(under, [fold.matcher for fold in folds])
