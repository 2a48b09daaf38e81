import numpy as np
import pandas as pd

from helpers import log_of
from ruleagent.agent.tools.view import private_columns
from ruleagent.core.settings import Settings
from ruleagent.logs.events import Pairs


def test_which_columns_are_withheld():
    row = np.arange(600)
    sent = {
        "rating": row % 5,
        "paid": row % 2 == 0,
        "event_name": np.where(row % 2, "add to cart", "view"),
        "play_ms": row * 977,
        "price": row / 7,
    }
    withheld = {
        "orderID": row % 7,
        "InvoiceNo": row // 3,
        "customer_name": np.where(row % 2, "Ann", "Bo"),
        "remark": np.where(row % 2, "it broke after a week", "fine"),
        "contact": np.where(row % 2, "a@example.org", "none"),
        "handle": [f"h{user}" for user in row % 40],
        "label": [f"thing {item}" for item in row // 40],
        "legacy": row % 40 + 1000,
        "barcode": 4_000_000_000 + row % 9,
        "session": row // 5,
        "sellerid": row % 70,
        "id_account": row % 9,
        "area": 10_000 + row % 77 * 1000,
        "tag": [f"t{value}" for value in row % 90],
    }
    log = log_of(pd.DataFrame({"user": row % 40, "item": row // 40, **sent, **withheld}))
    assert private_columns(Pairs(log.events()), Settings()) == ("user", "item", *withheld)
