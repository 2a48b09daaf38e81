import numpy as np
import pytest
import torch

import ruleagent
from helpers import TARGET, blocks, rated_log
from ruleagent import InputError
from ruleagent.models import GRADIENT_MODELS, tuning_space
from ruleagent.models.base import Embeddings, changed
from ruleagent.models.bpr import bpr_loss, margins
from ruleagent.models.denoisers import (
    DENOISERS,
    DenoisedSettings,
    bod,
    deca,
    denoised_space,
    denoiser_named,
    describe_effect,
)
from ruleagent.models.ranking import rank_held_out
from ruleagent.models.sampling import draw_epoch
from ruleagent.models.trainer import fit

DATA = blocks().train
PAIRS, (_, NEGATIVES) = np.arange(len(DATA)), draw_epoch(DATA, 0)
RANDOM = np.random.default_rng(0)
MODEL = Embeddings(*(RANDOM.normal(0, 0.5, (rows, 8)).astype(np.float32) for rows in (60, 40)))
SCORES = (MODEL.users[DATA.users] * MODEL.items[DATA.items]).sum(axis=1)


def at_epoch(name, strength, epoch):
    denoiser = denoiser_named(name)(DATA, strength, 0)
    for number in range(epoch):
        denoiser.begin_epoch(MODEL, number)
    return denoiser


def triple_rows():
    return torch.tensor(np.stack([MODEL.users[DATA.users], MODEL.items[DATA.items], MODEL.items[NEGATIVES]]))


def own_gradient(denoiser):
    return denoiser.own_gradient(MODEL, denoiser.choose_triples(MODEL, PAIRS, NEGATIVES, 0))


def triples(step):
    return set(zip(step.users.tolist(), step.positives.tolist(), step.negatives.tolist(), strict=True))


@pytest.mark.parametrize("model", GRADIENT_MODELS)
@pytest.mark.parametrize("name", DENOISERS)
def test_each_denoiser_learns_on_each_model(name, model):
    settings = changed(denoised_space(tuning_space(model), name).start, epochs=10 if model == "mf" else 8)
    assert (
        rank_held_out(blocks(), fit(DATA, np.ones(len(DATA)), settings, 1).embeddings).recall(10).mean() > 0.8
    )


@pytest.mark.parametrize("name", DENOISERS)
def test_a_denoiser_is_seeded_and_changes_the_training(name):
    settings = changed(denoised_space(tuning_space("gmf"), name).start, epochs=7)
    one, two, plain = (
        fit(DATA, np.ones(len(DATA)), own, 1).embeddings.users
        for own in (settings, settings, changed(tuning_space("gmf").start, epochs=7))
    )
    assert np.array_equal(one, two)
    assert not np.allclose(one, plain)


@pytest.mark.parametrize("model", GRADIENT_MODELS)
def test_tce_that_drops_nothing_is_plain_training(model):
    plain = changed(tuning_space(model).start, epochs=3)
    idle = DenoisedSettings(**plain.model_dump(), denoiser="tce", strength=0)
    first, second = (fit(DATA, np.ones(len(DATA)), own, 1).embeddings.items for own in (plain, idle))
    assert np.allclose(first, second, atol=1e-4)


def test_tce_ramps_up_to_dropping_the_highest_losses_and_averages_the_rest():
    sizes = [
        len(at_epoch("tce", 0.2, epoch).choose_triples(MODEL, PAIRS, NEGATIVES, 0).users)
        for epoch in (1, 6, 11, 50)
    ]
    assert sizes == [480, 432, 384, 384]
    tce = at_epoch("tce", 0.2, 11)
    lowest, step = (
        np.argsort(-SCORES)[:384],
        tce.choose_triples(MODEL, PAIRS, NEGATIVES, 0),
    )
    assert triples(step) == triples(tce.triples_of(lowest, NEGATIVES[lowest]))
    assert step.weights.sum() == pytest.approx(480)


def test_dcf_with_no_history_keeps_what_tce_keeps_and_relabels_the_very_worst():
    tce, dcf = (at_epoch(name, 0.4, 11) for name in ("tce", "dcf"))
    kept, corrected = (
        triples(denoiser.choose_triples(MODEL, PAIRS, NEGATIVES, 0)) for denoiser in (tce, dcf)
    )
    worst = np.argsort(SCORES)[:10]
    assert corrected == kept | {
        (user, low, high) for user, high, low in triples(tce.triples_of(worst, NEGATIVES[worst]))
    }


def test_dcf_remembers_losses_by_pair_whatever_the_order_of_a_batch():
    later, steps = Embeddings(MODEL.users[::-1].copy(), MODEL.items), []
    for order in (PAIRS, RANDOM.permutation(PAIRS), None):
        dcf = at_epoch("dcf", 0.4, 11)
        if order is not None:
            dcf.choose_triples(MODEL, order, NEGATIVES[order], 0)
        dcf.begin_epoch(later, 0)
        steps.append(triples(dcf.choose_triples(later, PAIRS, NEGATIVES, 0)))
    assert steps[0] == steps[1] != steps[2]


