"""The arms that a run compares on test: weighted models, popularity lists, the blend, and ablations."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from pydantic import BaseModel

from ruleagent.backtest.arms import Arm, ArmComparison, TunedArm, Weights, ndcg_margin_over, worth_over
from ruleagent.backtest.folds import Fold
from ruleagent.backtest.lists import ChosenList, ListBuilder, ListSettings, choose_list
from ruleagent.backtest.verdict import Margin, Verdict, Worth, decide_verdict
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import stream_key
from ruleagent.logs.events import Pairs
from ruleagent.logs.splits import Holdout
from ruleagent.models.als import AlsSettings
from ruleagent.models.base import AnySettings, RefitSettings, Scorer
from ruleagent.models.denoisers import describe_effect
from ruleagent.models.ranking import Ranking
from ruleagent.models.trainer import fit_and_score, fit_scorer, nearer_to_plain
from ruleagent.rules.editing import Tree, without_factors
from ruleagent.rules.judgement import NO_RULE, weights_of
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import factors_of, paths
from ruleagent.runs.serving import SHARES, Blend, Serving, ranks_by_share
from ruleagent.runs.steps.baseline import baseline_weights
from ruleagent.runs.steps.drop_effect import effect_on_test
from ruleagent.runs.steps.prepare import PreparedRun
from ruleagent.runs.steps.search import SearchResult

# Bounds the cost of ranking in each validation fold, when lists and their share are tuned.
_MOST_SCORED_USERS = 4000


class ServedSettings(BaseModel):
    """The settings of the served arm: which list is blended with the model, and its share."""

    list: str
    share: float


class _PopularityLists:
    """A run's trending and buy-again lists, tuned on validation, and the best one's blend with a model."""

    def __init__(self, prepared: PreparedRun, found: SearchResult) -> None:
        self._prepared, self._found = prepared, found
        prepared.reporter.tell("doing", "Verdict: choosing a list on validation")
        split, key = prepared.split, stream_key(prepared.settings.seed, "tuning users")
        self._folds = found.plain.with_model_signals(split.validation)
        self._holdouts = [fold.holdout.sample_users(_MOST_SCORED_USERS, key) for fold in self._folds]
        self._builders = [self.list_builder(fold.matcher) for fold in self._folds]
        self.arms = {"popular": self._tune_list()}
        if split.objective.repeats:
            self.arms["buy_again"] = self._tune_list(behind=self.arms["popular"].settings)
        self._served_name = max(self.arms, key=lambda name: self.arms[name].ndcg)
        self.served = self.arms[self._served_name].settings
        if split.kind == "time":
            # Within users, the list as of each user's own moment is the fair rival, but cannot be served.
            self.arms["popular"] = self._tune_list(own_moments=True)

    def list_builder(self, matcher: PairMatcher) -> ListBuilder:
        """Builds popularity lists from these pairs."""
        return ListBuilder.of(matcher, self._prepared.split.objective)

    def served_list(self, matcher: PairMatcher) -> Scorer:
        """The list that did best on validation, counted on these pairs."""
        return self.list_builder(matcher).scorer(self.served)

    def tune_share(self, cleaned: TunedArm) -> tuple[ServedSettings, float]:
        """The list's best share of a blend with the cleaned model, and its validation NDCG@20."""
        prepared, settings, workers = self._prepared, cleaned.tuned.settings, self._found.plain.workers
        prepared.reporter.tell("doing", "Verdict: blending the model with the list on validation")
        # Only ALS can start warm, which makes many windows cheap.
        most = None if isinstance(settings, AlsSettings) else prepared.effort.runs_from_scratch
        weights = _fold_weights(self._found, self._found.rules, self._folds[:most])
        holdouts, served = self._holdouts[:most], self.served
        lists = {held: own.scorer(served) for held, own in zip(holdouts, self._builders, strict=False)}

        def rank(holdout: Holdout, model: Scorer) -> Ints:
            return ranks_by_share(holdout, model, lists[holdout])

        def ndcg_by_share() -> Floats:
            key = stream_key(prepared.settings.seed, "blend")
            by_fold = fit_and_score(holdouts, weights, settings, key, rank)
            return np.array([Ranking.of(holdouts, ranks).ndcg(20).mean() for ranks in np.hstack(by_fold)])

        ndcg = workers.run(workers.cache.get_or_compute, ndcg_by_share, SHARES, served, settings, *weights)
        return ServedSettings(list=self._served_name, share=SHARES[int(ndcg.argmax())]), float(ndcg.max())

    def blender(self, folds: Sequence[Fold], share: float) -> Callable[[Holdout, Scorer], Scorer]:
        """A function that blends the model of one of these folds with that fold's list."""
        lists = {fold.holdout: self.served_list(fold.matcher) for fold in folds}
        return lambda held, model: Blend(model, lists[held], share, held.hidden, held.candidates)

    def _tune_list(self, own_moments: bool = False, behind: ListSettings | None = None) -> ChosenList:
        """The best trending list on validation, or the best buy-again list with that one `behind` it."""
        start, axes = self._builders[0].search_space(self._prepared.split.horizon_days, own_moments, behind)
        return choose_list(
            start, axes, self._builders, self._holdouts, self._found.plain.workers.for_kernels()
        )


