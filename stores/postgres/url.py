"""Reading a PostgreSQL URL without ever quoting it, since it may hold a password."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode

import psycopg
from psycopg.conninfo import conninfo_to_dict

from rlmlog.core.errors import InvalidInput

DEFAULT_SCHEMA = "rlmlog"
_SCHEMA_PARAMETER = re.compile(r"(?<=[?&])schema=([^&]*)&?")
_WRITTEN_PASSWORD = re.compile(r"://[^:@/]*:([^@/]+)@|[?&](?:ssl)?password=([^&]+)")
# Without these, a host that vanishes is noticed after a quarter of an hour or more.
_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 15_000,
    "fallback_application_name": "rlmlog",
}


class Address(NamedTuple):
    parameters: dict[str, Any]
    schema: str | None
    secrets: set[str]


def parse(url: str) -> Address:
    schemas = _SCHEMA_PARAMETER.findall(url)
    try:
        given = conninfo_to_dict(_SCHEMA_PARAMETER.sub("", url).rstrip("?&"))
    except (psycopg.Error, UnicodeError):
        given = None
    # A bare @ or / in a password moves the rest of it into the host, port or database, which errors do quote.
    if (
        given is None
        or "@" in f"{given.get('host')}{given.get('dbname')}"
        or not re.fullmatch("[0-9,]*", str(given.get("port", "")))
    ):
        raise InvalidInput(
            "the store's URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE?schema=NAME: "
            "check its parameters, and percent-encode any @ / % or space in the password"
        )
    written = [password for found in _WRITTEN_PASSWORD.findall(url) for password in found]
    passwords = [*written, given.get("password"), given.get("sslpassword"), os.environ.get("PGPASSWORD")]
    return Address(
        {**_DEFAULTS, **given, "client_encoding": "utf8"},
        unquote(schemas[-1]) if schemas else None,
        {str(password) for password in passwords if password},
    )


def without_password(url: str) -> str:
    """It is built anew from the few parameters that name the store, so that no other can get into it."""
    parameters, schema, _ = parse(url)
    named = {key: parameters.get(key) for key in ("host", "port", "dbname", "user", "service")} | {"schema": schema}
    return f"postgresql://?{urlencode({key: value for key, value in named.items() if value}, quote_via=quote)}"


def check_schema(schema: str) -> str:
    if not isinstance(schema, str) or not re.fullmatch(r"(?!pg_)[A-Za-z0-9_-]{1,63}", schema):
        raise InvalidInput("a schema's name must be 1 to 63 of A-Z a-z 0-9 _ - and not start with pg_")
    return schema
