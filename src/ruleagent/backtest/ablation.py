"""What a part of the rules adds: the cleaned arm against the same rules without that part."""

import numpy as np

from ruleagent.backtest.arms import Arm
from ruleagent.backtest.decision import Margin
from ruleagent.backtest.standing import Worth
from ruleagent.evaluation.paired import clustered_z


def worth_over(cleaned: Arm, without: Arm) -> Worth:
    """On the seeds that both have."""
    paired = list(zip(cleaned.rankings, without.rankings, strict=False))
    log_rank = np.mean([other.log_rank() - own.log_rank() for own, other in paired], axis=0)
    ndcg = np.mean([own.ndcg(20) - other.ndcg(20) for own, other in paired], axis=0)
    z, ndcg_z = (clustered_z(differences, *cleaned.clusters) for differences in (log_rank, ndcg))
    return Worth(float(log_rank.mean()), z, float(ndcg.mean()), ndcg_z, gain_over(cleaned, without))


def gain_over(cleaned: Arm, without: Arm) -> Margin:
    """On the seeds that both have."""
    return Margin.between(cleaned.ndcg[: len(without.rankings)], without.ndcg, *cleaned.clusters)
