"""The typed query is short, and gives the weights of `apply` on DuckDB and Postgres."""

import re

import duckdb
import psycopg
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import sqlglot
from engine_cases import AS_OF, DECAY_RULES, LOSS_RULES, STEEP_RULES, weights_of
from psycopg.sql import Identifier
from typed_cases import AWKWARD, SHOP, SIX_RULES, applied, assert_same, outcomes

import ruleagent
import sided
from awkward import COLUMN_RULES, ROLES, SIGNAL_RULES
from generated import random_format_3, random_rules
from helpers import invoke
from ruleagent import DropRule, InputError, Rule, RuleSet

DIALECTS = ["duckdb", "postgres", "spark", "bigquery", "snowflake"]
RULE_FILES = {"signals": SIGNAL_RULES, "columns": COLUMN_RULES, "decays": DECAY_RULES, "none": RuleSet()}
RULE_FILES |= {f"trees {seed}": random_rules(seed) for seed in range(4)}
RULE_FILES |= {f"drops {seed}": random_format_3(seed) for seed in range(4)}
POSTGRES_TYPES = {"int64": "bigint", "double": "float8", "bool": "boolean", "date32[day]": "date"}
POSTGRES_TYPES |= {"timestamp[us]": "timestamp", "timestamp[us, tz=UTC]": "timestamptz", "int32": "int"}
POSTGRES_TYPES |= {"list<item: string>": "text[]"}


class DuckDb:
    name, error = "duckdb", duckdb.Error

    def __init__(self):
        self.connection = duckdb.connect(config={"threads": 1})
        self.connection.execute("SET TimeZone = 'Asia/Kolkata'")

    def run(self, query, tables):
        for name, table in tables.items():
            self.connection.register(name, table)
        return self.connection.sql(query).to_arrow_table()


class Postgres:
    name, error = "postgres", psycopg.Error

    def __init__(self, client):
        self.client = client

    def run(self, query, tables):
        with self.client.transaction(force_rollback=True), self.client.cursor() as cursor:
            cursor.execute("SET LOCAL TimeZone = 'Asia/Kolkata'")
            for name, table in tables.items():
                columns = (
                    f"{Identifier(own.name).as_string()} {POSTGRES_TYPES.get(str(own.type), 'text')}"
                    for own in table.schema
                )
                cursor.execute(f"CREATE TEMPORARY TABLE {name} ({', '.join(columns)})")
                with cursor.copy(f"COPY {name} FROM STDIN") as copy:
                    for row in table.to_pylist():
                        copy.write_row(list(row.values()))
                cursor.execute(f"ANALYZE {name}")
            rows = cursor.execute(query).fetchall()
            return pa.table(list(zip(*rows, strict=True)), [own.name for own in cursor.description])


@pytest.fixture(scope="module", params=["duckdb", "postgres"])
def engine(request):
    return DuckDb() if request.param == "duckdb" else Postgres(request.getfixturevalue("postgres"))


def run(engine, rules, tables, **options):
    tables = {"events": tables} if isinstance(tables, pa.Table) else tables
    return engine.run(ruleagent.export(rules, dialect=engine.name, typed=True, **options), tables)


def rule(when):
    return RuleSet(rules=[Rule(id="1", when=when, weight=0.5)])


def with_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, values)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_six_rules_take_at_most_80_lines_with_a_comment_for_each_rule_and_step(dialect):
    query = ruleagent.export(SIX_RULES, dialect=dialect, typed=True)
    lines = query.splitlines()
    assert len(lines) <= 80 and max(map(len, lines)) <= 120
    unwrapped = re.sub(r"\n    -- (?!Rule)", " ", query).splitlines()
    assert all(f"    -- Rule {own.id}: {own.label}" in unwrapped for own in SIX_RULES.rules)
    steps = [line for line in lines if re.match(r"(WITH|\),) ", line)]
    assert len(steps) == len(sqlglot.parse_one(query, read=dialect).ctes)
    assert all("  -- " in line for line in steps)
    assert not re.search("REGEXP|RLIKE|TRIM|TYPEOF|~", query)


def test_six_curves_of_five_points_take_at_most_80_lines():
    curve = [(0.25, 1), (12.5, 0.85), (130, 0.35), (1250, 0.025), (12500, 0.004)]
    terms = ["rating", "item_idle_days", "item_recent_share(30)", "later_pairs", "user_pairs", "item_pairs"]
    rules = [Rule(id=str(number), by=term, curve=curve) for number, term in enumerate(terms)]
    query = ruleagent.export(SIX_RULES.model_copy(update={"rules": rules}), dialect="postgres", typed=True)
    assert len(query.splitlines()) <= 80


