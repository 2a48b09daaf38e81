"""Tells noise from weak interest: do some pairs suit their own user any better than they suit a stranger?"""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.random_streams import generator, stream_key
from ruleagent.logs.events import Interactions
from ruleagent.models.als import Als
from ruleagent.models.fit import small_als

# This share of the pairs is held out, to be scored.
_HELD_OUT = 0.2
# Bounds on the pairs of each side that are scored, and the strangers that each is compared with.
_LEAST_PAIRS, _MOST_PAIRS, _STRANGERS = 50, 20_000, 20
# The other pairs must beat chance by this much, or the log has no tastes to tell anything by.
_CHANCE, _LEAST_LEAD = 0.5, 0.05


def noise_share(
    data: Interactions, covered: Mask, train_on_covered: bool, seed: int
) -> tuple[float, float] | None:
    """The share of the covered pairs that is noise, and its standard error. None if the log cannot tell.

    It is 0 where they suit their users as well as other pairs do, and 1 where they suit them only by chance.
    With `train_on_covered`, noise that is consistent vouches for itself. Without, so that it cannot, a user's
    real second interest looks like noise.
    """
    random = generator(seed, "match")
    held = (random.random(len(data)) < _HELD_OUT) | (covered & (not train_on_covered))
    trained = ~held
    sizes = [
        np.bincount(owners[trained], minlength=count)[owners]
        for owners, count in ((data.users, data.n_users), (data.items, data.n_items))
    ]
    # Like is compared with like, as a light user's taste and a bestseller's fans are harder to tell.
    strata = np.log2(sizes[0].clip(1)).astype(int) * 32 + np.log2(sizes[1].clip(1)).astype(int)
    known = held & (sizes[0] > 0) & (sizes[1] > 0)
    others = random.permutation(np.flatnonzero(~covered & known))[:_MOST_PAIRS]
    own = random.permutation(np.flatnonzero(covered & known & np.isin(strata, strata[others])))[:_MOST_PAIRS]
    if min(len(own), len(others)) < _LEAST_PAIRS:
        return None
    model = small_als(data, stream_key(seed, "match"))(trained)
    strangers = data.users[trained]
    of_own, of_others = (_match(model, data, pairs, strangers, random) for pairs in (own, others))
    counts = (
        np.bincount(strata[pairs], minlength=strata.max() + 1)[strata[others]] for pairs in (own, others)
    )
    weights = np.divide(*counts) / len(own)
    usual = float(weights @ of_others)
    if usual < _CHANCE + _LEAST_LEAD:
        return None
    error = np.sqrt(of_own.var() / len(own) + of_others.var() * (weights @ weights))
    return (usual - float(of_own.mean())) / (usual - _CHANCE), float(error) / (usual - _CHANCE)


def _match(
    model: Als, data: Interactions, pairs: Ints, strangers: Ints, random: np.random.Generator
) -> Floats:
    """For each of these pairs, the share of random strangers whom its item suits less than its own user."""
    tastes = model.users / (np.linalg.norm(model.users, axis=1, keepdims=True) + 1e-20)
    items = model.items[data.items[pairs]]
    own = np.einsum("pf,pf->p", tastes[data.users[pairs]], items)
    drawn = random.choice(strangers, (_STRANGERS, len(pairs)))
    signs = [np.sign(own - np.einsum("pf,pf->p", tastes[users], items)) for users in drawn]
    return np.asarray((np.mean(signs, axis=0) + 1) / 2)
