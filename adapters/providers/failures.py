"""What a provider's error means for the run."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from rlmlog.core import missing
from rlmlog.core.ports.provider import Failure
from rlmlog.core.usage import NOTHING, UNKNOWN, Usage

# Plain "quota" and "billing" are not enough: errors for limits by the minute use both words.
_QUOTA = re.compile(
    "insufficient_quota|billing_error|billing_hard_limit|credit.balance|spend.limit|usage_limit_|API usage limits"
    "|budget_exceeded|insufficient (balance|credits)",
    re.IGNORECASE,
)
# Servers word it in dozens of ways, and nearly all name what is too large and say that it is.
_TOO_LARGE = r"exceed|too[ _](long|large|many)|(longer|larger|greater|more) than|over the|reduce the"
_OF_THE_REQUEST = r"context|prompt|\binputs?\b|messages|conversation|token[ _](limit|count)|model.s? (max|limit)"
_OVERFLOW = re.compile(
    rf"({_OF_THE_REQUEST}).{{0,60}}({_TOO_LARGE})|({_TOO_LARGE}).{{0,60}}({_OF_THE_REQUEST})"
    "|string_above_max_length|request_too_large|too many tokens|maximum (context|prompt|model) length"
    r"|context length is only|max_new_tokens. must be|range of input length|n_ctx|context length of only"
    r"|max_tokens must be at least 1, got -",
    re.IGNORECASE,
)
# A limit by the minute, a deadline or a bad setting, in the same words.
_NOT_AN_OVERFLOW = re.compile("rate.limit|per.min|throttl|too many requests|deadline|timed? ?out|image", re.IGNORECASE)
_BAD_SAMPLE = re.compile(
    "tool_use_failed|failed_generation|output_parse_failed|json_validate_failed|error parsing tool call", re.IGNORECASE
)
_OVERLOADED = re.compile("overloaded|rate.limit", re.IGNORECASE)
_BAD_KEY = re.compile("invalid_api_key|authentication_error|API key not valid|API_KEY_INVALID")
_FROM_UPSTREAM = re.compile("upstream|gateway|proxy|litellm|timed? ?out", re.IGNORECASE)
_AFTER_SENDING = re.compile("litellm.timeout|connection termination|remote reset", re.IGNORECASE)
_MODERATED = re.compile("moderation|flagged|content.(policy|filter)", re.IGNORECASE)


def classify(status: int | None, body: str) -> Failure:
    """`status` is None for an error that came inside a reply."""
    if status == 402 or _QUOTA.search(body):
        return "quota"
    if status == 401 or _BAD_KEY.search(body) or (status == 403 and not _MODERATED.search(body)):
        return "key"
    if _BAD_SAMPLE.search(body):
        return "transient"
    # Cerebras gives no body.
    if status == 413 or (status == 400 and not body):
        return "overflow"
    if status != 429 and _OVERFLOW.search(body) and not _NOT_AN_OVERFLOW.search(describe(body)):
        return "overflow"
    return "transient" if status is None or status in (408, 409, 429) or status >= 500 else "refused"


def is_overload(status: int | None, body: str) -> bool:
    return status in (429, 503, 529) or bool(_OVERLOADED.search(body))


def usage_of_refusal(status: int, body: str) -> Usage:
    if _BAD_SAMPLE.search(body):  # The model has written a reply, which the server could not read.
        return UNKNOWN.lacking(missing.NO_USAGE)
    return UNKNOWN.lacking(missing.GATEWAY) if _may_have_been_served(status, body) else NOTHING


def _may_have_been_served(status: int, body: str) -> bool:
    """Whether something in front of the model may have failed after passing the request on, so that it is billed.

    408, 501, 503 and 529 mostly turn a request away. A 500 with the API's own kind of error is free.
    """
    if status in (408, 503):
        return bool(_AFTER_SENDING.search(body))
    if status == 500:
        return describe(body) == body or bool(_FROM_UPSTREAM.search(body))
    return status > 500 and status not in (501, 529)


def describe(body: str) -> str:
    """The message in an error's body."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return body
    if not isinstance(found, dict):
        return body
    for field in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(field, found)
    return found if isinstance(found, str) else body


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks for. The caller caps them."""
    for name, unit in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) / unit):
                return max(0.0, seconds)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None
