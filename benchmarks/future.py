"""The rules, and what `recommend` serves, on a future that the run never saw.

`discover` gets a log up to the date by which 70% of its pairs have begun. At that date and three later ones,
`apply` weights all rows so far, the implicit library's ALS trains on them, and it is scored on the next 7.5%
of the pairs. Each result is stored as it comes, and stored ones are not run again.

It also makes the run that the README shows, so that this one command gives all the README's figures.
"""

import json
import math
import textwrap
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise, product
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
from common import TARGETS, cost_of, log_path, parser, record, rules_of
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import ruleagent

Row = dict[str, Any]
Weights = dict["Window", csr_matrix]
Point = tuple[int, int]
# Two windows to tune the outside model on, and then the four of the future.
SHARES_OF_PAIRS = (0.55, 0.625, 0.7, 0.775, 0.85, 0.925, 1)
FACTORS, ITERATIONS, MOST_USERS, LISTED = 48, 6, 2500, 20
FIRST_POINTS = ((0, 0), (-2, 1), (2, 1), (0, -2), (4, 4))
# A search keeps what it has, unless a change multiplies NDCG@20 by this.
LEAST_GAIN = 1.003
HALF_LIVES_IN_WINDOWS = (1 / 64, 1 / 16, 1 / 4, 1, 4, 16)
# The values that the search by hand tries for each part of the recipe. It starts from the first.
RECIPE_CHOICES = {
    "half_life_in_windows": (math.inf, *HALF_LIVES_IN_WINDOWS),
    "floor": (0.02, 0.2, 0.0001),
    "off_target": (1, 0.5, 0.25, 0.1, 0.03),
    "item_power": (0, -0.2, -0.4, -0.6, 0.2),
    "user_power": (0, -0.25, -0.5, 0.25),
    "count_power": (0, 0.5, 1),
}
PASSES = 2
ARMS = ("weighted", "by_hand", "list", "served")
ROLES = {"user_col": "user", "item_col": "item", "time_col": "time"}


@dataclass(frozen=True)
class Source:
    # The user, the item and the time.
    columns: tuple[str, str, str] = ("user_id", "item_id", "timestamp")
    target: str | None = None
    # The target as a test of one row, for pandas.
    hit: str | None = None


LOGS = {
    "deskdrop": Source(
        ("personId", "contentId", "timestamp"), "any(eventType != 'VIEW')", "eventType != 'VIEW'"
    ),
    "movietweetings": Source(target="rating >= 8", hit="rating >= 8"),
    "online-retail": Source(("CustomerID", "StockCode", "InvoiceDate"), "sum(Quantity) > 0", "Quantity > 0"),
    "amazon-digital-music": Source(target="rating >= 5", hit="rating >= 5"),
    "amazon-beauty": Source(),
    "kuairand": Source(("user_id", "video_id", "time_ms"), "long_view = 1", "long_view == 1"),
    "ifdb-games": Source(),
    "foursquare": Source(),
}
CASES = [*((log, False) for log in LOGS), ("online-retail", True), ("foursquare", True)]


def read(flags: Namespace, name: str) -> pd.DataFrame:
    """With times in seconds."""
    user, item, time = LOGS[name].columns
    log = pd.read_csv(log_path(flags.data, name), dtype={user: str, item: str}).dropna(subset=user)
    log = log.rename(columns={user: "user", item: "item", time: "time"})
    if log.time.dtype.kind not in "if":
        log["time"] = pd.to_datetime(log.time).astype("datetime64[s]").astype("int64")
    elif log.time.min() > 1e11:
        log["time"] //= 1000
    return log.sort_values("time", kind="stable", ignore_index=True)


