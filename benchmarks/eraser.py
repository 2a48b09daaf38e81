"""A LossEraser trial against retraining, on steam with added noise that both are told of.

Gains are in test NDCG@20. The trial's is over its control, which trains on as long with the noise in.
Retraining keeps the plain model's settings and the search's cap on epochs. It is also shown tuned anew.
"""

import time
from statistics import mean
from typing import Any

import numpy as np
from common import parser, record, steam_with_noise

from ruleagent.dataset import Dataset
from ruleagent.models import recipe_for
from ruleagent.models.base import changed
from ruleagent.runtime import Workers
from ruleagent.settings import Settings
from ruleagent.training.effort import FULL
from ruleagent.training.eraser import erase
from ruleagent.training.trainer import fit
from ruleagent.training.tuning import tune


def compare(clean: Any, noisy: Any, test: Any, settings: Settings) -> dict[str, Any]:
    noisy = noisy.assign(real=np.arange(len(noisy)) < len(clean))
    parts, seed = Dataset(noisy, settings, test=test).parts, settings.seed
    workers = Workers(settings.thread_count)

    def tuned(weights: Any) -> Any:
        return tune(parts.validation, [weights], recipe_for("mf"), seed, workers).settings

    def ndcg(model: Any) -> float:
        return float(parts.test.rank(model.embeddings).ndcg(20).mean())

    in_training, real = (
        pairs.events.columns["real"].values[pairs.last_event]
        for pairs in (parts.train, parts.train_and_valid)
    )
    data, ones = parts.test.train, np.ones(len(real))
    chosen = tuned(np.ones(len(in_training)))
    chosen = changed(chosen, epochs=min(chosen.epochs, FULL.confirming_epochs))
    plain, retuned = fit(data, ones, chosen, seed), fit(data, real, tuned(in_training), seed)
    control = erase(plain, data, ones, ones, settings.eraser_alpha, seed + 1)
    started = time.perf_counter()
    erased = erase(plain, data, real, real, settings.eraser_alpha, seed + 1)
    between = time.perf_counter()
    retrained = fit(data, real, chosen, seed)
    seconds = {"trial_seconds": between - started, "retraining_seconds": time.perf_counter() - between}
    models = {
        "plain": plain,
        "control": control,
        "erased": erased,
        "retrained": retrained,
        "retuned": retuned,
    }
    return {"seed": seed, **seconds, **{name: ndcg(model) for name, model in models.items()}}


def main() -> None:
    arguments = parser(__doc__).parse_args()
    rows: list[dict[str, Any]] = []
    for seed in arguments.seeds:
        settings = Settings(split="random", seed=seed, threads=arguments.threads)
        record(arguments, "eraser", rows, compare(*steam_with_noise(arguments.data, seed), settings))
    means = {key: mean(row[key] for row in rows) for key in rows[0]}
    print("\n" + ", ".join(f"{key} {value:.4f}" for key, value in means.items() if key != "seed"))
    print(f"A trial takes {means['trial_seconds'] / means['retraining_seconds']:.0%} of retraining's time.")
    for base, best in (("control", "retrained"), ("plain", "retrained"), ("control", "retuned")):
        share = (means["erased"] - means[base]) / (means[best] - means["plain"])
        print(f"Its gain over {base} is {share:.0%} of that of the {best} model over plain.")


if __name__ == "__main__":
    main()