def test_six_rules_of_which_one_drops_duplicates_take_at_most_80_lines():
    twice = DropRule(
        id="duplicate", label="the same event was logged twice", when="is_duplicate(event, dwell)"
    )
    rules = SIX_RULES.model_copy(update={"drop": [twice], "rules": SIX_RULES.rules[:5]})
    assert len(ruleagent.export(rules, dialect="postgres", typed=True).splitlines()) <= 80


def test_six_rules_give_the_weights_of_apply(engine):
    wanted = outcomes(ruleagent.apply(SIX_RULES, SHOP))
    assert {decider for *_, decider in wanted} == {*"12346", None}
    result = run(engine, SIX_RULES, SHOP)
    assert result.column_names == [*SHOP.column_names, "ra_weight", "ra_rule"]
    assert_same(result, wanted)


@pytest.mark.parametrize("name", RULE_FILES)
def test_awkward_and_generated_rules_give_the_weights_of_apply(engine, name):
    rules, log = RULE_FILES[name], AWKWARD
    if engine.name == "postgres" and "paid = true" not in rules.model_dump_json():
        # It does no arithmetic on a boolean, and no rule says that this column is one.
        log = with_column(log, "paid", log["paid"].cast(pa.int32()))
    result = run(engine, rules, log, **ROLES)
    assert_same(result, applied(rules))
    assert result.column_names == [
        *AWKWARD.column_names,
        "ra_weight",
        "ra_rule",
        *["ra_issue"] * bool(rules.drop),
    ]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_long_rules_are_wrapped_and_each_has_its_comment(dialect):
    for rules in (COLUMN_RULES, random_format_3(1)):
        query = ruleagent.export(rules, dialect=dialect, typed=True, **ROLES)
        assert max(map(len, query.splitlines())) <= 120
        assert all(f"-- Rule {own.id}: " in query for own in rules.drop)
        (parsed,) = sqlglot.parse(query, read=dialect)
        assert "ra_weight" in parsed.named_selects


@pytest.mark.parametrize(
    "when",
    [
        "event != 'view'",
        "event not in ['view', 'cart'] or dwell is null",
        "any(user_id in [3, '4']) or item_id = 'i1'",
        "dwell in [1.5, 2, 7] or dwell != 3 and dwell > 19",
        "event >= 'd' and event not contains 'ur'",
        "timestamp = '2024-02' or timestamp > '2024-04-01'",
        "max(timestamp) not in ['2024-01', '2024-03-05']",
        "timestamp >= 1706745600 and timestamp <= '9999-12-31'",
        "1 / 4 * count() + -2 * (0 - 1) > 2.3",
        "vs_user(dwell) > 2",
    ],
)
def test_each_kind_of_comparison_means_what_it_does_in_apply(engine, when):
    wanted = outcomes(ruleagent.apply(rule(when), SHOP))
    assert {weight for _, weight, _ in wanted} == {0.5, 1, None}
    assert_same(run(engine, rule(when), SHOP, time_col="timestamp"), wanted)


@pytest.mark.parametrize("form", ["zoned", "date", "s", "ms", "us", "ns"])
def test_times_are_timestamps_dates_or_numbers_in_a_given_unit(engine, form):
    stamps, unit = SHOP["timestamp"], None if form in ("zoned", "date") else form
    times = stamps.cast(pa.timestamp("us", "UTC") if form == "zoned" else pa.date32())
    if unit:
        times = stamps.cast(pa.timestamp(unit)).cast(pa.int64())
    log = with_column(SHOP, "timestamp", times)
    wanted = outcomes(ruleagent.apply(SIX_RULES, log, as_of="2024-03-30 12:00"))
    assert_same(run(engine, SIX_RULES, log, time_unit=unit, as_of="2024-03-30 12:00"), wanted)


def test_a_column_of_another_type_stops_the_query(engine):
    epochs = with_column(SHOP, "timestamp", SHOP["timestamp"].cast(pa.int64()))
    lists = with_column(SHOP, "event", pa.array([["view"]] * len(SHOP)))
    for rules, log, options in (
        (SIX_RULES, epochs, {}),
        (SIX_RULES, SHOP, {"time_unit": "s"}),
        (SIX_RULES, with_column(SHOP, "dwell", pa.array(["1,5"] * len(SHOP))), {}),
        (rule("dwell < '2024-01-01'"), SHOP, {}),
        (rule("event contains 'vie'"), lists, {}),
    ):
        with pytest.raises(engine.error):
            run(engine, rules, log, **options)
    # No rule here reads the times, so any type will do.
    assert_same(
        run(engine, rule("item_pairs > 9"), epochs, time_col="timestamp"),
        outcomes(ruleagent.apply(rule("item_pairs > 9"), epochs)),
    )