class Window:
    """Hits are the later rows that meet the target, of users and items that were known at the cutoff."""

    def __init__(self, log: pd.DataFrame, hit: str | None, cutoff: int, end: int, repeats: bool) -> None:
        self.cutoff, self.seconds, self.repeats, self.hit = cutoff, end - cutoff, repeats, hit
        self.rows = log[log.time <= cutoff]
        self.user_ids, self.item_ids = pd.Index(self.rows.user.unique()), pd.Index(self.rows.item.unique())
        later = log[log.time.between(cutoff, end, inclusive="right")]
        self.seen, wanted = (
            self.matrix(rows, 1.0) > 0 for rows in (self.rows, later.query(hit) if hit else later)
        )
        self.wanted = csr_matrix(wanted if repeats else wanted > self.seen)
        users = np.flatnonzero(self.wanted.getnnz(axis=1))
        self.users = np.sort(np.random.default_rng(0).permutation(users)[:MOST_USERS])

    def matrix(self, rows: pd.DataFrame, values: Any) -> csr_matrix:
        """The values of a pair's rows add up."""
        users, items = self.user_ids.get_indexer(rows.user), self.item_ids.get_indexer(rows["item"])
        known, shape = (users >= 0) & (items >= 0), (len(self.user_ids), len(self.item_ids))
        return csr_matrix((np.broadcast_to(values, len(rows))[known], (users[known], items[known])), shape)

    def ndcg(self, scores: np.ndarray) -> np.ndarray:
        """For each scored user, from their scores of all items."""
        if not self.repeats:
            scores[self.seen[self.users].nonzero()] = -np.inf
        best = np.argpartition(-scores, LISTED, axis=1)[:, :LISTED]
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1), axis=1), 1)
        discounts, wanted = 1 / np.log2(np.arange(LISTED) + 2), self.wanted[self.users]
        ideal = np.cumsum(discounts)[np.minimum(wanted.getnnz(axis=1), LISTED) - 1]
        return wanted[np.arange(len(best))[:, None], best].toarray() @ discounts / ideal

    def weights(self, rules: ruleagent.RuleSet | None) -> csr_matrix:
        """With mean 1. A pair of weight 0 has no entry."""
        weighted = ruleagent.apply(rules, self.rows, threads=1) if rules else self.rows.assign(ra_weight=1.0)
        pairs = weighted[weighted.ra_weight > 0].drop_duplicates(["user", "item"])
        return self.matrix(pairs, (pairs.ra_weight / pairs.ra_weight.mean()).to_numpy())

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """Each pair's number of rows, the time of its last, and whether any meets the target."""
        rows = self.rows.assign(hit=self.rows.eval(self.hit) if self.hit else True)
        by_pair = rows.groupby(["user", "item"], as_index=False)
        pairs = by_pair.agg(events=("time", "size"), last=("time", "max"), hit=("hit", "any"))
        counts = {f"{side}_pairs": pairs.groupby(side).events.transform("size") for side in ("user", "item")}
        return pairs.assign(**counts)

    def recipe_weights(self, recipe: Row) -> csr_matrix:
        """The weights of the usual recipe, with mean 1. RuleAgent has no part in them."""
        pairs = self.pairs
        half_lives = (self.cutoff - pairs["last"]) / self.seconds / recipe["half_life_in_windows"]
        weights = np.maximum(0.5**half_lives, recipe["floor"]) * np.where(pairs.hit, 1, recipe["off_target"])
        for name, counts in (("item", pairs.item_pairs), ("user", pairs.user_pairs), ("count", pairs.events)):
            weights *= counts ** float(recipe[f"{name}_power"])
        return self.matrix(pairs, (weights / weights.mean()).to_numpy())

    def als(self, weights: csr_matrix, alpha: float, penalty: float) -> np.ndarray:
        confidence = weights.astype(np.float32)
        confidence.data = 1 + np.float32(alpha) * confidence.data
        model = AlternatingLeastSquares(
            FACTORS, penalty, iterations=ITERATIONS, random_state=0, num_threads=1
        )
        model.fit(confidence, show_progress=False)
        return self.ndcg(model.user_factors[self.users] @ model.item_factors.T)

    def listed(self, half_life: float, own_half_life: float | None) -> np.ndarray:
        """Trending items; with `own_half_life`, behind the user's own."""
        rows = self.rows.query(self.hit) if self.hit else self.rows
        ages = (self.cutoff - rows.time.to_numpy()) / self.seconds
        trending = np.asarray(self.matrix(rows, 0.5 ** (ages / half_life)).sum(axis=0))
        scores = np.repeat(trending / trending.max(), len(self.users), axis=0)
        if own_half_life:
            own = self.matrix(rows, 0.5 ** (ages / own_half_life))[self.users].tocoo()
            scores[own.row, own.col] = 1e4 + np.log(own.data + 1e-300) + 1e-3 * scores[own.row, own.col]
        return self.ndcg(scores)

    def served(self, run: ruleagent.Run) -> np.ndarray:
        lists = run.recommend_all(LISTED, threads=1)
        places = lists.groupby("user").cumcount().to_numpy()
        return self.ndcg(self.matrix(lists, LISTED - places.astype(float))[self.users].toarray())


