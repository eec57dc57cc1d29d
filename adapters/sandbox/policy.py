"""What cells may reach. The fork server loads this before it reports, so it imports little."""

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

Access = Literal["read", "write", "hide"]
Mechanism = Literal["namespaces", "landlock", "seatbelt"]


class Unconfinable(Exception):
    """This mechanism cannot apply this policy here."""


class Policy(NamedTuple):
    """Paths are absolute and free of links, except in `pinned`."""

    rules: dict[str, Access]
    """The deepest one above a path decides. With none, it can be read."""
    temporary: list[str]
    """Those of the writable paths that all programs share."""
    store: list[str]
    """Those of the hidden paths that no setting shows."""
    sockets: list[str]
    """Other programs' Unix sockets, which are hidden too."""
    pinned: list[str]
    """Paths as the user spelt them. No folder or link on the way to one may be moved."""
    links: dict[str, str]
    """Links that are shown inside a hidden folder, with their targets."""
    probes: list[str]
    """Files of the store. If a confined process can open one, no cell runs."""
    network: bool
    port: int | None
    """The TCP port of the store's server, which is closed where the mechanism can."""
    port_must_close: bool
    spare_temporary: str | None
    """For a mechanism that cannot grant the usual temporary space."""
    withheld: Sequence[str] = ()
    """The names of the user's environment variables that cells do not get."""

    def access(self, path: str) -> Access:
        return self.rules.get(self.deciding(path), "read")

    def deciding(self, path: str) -> str:
        """The path of the rule that decides."""
        return next((above for above in (path, *parents(path)) if above in self.rules), "/")

    def protected(self) -> list[str]:
        """The paths that cells may not move, nor any folder or link on the way to them."""
        return [*self.pinned, *(path for path, access in self.rules.items() if access != "write")]

    def in_order(self) -> list[tuple[str, Access]]:
        """Each rule comes after those above it."""
        return sorted(self.rules.items(), key=lambda rule: len(rule[0]))


def parents(path: str) -> list[str]:
    """The nearest first."""
    found = []
    while path != (path := os.path.dirname(path)):
        found.append(path)
    return found


def is_beneath(path: str, directory: str) -> bool:
    return path != directory and path.startswith(directory.rstrip("/") + "/")