@dataclass(frozen=True, eq=False)
class Comparison:
    """The test results of all of a run's arms, and what each rule and each kind of rule adds."""

    verdict: Verdict
    # Where nothing was cleaned, "cleaned" is the very arm that "plain" is.
    arms: dict[str, Arm]
    # The cleaned arm's margin over each alternative. The served arm is not an alternative.
    margins: dict[str, Margin]
    gain_by_kind: dict[str, Margin]
    # By rule id.
    worth: dict[str, Worth]
    # The plain arm's margin over the same model with the dropped rows, if the drops remove any pair.
    of_drops: Margin | None
    serving: Serving


def compare(
    prepared: PreparedRun, found: SearchResult, everything: PairMatcher, final_weights: Floats
) -> tuple[Comparison, Blend]:
    """Tunes and scores every arm. Also returns the blend to serve, refitted on `everything`."""
    split, seed, effort = prepared.split, prepared.settings.seed, prepared.effort
    plain, workers = found.plain.backbone.plain, found.plain.workers
    tuning, test = found.plain.with_model_signals(split.tuning), found.plain.with_model_signals(split.test)
    to_tune, to_test = ([fold.holdout for fold in folds] for folds in (tuning, test))
    scoring = ArmComparison(to_tune, to_test, plain, seed, effort, workers, prepared.reporter)
    tuned = _tune_weighted_arms(prepared, found, scoring, (tuning, test))
    cleaned = tuned.get("cleaned", tuned["plain"])
    seeds = effort.seeds_to_compare if len(tuned) > 1 else effort.seeds_alone

    lists, listed = _PopularityLists(prepared, found), {}
    for name, chosen in lists.arms.items():
        scorers = [lists.list_builder(fold.matcher).scorer(chosen.settings) for fold in test]
        listed[name] = scoring.score_list(chosen.settings, chosen.ndcg, scorers)
    blend, blend_ndcg = lists.tune_share(cleaned)
    tuned["served"] = replace(cleaned, serve=lists.blender(test, blend.share)) if blend.share else cleaned

    settings = cleaned.tuned.settings
    if found.refit_settings and plain is found.plain.backbone.for_search:
        settings = found.refit_settings
    last_fit = partial(refit, prepared, split.all_pairs, final_weights, settings)
    scored, model = scoring.score(tuned, seeds, last_fit, ("plain", "cleaned") if found.reported else ())
    served = replace(scored.pop("served"), settings=blend, validation_ndcg=blend_ndcg)
    arms = dict.fromkeys(("plain", "cleaned"), scored["plain"]) | scored | listed
    ndcg, clusters = arms["cleaned"].ndcg, arms["cleaned"].clusters
    margins = {name: Margin.between(ndcg, arms[name].ndcg, *clusters) for name in arms if name != "cleaned"}
    verdict = decide_verdict(margins, "cleaned" in tuned)

    by_kind, by_rule = _score_ablations(found, scoring, cleaned, test)
    gains = {kind: ndcg_margin_over(arms["cleaned"], arm) for kind, arm in by_kind.items()}
    worth = {name: worth_over(arms["cleaned"], arm) for name, arm in by_rule.items()}
    dropped = prepared.inputs.all_pairs.events.only_ids().where(prepared.cleaner.dropped_by != NO_RULE)
    hidden = split.objective.hidden_pairs(split.all_pairs, dropped)
    to_serve = Blend(model, lists.served_list(everything), blend.share, hidden, prepared.candidate_items)
    of_drops = effect_on_test(split, arms["plain"].ndcg, plain.settings, workers)
    serving = Serving(settings, lists.served, blend.share)
    return Comparison(verdict, arms | {"served": served}, margins, gains, worth, of_drops, serving), to_serve


