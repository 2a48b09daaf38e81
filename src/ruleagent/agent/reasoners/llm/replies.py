"""What the model may reply: the schemas that are sent, and the checks on what comes back."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_ai import InlineDefsJsonSchemaTransformer

from ruleagent.core.errors import first_problem, one_line
from ruleagent.rules.reviews import TOP_SCORE

# Bounds on the work that a runaway reply can cause.
_MOST_OBJECTS_TRIED, _MOST_ITEMS_IN_CALL = 20, 3

_Label = Annotated[str, AfterValidator(lambda text: one_line(text, 60))]
_Prose = Annotated[str, AfterValidator(lambda text: one_line(text, 300))]


class Reply(BaseModel):
    """The base of a model's JSON replies. It is lenient, as not every server enforces a schema."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class Greeting(Reply):
    """The reply to the first call, which only checks the connection."""

    ready: bool


class ActionChoice(Reply):
    # Before the action, so that the model reasons and then chooses.
    reason: _Prose
    action: _Label


class Planning(Reply):
    confidence: ActionChoice
    rules: ActionChoice
    history: ActionChoice
    decision: ActionChoice


class ListedChange(Reply):
    """A rule to add, or to change."""

    id: _Label = "new"
    parent: _Label = ""
    when: Annotated[str, Field(max_length=1000)] = ""
    kind: Literal["noisy", "malicious"] = "noisy"
    label: _Label = ""
    why: _Prose = ""


class RuleReflection(Reply):
    analysis: _Prose = ""
    rules: list[ListedChange]
    retire: tuple[_Label, ...] = ()


class PairScore(Reply):
    pair: int
    reason: _Prose
    score: Annotated[float, Field(ge=0, le=TOP_SCORE)]


class ConfidenceReflection(Reply):
    reviews: list[PairScore]


class WrittenCall(Reply):
    """A tool call in a reply's text: in the form that is asked for, or in that of a chat template."""

    thought: str = ""
    name: str = Field(validation_alias=AliasChoices(AliasPath("call", "tool"), "tool", "name"))
    arguments: dict[str, Any] | str | None = Field(
        None, validation_alias=AliasChoices(AliasPath("call", "arguments"), "arguments", "parameters")
    )


ReplyT = TypeVar("ReplyT", bound=Reply)


def reply_schema(
    kind: type[Reply], choices: Mapping[str, Sequence[object]], most_items: int | None = None
) -> dict[str, Any]:
    """The JSON Schema of a kind of reply, with no references, which llama.cpp does not always follow.

    `choices` lists the values allowed for keys of the given names, and `most_items` bounds lists.
    Without them a small model copies stray numbers, and writes until it is cut off.
    """
    schema = kind.model_json_schema()
    for node in (schema, *schema.get("$defs", {}).values()):
        for key, inner in node.get("properties", {}).items():
            inner |= {"enum": list(choices[key])} if key in choices else {}
            inner |= {"maxItems": most_items} if most_items and "items" in inner else {}
    return InlineDefsJsonSchemaTransformer(schema).walk()


def call_schema(tools: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The JSON Schema of a reply that calls one of these tools, given the schemas of their arguments."""
    calls = [
        {
            "type": "object",
            "properties": {"tool": {"type": "string", "enum": [name]}, "arguments": _nullable(schema)},
        }
        for name, schema in tools.items()
    ]
    return {"type": "object", "properties": {"thought": {"type": "string"}, "call": {"anyOf": calls}}}


def _nullable(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy of a JSON Schema in which optional keys may be null, as its strict form requires every key."""
    if "properties" in schema.get("items", ()):
        return schema | {"items": _nullable(schema["items"]), "maxItems": _MOST_ITEMS_IN_CALL}
    properties = {
        key: _nullable(inner)
        if key in schema.get("required", ())
        else {"anyOf": [_nullable(inner), {"type": "null"}]}
        for key, inner in schema.get("properties", {}).items()
    }
    return schema | {"properties": properties} if properties else schema


def outline(schema: dict[str, Any]) -> str:
    """A JSON Schema in brief for a prompt, such as `{trial?: integer}`."""
    if "items" in schema:
        shape = f"[{outline(schema['items'])}]"
    elif "properties" in schema:
        required, properties = schema.get("required", ()), schema["properties"].items()
        keys = [f"{key}{'' if key in required else '?'}: {outline(inner)}" for key, inner in properties]
        shape = "{" + ", ".join(keys) + "}"
    else:
        shape = "|".join(map(str, schema.get("enum") or [schema["type"]]))
    return f"{shape} ({schema['description']})" if "description" in schema else shape


def json_objects_in(text: str) -> Iterator[dict[str, Any] | None]:
    """Yields the JSON objects in a reply, past any code fence or chatter; None for a broken one."""
    start = text.find("{")
    for _ in range(_MOST_OBJECTS_TRIED):
        if start < 0:
            break
        try:
            found, end = json.JSONDecoder(strict=False).raw_decode(text, start)
            # An escape may stand for a lone surrogate, which UTF-8 rejects.
            found = json.loads(json.dumps(found, ensure_ascii=False).encode(errors="replace"))
        except (ValueError, RecursionError):
            found, end = None, start + 1
        yield found
        start = text.find("{", end)


def parse_reply(content: str, kind: type[ReplyT]) -> ReplyT:
    """The first object of this kind in a reply. Raises `ValueError` with why there is none."""
    problem = None
    for found in json_objects_in(content):
        try:
            return kind.model_validate(found)
        except ValidationError as error:
            problem = problem or ("it is not valid JSON" if found is None else first_problem(error))
    raise ValueError(problem or "it holds no JSON object")