def mean_ndcg(weights: Weights, point: Point) -> float:
    """The NDCG@20 of the outside model in these windows, at a point of its grid of alpha and penalty."""
    settings = 3 * 2.0 ** point[0], 30 * 1.7 ** point[1]
    return float(np.concatenate([window.als(own, *settings) for window, own in weights.items()]).mean())


def tuned_point(weights: Weights, starts: tuple[Point, ...] = FIRST_POINTS) -> Point:
    """Alpha and the penalty for these weights, by a walk from the best of a few points of the grid."""
    score = cache(lambda point: mean_ndcg(weights, point))
    best, last = max(starts, key=score), None
    while best != last:
        last = best
        steps = [(best[0] + a, best[1] + b) for a, b in ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1))]
        best = max([best, *steps], key=lambda point: score(point) * (LEAST_GAIN if point == last else 1))
    return best


def outside_ndcg(
    past: list[Window], future: list[Window], rules: ruleagent.RuleSet | None
) -> tuple[float, Point]:
    """The future's NDCG@20 under these rules, and the settings for it, which are chosen on the past."""
    point = tuned_point({window: window.weights(rules) for window in past})
    return mean_ndcg({window: window.weights(rules) for window in future}, point), point


def recipe_by_hand(past: list[Window], future: list[Window], plain: Point) -> Row:
    """The recipe as a patient engineer would tune it on the past: one part at a time, and then the model."""

    def weights(windows: list[Window], values: tuple[float, ...]) -> Weights:
        recipe = dict(zip(RECIPE_CHOICES, values, strict=True))
        return {window: window.recipe_weights(recipe) for window in windows}

    score = cache(lambda values, point: mean_ndcg(weights(past, values), point))

    def search(point: Point) -> tuple[tuple[float, ...], Point]:
        best = tuple(choices[0] for choices in RECIPE_CHOICES.values())
        for _ in range(PASSES):
            for place, choices in enumerate(RECIPE_CHOICES.values()):
                tried = [(*best[:place], value, *best[place + 1 :]) for value in choices]
                scores = [score(values, point) * (LEAST_GAIN if values == best else 1) for values in tried]
                best = tried[int(np.argmax(scores))]
            point = tuned_point(weights(past, best), (point, *FIRST_POINTS))
        return best, point

    # The settings that suit no weights may hide what weights can do, so it also starts from the usual ones.
    best, point = max(map(search, dict.fromkeys((plain, FIRST_POINTS[0]))), key=lambda found: score(*found))
    recipe = {name: value for name, value in zip(RECIPE_CHOICES, best, strict=True) if value != math.inf}
    return {"by_hand": mean_ndcg(weights(future, best), point), "recipe": recipe}


def backtest_of(flags: Namespace, log: str, repeats: bool) -> tuple[list[Window], list[Window], Row]:
    """The windows to tune the outside model on, those of the future, and the task for `discover`."""
    frame, source = read(flags, log), LOGS[log]
    dates = frame.groupby(["user", "item"]).time.min().quantile(SHARES_OF_PAIRS).astype(int)
    windows = [Window(frame, source.hit, *period, repeats) for period in pairwise(dates)]
    past, future = windows[:2], windows[2:]
    horizon = f"{max(round(np.median([window.seconds for window in future]) / 86_400), 1)}d"
    return past, future, {"target": source.target, "horizon": horizon, "repeats": repeats}


