"""Following a store, for a process that asks about it again and again."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rlmlog.adapters.operations.search_index import SearchIndex, indexes
from rlmlog.core.ports.store import Store
from rlmlog.runtime.catalogue.follower import Follower


@asynccontextmanager
async def follow_store(store: Store) -> AsyncIterator[Follower]:
    """Meanwhile, questions about this store object are quick. Answers may lag, but never behind an erasure."""
    async with Follower(store) as follower:
        index = indexes[follower] = SearchIndex(store, follower)
        try:
            follower.start(index.keep_up)
            yield follower
        finally:
            del indexes[follower]
