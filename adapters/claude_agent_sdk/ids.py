"""The id of the session that holds a conversation: the SDK's own id, `@`, and a hash of the project key.

A project key is a path or a tenant's name, and an id cannot be erased. So only the hash is kept.
"""

import re
from hashlib import sha256

from rlmlog.core.errors import InvalidInput

# Capitals are left out: two ids must not meet on a case-blind file system.
_PLAIN = re.compile(r"[a-z0-9_][a-z0-9_-]{0,63}")


def log_id(project_key: str, session_id: str) -> str:
    if _PLAIN.fullmatch(_checked(session_id, "session_id")):
        return session_id + project_suffix(project_key)
    readable = re.sub("[^a-z0-9_-]", "_", session_id[:64].lower())[:64].lstrip("-") or "_"
    return f"{readable}={_hash(session_id)}{project_suffix(project_key)}"


def project_suffix(project_key: str) -> str:
    return f"@{_hash(_checked(project_key, 'project_key'))}"


def plain_id(session: str) -> str | None:
    """The SDK's id, if the session's id has it unchanged."""
    head = session.rpartition("@")[0]
    return head if _PLAIN.fullmatch(head) else None


def _hash(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def _checked(text: str, what: str) -> str:
    if not isinstance(text, str):
        raise InvalidInput(f"{what} must be a str, not {type(text).__name__}")
    return text
