"""The one description of each signal, from which labels, reasons and the report take all their words."""

import math
from dataclasses import dataclass, field
from functools import partial

from ruleagent.rules.amounts import Count, Duration, Share, Unit
from ruleagent.rules.signals.accounts import KIND_OF, KINDS
from ruleagent.rules.signals.behaviour import RECENT_SHARE
from ruleagent.rules.signals.rows import ACTION_BURST, BURST, DUPLICATE, REVERSED, TWIN

# Stands for the amount in a statement. No name that a user writes can be taken for it.
AMOUNT = "\0"


@dataclass(frozen=True)
class Description:
    """What a term measures, in which unit, and how a value of it is stated."""

    # A noun phrase without an article. That of a time says what it is counted from.
    topic: str
    # A clause about one user and one item, around `AMOUNT`. By default, "the TOPIC is AMOUNT".
    statement: str = ""
    unit: Unit = field(default_factory=Unit)
    # The range of its values, and their median, as far as they are known.
    least: float = -math.inf
    most: float = math.inf
    median: float | None = None
    # A clause for the rows without a value, if some rows are known to have none, and one for the others.
    missing: str = ""
    present: str = ""
    # A column's own name takes no article.
    is_name: bool = False

    @property
    def subject(self) -> str:
        """The topic as it opens a clause."""
        return self.topic if self.is_name else f"the {self.topic}"

    @property
    def title(self) -> str:
        """The topic as a heading."""
        return self.topic[0].upper() + self.topic[1:]

    @property
    def axis_title(self) -> str:
        """The title with the unit of the term's own numbers."""
        unit = getattr(self.unit, "of", self.unit)
        return self.title + (f" ({unit.given_in}s)" if isinstance(unit, Duration) else "")

    @property
    def around_amount(self) -> tuple[str, str]:
        """The words of the statement before an amount, and after it."""
        before, _, after = (self.statement or f"{self.subject} is {AMOUNT}").rpartition(AMOUNT)
        return before, after


_count = partial(Description, least=1)
_pause = partial(Description, unit=Duration("second"), least=0)
_age = partial(Description, unit=Duration("day"), least=0)
_score = partial(Description, least=0, most=1)
_LOSS = "training loss (how hard it is to learn)"
# Where a signal takes numbers or percentiles, `{0}` and `{1}` stand for them.
SIGNALS = {
    "user_pairs": _count("user's number of items", f"the user has {AMOUNT}", Count("item")),
    "item_pairs": _count("item's number of users", f"the item has {AMOUNT}", Count("user")),
    "count": _count(
        "user's number of events on the item", f"the user has {AMOUNT} on the item", Count("event")
    ),
    "gap_before": _pause(
        "time since the user's previous action",
        f"the user's previous action came {AMOUNT} before",
        missing="the user has no previous action",
        present="the user has a previous action",
    ),
    "gap_after": _pause(
        "time until the user's next action",
        f"the user's next action came {AMOUNT} after",
        missing="the user has no next action",
        present="the user has a next action",
    ),
    "burst_rate": _count(
        "user's actions a minute at the time", f"the user was making {AMOUNT} a minute", Count("action")
    ),
    "user_peak_rate": _count(
        "user's actions in their busiest minute", f"the user's busiest minute has {AMOUNT}", Count("action")
    ),
    "same_time_pairs": _count(
        "number of items logged at the same instant",
        f"the user logged {AMOUNT} at that instant",
        Count("item"),
    ),
    "age_days": _age(
        "age at the end of the log", f"the user last acted on the item {AMOUNT} before the log's end"
    ),
    "user_age_days": _age(
        "age at the user's latest action",
        f"the user last acted on the item {AMOUNT} before their latest action",
    ),
    "later_pairs": Description(
        "user's number of later items", f"the user has since acted on {AMOUNT}", Count("other item"), least=0
    ),
    "item_age_days": _age(
        "item's age at the end of the log", f"the item was first seen {AMOUNT} before the log's end"
    ),
    "item_idle_days": _age(
        "item's idle time at the end of the log", f"the item was last seen {AMOUNT} before the log's end"
    ),
    RECENT_SHARE: _score(
        "share of the item's users in the log's last {0}",
        f"the item had {AMOUNT} of its users in the log's last {{0}}",
        Share(),
    ),
    "fit": _score("match with the user's taste (0 to 1)", median=0.5),
    **{
        name: _score(f"suspicion (0 to 1) that the account {KINDS[kind].does}", median=0)
        for name, kind in KIND_OF.items()
    },
    "loss_mean": Description(f"mean {_LOSS}", least=0),
    "loss_early": Description(f"early {_LOSS}", least=0),
    "loss_last": Description(f"final {_LOSS}", least=0),
    "loss_var": Description("variance of the training loss (how unsteadily it is learned)", least=0),
    "loss_trend": Description("change in the loss during training"),
    "loss_exceeds": Description("number of times that the training loss is above {0}", least=0),
    "loss_swings": Description("number of swings of the training loss between {0} and {1}", least=0),
    "loss_user_rank": _score("difficulty among the user's items (0 to 1)", median=0.5),
    "loss_item_rank": _score("difficulty among the item's users (0 to 1)", median=0.5),
    "loss_vs_user": Description("training loss minus the user's median loss", median=0),
    "loss_vs_item": Description("training loss minus the item's median loss", median=0),
    # These hold or do not, so their statements have no amount.
    DUPLICATE: Description("copy of an earlier row", "the row is a copy of an earlier one"),
    TWIN: Description("copy of another row", "the row has a copy"),
    REVERSED: Description("order that was returned", "the order was returned or cancelled in full"),
    BURST: Description("burst of items", "the row is in a run of {0} or more items with no pause over {1}"),
    ACTION_BURST: Description(
        "burst of actions", "the row is in a run of {0} or more actions with no pause over {1}"
    ),
}
# The units of those signals' arguments that have one, by place.
ARGUMENT_UNITS = {
    (RECENT_SHARE, 0): Duration("day"),
    (BURST, 1): Duration("second"),
    (ACTION_BURST, 1): Duration("second"),
}
# The topics of the signals of a column, whose name is `{}`.
OF_COLUMN = {
    "latest": "user's latest {} for the item",
    "min": "user's lowest {} for the item",
    "max": "user's highest {} for the item",
    "sum": "user's total {} for the item",
    "user_mean": "user's average {}",
    "item_mean": "item's average {}",
    "vs_user": "{} compared with the user's median",
    "vs_item": "{} compared with the item's median",
}
