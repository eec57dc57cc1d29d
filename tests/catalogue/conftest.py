import copy

import pytest

import rlmlog
from rlmlog.stores.catalogue import sqlite
from rlmlog.stores.sqlite import store as sqlite_store
from support import postgres


@pytest.fixture(params=["jsonl", "sqlite", "postgres", "memory"])
def location(request, tmp_path, monkeypatch):
    """Every file store is treated as a large one. The one in memory stands for a plug-in's."""
    monkeypatch.setattr(sqlite, "SMALL_SESSIONS", 0)
    monkeypatch.setattr(sqlite, "_LOOP_SESSIONS", 0)
    monkeypatch.setattr(sqlite_store, "_FINE_TICK_NS", 15 * 10**6)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    if request.param == "postgres":
        return postgres.shared_server().url(postgres.new_schema())
    return {"jsonl": f"{tmp_path}/store", "sqlite": f"{tmp_path}/store/s.db", "memory": "memory:"}[request.param]


@pytest.fixture
async def store(location):
    async with rlmlog.open_store(location) as store:
        yield store


@pytest.fixture
async def other(store, location):
    """The same sessions, as another process has them."""
    async with rlmlog.open_store(location) as other:
        yield copy.copy(store) if store.in_memory else other