def test_pld_prefers_a_users_low_losses_and_at_a_high_temperature_none():
    def mean_score(temperature):
        pld = at_epoch("pld", temperature, denoiser_named("pld").warm_up + 1)
        steps = [pld.choose_triples(MODEL, PAIRS, NEGATIVES, key) for key in range(20)]
        return np.mean(
            [(MODEL.users[step.users] * MODEL.items[step.positives]).sum(axis=1) for step in steps]
        )

    uniform = SCORES.mean()
    assert mean_score(1e9) == pytest.approx(uniform, abs=0.03)
    assert mean_score(0.03) > uniform + 0.5


@pytest.mark.parametrize("epochs", [1, 5, 6])
def test_the_note_says_when_pld_stopped_before_it_acted(epochs):
    plain = changed(tuning_space("gmf").start, epochs=epochs)
    pld = DenoisedSettings(**plain.model_dump(), denoiser="pld", strength=0.3)
    first, second = (fit(DATA, np.ones(len(DATA)), own, 1).embeddings.items for own in (plain, pld))
    assert ("never acted" in describe_effect("pld", epochs)) == np.allclose(first, second, atol=1e-4)


def test_deca_counts_agreement_as_free_and_its_phases_leave_each_others_model_alone():
    chances = torch.tensor([0.1, 0.5, 0.99])
    assert deca.divergence(chances, chances).abs().max() == 0 < deca.divergence(chances, 1 - chances)[0]
    denoiser = at_epoch("deca", 10, 1)
    for idle in ("if liked", "if disliked"):
        before = {name: helper.table.copy() for name, helper in denoiser.helpers.items()}
        own_gradient(denoiser)
        assert [name for name, table in before.items() if (denoiser.helpers[name].table == table).all()] == [
            idle
        ]


def test_decas_gradient_is_that_of_autograd(monkeypatch):
    denoiser = at_epoch("deca", 3, 1)
    helpers = [denoiser.helpers[name] for name in ("second", "if disliked")]
    for helper in helpers:
        helper.table *= 30
        monkeypatch.setattr(helper, "step", lambda: None)
    tables = [torch.tensor(helper.table, requires_grad=True) for helper in helpers]
    own = triple_rows().requires_grad_()
    places = np.stack([DATA.users, DATA.items + DATA.n_users, NEGATIVES + DATA.n_users])
    scores = [(rows[0] * rows[1:]).sum(dim=2) for rows in (own, *(table[places,] for table in tables))]
    deca.loss(torch.stack(scores), 3, doubting_pairs=True).backward()
    assert np.allclose(own_gradient(denoiser), own.grad, atol=1e-7)
    for helper, table in zip(helpers, tables, strict=True):
        assert np.allclose(helper.gradient, table.grad, atol=1e-7)


def test_bods_gradient_is_that_of_autograd():
    denoiser, rows = at_epoch("bod", 0.25, 1), triple_rows().requires_grad_()
    hidden = torch.cat([rows[0].expand_as(rows[1:]), rows[1:]], dim=2)
    for number, layer in enumerate(denoiser.layers):
        hidden = hidden @ layer[1:] + layer[0]
        hidden = hidden.relu() if number == 0 else hidden
    weights = torch.sigmoid(hidden.squeeze(2)).detach()
    users, items, negatives = (
        torch.pdist(torch.nn.functional.normalize(side)).square().mul(-2).exp().mean().log() for side in rows
    )
    uniformity = (2 * users + items + negatives) / 4
    (bod.ranking_loss(rows, weights) + bod.alignment_loss(rows, weights) + 0.25 * uniformity).backward()
    assert np.allclose(own_gradient(denoiser), rows.grad, atol=1e-7)


def test_bods_weights_are_per_pair_and_at_one_give_bpr():
    denoiser = at_epoch("bod", 0.5, 1)
    rows, ones = triple_rows(), torch.ones(2, len(PAIRS))
    losses = bpr_loss(margins(MODEL.users, MODEL.items, DATA.users, DATA.items, NEGATIVES))
    assert bod.ranking_loss(rows, ones).item() == pytest.approx(losses.mean())
    weights = torch.linspace(0, 1, len(PAIRS)).expand(2, -1)
    assert bod.alignment_loss(rows, weights).item() != pytest.approx(
        bod.alignment_loss(rows, weights.flip(1)).item()
    )
    before = denoiser.weights(rows)
    denoiser.begin_epoch(MODEL, 1)
    assert not torch.equal(before, denoiser.weights(rows))


def test_train_tunes_the_denoiser_and_compares_it_with_plain():
    log = rated_log(users=40).drop(columns="timestamp")
    run = ruleagent.train(log, denoiser="tce", target=TARGET, effort="light")
    assert list(run.summary["test"]) == ["plain", "cleaned", "popular", "served"]
    assert run.summary["arms"]["cleaned"]["strength"] in denoiser_named("tce").strengths
    assert run.summary["test"]["cleaned"] != run.summary["test"]["plain"]
    assert (run.verdict != "no_rules", set(run.scores["ra_weight"])) == (True, {1})
    for options, message in [
        ({"denoiser": "dcff"}, "Did you mean 'dcf'"),
        ({"denoiser": "pld", "model": "ease"}, "--denoiser is for"),
    ]:
        with pytest.raises(InputError, match=message):
            ruleagent.train(log, **options)
