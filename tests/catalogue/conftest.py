import pytest

import rlmlog
from rlmlog.stores.catalogue import sqlite
from support import postgres


@pytest.fixture(params=["jsonl", "sqlite", "postgres", "memory"])
def location(request, tmp_path, monkeypatch):
    """Every file store gets a catalogue file, however small. The one in memory stands for a plug-in's."""
    monkeypatch.setattr(sqlite, "SMALL_SESSIONS", 0)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    if request.param == "postgres":
        return postgres.shared_server().url(postgres.new_schema())
    return {"jsonl": f"{tmp_path}/store", "sqlite": f"{tmp_path}/store/s.db", "memory": "memory:"}[request.param]


@pytest.fixture
async def store(location):
    async with rlmlog.open_store(location) as store:
        yield store
