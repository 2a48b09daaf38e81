"""The YAML of rule files: no aliases or repeated keys, and each curve on one line."""

from typing import Any

import yaml

_TEXT_KEYS = ("id", "label", "why", "user", "item", "time")


class RuleLoader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        # A few aliases can expand to billions of rules.
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases (*name) are not supported; write the value out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        for key, value in node.value:
            # Or the id 1.10 would be 1.1, and the column no would be false.
            if (
                key.value in _TEXT_KEYS
                and isinstance(value, yaml.ScalarNode)
                and not value.tag.endswith(":null")
            ):
                value.tag = "tag:yaml.org,2002:str"
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError(f"a key is repeated in the block at line {node.start_mark.line + 1}")
        return mapping


def line_of(text: str, path: tuple[int | str, ...]) -> int:
    """Of the value at these keys and places, or of the nearest above it that is written."""
    node: Any = yaml.compose(text, RuleLoader)
    for step in path:
        if isinstance(node, yaml.MappingNode):
            node = next((value for key, value in node.value if key.value == step), node)
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
    return int(node.start_mark.line) + 1


class OneLine(list[object]):
    pass


class RuleDumper(yaml.SafeDumper):
    pass


RuleDumper.add_representer(
    OneLine, lambda dumper, points: dumper.represent_sequence("tag:yaml.org,2002:seq", points, True)
)
