"""Finding likely credentials in a text, with Kingfisher's rules. Its validators, which use the network, never run."""

import functools
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from kingfisher_sdk import Finding, Rules, Scanner

from rlmlog.core.masking import is_made_of_words

_OWN_RULES = Path(__file__).with_name("secret_rules.yml")
# Kingfisher hides the second half of a pair, which is mostly an account's name or address. These are the secret half.
_SECRET_HALF = re.compile(r"-(?:secret|secret-access-key|security-token|passphrase|consumer-key)$")
_OF_PASSWORDS = re.compile("assignment|authorization|curl-auth|credential-uri|password|passphrase")
# Many rules want a space or a quote after a key, as in source code. In prose and URLs, these end one too.
_ENDINGS = bytes.maketrans(b",)]}<>&*|:?!\x1b", b" " * 13)
# The rest of a value that is in quotes or tags, or else of its word.
_REST_OF_VALUE = {
    **{quote: re.compile(rb"[^\n]{0,200}?(?=%c(?:[\s,;:.)}\]]|$))" % quote) for quote in b"\"'`"},
    ord(">"): re.compile(rb"[^\n<]{0,200}(?=</)"),
}
_REST_OF_WORD = re.compile(rb"(?:[\xc3-\xdf][\w\x80-\xff!@#%^*~$+/=-]*)?")
_PLACEHOLDER = re.compile(
    r"(?i:example|redacted|\[masked|placeholder|change_?-?me|x{6}|[-_]x{4}|(?<![a-z\d])(?:your|fake|dummy|sample|mock)[-_])"
    r"|\*{3}|\.{3}|…|^[$<{%]|\$[{(]|0{12}"
)
_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{4,}(?![a-z])")
_VOWEL = re.compile("[aeiouy]", re.IGNORECASE)
_HEX_OR_AWS_ID = re.compile("[0-9a-fA-F-]{16,}|A[KS]IA.{16}")
_PATH_OR_ADDRESS = re.compile(r"~?/[a-z]+/|\w+://")
_NAME_IN_CODE = re.compile(r"\*?_*[a-z]+\d{0,3}(?:[._]+[A-Za-z]+\d{0,3})+|[\w.]*(?:Key|Token)[\w.]*")
_BASE64 = re.compile(rb"[A-Za-z0-9+/]{100}")
_KEY_MATERIAL = re.compile("[A-Za-z0-9+/]{40}")
_NAME_BEFORE = re.compile(rb"""([A-Za-z_][\w.-]{0,39})["']? *(?::=|=>|=|:) ?["'`]?$""")
# Tokens that are cursors, or that are meant to be public.
_NOT_A_CREDENTIAL = re.compile(r"(?i)page|next|continu|cursor|sync|csrf|xsrf|public|publish|idempot|cancel|progress")
_LONGEST_RUN = 7
_STARS = "*" * 8


class Match(NamedTuple):
    text: str
    rule: str
    masked: str


@functools.cache
def _scanner() -> Scanner:
    return Scanner(Rules([_OWN_RULES]))


def matches(text: str) -> list[Match]:
    """Each is a part of the text as it stands, so that it can be erased. No two overlap."""
    # With NULs, Kingfisher might take the text for UTF-16, and its offsets would be those of another text.
    raw = f" {text}\n".encode(errors="replace").replace(b"\0", b" ")
    found = _scanner().scan(raw)
    spaced = raw.translate(_ENDINGS).replace(b". ", b"  ").replace(b".\n", b" \n").replace(b'."', b' "')
    spaced_only = [one for one in _scanner().scan(spaced) if not _OF_PASSWORDS.search(one.rule_id)]
    kept: list[Match] = []
    taken = bytearray(len(raw) if found or spaced_only else 0)
    for finding in sorted([*found, *spaced_only], key=_precedence):
        for start, end, match in _judged(finding, raw):
            if taken.find(1, start, end) < 0:
                taken[start:end] = b"\1" * (end - start)
                kept.append(match)
    return kept


