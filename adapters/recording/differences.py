"""Where a request differs from the recorded one that was due."""

import json
from itertools import zip_longest
from typing import Any

_AROUND = 60
_ABSENT = object()


def first_difference(recorded: bytes, sent: bytes) -> str:
    try:
        found = _in_values(json.loads(recorded), json.loads(sent), "")
    except (ValueError, RecursionError):
        found = None
    return found or _shown("the bytes", recorded.decode(errors="replace"), sent.decode(errors="replace"))


def _in_values(was: Any, now: Any, path: str) -> str | None:
    if isinstance(was, dict) and isinstance(now, dict):
        parts = ((was.get(key, _ABSENT), now.get(key, _ABSENT), f"{path}.{key}") for key in {**was, **now})
    elif isinstance(was, list) and isinstance(now, list):
        parts = ((*pair, f"{path}[{place}]") for place, pair in enumerate(zip_longest(was, now, fillvalue=_ABSENT)))
    elif was == now:
        return None
    else:
        return _shown(
            path.lstrip("."),
            *("(absent)" if one is _ABSENT else json.dumps(one, ensure_ascii=False) for one in (was, now)),
        )
    return next(filter(None, (_in_values(*part) for part in parts)), None)


def _shown(where: str, was: str, now: str) -> str:
    at = next((place for place, (old, new) in enumerate(zip_longest(was, now)) if old != new), 0)
    start, end = max(at - _AROUND, 0), at + _AROUND
    was, now = ("..." * bool(start) + text[start:end] + "..." * (len(text) > end) for text in (was, now))
    return f"{where}\n  recorded: {was}\n  now:      {now}"
