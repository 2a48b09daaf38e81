"""Marked values, in an ignored column and in IDs, reach neither a model nor the copy for sharing."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from mcp import Client

import ruleagent
from helpers import TARGET, invoke, rated_log
from pages import charts_of, without_images
from ruleagent import InputError, Rule, RuleSet
from ruleagent.agent.tools.view import private_columns
from ruleagent.core.errors import Message, private_cell, unredacted
from ruleagent.core.settings import Settings
from ruleagent.runs.steps.inputs import read_inputs
from ruleagent.runs.steps.mcp_session import McpSession, Permissions

# Every ID, title and private cell has the word or the digits.
MARKS = re.compile(r"(?i)secret|(?<![\d.])7,?771,?\d\d")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secret-folder")
    log = rated_log(users=60).drop(columns="timestamp")
    log = log.assign(user_id="secret" + log.user_id, item_id="secret" + log.item_id, source="web")
    users, items = log.user_id.unique(), log.item_id.unique()
    row = np.arange(len(log))
    log = log.assign(
        salary=777_100 + row % 50,
        bonus=np.where(row == 5, "secret-word", (777_100 + row % 7).astype(str)),
        channel=np.where(row % 3, "shop", "mail"),
        referrer=np.where(row == 7, "secret-friend", np.where(row % 2, "ad", "search")),
    )
    log.to_csv(folder / "log.csv", index=False)
    clinics = [f"secret clinic {n % 2}" for n in range(len(users))]
    people = pd.DataFrame({"user_id": users, "source": clinics, "email": users + "@example.org", "age": 30})
    people[1:].to_csv(folder / "users.csv", index=False)
    pd.concat([people, people.assign(age=31)]).to_csv(folder / "twice.csv", index=False)
    pd.DataFrame({"item_id": items, "title": "Secret film " + items}).to_csv(
        folder / "items.csv", index=False
    )
    pd.DataFrame({"item_id": ["secret-stranger"], "x": 1}).to_csv(folder / "strangers.csv", index=False)
    for user, rows in log[:30].groupby("user_id"):
        (part := folder / "parts" / f"user_id={user}").mkdir(parents=True)
        rows.drop(columns="user_id").assign(**{user[-1]: 1}).to_csv(part / "rows.csv", index=False)
    return folder


# No argument holds a mark, so any that comes back is the log's.
BAD_OPENINGS = [
    *(
        {"target": target}
        for target in ("salary = 5", "salary > 1e7", "bonus > 3", "bonus = 'x'", "user_id = 'x'")
    ),
    *(
        {"target": target}
        for target in ("\"users.source\" = 'x'", "SALARY = 5", "item_id < '2015-01-01'", "sum(bonus) > 1")
    ),
    *({"keep": keep} for keep in ("salary = 5", "user_id contains 'x'", "email = true")),
    {"time_col": "channel"},
    {"value": "bonus"},
    {"candidates": "item_id = 'x'"},
    {"users": "twice.csv"},
    {"items": "strangers.csv"},
    {"rules": "log.csv"},
    {"baseline": "users.csv"},
    {"valid": "users.csv"},
    {"log": "parts"},
]
PROFILES = [
    "salary",
    "Salary",
    "salary > 5",
    '"users.source"',
    "source",
    "user_id",
    "bonus * 2",
    "email",
    "title > 3",
]


@pytest.mark.parametrize(
    "flags", [[], ["--show-rows", "--ignore", "email", "--ignore", "title", "--ignore", "referrer"]]
)
def test_no_tool_shows_a_marked_value(folder, tmp_path, monkeypatch, flags):
    ignored = ["--ignore", "salary", "--ignore", "bonus", "--ignore", "source"]
    good = {"log": "log.csv", "users": "users.csv", "items": "items.csv", "target": TARGET, "effort": "light"}
    calls = [("open_log", good | change) for change in BAD_OPENINGS]
    calls += [("open_log", good | {"target": f"{TARGET} or salary = 5"}), ("describe", {})]
    calls += [("profile", {"expression": text}) for text in (*PROFILES, "rating < 3", "channel")]
    calls += [
        ("profile", {"expression": "rating", "within": f"{name} > 1"}) for name in ("salary", "channel")
    ]
    calls += [
        ("try_rules", {"rules": [{"when": f"{name} > ?"}]})
        for name in ("salary", "user_id", "channel", "rating")
    ]
    calls += [("try_rules", {"rules": [{"by": "salary"}]}), ("try_rules", {"retire": ["x"]})]
    calls += [
        ("try_rules", {"drop": [{"when": f"{name} = 'x'", "why": "No."}]}) for name in ("salary", "user_id")
    ]
    calls += [
        ("audit", {}),
        ("query", {"sql": "SELECT * FROM log"}),
        ("query", {"sql": "SELECT email FROM log"}),
    ]
    calls += [("commit", {"trial": 9}), ("commit", {"labels": [{"id": "1", "label": "Low"}]})]
    calls += [("finish", {}), ("finish", {"out": str(tmp_path / "run")})]

    results, progress = [], []

    async def listen(*report):
        progress.append(str(report[-1]))

    async def drive(server):
        async with Client(server) as client:
            results.extend([await client.call_tool(*call, progress_callback=listen) for call in calls])

    # The client talks to the command's server in this process, which spares a start-up.
    monkeypatch.setattr("ruleagent.api.mcp_server.serve", drive)
    monkeypatch.chdir(folder)
    assert invoke("mcp", *ignored, *flags).exit_code == 0
    texts = [result.content[0].text for result in results]
    if flags:
        # --show-rows opens the items' IDs.
        texts = [re.sub(r"secreti\d+", "item", text) for text in texts]
    assert [text for text in (*texts, *progress) if MARKS.search(text)] == []
    assert all(result.is_error for result in results[: len(BAD_OPENINGS)]) and not results[-1].is_error
    assert not any("failed with" in text for text in texts)
    assert "The nearest values are …" in texts[0] and "'shop'" in texts[len(BAD_OPENINGS)]
    # The owner's own notes keep the cells.
    assert MARKS.search(" ".join(ruleagent.load(tmp_path / "run").summary["notes"]))


@pytest.fixture(scope="module")
def run_with_marked_rules(folder):
    rules = (
        Rule(id="staff", when="email in ['secret0003@example.org', 'secret@example.org']", weight=0.1),
        Rule(id="secret0009", label="Secret film", why="Asked by secret0021", when="rating < 3", weight=0.2),
        Rule(
            id="pay",
            by="salary",
            curve=((777_110, 1), (777_140, 0.5)),
            children=[Rule(id="in", when="bonus = 'secret-word'", weight=0.1)],
        ),
        Rule(
            id="rich",
            when="salary > p90 or salary = 777101 or title contains 'Secret film secreti1'",
            weight=0.9,
        ),
        Rule(id="above", when="salary - 777130 > 0 or referrer = 'secret-friend'", weight=0.9),
        Rule(id="mail", when="channel = 'mail'", weight=0.9),
    )
    (folder / "rules.yaml").write_text(
        RuleSet(keep="item_id != 'secreti108'", derive=["share = salary / 777123"], rules=rules).to_yaml()
    )
    sides = {"users": folder / "users.csv", "items": folder / "items.csv"}
    options = {
        "target": f"{TARGET} and user_id != 'secret0001'",
        "ignore": ["salary", "bonus"],
        "effort": "light",
    }
    return ruleagent.check(folder / "rules.yaml", folder / "log.csv", **sides, **options)


@pytest.mark.parametrize("release", ["this", "an earlier one"])
def test_the_copy_for_sharing_has_no_marked_value_and_no_path(run_with_marked_rules, tmp_path, release):
    run_with_marked_rules.save(tmp_path / "run")
    if release != "this":
        evidence = json.loads((tmp_path / "run/evidence.json").read_text())
        kept = {
            key: value for key, value in evidence.items() if key not in ("private_columns", "labels", "notes")
        }
        (tmp_path / "run/evidence.json").write_text(json.dumps(kept))
    assert (
        invoke("report", tmp_path / "run", "--no-examples", "--out", tmp_path / "shared.html").exit_code == 0
    )
    full, shared = ((tmp_path / name).read_text("utf-8") for name in ("run/report.html", "shared.html"))
    assert len(MARKS.findall(without_images(full))) > 20
    assert MARKS.findall(without_images(shared) + charts_of(shared)) == []
    assert "log.csv" not in shared and "rating &lt; 3" in shared
    assert ("channel = &#39;mail&#39;" in shared) == (release == "this")


@pytest.mark.parametrize("arguments", [{"item_col": "sku"}, {"target": "nope > 1"}, {}])
def test_the_keys_of_an_ignored_record_are_not_named(tmp_path, arguments):
    rows = rated_log(users=60).to_dict("records")
    lines = (json.dumps(row | {"shared_with": {f"secret{n % 3}": "read"}}) for n, row in enumerate(rows))
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    tools = McpSession(Permissions(ignore=("shared_with",))).toolbox
    try:
        said = json.dumps(
            tools.call("open_log", {"log": str(tmp_path / "log.jsonl"), "effort": "light"} | arguments)
        )
    except InputError as error:
        said = error.message
    assert "rating" in said and not MARKS.search(said)


def test_a_message_that_is_passed_on_as_a_string_has_no_cell():
    message = Message("x holds ", private_cell("secret", "x"), ".")
    error = InputError("In the history: ", message)
    assert (f"{message}", f"{error.message}") == ("x holds ….", "In the history: x holds ….")
    assert str(error) == unredacted(error.message) == "In the history: x holds 'secret'."


def test_a_column_that_is_derived_from_a_private_one_is_private():
    settings = Settings(derive="double = 2 * salary", ignore="salary")
    log = rated_log(users=10).assign(salary=1.5)
    assert "double" in private_columns(read_inputs(log, settings).pairs, settings, opened=True)


def test_an_account_whose_id_is_a_formula_stays_text_in_a_csv(tmp_path):
    log = pd.DataFrame({"user": ["=1+1", "@x", "-7", "plain"], "item": "a"})
    ruleagent.accounts(log, out=tmp_path / "accounts.csv")
    assert set(pd.read_csv(tmp_path / "accounts.csv").iloc[:, 0]) == {"'=1+1", "'@x", "-7", "plain"}
