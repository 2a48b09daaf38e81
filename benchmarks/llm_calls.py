"""The calls of a default run with a language model, on simulated logs of two sizes.

The model is the tests' scripted server. It plans, reviews pairs and proposes no rule of its own.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from common import parser, record

import ruleagent

ROWS_PER_USER = 32


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from chat_server import ChatServer, rules

    flags = parser(__doc__, seeds=1, needs_data=False)
    flags.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000])
    arguments = flags.parse_args()
    rows: list[dict[str, Any]] = []
    for seed in arguments.seeds:
        for size in arguments.rows:
            log = ruleagent.simulate_shop(users=size // ROWS_PER_USER, seed=seed).log[:size]
            with ChatServer() as server, tempfile.TemporaryDirectory() as cache:
                server.script["rules"] = rules()
                options = {"llm": "scripted", "base_url": server.url, "llm_cache": cache}
                summary = ruleagent.discover(log, seed=seed, threads=arguments.threads, **options).summary
            row = {"rows": len(log), "requests": len(server.requests), "calls": summary["llm"]["calls"]}
            record(arguments, "llm_calls", rows, row | summary["search"])


if __name__ == "__main__":
    main()
