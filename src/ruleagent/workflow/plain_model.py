"""The model on the log as it is: what rules must beat, and where their loss signals come from."""

from dataclasses import dataclass
from functools import partial

from ruleagent.core.random_streams import stream
from ruleagent.core.settings import Device
from ruleagent.core.threads import Workers
from ruleagent.data.events import Pairs
from ruleagent.models.base import changed
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Reference
from ruleagent.signals.table import SignalTable
from ruleagent.training.backbone import Backbone, choose
from ruleagent.training.trainer import loss_history, reference_settings
from ruleagent.workflow.prepare import Prepared
from ruleagent.workflow.refusals import require_usable_rules
from ruleagent.workflow.splitting import inner_folds


@dataclass(frozen=True, eq=False)
class PlainModel:
    backbone: Backbone
    reference: Reference
    device: Device | None
    # No more of them than this model leaves memory for.
    workers: Workers


def tune_plain_model(prepared: Prepared) -> PlainModel:
    given, settings, split = prepared.request.rules, prepared.request.settings, prepared.split
    require_usable_rules(given.rules, prepared.inputs.matcher)
    folds, workers = partial(inner_folds, split), prepared.workers
    chosen = choose(
        prepared.spaces, split.validation, folds, settings.seed, prepared.effort, workers, prepared.reporter
    )
    tuned = Reference(**reference_settings(chosen.with_losses).model_dump(), seed=settings.seed)
    return PlainModel(
        chosen, given.reference or tuned, settings.device, workers.at_most(chosen.plain.space.most_threads)
    )


def matcher_on(pairs: Pairs, plain: PlainModel, with_losses: bool) -> PairMatcher:
    """Losses come from a reference training on these very pairs."""
    history = None
    if with_losses:
        reference = changed(plain.reference, device=plain.device)
        history = loss_history(pairs.interactions, reference, stream(reference.seed, "reference"))
    return PairMatcher(SignalTable(pairs, history, plain.workers.threads))
