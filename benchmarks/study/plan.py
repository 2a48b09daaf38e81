"""Which arms each experiment runs, on what, and with how many seeds."""

from dataclasses import dataclass

TIMED = "figure3"
RIVALS = ("tce", "deca", "bod", "dcf", "pld")
BACKBONES = ("gmf", "lightgcn", "xsimgcl")


@dataclass(frozen=True)
class Erasing:
    alpha: float
    progressive: bool = True
    adaptive: bool = True


ERASINGS = {
    "alpha 0": Erasing(0),
    "alpha 0.01": Erasing(0.01),
    "alpha 0.01, not progressive": Erasing(0.01, progressive=False),
    "alpha 0.01, not adaptive": Erasing(0.01, adaptive=False),
    "alpha 0.1": Erasing(0.1),
    "alpha 0.1, not progressive": Erasing(0.1, progressive=False),
    "alpha 0.1, not adaptive": Erasing(0.1, adaptive=False),
}
STRATEGIES = ("plain", "retrained", "control", *ERASINGS)
# For each case, the arm whose pairs are to be forgotten.
FORGOTTEN = {"beauty-small": "published", "movietweetings": "hand", "steam 20% uniform": "oracle"}


@dataclass(frozen=True)
class Cell:
    """Arms that share their data and their backbone. `gmf paper` is `gmf` under `--preset paper`."""

    data: str
    model: str
    arms: tuple[str, ...]
    seeds: int


# Rules from 100 users: as the paper uses them, and once confirmed on the full set.
FROM_SUBSET = ("subset", "confirmed")
# The arms that run RuleAgent's search. They are planned on beauty and beauty-small alone.
SEARCHES = ("rules", *FROM_SUBSET)
# The arms that no search has a part in.
FIXED = ("plain", *RIVALS, "published")
_BARE = ("plain", "rules")
EXPERIMENTS = {
    "table2": (
        *(Cell("beauty-small", model, (*FIXED, "rules"), 10) for model in BACKBONES),
        # With the paper's settings, a search on xsimgcl costs as much as all the others of this table.
        *(Cell("beauty-small", f"{model} paper", _BARE, 10) for model in ("gmf", "lightgcn")),
        Cell("beauty-small", "xsimgcl paper", ("plain",), 10),
        *(Cell(data, "gmf", FIXED, 3) for data in ("yelp2018-small", "gowalla-small")),
    ),
    "table3": (
        *(Cell("beauty", model, (*FIXED, *FROM_SUBSET), 1) for model in ("gmf", "lightgcn")),
        *(Cell(data, "gmf", ("plain", "tce", "published"), 1) for data in ("yelp2018", "gowalla")),
    ),
    "best": (Cell("beauty", "auto", _BARE, 1), Cell("beauty-small", "auto", _BARE, 10)),
    TIMED: tuple(
        Cell(data, model, STRATEGIES, 10 if data == "beauty-small" else 3)
        for data in FORGOTTEN
        for model in ("gmf paper", "mf")
    ),
}
