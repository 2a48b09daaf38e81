"""Calls the tools as the MCP server does."""

import json

import pytest

from ruleagent.runs.steps.mcp_session import McpSession, Permissions
from searches import quick_verdicts


def rule_file(folder, rules):
    (folder / "rules.yaml").write_text(json.dumps({"format_version": 2, "rules": rules}))
    return str(folder / "rules.yaml")


class Client:
    """Its tools go on from the given rules, as the built-in search is cut to nothing."""

    def __init__(self, **permissions):
        self._toolbox = McpSession(Permissions(threads=1, **permissions)).toolbox

    def __getattr__(self, tool):
        def call(**arguments):
            with pytest.MonkeyPatch.context() as patch, quick_verdicts():
                patch.setattr("ruleagent.agent.loop.PATIENCE", 0)
                return json.loads(json.dumps(self._toolbox.call(tool, arguments), allow_nan=False))

        return call

    def tries(self, *retire, **rule):
        return self.try_rules(rules=[rule] if rule else [], retire=retire)

    def keeps(self, *retire, **rule):
        return self.commit(trial=self.tries(*retire, **rule)["trial"])["rules"]