def refit(prepared: PreparedRun, pairs: Pairs, weights: Floats, settings: AnySettings) -> Scorer:
    """The model that a run serves, trained on all its pairs."""
    return fit_scorer(pairs.interactions, weights, settings, stream_key(prepared.settings.seed, "refit"))


def _tune_weighted_arms(
    prepared: PreparedRun, found: SearchResult, scoring: ArmComparison, parts: tuple[list[Fold], list[Fold]]
) -> dict[str, TunedArm]:
    """Tunes each of this run's arms on the first of `parts`, and weights the second, the test folds, too."""
    settings, target, baseline = prepared.settings, prepared.split.target, prepared.request.baseline
    tuned = {"plain": scoring.plain()}
    if settings.denoiser is not None:
        tuned["cleaned"] = scoring.denoised(settings.denoiser)
        prepared.reporter.note(describe_effect(settings.denoiser, tuned["cleaned"].tuned.settings.epochs))

    def weighted(name: str, tuning: Weights, test: Weights) -> TunedArm:
        """Tunes one arm. Unless its weights are mild, it starts from the ALS settings that were learned."""
        cleaned = tuned.get("cleaned", tuned["plain"])
        mild = name != "cleaned" and nearer_to_plain(test[-1], cleaned.weights(0)[-1])
        return scoring.weighted(name, tuning, test, None if mild else found.als)

    if found.rules or found.weighting.reviews:
        tuning, test = (_fold_weights(found, found.rules, part) for part in parts)
        tuned["cleaned"] = weighted("cleaned", tuning, test)
        tuned["shuffled"] = scoring.shuffled(tuning, tuned["cleaned"])
    if target is not None and (found.reported or found.rules):
        on_target = ([fold.matcher.mask(target) for fold in part] for part in parts)
        tuned["target_only"] = scoring.target_only(*on_target)
    if found.recipe is not None:
        recipe = ([weights_of(found.recipe, fold.matcher) for fold in part] for part in parts)
        tuned["recipe"] = weighted("recipe", *recipe)
    if baseline is not None:
        prepared.reporter.tell("doing", "Verdict: weighting by the baseline")
        tuned["current"] = weighted("current", *baseline_weights(baseline, prepared, found.plain))
    return tuned


def _score_ablations(
    found: SearchResult, scoring: ArmComparison, cleaned: TunedArm, test: Sequence[Fold]
) -> tuple[dict[str, Arm], dict[str, Arm]]:
    """Scores the cleaned arm without each kind of rule and, for a report, without each rule."""
    with_factors = [rule for *_, rule in paths(found.rules) if factors_of(rule)]
    if not with_factors:
        return {}, {}

    def weights_without(ids: Collection[str]) -> Callable[[], Weights]:
        return lambda: _fold_weights(found, without_factors(found.rules, ids), test)

    kinds: dict[str, list[str]] = {}
    for rule in with_factors:
        kinds.setdefault(rule.kind, []).append(rule.id)
    scoring.reporter.tell("doing", "Verdict: scoring without each part of the rules")
    few, every = scoring.effort.seeds_alone, scoring.effort.seeds_to_compare
    # More seeds cost nothing where only the plain arm is left, and little for a model fitted in one go.
    only_plain_is_left = len(kinds) == 1 and not found.weighting.reviews
    cheap = only_plain_is_left or isinstance(cleaned.tuned.settings, RefitSettings)
    without_kind = {kind: weights_without(ids) for kind, ids in kinds.items()}
    by_kind = scoring.ablations(cleaned, without_kind, every if cheap else few)
    if not found.reported:
        return by_kind, {}
    # The only rule of a kind is worth what its kind is, so the two figures agree.
    alone = {kinds[kind][0]: arm for kind, arm in by_kind.items() if len(kinds[kind]) == 1}
    others = {rule.id: weights_without([rule.id]) for rule in with_factors if len(kinds[rule.kind]) > 1}
    return by_kind, alone | scoring.ablations(cleaned, others, few)


def _fold_weights(found: SearchResult, rules: Tree, folds: Sequence[Fold]) -> Weights:
    """For each fold, the weights of its training pairs under these rules and the search's reviews."""
    under = replace(found.weighting, rules=rules).weights
    return found.plain.workers.for_kernels().map(under, [fold.matcher for fold in folds])
