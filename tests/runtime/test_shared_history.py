import pytest

from rlmlog import Session, Usage, copy, fork, usage
from rlmlog.stores.memory import MemoryStore

pytestmark = pytest.mark.anyio


async def test_what_copies_and_forks_have_in_common_is_counted_once():
    store = MemoryStore()

    async def spend(name, *counts):
        async with Session.open(store, name) as session:
            for count in counts:
                await session.record("root", "assistant", "ok", usage=Usage(input=count))

    async def inputs():
        return {row.group["session"]: row.usage.input for row in (await usage(store)).rows}

    await spend("a", 1, 2)
    await copy(store, "a", store, "b")
    assert await inputs() == {"a": 3}
    await spend("a", 10, 20)
    await spend("b", 100)
    await copy(store, "b", store, "c")
    await fork(store, "a", "f")
    await spend("f", 1000)
    await copy(store, "f", store, "g")
    assert await inputs() == {"a": 33, "b": 100, "f": 1000}
