"""How much training a run spends on each of its measurements."""

from dataclasses import dataclass

from ruleagent.core.settings import EffortLevel

# Beyond this many training pairs, a training is dear, and each measurement rests on many held-out pairs.
MOST_PAIRS_FOR_FULL = 100_000


@dataclass(frozen=True)
class Effort:
    level: EffortLevel
    # Tuning compares settings after this share of their epochs.
    tuning_share: float
    # A trial is scored on at most this many users.
    trial_users: int | None
    # And a fold on at most this many.
    fold_users: int | None
    # A confirming run has at most this many epochs, and is scored after each of these shares of them.
    confirming_epochs: int
    confirming_stops: tuple[float, ...]
    seeds_to_compare: int
    # A lone arm has no interval to narrow.
    seeds_alone: int
    # Cut from the training pairs, besides validation.
    most_folds: int
    # A model that cannot start warm is judged on so many folds. With fewer, they get further seeds.
    runs_from_scratch: int = 4


FULL = Effort("full", 1, None, None, 200, (1 / 9, 1 / 3, 1), 4, 2, 4)
LIGHT = Effort("light", 1 / 6, 4000, 10_000, 45, (1 / 3, 1), 2, 1, 2)


def is_large(training_pairs: int) -> bool:
    return training_pairs > MOST_PAIRS_FOR_FULL


def effort_for(level: EffortLevel | None, training_pairs: int) -> Effort:
    if level is None:
        return LIGHT if is_large(training_pairs) else FULL
    return FULL if level == "full" else LIGHT
