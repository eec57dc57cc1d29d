"""Stores: ordered lines of bytes behind the port in `rlmlog.core.ports.store`."""

import os
import pkgutil
import re
from collections.abc import Callable
from hashlib import sha256

from rlmlog.core.errors import InvalidInput, PluginError
from rlmlog.core.ports.entry_points import Plugins
from rlmlog.core.ports.store import Store
from rlmlog.stores.disk import check_path

Opener = Callable[[str], Store]
STORES: Plugins[Opener] = Plugins("rlmlog.stores", callable, "a function or a class that takes a location")
# Our own entry points again. Reading the metadata of every installed package would slow each command by a sixth.
BUILT_IN = {
    "jsonl": "rlmlog.stores.jsonl:open_location",
    "memory": "rlmlog.stores.memory:open_location",
    "postgres": "rlmlog.stores.postgres:open_location",
    "postgresql": "rlmlog.stores.postgres:open_location",
    "sqlite": "rlmlog.stores.sqlite:open_location",
}
_SCHEME = re.compile("[a-z][a-z0-9+]*")


def open_store(location: str | os.PathLike[str]) -> Store:
    """The store at `jsonl:DIR`, `sqlite:FILE`, `postgresql://...`, `memory:`, a plug-in's `NAME:...`, or a bare path.

    Use it in `async with`. Nothing is created until something is written.
    """
    scheme, rest = _split(check_path(location, "a store's location"))
    if scheme in BUILT_IN:
        opener: Opener = pkgutil.resolve_name(BUILT_IN[scheme])
        return opener(rest)
    if scheme not in STORES:
        known = ", ".join(f"{name}:" for name in STORES.names())
        raise InvalidInput(f"unknown kind of store {scheme!r}: use one of {known}, or install its plug-in")
    store = STORES[scheme](rest)
    if not isinstance(store, Store):
        raise PluginError(f"the store plug-in {scheme!r} gave a {type(store).__name__}: it must return an rlmlog.Store")
    if store.namespace == Store.namespace:
        # Otherwise two such stores would share their agents' files, and removing a session would take the other's.
        store.namespace = f"{scheme}-{sha256(os.fsencode(rest)).hexdigest()[:16]}"
    return store


def _split(location: str) -> tuple[str, str]:
    """The scheme and what follows its colon. In `run-12:30`, what stands before the colon is only part of a path."""
    start, colon, rest = location.partition(":")
    if colon and (_SCHEME.fullmatch(scheme := start.lower()) or scheme in STORES):
        return scheme, rest
    if re.search(r"(^|\s)(password|dbname)\s*=", location):  # It would become a folder, named with its password.
        raise InvalidInput("give a PostgreSQL store as a URL: postgresql://USER:PASSWORD@HOST/DATABASE")
    return "sqlite" if location.rstrip("/").endswith((".db", ".sqlite")) else "jsonl", location
