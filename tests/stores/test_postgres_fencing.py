import asyncio
import contextlib
import signal
import subprocess
import sys

import anyio
import psycopg
import pytest

from rlmlog import Session, open_store
from rlmlog.core.errors import Displaced, SessionClosed, SessionLocked, StoreError
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log.reading import events
from rlmlog.stores import spool
from rlmlog.stores.postgres import PostgresStore
from support import postgres
from support.postgres import new_schema

server, url, pooler = postgres.server, postgres.url, postgres.pooler
pytestmark = pytest.mark.anyio

HOLDER = """if True:
    import asyncio, sys
    from rlmlog.stores.postgres import PostgresStore
    async def main():
        writer = await PostgresStore(sys.argv[1], lease=float(sys.argv[2])).writer("s")
        await writer.append(1, [b"first"])
        told = asyncio.Event()
        writer.on_displaced(lambda error: told.set())
        print("holding", flush=True)
        await told.wait()
        await writer.append(2, [b"stale"])
    asyncio.run(main())"""


@contextlib.contextmanager
def holder(url, lease):
    command = [sys.executable, "-c", HOLDER, url, str(lease)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "holding\n"
            yield process
        finally:
            process.kill()


async def once_free(store):
    async with asyncio.timeout(30):
        while True:
            with contextlib.suppress(SessionLocked):
                return await store.writer("s")


class Wire:
    """A relay to the server that loses what it is told to."""

    def __init__(self, server):
        self.server, self.cut_at, self.deliver, self.cuts = server, None, False, 0
        self.flowing = asyncio.Event()
        self.flowing.set()

    async def __aenter__(self):
        self.listener = await asyncio.start_server(self.relay, "127.0.0.1", 0)
        self.direct = self.server.url(new_schema())
        self.url = self.direct.replace(f":{self.server.port}/", f":{self.listener.sockets[0].getsockname()[1]}/")
        return self

    async def __aexit__(self, *_):
        self.listener.close()

    async def relay(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.server.port)

        async def pump(source, sink):
            with contextlib.suppress(ConnectionError), contextlib.closing(sink):
                while data := await source.read(65536):
                    await self.flowing.wait()
                    if sink is to_server and self.cut_at and self.cut_at in data:
                        self.cut_at, self.cuts = None, self.cuts + 1
                        answers.cancel()
                        if self.deliver:
                            sink.write(data)
                            await asyncio.sleep(0.1)
                        return
                    sink.write(data)

        answers = asyncio.create_task(pump(from_server, to_client))
        await pump(from_client, to_server)


async def texts(store):
    await verify(store, "s")
    return [event.text async for event in events(store, "s", after=1)]


@pytest.mark.parametrize("through", ["server", "pooler"])
async def test_a_live_writer_is_refused_and_a_killed_one_is_replaced_at_once(through, request):
    url = request.getfixturevalue(through).url(new_schema())
    async with open_store(url) as store:
        with holder(url, lease=600) as process:
            with pytest.raises(SessionLocked):
                await store.writer("s")
            assert await store.live(["s", "other"]) == {"s"}
            process.kill()
            process.wait()
            await (await store.writer("s")).append(2, [b"second"])


@pytest.mark.parametrize("through", ["server", "pooler"])
async def test_a_paused_writer_is_replaced_then_told_and_never_appends(through, request):
    url = request.getfixturevalue(through).url(new_schema())
    async with open_store(url) as store:
        with holder(url, lease=1) as process:
            process.send_signal(signal.SIGSTOP)
            await (await once_free(store)).close()
            process.send_signal(signal.SIGCONT)
            assert "Displaced: session s" in process.communicate(timeout=30)[1]
        assert [batch async for batch in store.read("s")] == [[b"first"]]


async def test_an_append_that_was_under_way_when_its_writer_was_cut_off_cannot_land_later(server):
    async with Wire(server) as wire, PostgresStore(wire.url, lease=1) as cut_off, open_store(wire.direct) as store:
        old = await cut_off.writer("s")
        await old.append(1, [b"first"])
        wire.flowing.clear()
        late = asyncio.create_task(old.append(2, [b"stale"]))
        new = await once_free(store)
        wire.flowing.set()
        with pytest.raises(Displaced):
            await late
        await new.append(2, [b"second"])
        assert [batch async for batch in store.read("s")] == [[b"first", b"second"]]


@pytest.mark.parametrize(("cut_at", "deliver"), [(b"third", True), (b"COMMIT", False), (b"COMMIT", True)])
async def test_an_append_in_parts_lands_once_wherever_its_connection_is_lost(server, monkeypatch, cut_at, deliver):
    monkeypatch.setattr(spool, "_PART_BYTES", 7)
    lines = spool.Spool()
    for line in (b"first", b"second", b"third", b"fourth", b"fifth", b"sixth"):
        lines.append(line)
    async with Wire(server) as wire, PostgresStore(wire.url) as store:
        writer = await store.writer("s")
        wire.cut_at, wire.deliver = cut_at, deliver
        await writer.append(1, lines)
        assert ([batch async for batch in store.read("s")], wire.cuts) == ([[*lines]], 1)
        with pytest.raises(Displaced):
            await writer.append(1, lines)


async def test_a_writer_whose_lease_lapsed_carries_on_if_no_one_took_over(server):
    async with Wire(server) as wire, PostgresStore(wire.url, lease=1) as store, open_store(wire.direct) as other:
        writer = await store.writer("s")
        wire.flowing.clear()
        while await other.live(["s"]):
            await asyncio.sleep(0.1)
        wire.flowing.set()
        await writer.append(1, [b"first"])
        while not await other.live(["s"]):
            await asyncio.sleep(0.1)


@pytest.mark.parametrize("deliver", [False, True], ids=["request lost", "answer lost"])
async def test_a_commit_whose_connection_drops_is_there_once(server, deliver):
    async with Wire(server) as wire, open_store(wire.url) as store:
        wire.deliver, wire.cut_at = deliver, b'".rlmlog_claim($1'
        async with Session.open(store, "s") as session:
            wire.cut_at = b"exactly once"
            await session.record("root", "user", "exactly once")
            await session.record("root", "user", "after")
        assert (wire.cuts, await texts(store)) == (2, ["exactly once", "after"])


async def test_a_backend_that_is_terminated_before_or_during_a_commit_leaves_it_there_once(server, url):
    terminate = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'rlmlog%%' AND {}"
    async with open_store(url) as store, Session.open(store, "s") as session:
        assert server.sql(terminate.format("true"))
        await session.record("root", "user", "before")
        with psycopg.connect(server.url()) as blocker:
            blocker.execute(f"LOCK {store.schema}.rlmlog_lines IN SHARE MODE")
            during = asyncio.create_task(session.record("root", "user", "during"))
            while not server.sql(terminate.format("wait_event_type = 'Lock'")):
                await asyncio.sleep(0.02)
        await during
        assert await texts(store) == ["before", "during"]


async def test_a_server_restart_neither_fails_a_live_session_nor_frees_it(server, url):
    async with open_store(url) as store, open_store(url) as rival, Session.open(store, "s") as session:
        await rival.sessions()
        restart = asyncio.create_task(asyncio.to_thread(server.crash_and_restart))
        written = []
        while not restart.done():
            await session.record("root", "user", text := str(len(written)))
            written.append(text)
        with pytest.raises(SessionLocked):
            await rival.writer("s")
        await session.record("root", "user", "after")
        assert await texts(store) == [*written, "after"]


async def test_an_idle_session_is_told_when_the_server_stays_away(server, url):
    async with open_store(url) as store, Session.open(store, "s") as session:
        store.database.patience = 0.2
        session.journal.listeners.append(lambda _: told.set())
        told = asyncio.Event()
        server.stop()
        try:
            await asyncio.wait_for(told.wait(), 30)
            with pytest.raises(SessionClosed, match="cannot reach PostgreSQL"):
                await session.record("root", "user", "lost")
        finally:
            server.start()


async def test_a_refused_append_leaves_nothing_and_holds_no_lock(server, url):
    async with open_store(url) as store, await store.writer("s") as writer:
        server.sql(f"ALTER TABLE {store.schema}.rlmlog_lines ADD CHECK (seq < 3)")
        with pytest.raises(StoreError, match="check constraint") as refusal:
            await writer.append(1, [b"one", b"two", b"private"])
        assert b"private".hex() not in str(refusal.value)
        assert server.sql(f"SELECT id FROM {store.schema}.rlmlog_sessions FOR UPDATE NOWAIT") == [("s",)]
        assert await store.sessions() == {}


async def test_an_opening_that_an_anyio_scope_cancels_leaves_the_session_free(url):
    async with open_store(url) as store, open_store(url) as other, Session.open(store, "busy"):
        await (await Session.open(store, "s")).close()
        with psycopg.connect(url.partition("?")[0]) as slow, anyio.move_on_after(0.1) as scope:
            slow.execute(f"SELECT FROM {store.schema}.rlmlog_sessions WHERE id = 's' FOR UPDATE")
            asyncio.get_running_loop().call_later(0.3, slow.rollback)
            try:
                await Session.open(store, "s")
            finally:
                with anyio.CancelScope(shield=True):
                    await asyncio.sleep(0.3)
        async with Session.open(other, "s"):
            assert scope.cancelled_caught
