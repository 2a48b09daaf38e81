"""How long to wait before a failed request is sent again."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from ruleagent.core.threads import stop_if_abandoned

_WAITS_AFTER_FAILURE = (0.5, 1, 2)
# Most limits are by the minute, so these add up to more than one.
_WAITS_AFTER_RATE_LIMIT = (2, 4, 8, 16, 32, 32)
_LONGEST_WAIT = 120
_RETRY_DELAY = re.compile(r"retryDelay\W+(\d+(?:\.\d+)?)s")
_NAP_SECONDS = 0.2


class Retries:
    """Those of one request. Rate limits and failures are counted apart."""

    def __init__(self) -> None:
        self._after_failure = iter(_WAITS_AFTER_FAILURE)
        self._after_rate_limit = iter(_WAITS_AFTER_RATE_LIMIT)

    def next_wait(self, status: int | None = None, stated: float | None = None) -> float | None:
        """Seconds, or None to give up. There is no status where no response came."""
        if status is not None and status < 500 and status not in (408, 409, 429):
            return None
        usual = next(self._after_rate_limit if status == 429 else self._after_failure, None)
        if usual is None or stated is None:
            return usual
        return stated if stated <= _LONGEST_WAIT else None


def stated_wait(headers: Mapping[str, str], complaint: str) -> float | None:
    seconds = _wait_in(headers)
    if seconds is not None and seconds > 0:
        return seconds
    # Gemini rounds its delay down.
    return float(found[1]) + 1 if (found := _RETRY_DELAY.search(complaint)) else None


def _wait_in(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError, OverflowError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None


def pause(seconds: float) -> None:
    """In naps, as Ctrl-C does not wake a worker thread."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        stop_if_abandoned()
        time.sleep(min(left, _NAP_SECONDS))
