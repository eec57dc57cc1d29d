"""The PostgreSQL store."""

from rlmlog.core.errors import MissingExtra

try:
    import psycopg_pool  # noqa: F401
except ImportError:
    raise MissingExtra("postgres") from None

from rlmlog.stores.postgres.store import PostgresStore
from rlmlog.stores.postgres.url import without_password

__all__ = ["PostgresStore", "open_location"]


def open_location(address: str) -> PostgresStore:
    store = PostgresStore(url := f"postgresql:{address}")
    store.location, store.import_worker_location = without_password(url), url
    return store
