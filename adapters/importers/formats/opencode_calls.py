"""The usage of OpenCode's model calls. What its counts include has changed over the versions."""

import re
from typing import Any

from rlmlog.core import missing
from rlmlog.core.metering import disjoint_usage
from rlmlog.core.usage import CUT_OFF, UNKNOWN, Usage

# Until these versions, `input` included cache reads and `output` reasoning wherever the provider's own counts did.
_INPUT_SPLIT, _OUTPUT_SPLIT = (1, 0, 62), (1, 3, 16)
_INPUT_SPLIT_ON, _OUTPUT_SPLIT_ON = "2025-11-12", "2026-04-04"
_ANTHROPIC_HOSTS = ("anthropic", "amazon-bedrock", "google-vertex-anthropic")
_GOOGLE_HOSTS = ("google", "google-vertex")
_REFUSALS = ("ProviderAuthError", "ContextOverflowError")


def _counts(tokens: dict[str, Any]) -> list[int]:
    cache = tokens.get("cache") or {}
    values: tuple[Any, ...] = (
        *map(tokens.get, ("input", "output", "reasoning")),
        cache.get("read"),
        cache.get("write"),
    )
    return [int(value) if type(value) in (int, float) and value > 0 else 0 for value in values]


def stated_tokens(tokens: dict[str, Any] | None) -> int:
    """As OpenCode adds them to its session's totals."""
    return sum(_counts(tokens or {}))


def version_of(text: str) -> tuple[int, ...]:
    """Empty for a development build, which may be of any age."""
    found = re.match(r"(?!0\.0\.0)(\d{1,9})\.(\d{1,9})\.(\d{1,9})", text)
    return tuple(map(int, found.groups())) if found else ()


def writer_of(message: dict[str, Any], at: str, session: tuple[int, ...], is_copy: bool) -> tuple[int, ...]:
    """A session has the version that began it. What it copied or migrated may be older, and what it added newer."""
    is_migrated = "role" not in message
    if (is_copy or is_migrated) and at < _OUTPUT_SPLIT_ON:
        return _INPUT_SPLIT if at >= _INPUT_SPLIT_ON else (1,)
    if is_migrated or not session:
        return ()
    return max(session, _INPUT_SPLIT) if "agent" in message else session


def usage_of(
    tokens: dict[str, Any], cost: object, host: str, model: str, version: tuple[int, ...]
) -> tuple[Usage, bool]:
    """Also whether OpenCode has priced some tokens twice. Then its cost is left out."""
    fresh, output, reasoning, read, written = _counts(tokens)
    total, is_anthropic = tokens.get("total"), host in _ANTHROPIC_HOSTS or (host == "opencode" and "claude" in model)
    is_old = total is None and bool(version) and not is_anthropic
    has_reads = is_old and version < _INPUT_SPLIT and fresh >= read > 0
    has_reasoning = 0 < reasoning <= output and (
        total == fresh + output + read + written or (is_old and version < _OUTPUT_SPLIT and host not in _GOOGLE_HOSTS)
    )
    cache = dict(tokens.get("cache") or {})
    fields = tokens | {"cacheRead": cache.pop("read", 0), "cacheWrite": cache.pop("write", 0), "cache": cache}
    fields["totalTokens"] = fields.pop("total", None)
    if has_reads:
        fields["input"] = fresh - read
    if reasoning and not has_reasoning:
        fields["output"] = output + reasoning
    is_overpriced = has_reads or has_reasoning
    # A cost of 0 is how OpenCode says that it has no price.
    usage = disjoint_usage(fields | {"cost": None if is_overpriced else cost or None})[0].usage
    if has_reasoning and total is None and ("gemini" in model or "grok" in model):  # Their hosts differ in this.
        usage = usage.lacking(f"{missing.UNKNOWN_FIELD}:reasoning")
    return usage, is_overpriced and bool(cost)


def was_aborted(error: dict[str, Any]) -> bool:
    return "abort" in str(error.get("name") or error.get("type")).lower()


def usage_of_failure(error: dict[str, Any], has_begun: bool) -> Usage | None:
    """None if the request was refused, which costs nothing."""
    status = error.get("status") or (error.get("data") or {}).get("statusCode") or 0
    if has_begun or not (status or error.get("name") in _REFUSALS):
        return CUT_OFF
    return UNKNOWN.lacking(missing.GATEWAY) if status >= 500 else None
