"""What standard SQL has no portable form for, in each dialect's own words. `x` is the operand."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Idioms:
    name: str
    # Parsed into trees.
    idioms: dict[str, str] = field(hash=False)
    # Filled in as text, as sqlglot would rewrite them.
    templates: dict[str, str] = field(hash=False)


def _seconds_by(extract: str) -> str:
    """Of a duration as text. `extract` gives the group of a PATTERN as a number, or 0."""
    parts = {"^([0-9]+) d": 86_400, "([0-9]+):[0-9]+:": 3600, ":([0-9]+):": 60, ":([0-9.]+)$": 1}
    total = " + ".join(
        f"{seconds} * {extract.replace('PATTERN', pattern)}" for pattern, seconds in parts.items()
    )
    return f"CASE WHEN {{x}} LIKE '-%' THEN -1 ELSE 1 END * ({total})"


# Any cell as text, with lists and records in JSON.
_JSON_IN_SPARK = "GET_JSON_OBJECT(TO_JSON(NAMED_STRUCT('v', {x})), '$.v')"
_JSON_IN_BIGQUERY = "COALESCE(JSON_VALUE(TO_JSON({x})), TO_JSON_STRING({x}))"
EACH = (
    Idioms(
        "duckdb",
        {
            "first": "ARG_MIN_NULL(x, ra_time)",
            "last": "ARG_MAX_NULL(x, ra_time)",
            "from digits": "STRPTIME(x, '%Y%m%d%H%M%S')",
            "microseconds": "CASE WHEN REGEXP_MATCHES(CAST(x AS TEXT), ':.*[-+ZU]') "
            "THEN EPOCH_US(TRY_CAST(CAST(x AS TEXT) AS TIMESTAMPTZ)) "
            "ELSE EPOCH_US(TRY_CAST(CAST(x AS TEXT) AS TIMESTAMP)) END",
            "fail": "ERROR(x)",
            "whole": "PRINTF('%.0f', x)",
            "four digits": "PRINTF('%.3e', x)",
        },
        {
            "text": "CASE WHEN TYPEOF({x}) IN ('DOUBLE', 'FLOAT') "
            "THEN REGEXP_REPLACE(CAST({x} AS TEXT), '[.]0$', '') "
            "WHEN TYPEOF({x}) LIKE '%]' THEN CAST(TO_JSON({x}) AS TEXT) ELSE CAST({x} AS TEXT) END",
            "is text": "TYPEOF({x}) = 'VARCHAR'",
            "is list": "TYPEOF({x}) LIKE '%]'",
            "field": "JSON_EXTRACT_STRING(TRY_CAST({x} AS JSON), '${quoted}')",
            "row": "TO_JSON({x})",
            "seconds": "EPOCH(CAST({x} AS INTERVAL))",
            "nth": "LIST_FILTER({x}, LAMBDA ra_each: ra_each IS NOT NULL)[{n}]",
            "divisor": "LIST_TRANSFORM([{x}], LAMBDA ra_divisor: NULLIF(ra_divisor, 0))[1]",
        },
    ),
    Idioms(
        "spark",
        {
            "first": "MIN_BY(x, ra_time)",
            "last": "MAX_BY(x, ra_time)",
            "from digits": "TO_TIMESTAMP_NTZ(x, 'yyyyMMddHHmmss')",
            "instant": "UNIX_MICROS(x)",
            "fail": "RAISE_ERROR(x)",
            # What has no zone is UTC, whatever the session's is.
            "microseconds": "CASE WHEN CAST(x AS STRING) RLIKE ':.*[-+ZU]' "
            "THEN UNIX_MICROS(CAST(CAST(x AS STRING) AS TIMESTAMP)) "
            "ELSE UNIX_MICROS(CAST(CONCAT(CAST(CAST(CAST(x AS STRING) AS TIMESTAMP_NTZ) AS STRING), "
            "'Z') AS TIMESTAMP)) END",
            "whole": "PRINTF('%.0f', x)",
            "four digits": "PRINTF('%.3e', x)",
        },
        {
            # A whole double loses its .0, and its exponent.
            "text": "CASE WHEN TYPEOF({x}) IN ('double', 'float') "
            "AND CAST({x} AS STRING) RLIKE '[.]0$|E([7-9]|1[0-4])$' "
            "AND TRY_CAST(CAST({x} AS STRING) AS DOUBLE) % 1 = 0 "
            "THEN CAST(TRY_CAST(CAST({x} AS STRING) AS DECIMAL(38, 0)) AS STRING) "
            f"WHEN TYPEOF({{x}}) LIKE 'array%' THEN {_JSON_IN_SPARK} ELSE CAST({{x}} AS STRING) END",
            # As text, a timestamp is in the session's zone and does not say so. Not every type casts to one.
            "with zone": "CASE WHEN TYPEOF({x}) = 'timestamp' "
            "THEN GET_JSON_OBJECT(TO_JSON(NAMED_STRUCT('v', {x}), "
            "MAP('timestampFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSSXXX')), '$.v') ELSE CAST({x} AS STRING) END",
            "is text": "TYPEOF({x}) = 'string'",
            "is list": "TYPEOF({x}) LIKE 'array%'",
            "field": f'GET_JSON_OBJECT({_JSON_IN_SPARK}, "${{bracketed}}")',
            "row": "STRUCT({x}.*)",
            "duration": "REGEXP_REPLACE({x}, '^INTERVAL .([0-9]+) (.*). DAY TO SECOND$', '$1 days $2')",
            "seconds": _seconds_by("CAST(CONCAT('0', REGEXP_EXTRACT({x}, 'PATTERN', 1)) AS DOUBLE)"),
            "nth": "TRY_ELEMENT_AT(ARRAY_COMPACT({x}), {n})",
            "divisor": "TRANSFORM(ARRAY({x}), ra_divisor -> NULLIF(ra_divisor, 0))[0]",
        },
    ),
    Idioms(
        "postgres",
        {
            "first": "(ARRAY_AGG(x ORDER BY ra_time))[1]",
            "last": "(ARRAY_AGG(x ORDER BY ra_time DESC))[1]",
            "from digits": "CAST(OVERLAY(x PLACING 'T' FROM 9 FOR 0) AS TIMESTAMP)",
            "microseconds": "CASE WHEN CAST(x AS TEXT) ~ ':.*[-+ZU]' "
            "THEN EXTRACT(EPOCH FROM CAST(CAST(x AS TEXT) AS TIMESTAMPTZ)) "
            "ELSE EXTRACT(EPOCH FROM CAST(CAST(x AS TEXT) AS TIMESTAMP)) END * 1000000",
            "bytewise": 'x COLLATE "C"',
            # The cast fails, and quotes the text.
            "fail": "CAST(x AS INT)",
        },
        {
            "text": "CASE WHEN CAST(PG_TYPEOF({x}) AS TEXT) LIKE '%]' THEN CAST(TO_JSONB({x}) AS TEXT) "
            "ELSE CAST({x} AS TEXT) END",
            "is text": "CAST(PG_TYPEOF({x}) AS TEXT) IN ('text', 'character varying', 'character')",
            "is list": "CAST(PG_TYPEOF({x}) AS TEXT) LIKE '%]'",
            "field": "JSONB_EXTRACT_PATH_TEXT("
            "CAST(NULLIF(TO_JSONB({x}) #>> ARRAY[]::TEXT[], '') AS JSONB), {listed})",
            "seconds": "EXTRACT(EPOCH FROM CAST({x} AS INTERVAL))",
        },
    ),
    Idioms(
        "bigquery",
        {
            "first": "ARRAY_AGG(STRUCT(x AS v) ORDER BY ra_time LIMIT 1)[OFFSET(0)].v",
            "last": "ARRAY_AGG(STRUCT(x AS v) ORDER BY ra_time DESC LIMIT 1)[OFFSET(0)].v",
            "from digits": "PARSE_TIMESTAMP('%Y%m%d%H%M%S', x)",
            "microseconds": "UNIX_MICROS(CAST(CAST(x AS STRING) AS TIMESTAMP))",
            "fail": "ERROR(x)",
        },
        {
            "text": _JSON_IN_BIGQUERY,
            "is text": "STARTS_WITH(TO_JSON_STRING({x}), '\"')",
            "is list": "STARTS_WITH(TO_JSON_STRING({x}), '[')",
            "field": f"COALESCE(JSON_VALUE({_JSON_IN_BIGQUERY}, '${{quoted}}'), "
            f"JSON_QUERY({_JSON_IN_BIGQUERY}, '${{quoted}}'))",
            "duration": "REGEXP_REPLACE({x}, '^0-0 ([0-9]+) ', r'\\1 days ')",
            "seconds": _seconds_by("COALESCE(CAST(REGEXP_EXTRACT({x}, 'PATTERN') AS FLOAT64), 0)"),
        },
    ),
    Idioms(
        "snowflake",
        {
            "first": "MIN_BY(x, ra_time)",
            "last": "MAX_BY(x, ra_time)",
            "from digits": "TO_TIMESTAMP(x, 'YYYYMMDDHH24MISS')",
            "microseconds": "DATE_PART(EPOCH_MICROSECOND, CAST(CAST(x AS TEXT) AS TIMESTAMPTZ))",
            "fail": "CAST(x AS INT)",
        },
        {
            "text": "CAST({x} AS TEXT)",
            "row": "OBJECT_CONSTRUCT({x}.*)",
            "double": "AS_DOUBLE(TO_VARIANT({x}))",
            "is text": "IS_VARCHAR(TO_VARIANT({x}))",
            "is list": "IS_ARRAY(TO_VARIANT({x}))",
            "field": "CAST(GET_PATH(TRY_PARSE_JSON(CAST({x} AS TEXT)), '{bare}') AS TEXT)",
            "seconds": _seconds_by("COALESCE(CAST(REGEXP_SUBSTR({x}, 'PATTERN', 1, 1, 'e') AS DOUBLE), 0)"),
        },
    ),
)
