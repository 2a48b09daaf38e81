"""`ra_reason` and `ra_confidence` in SQL, as a run writes them."""

from sqlglot import exp

from ruleagent.io.dialects import Dialect, Sql, literal, sql
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, join
from ruleagent.rules.judgement import NOISE_SAY, SUPPORT_SAY
from ruleagent.rules.reasons import NO_RULE_REASON, heading, whole_condition
from ruleagent.rules.schema import Rule
from ruleagent.signals.catalogue import write_term
from ruleagent.signals.terms import Percentile
from ruleagent.sql.conditions import Translator

Path = tuple[Rule, ...]


def by_rule(values: dict[str, Sql], otherwise: Sql) -> Sql:
    """A value for each rule that can decide a pair."""
    case = exp.case("ra_rule")
    for rule_id, value in values.items():
        case.when(literal(rule_id), value, copy=False)
    return case.else_(otherwise) if values else otherwise


def confidence(weights: dict[str, float], support: Sql) -> Sql:
    def within_band(weight: float) -> Sql:
        start, width = map(literal, (NOISE_SAY * weight, SUPPORT_SAY) if weight < 0.5 else (0.5, 0.5))
        return sql("start + width * CAST(support AS DOUBLE)", start=start, width=width, support=support)

    return by_rule({rule_id: within_band(weight) for rule_id, weight in weights.items()}, within_band(1))


def reason(paths: list[Path], pairs: Translator, dialect: Dialect) -> Sql:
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
        term, value = condition.term, pairs.value(condition.term)
        if value.kind == "text":
            shown = _joined("'", sql("REPLACE(x, '''', '''''')", x=value.sql), "'")
        else:
            shown = _shown(value.sql, dialect)
        pieces = [f"{write_term(term)} ", shown, f" {condition.test}"]
        if isinstance(condition.value, Percentile):
            pieces += [" (", _shown(pairs.percentile(term, condition.value), dialect), ")"]
        return _joined(*pieces)

    sentences = {
        path[-1].id: _joined(f"{heading(path[-1])}: ", as_seen(join("and", *whole_condition(path))))
        for path in paths
    }
    return by_rule(sentences, literal(NO_RULE_REASON))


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
