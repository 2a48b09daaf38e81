"""How tools are described to a model, and how its calls are read: natively, or as JSON in its text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ruleagent.agent.reasoners.llm.prompting import fill
from ruleagent.agent.reasoners.llm.replies import mended, objects_in

_NAME_KEYS = ("tool", "name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    # An inlined JSON schema, which requires only the keys that a call cannot do without.
    parameters: dict[str, Any]
    # A leaner one for JSON replies, which requires every key and allows no others.
    plain_parameters: dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def native_specs(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    return [
        {
            "type": "function",
            "function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters},
        }
        for tool in tools
    ]


def described(tools: Sequence[Tool]) -> str:
    """For the system's text, with the form of a reply."""
    lines = [f"- {tool.name} {_sketch(tool.plain_parameters)}: {tool.description}" for tool in tools]
    return fill("json_tools", tools="\n".join(lines))


def _sketch(schema: dict[str, Any]) -> str:
    if "enum" in schema:
        shape = "|".join(map(str, schema["enum"]))
    elif "anyOf" in schema:
        shape = "|".join(map(_sketch, schema["anyOf"]))
    elif "items" in schema:
        shape = f"[{_sketch(schema['items'])}]"
    elif schema.get("type") == "object":
        keys = [f"{key}: {_sketch(inner)}" for key, inner in schema.get("properties", {}).items()]
        shape = "{" + ", ".join(keys) + "}"
    else:
        types = schema.get("type", "any")
        shape = "|".join(types) if isinstance(types, list) else types
    return f"{shape} ({schema['description']})" if "description" in schema else shape


def reply_schema(tools: Sequence[Tool]) -> dict[str, Any]:
    calls = [
        _strict_object(tool={"type": "string", "enum": [tool.name]}, arguments=tool.plain_parameters)
        for tool in tools
    ]
    return _strict_object(thought={"type": "string"}, call={"anyOf": calls})


def _strict_object(**properties: dict[str, Any]) -> dict[str, Any]:
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def as_json_reply(thought: str, call: ToolCall) -> str:
    reply = {"thought": thought, "call": {"tool": call.name, "arguments": call.arguments}}
    return json.dumps(reply, ensure_ascii=False)


def arguments_from(given: object) -> dict[str, Any] | None:
    """None unless they are an object, or JSON text for one. Some models encode that twice."""
    try:
        while isinstance(given, str):
            given = mended(json.loads(given.strip() or "{}", strict=False))
    except (ValueError, RecursionError):
        return None
    if given is None:
        return {}
    return given if isinstance(given, dict) else None


def calls_in_text(content: str) -> tuple[str, list[ToolCall]]:
    """The thought, and the calls: in the form that was asked for, or in one that models are trained on."""
    thought, calls = "", []
    for found in filter(None, objects_in(content)):
        thought = thought or str(found.get("thought") or "")
        inner = found.get("call") or found.get("function") or found
        calls += [
            call for each in (inner if isinstance(inner, list) else [inner]) if (call := _call_in(each))
        ]
    return thought, calls


def _call_in(found: object) -> ToolCall | None:
    if not isinstance(found, dict):
        return None
    name_key = next((key for key in _NAME_KEYS if isinstance(found.get(key), str)), None)
    beside_name = {key: value for key, value in found.items() if key not in (name_key, "thought")}
    arguments = arguments_from(next((found[key] for key in _ARGUMENT_KEYS if key in found), beside_name))
    return None if name_key is None or arguments is None else ToolCall(found[name_key], arguments)
