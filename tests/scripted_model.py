"""A script that stands in for a model with tools, and ideas for it on the shop with hidden noise."""

import re
from itertools import product

import numpy as np

from chat_server import calls, last_results
from ruleagent.logs.shop import TITLE_WORDS

HIDDEN_IDEAS = [
    {"when": "played_seconds / clip_seconds < ?", "label": "Clips that were skipped early count less"},
    {"when": "title contains 'FREE'", "label": "Bait counts less"},
]


def trying(ideas):
    """It tries each in turn, commits whatever passes, and then finishes."""
    left = list(ideas)

    def reply(request):
        if passed := re.match(r"trial: (\d+)\npassed: True", "".join(last_results(request))):
            return calls(("commit", {"trial": int(passed[1])}))
        return calls(("try_rules", {"rules": [left.pop(0)]})) if left else calls(("finish", {}))

    return reply


def meaningless_ideas(count, seed):
    """On columns and words that the simulator draws at random: of rows, of items, and of both."""
    words = [f"title contains '{word}'" for group in TITLE_WORDS for word in group]
    columns = [f"device = '{each}'" for each in ("phone", "desktop", "tablet")]
    columns += ["ab_group = 'a'", "ab_group = 'b'", "screen_width < ?", "screen_width > ?"]
    forms = [f"{form}(screen_width)" for form in ("vs_user", "vs_item")]
    single = [{"when": each} for each in (*words, *columns, *(f"{form} > ?" for form in forms))]
    single += [{"by": each} for each in ("screen_width", *forms)]
    couples = [{"when": f"{one} and {other}"} for one, other in product(words, columns)]
    random = np.random.default_rng(seed)
    return [*random.permutation(single), *random.permutation(couples)][:count]
