"""The YAML of rule files: no aliases or repeated keys, and each curve on one line."""

from typing import Any

import yaml


class RuleLoader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        # A few aliases can expand to billions of rules.
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases (*name) are not supported; write the value out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError(f"a key is repeated in the block at line {node.start_mark.line + 1}")
        return mapping


class OneLine(list[list[float]]):
    pass


class RuleDumper(yaml.SafeDumper):
    pass


RuleDumper.add_representer(
    OneLine, lambda dumper, points: dumper.represent_sequence("tag:yaml.org,2002:seq", points, True)
)
