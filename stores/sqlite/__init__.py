"""The SQLite store."""

from rlmlog.stores.disk import store_path
from rlmlog.stores.sqlite.store import SqliteStore

__all__ = ["SqliteStore", "open_location"]


def open_location(path: str) -> SqliteStore:
    store = SqliteStore(store_path(path))
    store.location = store.import_worker_location = f"sqlite:{store.path}"
    return store
