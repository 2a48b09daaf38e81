"""`ra_reason` and `ra_confidence` in SQL, as a run writes them."""

from sqlglot import exp

from ruleagent.core.settings import NOISY_BELOW
from ruleagent.data.values import format_number
from ruleagent.io.dialects import Dialect, Sql, column, literal, sql
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, join
from ruleagent.rules.judgement import NOISE_SAY, SUPPORT_SAY
from ruleagent.rules.reasons import FACTOR_SCALE, NO_RULE_REASON, TINY_FACTOR, heading, whole_condition
from ruleagent.rules.schema import term_of
from ruleagent.signals.catalogue import write_term
from ruleagent.signals.terms import Percentile, Term
from ruleagent.sql.conditions import Translator
from ruleagent.sql.factors import Path, TreeSql, chain


def confidence(noise: Sql, support: Sql) -> Sql:
    return sql(
        f"CASE WHEN noise < {NOISY_BELOW} THEN {NOISE_SAY} * noise + {SUPPORT_SAY} * support "
        f"ELSE {NOISY_BELOW} + {1 - NOISY_BELOW} * support END",
        noise=noise,
        support=sql("CAST(x AS DOUBLE)", x=support),
    )


def count_of_factors(trees: list[TreeSql]) -> Sql:
    return chain(
        "+", [sql("CASE WHEN x <> 1 THEN 1 ELSE 0 END", x=tree.factor) for tree in trees] or [literal(0)]
    )


def reason(trees: list[TreeSql], count: Sql, pairs: Translator, dialect: Dialect, time: str | None) -> Sql:
    """`count` is of the factors that are not 1, and `time` names the time column."""

    def value_of(term: Term) -> Sql:
        value = pairs.value(term)
        if value.kind == "text":
            return _joined(f"{write_term(term)} '", sql("REPLACE(x, '''', '''''')", x=value.sql), "'")
        return _joined(f"{write_term(term)} ", _shown(value.sql, dialect))

    def as_seen(condition: Condition) -> Sql:
        match condition:
            case Junction("and", parts):
                return _joined(*(piece for part in parts for piece in (" and ", as_seen(part))), skip=1)
            case Junction(_, parts):
                case = exp.case()
                for part in parts:
                    case.when(pairs.condition(part), as_seen(part), copy=False)
                return case
            case OverEvents() | Comparison(operator="=" | "is null"):
                return literal(str(condition))
        if condition.times(time):
            return literal(str(condition))
        pieces = [value_of(condition.term), f" {condition.test}"]
        if isinstance(condition.value, Percentile):
            pieces += [" (", _shown(pairs.percentile(condition.term, condition.value), dialect), ")"]
        return _joined(*pieces)

    def detail(path: Path, tree: TreeSql) -> Sql:
        clauses, term = whole_condition(path), term_of(path[-1])
        seen = [as_seen(join("and", *clauses))] if clauses else []
        if term is None:
            stated = literal(f" (x{format_number(path[-1].weight or 0)})")
            return _joined(*seen, sql("CASE WHEN x > 1 THEN y ELSE '' END", x=count, y=stated))
        number = _shown(pairs.value(term).sql, dialect)
        return _joined(
            *seen, *[" and "] * len(seen), f"{write_term(term)} ", number, " (x", _factor(tree.factor), ")"
        )

    first, others = exp.case(column("ra_rule")), []
    for tree in trees:
        details = [detail(path, tree) for path in tree.paths]
        for path, text in zip(tree.paths, details, strict=True):
            first.when(literal(path[-1].id), _joined(f"{heading(path[-1])}: ", text.copy()), copy=False)
        if len(trees) > 1:
            brief = [
                _joined(f"; rule {p[-1].id}: ", text) for p, text in zip(tree.paths, details, strict=True)
            ]
            further = sql("x <> 1 AND y <> ra_rule", x=tree.factor, y=tree.setter)
            others.append(
                exp.case().when(further, tree.of_setter(brief), copy=False).else_(literal(""), copy=False)
            )
    return (
        _joined(first.else_(literal(NO_RULE_REASON), copy=False), *others)
        if trees
        else literal(NO_RULE_REASON)
    )


def _factor(factor: Sql) -> Sql:
    """To three decimals, and a whole one without any."""
    scaled = sql(f"CAST(FLOOR(x * {FACTOR_SCALE} + 0.5) AS BIGINT)", x=factor)
    return sql(
        f"CASE WHEN x = 0 AND factor > 0 THEN '{TINY_FACTOR}' "
        f"WHEN x % {FACTOR_SCALE} = 0 THEN CAST(CAST(x / {FACTOR_SCALE} AS BIGINT) AS TEXT) "
        f"ELSE CAST(CAST(x AS DOUBLE) / {FACTOR_SCALE} AS TEXT) END",
        x=scaled,
        factor=factor,
    )


def _joined(*pieces: object, skip: int = 0) -> Sql:
    nodes = [literal(piece) if isinstance(piece, str) else piece for piece in pieces[skip:]]
    return exp.Anonymous(this="CONCAT", expressions=nodes)


def _shown(number: Sql, dialect: Dialect) -> Sql:
    """Four significant digits, but the whole part in full."""
    x = sql("CAST(x AS DOUBLE)", x=number)
    return sql(
        "CASE WHEN ABS(x) >= 999.95 OR x = ROUND(x) THEN whole "
        "ELSE REGEXP_REPLACE(CAST(CAST(digits AS DOUBLE) AS TEXT), '[.]0$', '') END",
        x=x,
        whole=dialect.idiom("whole", sql("x + 0", x=x)),
        digits=dialect.idiom("four digits", x),
    )
