"""The invariants by name, and the error that is raised when one is broken."""

import traceback
from pathlib import Path

from rlmlog.core.errors import DamagedLog

INVARIANTS = {
    "durable": "nothing acknowledged is lost",
    "atomic": "no commit is half applied",
    "idempotent": "recovering twice adds nothing",
    "accounts": "accounts reconcile at every seq",
    "notices": "each run ends in one notice",
    "mail": "each message is delivered once",
    "cancel": "no call starts after a cancel",
    "requests": "every prefix gives a valid request",
    "cells": "no cell runs twice",
    "approvals": "each request is decided once, and nothing starts without its yes",
    "commands": "each call with a key lands once",
    "snapshots": "a snapshot equals the full fold",
    "ends": "every session that should end does",
    "locks": "a lock dies with its owner",
    "readable": "the log stays readable",
    "losses": "a lost end of the log fails verify and marks the totals",
    "displaced": "a writer whose log was taken away stops, and spares what was put back",
    "leftovers": "a killed fork, erasure or removal leaves nothing that cannot be finished",
    "readers": "reading changes no byte",
    "model": "the session agrees with the naive model",
    "errors": "nothing fails unexpectedly",
}


class Violation(AssertionError):
    """`invariant` is a key of `INVARIANTS`, or the name of a user's function."""

    def __init__(self, invariant: str, detail: str) -> None:
        super().__init__(invariant, detail)
        self.invariant, self.detail = invariant, detail

    def __str__(self) -> str:
        return f"{INVARIANTS.get(self.invariant, self.invariant)}: {self.detail}"

    @classmethod
    def of(cls, error: BaseException, invariant: str = "errors") -> "Violation":
        if isinstance(error, Violation):
            return error
        if isinstance(error, DamagedLog):
            return cls("readable", f"event {error.seq} is damaged: {error.reason}")
        frames = traceback.extract_tb(error.__traceback__)[-1:]
        place = "".join(f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in frames)
        return cls(invariant, f"{type(error).__name__}: {error}{place}")