def test_what_a_type_cannot_settle_is_refused():
    with pytest.raises(InputError, match="needs one column of timestamps"):
        ruleagent.export(SIX_RULES, dialect="duckdb", typed=True, clock_col="hour")
    with pytest.raises(InputError, match="Write a year in quotes"):
        ruleagent.export(rule("timestamp < 2015"), dialect="duckdb", typed=True)


def test_decays_do_not_underflow(engine):
    result = run(engine, STEEP_RULES, AWKWARD, as_of="2090-01-01", **ROLES)
    assert set(weights_of(result)) == {2.0**-300, None}


def test_a_history_counts_for_signals_and_drop_rules(engine):
    rules, in_order = random_format_3(1), AWKWARD.sort_by("when")
    cut = pc.less(in_order["when"], pa.scalar(AS_OF).cast(pa.timestamp("us")))
    past, today = in_order.filter(cut), in_order.filter(pc.invert(cut))
    wanted = outcomes(ruleagent.apply(rules, today, history=past, **ROLES))
    assert wanted != outcomes(ruleagent.apply(rules, today, **ROLES))
    assert_same(run(engine, rules, {"events": today, "past": past}, history_table="past", **ROLES), wanted)


def test_rows_come_back_whole_from_a_step_of_another_query(engine):
    """As from an ephemeral model of dbt, whose rows have no named type."""
    rules = random_format_3(0)
    query = ruleagent.export(rules, dialect=engine.name, typed=True, table="staged", **ROLES)
    result = engine.run(
        query.replace("\nWITH ", "\nWITH staged AS (SELECT * FROM events), "), {"events": AWKWARD}
    )
    assert_same(result, applied(rules))


def test_stored_signals_are_joined(engine, tmp_path):
    file = tmp_path / "signals.parquet"
    wanted = outcomes(ruleagent.apply(LOSS_RULES, SHOP, signals_out=file))
    tables = {"events": SHOP, "ra_loss_signals": pq.read_table(file)}
    assert_same(run(engine, LOSS_RULES, tables, time_col="timestamp"), wanted)


@pytest.mark.parametrize("rules", [sided.REMEMBERING, sided.RULES], ids=["placed", "by hand"])
def test_side_tables_are_joined_and_their_faults_stop_the_query(engine, rules):
    def weights(items):
        frames = {"events": sided.LOG, "items": items, "users": sided.USERS}
        tables = {name: pa.Table.from_pandas(frame, preserve_index=False) for name, frame in frames.items()}
        tables["items"] = with_column(
            tables["items"], "released", tables["items"]["released"].cast(pa.date32())
        )
        return weights_of(run(engine, rules, tables, **sided.TABLES))

    assert weights(sided.ITEMS) == sided.WEIGHTS
    for items, message in ((sided.CONFLICTING, "repeats an ID"), (sided.STRANGERS, "No item of the log")):
        with pytest.raises(engine.error, match=message):
            weights(items)


def test_a_label_stays_in_its_comment_and_a_constant_is_never_wrapped(engine):
    text, label = "a, b\n  WHEN -- " * 12, "x\r\nDROP TABLE events;\u2028 -- */" * 9
    rules = RuleSet(
        drop=[DropRule(id="d\n", label=label, when="is_duplicate()")],
        rules=[Rule(id="1\n2", label=label, when=f"event = '{text}.'", weight=0.5)],
    )
    log = with_column(SHOP[:1], "event", pa.array([f"{text}."]))
    assert outcomes(run(engine, rules, log)) == [(0, 0.5, "1\n2")]


def test_a_column_may_be_named_like_any_keyword(engine):
    lists = {
        "duckdb": "SELECT keyword_name AS word FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'",
        "postgres": "SELECT word FROM pg_get_keywords() WHERE catcode <> 'U'",
    }
    words = engine.run(lists[engine.name], {})["word"].to_pylist()
    log = pa.table({"row": [0], "u": [1], "i": [1]} | {word: [7] for word in words if word != "row"})
    rules = rule(" and ".join(f'"{word}" > 6' for word in log.column_names[3:]))
    assert weights_of(run(engine, rules, log, user_col="u", item_col="i", time_col="")) == [0.5]


def test_the_command_prints_the_typed_query(tmp_path):
    (tmp_path / "rules.yaml").write_text(SIX_RULES.to_yaml(), "utf-8")
    result = invoke("export", tmp_path / "rules.yaml", "--dialect", "duckdb", "--typed")
    assert result.stdout == ruleagent.export(SIX_RULES, dialect="duckdb", typed=True)
    assert "Assumed types: timestamp (timestamp), event (text), dwell (number)." in result.stderr
