"""A log with a table of items and one of users, and the weights that rules on all three must give."""

import pandas as pd

from ruleagent import Rule, RuleSet

LOG = pd.DataFrame(
    {
        "row": range(8),
        "user_id": ["a", "a", "a", "b", "b", "c", "c", "d"],
        "item_id": [1, 2, 3, 1, 9, 2, 4, 4],
        "stars": [5, 4, 3, 2, 1, 5, 4, 3],
    }
)
# Item 2 comes twice, item 9 never, and nobody has item 5.
ITEMS = pd.DataFrame(
    {
        "item_id": [1, 2, 2, 3, 4, 5],
        "title": ["Alien", "<b>Up</b>", "<b>Up</b>", "=Heat", None, "Big"],
        "genres": ["Horror|Sci-Fi", "Comedy", "Comedy", "Crime|Horror", None, "Comedy"],
        "minutes": [117, 96, 96, 170, 80, 104],
        "released": ["1979-05-25", "2009-05-29", "2009-05-29", "1995-12-15", None, "1988-06-03"],
    }
)
USERS = pd.DataFrame({"user_id": ["a", "b", "c"], "plan": ["paid", "free", "staff"]})
CONFLICTING = pd.concat([ITEMS, ITEMS[:1].assign(genres=None)])
STRANGERS = ITEMS.assign(item_id=[f"{item:03d}" for item in ITEMS.item_id])

RULES = RuleSet(
    format_version=2,
    keep="plan != 'staff' or minutes < 90 or plan is null",
    derive=("hours = minutes / 60",),
    rules=(
        Rule(id="horror", when="genres contains 'Horror'", weight=0.5),
        Rule(id="long", when="hours > 2 and stars < 4", weight=0.25),
        Rule(id="free", when="plan = 'free'", weight=0.125),
        Rule(id="new", when="released >= '2000-01-01'", weight=3),
        Rule(id="unknown", when="genres is null", weight=2),
    ),
)
WEIGHTS = [0.5, 3, 0.125, 0.0625, 0.25, None, 2, 2]
PLACES = {
    "items": {"id": "item_id", "columns": list(ITEMS.columns[1:])},
    "users": {"id": "user_id", "columns": ["plan"]},
}
REMEMBERING = RuleSet(**RULES.model_dump(exclude={"side_tables"}), side_tables=PLACES)
TABLES = {"items_table": "items", "users_table": "users"}
