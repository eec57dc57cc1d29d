"""The PostgreSQL store."""

from rlmlog.core.errors import MissingExtra

try:
    import psycopg_pool  # noqa: F401
except ImportError:
    raise MissingExtra("postgres") from None

from rlmlog.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore", "open_location"]


def open_location(address: str) -> PostgresStore:
    store = PostgresStore(url := f"postgresql:{address}")
    store.import_worker_location = url
    return store
