"""The ways from this machine to a PostgreSQL server and its files."""

from rlmlog.core.ports.store import Footprint
from rlmlog.stores.postgres.connection import Connection, Connections

# Only a privileged role is shown where they are, so the usual places are named too.
_USUAL_PLACES = ("/var/lib/postgresql", "/var/lib/pgsql", "/var/lib/postgres", "/run/postgresql")
_PLACES = """SELECT name, setting FROM pg_catalog.pg_settings
             WHERE name IN ('data_directory', 'unix_socket_directories')"""


async def footprint(database: Connections, connection: Connection) -> Footprint:
    info, asked_for_password = connection.info, connection.pgconn.used_password
    by_socket = info.host.startswith(("/", "@"))
    if not (by_socket or info.hostaddr.startswith("127.") or info.hostaddr == "::1"):
        return Footprint((), None if asked_for_password else info.port, not asked_for_password)
    stated: dict[str, str] = dict(await database.execute(connection, _PLACES))
    folders = [info.host, "/tmp", *map(str.strip, stated.get("unix_socket_directories", "").split(","))]
    sockets = [f"{folder}/.s.PGSQL.{info.port}" for folder in folders if folder.startswith("/")]
    paths = (*_USUAL_PLACES, *filter(None, [stated.get("data_directory")]), *sockets)
    return Footprint(paths, info.port, not (asked_for_password or by_socket))
