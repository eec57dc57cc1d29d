"""Applying a policy to the fork server and its kernels, and checking that it holds."""

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

from rlmlog.adapters.sandbox import landlock, namespaces
from rlmlog.adapters.sandbox.policy import Mechanism, Policy, Unconfinable

MECHANISMS: tuple[Mechanism, ...] = ("seatbelt",) if sys.platform == "darwin" else ("namespaces", "landlock")
"""The strongest first."""


class Confinement(NamedTuple):
    mechanism: Mechanism
    policy: Policy

    def enter(self, inside_only: Iterable[int]) -> None:
        """In the fork server, while it has one thread. Raises `Unconfinable` or `OSError`."""
        host = os.getppid()
        if self.mechanism == "namespaces":
            namespaces.enter(self.policy, inside_only)
            landlock.close_connections(self.policy)
        else:
            if self.mechanism == "landlock":
                landlock.enter(self.policy)
            with contextlib.suppress(PermissionError):
                os.kill(host, 0)
                raise Unconfinable("a confined process could still signal its host")
        self._require_store_hidden()

    def enter_kernel(self) -> None:
        if self.mechanism != "seatbelt":
            landlock.isolate_kernel(alone=self.mechanism == "landlock")
        self._require_store_hidden()

    def _require_store_hidden(self) -> None:
        for path in self.policy.probes:
            for flags in (os.O_RDONLY, os.O_WRONLY):
                with contextlib.suppress(OSError):
                    os.close(os.open(path, flags | os.O_NONBLOCK))
                    raise Unconfinable(f"a confined process could still open {path}")