def judged(flags: Namespace, log: str, repeats: bool, seed: int) -> Row:
    past, future, task = backtest_of(flags, log, repeats)
    options: Row = {**ROLES, "seed": seed, "threads": 1}
    run = ruleagent.discover(future[0].rows, **task, **options, **{"drop": "none"} if flags.no_drops else {})
    runs = [run, *(ruleagent.train(window.rows, rules=run.rules, **options) for window in future[1:])]
    lists = product(HALF_LIVES_IN_WINDOWS, HALF_LIVES_IN_WINDOWS[2:] if repeats else [None])
    claimed = {arm: metrics["ndcg@20"] for arm, metrics in run.summary["test"].items()}
    # Later rows may well differ from those that the rules were found on.
    with (
        threadpool_limits(1, "blas"),
        warnings.catch_warnings(action="ignore", category=ruleagent.DriftWarning),
    ):
        plain, point = outside_ndcg(past, future, None)
        return {
            "horizon": task["horizon"],
            "users": sum(len(window.users) for window in future),
            "plain": plain,
            "weighted": outside_ndcg(past, future, run.rules)[0],
            **recipe_by_hand(past, future, point),
            "verdict": claimed,
            "served": np.concatenate(list(map(Window.served, future, runs))).mean(),
            # Chosen with hindsight, which can only favour the list.
            "list": max(
                np.concatenate([window.listed(*listing) for window in future]).mean() for listing in lists
            ),
            "rules": rules_of(run.summary),
        }


def name_of(row: Row) -> str:
    return str(row["case"]["log"] + ", `--repeats`" * row["case"]["repeats"])


def gains(rows: list[Row]) -> Iterator[str]:
    """The README's table of gains over no weights."""
    yield "| Log | RuleAgent's rules | Recipe by hand | Best list | What `recommend` serves |"
    yield "|---|--:|--:|--:|--:|"
    ratios = {name_of(row): [row[arm] / row["plain"] for arm in ARMS] for row in rows}
    ratios["Geometric mean"] = list(map(geometric_mean, zip(*ratios.values(), strict=True)))
    for name, own in ratios.items():
        yield f"| {name} | {' | '.join(f'{ratio - 1:+.0%}' for ratio in own)} |"


def details(rows: list[Row]) -> Iterator[str]:
    yield "| Log | Horizon | Users | NDCG@20 with no weights | Rules kept | Gain in the run's verdict |"
    yield "|---|--:|--:|--:|--:|--:|"
    for row in rows:
        claimed = row["verdict"]["cleaned"] / row["verdict"]["plain"] - 1
        cells = [row["horizon"], f"{row['users']:,}", f"{row['plain']:.4f}", str(len(row["rules"]))]
        yield f"| {name_of(row)} | {' | '.join(cells)} | {claimed:+.0%} |"


def results_of(flags: Namespace, name: str, cases: list[Row], judge: Callable[..., Row]) -> list[Row]:
    """Each case's result. Those that are not stored under this name are run, and stored as they come."""
    file = flags.results / f"{name}.jsonl"
    rows = list(map(json.loads, file.read_text().splitlines())) if file.exists() and not flags.afresh else []
    with ProcessPoolExecutor(flags.threads) as pool:
        missing = (case for case in cases if all(row["case"] != case for row in rows))
        jobs = {pool.submit(judge, flags, **case): case for case in missing}
        for job in as_completed(jobs):
            record(flags, name, rows, {"case": jobs[job], **job.result()})
    return [row for case in cases for row in rows if row["case"] == case]


def write_example(flags: Namespace, log: str = "online-retail") -> None:
    """Stores what `discover` prints for a whole log, with its lines wrapped for the README."""
    file, folder = flags.results / "example.txt", flags.results.with_name("work") / "example"
    if flags.afresh or not file.exists():
        words = ["discover", log_path(flags.data, log), "--target", TARGETS[log], "--out", folder]
        cost_of("-m", "ruleagent", *words, "--overwrite", "--quiet", stdout=file)
        lines = file.read_text("utf-8").splitlines()
        wrapped = (textwrap.fill(line, 105, subsequent_indent="  ") for line in lines)
        file.write_text("\n".join(wrapped) + "\n", "utf-8")
    print(file.read_text("utf-8"))


def main() -> None:
    options = parser(__doc__, seeds=1)
    options.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    options.add_argument("--afresh", action="store_true", help="replace the stored results")
    options.add_argument("--no-drops", action="store_true", help="discover with --drop none, as a control")
    flags = options.parse_args()
    cases = [
        {"log": log, "repeats": repeats, "seed": seed}
        for (log, repeats), seed in product(CASES, flags.seeds)
        if log in flags.logs
    ]
    rows = results_of(flags, "future_no_drops" if flags.no_drops else "future", cases, judged)
    if "online-retail" in flags.logs and not flags.no_drops:
        write_example(flags)
    print(*gains(rows), "", *details(rows), sep="\n")


if __name__ == "__main__":
    main()
