"""Discovery on models that are refitted, and the choice and refusal of models."""

import re
import threading

import numpy as np
import pytest

import ruleagent
from helpers import QUICK, ROOT, TARGET, Neighbours, rated_log, split_of
from ruleagent import InputError
from ruleagent.core.progress import Reporter
from ruleagent.core.resources import Workers
from ruleagent.models import backbone, tuning_space
from ruleagent.models.base import Embeddings, RefitSettings, TuningSpace
from ruleagent.models.tuning import FULL, LIGHT

LOG = rated_log(users=100).drop(columns="timestamp")


def test_the_manuals_own_model_has_rules_judged_on_it(tmp_path, monkeypatch):
    manual = (ROOT / "docs" / "models.md").read_text()
    example, _ = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    LOG.to_csv("ratings.csv", index=False)
    names = {}
    exec(example, names)
    run = names["run"]
    assert run.verdict == "helped"
    assert run.summary["arms"]["cleaned"]["model"] == "own:ItemNeighbours"
    weights = run.scores["ra_weight"].to_numpy()
    assert 5 * weights[LOG.rating < 4].mean() < weights[LOG.rating >= 4].mean()


def test_a_refitted_model_gives_the_same_run_on_one_and_two_threads():
    options = {"model": "ease", "target": TARGET, "effort": "light", **QUICK}
    one, two = (ruleagent.discover(LOG, threads=threads, **options) for threads in (1, 2))
    assert one.verdict == "helped"
    assert one.rules.to_yaml() == two.rules.to_yaml()
    assert one.recommend("0001").equals(two.recommend("0001"))
    assert "LossEraser for" not in str([step["outcome"] for step in one.actions])


@pytest.mark.parametrize(("effort", "chosen"), [(FULL, "ease"), (LIGHT, "lucky")])
def test_at_full_effort_luck_on_validation_does_not_choose_the_model(ratings, effort, chosen):
    validation, *inner = (fold.holdout for fold in split_of(ratings, split="random").search_folds())
    held = validation.relevant
    answers = held.matrix(np.float32(held.users % 2)).toarray()

    class Lucky(RefitSettings):
        """It knows half of the validation pairs, and nothing else."""

        def fit(self, data, weights, key):
            scores = np.random.default_rng(0).random((data.n_users, data.n_items), np.float32)
            known = answers if data is validation.train else 0
            return Embeddings(scores + known, np.eye(data.n_items, dtype=np.float32))

    spaces = [TuningSpace(Lucky(model="lucky")), tuning_space("ease")]
    found = backbone.choose_backbone(spaces, [validation], lambda: inner, 0, effort, Workers(1), Reporter())
    assert found.plain.settings.model == chosen


def test_ease_refuses_what_will_not_fit_in_memory(monkeypatch):
    monkeypatch.setattr("ruleagent.models.ease.memory_limit_bytes", lambda: 1000)
    with pytest.raises(InputError, match=r"100 items .* Use --model als"):
        ruleagent.train(LOG, model="ease")


def test_a_missing_extra_is_named_and_the_default_needs_none(monkeypatch):
    monkeypatch.setattr("ruleagent.core.errors.find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install torch"):
        ruleagent.train(LOG, device="cpu")
    assert ruleagent.train(LOG).summary["arms"]["plain"]["model"] == "als"


class OneRow(Neighbours):
    def score(self, users):
        return super().score(users)[0]


class NotNumbers(Neighbours):
    def score(self, users):
        return np.full_like(super().score(users), np.nan)


class Locked(Neighbours):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Neighbours}, r"such as Neighbours\(\)"),
        ({"model": 3}, "is not a model"),
        ({"model": OneRow()}, r"OneRow.score returned shape \(100,\)"),
        ({"model": NotNumbers()}, "returned NaN"),
        ({"model": Locked()}, "cannot be copied"),
        ({"model": "lightgnc"}, "Did you mean 'lightgcn'"),
        ({"model": "ease", "preset": "paper"}, "--preset paper is for mf"),
        ({"model": "als", "device": "cpu"}, "--device is for mf"),
        ({"device": "cuda"}, "no CUDA device"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(monkeypatch, options, message):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(InputError, match=message):
        ruleagent.train(LOG, **options)
