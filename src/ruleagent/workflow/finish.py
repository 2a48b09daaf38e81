"""The last step of a run: weight every row, take the verdict on test, and refit on all rows."""

from functools import partial

from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.errors import InputError
from ruleagent.core.random_streams import stream
from ruleagent.models.base import Scorer
from ruleagent.models.denoisers import describe_effect
from ruleagent.report.evidence import Judged, gather
from ruleagent.rules.conditions import read_losses
from ruleagent.rules.judgement import confidence, judge, model_support, with_findings
from ruleagent.rules.reviews import NO_REVIEWS
from ruleagent.rules.schema import conditions_in
from ruleagent.runs.recommender import Recommender
from ruleagent.runs.rows import Rows
from ruleagent.runs.run import Run
from ruleagent.signals.losses import mean_loss
from ruleagent.training.trainer import fit_scorer
from ruleagent.verdict.arms import Arm, ArmComparison
from ruleagent.workflow.notes import notes_on_bare_columns, notes_on_shares
from ruleagent.workflow.prepare import Prepared, matcher_on
from ruleagent.workflow.search import SearchResult, rule_file
from ruleagent.workflow.summary import describe_rules, summarise


def finish(prepared: Prepared, found: SearchResult) -> Run:
    split, settings, log, reporter = prepared.split, prepared.settings, prepared.inputs.log, prepared.reporter
    rules, plain, train, discovery = found.rules, found.plain, found.matcher, found.discovery
    reporter.note(*notes_on_bare_columns(conditions_in(rules), prepared.inputs.matcher))
    reporter.tell("doing", "Recording loss history on all rows")
    # With a test file the two can be the same pairs, which are then trained on only once.
    with_losses = {split.train_and_valid: read_losses(conditions_in(rules)), split.everything: True}
    matchers = plain.workers.map(lambda pairs: matcher_on(pairs, plain, with_losses[pairs]), with_losses)
    seen, everything = matchers[0], matchers[-1]
    support = model_support(mean_loss(everything.signals.loss_history))
    rule_set = rule_file(prepared, plain, with_findings(rules, seen))
    reviews = discovery.reviews if discovery else NO_REVIEWS
    searched, tested, final = (
        reviews.over(judge(rules, part), part.signals.pairs) for part in (train, seen, everything)
    )
    reporter.note(*notes_on_shares(searched, final, settings.max_drop if discovery else 1))
    if not (searched.weights.any() and final.weights.any()):
        raise InputError("The rules give every pair weight 0, which leaves nothing to train on. Loosen them.")

    weights = (searched.weights, tested.weights) if rules or reviews else None
    target = split.target if discovery or rules else None
    on_target = (train.mask(target), seen.mask(target)) if target else None
    arms, model = _compare(prepared, found, weights, on_target, final.weights)

    scores = reviews.confidence(confidence(final.noise, support), split.everything)
    evidence = None
    if found.worth is not None:
        judged = Judged(log, everything, final, scores, reviews)
        evidence = gather(judged, arms, split.test, settings.examples)
        evidence["request"] = prepared.request.to_json(log.raw.name)
    # It is the largest array of a run, and the rows need its room.
    everything.signals.release_loss_history()
    rows = Rows.judged(log, everything, final, scores, reviews)
    pair_of_row = split.everything.of_event[: len(prepared.inputs.pairs.events)]
    described = describe_rules(searched, final, pair_of_row, found.worth or {})
    summary = summarise(prepared, found, arms, described)
    recommender = Recommender.of(model, split.everything, final.weights, log)
    actions = [step.to_json() for step in discovery.steps] if discovery else []
    exchanges = list(discovery.usage.exchanges) if discovery else []
    return Run(rule_set, summary, actions, exchanges, rows, recommender, evidence)


def _compare(
    prepared: Prepared,
    found: SearchResult,
    weights: tuple[Floats, Floats] | None,
    on_target: tuple[Mask, Mask] | None,
    final_weights: Floats,
) -> tuple[dict[str, Arm], Scorer]:
    """The arms and the last refit. Each two arrays are of train, and of train plus validation."""
    split, settings, reporter = prepared.split, prepared.settings, prepared.reporter
    plain, workers = found.plain.backbone.plain, found.plain.workers
    comparison = ArmComparison(
        split.validation, split.test, plain, settings.seed, prepared.effort, workers, reporter
    )
    tuned = {"plain": comparison.plain()}
    if settings.denoiser is not None:
        tuned["cleaned"] = comparison.denoised(settings.denoiser)
        reporter.note(describe_effect(settings.denoiser, tuned["cleaned"].tuned.settings.epochs))
    if weights is not None:
        tuned |= {"cleaned": comparison.cleaned(*weights), "shuffled": comparison.shuffled(*weights)}
    if on_target is not None:
        tuned["target_only"] = comparison.target_only(*on_target)
    chosen, key = tuned.get("cleaned", tuned["plain"]).tuned.settings, stream(settings.seed, "refit")
    refit = partial(fit_scorer, split.everything.interactions, final_weights, chosen, key)
    with_coverage = () if found.worth is None else ("plain", "cleaned")
    arms, model = comparison.score(tuned, refit, with_coverage)
    return dict.fromkeys(("plain", "cleaned"), arms["plain"]) | arms, model
