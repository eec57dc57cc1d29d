"""The JSONL store."""

from rlmlog.stores.disk import store_path
from rlmlog.stores.jsonl.store import JsonlStore

__all__ = ["JsonlStore", "open_location"]


def open_location(path: str) -> JsonlStore:
    store = JsonlStore(store_path(path))
    store.location = store.import_worker_location = f"jsonl:{store.path}"
    return store
