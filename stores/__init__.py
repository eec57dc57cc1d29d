"""Stores: ordered lines of bytes behind the port in `rlmlog.core.ports.store`."""

import os
import re

from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store


def open_store(location: str | os.PathLike[str]) -> Store:
    """The store at `jsonl:DIR`, `sqlite:FILE`, `postgresql://...`, `memory:` or a bare path. Use it in `async with`.

    Nothing is created until something is written.
    """
    text = os.fspath(location)
    scheme, path = "", text
    if prefixed := re.fullmatch(r"([a-z][a-z0-9+]*):(.*)", text, re.DOTALL | re.IGNORECASE):
        scheme, path = prefixed[1].lower(), prefixed[2]
    if scheme == "memory":
        from rlmlog.stores.memory import MemoryStore

        return MemoryStore()
    if scheme in ("postgresql", "postgres"):
        from rlmlog.stores.postgres import PostgresStore

        return PostgresStore(text)
    if scheme not in ("", "jsonl", "sqlite"):
        raise InvalidInput(f"unknown kind of store {scheme!r}: use jsonl:DIR, sqlite:FILE, postgresql://... or memory:")
    if not path or path.startswith("//"):
        raise InvalidInput("a store needs a path right after its colon, as in jsonl:sessions or sqlite:/data/agents.db")
    path = os.path.abspath(os.path.expanduser(path))
    if scheme == "sqlite" or (not scheme and path.endswith((".db", ".sqlite"))):
        from rlmlog.stores.sqlite.store import SqliteStore

        return SqliteStore(path)
    from rlmlog.stores.jsonl.store import JsonlStore

    return JsonlStore(path)