def _precedence(finding: Finding) -> tuple[bool, bool, bool, int, str]:
    """An issuer's rule says more than ours. A password goes before its whole URL, as it may also stand alone."""
    rule = finding.rule_id
    is_vague = rule.endswith(("assignment", "connection-string"))
    return (
        rule.startswith("rlmlog.") and rule != "rlmlog.url-password",
        is_vague,
        finding.confidence != "high" and rule != "rlmlog.url-password",
        -len(finding.secret),
        rule,
    )


def _judged(finding: Finding, raw: bytes) -> Iterator[tuple[int, int, Match]]:
    """The finding with its place, unless it is a false alarm."""
    rule = re.sub(r"^(?:betterleaks\.|veles\.secrets/|rlmlog\.)|\.\d+$", "", finding.rule_id)
    is_own = finding.rule_id.startswith("rlmlog.")
    secret = finding.secret.rstrip(".:") if is_own else finding.secret
    if not (finding.visible or _SECRET_HALF.search(rule)) or not _looks_real(secret, rule, is_own):
        return
    start, end = finding.location["start_offset"], finding.location["end_offset"]
    if finding.is_base64_encoded:
        if not is_own:
            yield start, end, Match(raw[start:end].decode(errors="replace"), f"{rule} in base64", _STARS)
        return
    if (start := raw.find(secret.encode(), start, end)) < 0:  # It reaches over a mark that was read as a space.
        return
    end = start + len(secret.encode())
    if rule == "assignment":
        rest = _REST_OF_VALUE.get(raw[start - 1], _REST_OF_WORD).match(raw, end) or _REST_OF_WORD.match(raw, end)
        secret = raw[start : (end := rest.end() if rest else end)].decode(errors="replace")
    if _BASE64.match(raw, end) or _BASE64.fullmatch(raw, max(start - 100, 0), start):  # An image holds anything.
        return
    masked = secret[:4] * (len(secret) >= 20 and not _OF_PASSWORDS.search(rule)) + _STARS
    if rule == "assignment" and (name := _NAME_BEFORE.search(raw, max(start - 90, 0), start)):
        if _NOT_A_CREDENTIAL.search(name[1].decode()) or raw[end] in b"([":
            return
        masked = f"{name[1].decode()}={masked}"
    yield start, end, Match(secret, rule, masked)


def _looks_real(secret: str, rule: str, is_own: bool) -> bool:
    if _is_a_placeholder(secret):
        return False
    if rule == "private-key":
        return bool(_KEY_MATERIAL.search(secret))
    if is_own:
        return _share_of_words(secret) <= 0.7 and (rule != "assignment" or _is_a_value(secret))
    return _share_of_words(secret) <= 0.9


def _is_a_placeholder(secret: str) -> bool:
    """Made-up keys count up, as in `abcdefgh`."""
    steps = bytes(ord(second) - ord(first) == 1 for first, second in pairwise(secret[:200].lower()))
    return bool(_PLACEHOLDER.search(secret)) or b"\1" * _LONGEST_RUN in steps


def _share_of_words(secret: str) -> float:
    """High for names in code, and for the values in tests."""
    if _HEX_OR_AWS_ID.fullmatch(secret):
        return 0
    words = [word for word in _WORD.findall(secret) if _VOWEL.search(word)]
    return sum(map(len, words)) / (sum(map(str.isalnum, secret)) or 1)


def _is_a_value(secret: str) -> bool:
    """Not a number, a name, a path, an address or a stand-in such as `secret123`."""
    if _PATH_OR_ADDRESS.match(secret) or ("123" in secret and is_made_of_words(secret.removeprefix("sk-"))):
        return False
    if re.search(r"\d", secret):
        return bool(re.search("[A-Za-z]", secret)) and not _NAME_IN_CODE.fullmatch(secret)
    changes_of_case = len(re.findall("[a-z][A-Z]", secret))
    return len(secret) >= 12 and changes_of_case > 1 and "." not in secret and _share_of_words(secret) < 0.5
