"""The counts of a log and of its split, for `inspect` and for a run's summary."""

from dataclasses import asdict
from typing import Any

from ruleagent.workflow.reading import Inputs
from ruleagent.workflow.splitting import Split


def log_facts(inputs: Inputs) -> dict[str, Any]:
    log, pairs = inputs.log, inputs.pairs
    return {
        "rows": len(log.rows),
        "skipped_rows": len(log.rows) - len(pairs.events),
        "skipped_by_cause": log.skipped_by_cause(),
        "first_skipped": log.first_skipped(),
        "users": pairs.interactions.n_users,
        "items": pairs.interactions.n_items,
        "pairs": len(pairs),
        "columns": asdict(pairs.events.roles),
    }


def split_facts(split: Split) -> dict[str, Any]:
    return {
        "kind": split.kind,
        "users": split.sample.pairs.interactions.n_users,
        "training_pairs": len(split.train),
        "validation": split.validation.counts(),
        "test": split.test.counts(),
    }
