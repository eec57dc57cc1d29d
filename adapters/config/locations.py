"""Where things are kept when the user names no place."""

import os
from pathlib import Path

import platformdirs

from rlmlog.core.ports.store import Store


def data_directory() -> Path:
    return platformdirs.user_data_path("rlmlog")


def cells_cache_directory() -> Path:
    return platformdirs.user_cache_path("rlmlog") / "cells"


def default_store() -> str:
    return os.environ.get("RLMLOG_STORE") or f"jsonl:{data_directory() / 'sessions'}"


def agents_directory(store: Store, session: str) -> Path:
    """Where the session's agents keep their files and variables on this machine."""
    return Path(store.directory(session) or data_directory() / "files" / store.namespace / session)


def other_directories(store: Store, session: str) -> list[Path]:
    """Other places with a session of this id. One may be this session's, from when its store was spelt another way."""
    if store.in_memory or store.directory(session):
        return []
    namespaces = (data_directory() / "files").glob("*")
    return [namespace / session for namespace in namespaces if namespace.name != store.namespace]
