import asyncio
import contextlib
import subprocess
import sys
import traceback

import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from rlmlog import Session, open_store, remove, replay
from rlmlog.core.errors import DamagedLog, InvalidInput, NewerFormat, StoreError
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log.reading import events
from rlmlog.stores.postgres import PostgresStore, vacuum
from rlmlog.testkit.conformance import StoreConformance
from support import postgres
from support.commands import rlmlog
from support.postgres import PASSWORD, free_port, new_schema

server, url, pooler = postgres.server, postgres.url, postgres.pooler
pytestmark = pytest.mark.anyio


class TestConformance(StoreConformance):
    @pytest.fixture
    def new_store(self, url):
        return lambda: open_store(url)


class TestConformanceBehindATransactionPooler(StoreConformance):
    @pytest.fixture
    def new_store(self, pooler):
        url = pooler.url(new_schema())
        return lambda: open_store(url)


async def write(store, session="s", text="hello"):
    async with Session.open(store, session) as opened:
        return await opened.record("root", "user", text)


async def test_the_lines_and_head_are_those_of_a_jsonl_store(url, tmp_path):
    async with open_store(tmp_path) as files, open_store(url) as store:
        await write(files, text="nul \x00, lone \ud800, é")
        async with await store.writer("s") as writer:
            await writer.append(1, written := (tmp_path / "s/events.jsonl").read_bytes().splitlines())
        assert [line async for batch in store.read("s") for line in batch] == written
        assert (await verify(store, "s")).state.head == (await replay(files, "s")).head


async def test_reading_creates_nothing(server):
    async with PostgresStore(server.url(), schema := new_schema()) as store:
        assert await store.sessions() == {}
    assert server.sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", schema) == []


async def test_many_stores_set_up_one_schema_at_once(server, url):
    async def start(number):
        async with open_store(url + "&options=-cdefault_transaction_isolation%3Dserializable") as store:
            await write(store, f"s{number}")
            return store.schema

    [schema] = set(await asyncio.gather(*map(start, range(12))))
    assert server.sql(f"SELECT count(DISTINCT session), count(*) FROM {schema}.rlmlog_events") == [(12, 24)]


async def test_a_callers_pool_of_one_is_used_and_left_as_it_was(server):
    settings = {"row_factory": dict_row, "cursor_factory": psycopg.AsyncClientCursor}
    async with AsyncConnectionPool(server.url(), kwargs=settings, min_size=1, open=False) as pool:
        async with PostgresStore(pool, schema="Mixed-Case") as store:
            assert await write(store) == (await replay(store, "s")).seq == 2
            assert PASSWORD in store.secrets
        async with pool.connection() as connection:
            assert not connection.autocommit
            cursor = await connection.execute('SELECT count(*) FROM "Mixed-Case".rlmlog_events')
            assert await cursor.fetchall() == [{"count": 2}]


async def test_hundreds_of_open_sessions_share_a_few_connections(server, url):
    async with open_store(url) as store:
        opened = await asyncio.gather(*(Session.open(store, f"s{number}") for number in range(300)))
        assert set(await asyncio.gather(*(session.record("root", "user", "hi") for session in opened))) == {2}
        assert 2 <= server.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'rlmlog%'")[0][0] <= 9
        assert server.sql(
            "SELECT backend_xmin, backend_xid FROM pg_stat_activity WHERE application_name = 'rlmlog presence'"
        ) == [(None, None)]


async def test_a_read_only_role_reads_and_follows_but_is_told_that_it_cannot_write(server):
    schema = new_schema()
    async with open_store(server.url(schema)) as store:
        await write(store)
        server.sql(f"""CREATE ROLE {schema} LOGIN PASSWORD 'reader-password';
                       GRANT USAGE ON SCHEMA {schema} TO {schema};
                       GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {schema};
                       ALTER ROLE {schema} SET default_transaction_read_only = on""")
        async with open_store(server.url(schema, schema, "reader-password")) as reader:
            assert ((await verify(reader, "s")).state.seq, list(await reader.sessions())) == (2, ["s"])
            changed = asyncio.create_task(reader.changed("s", 2))
            await write(store)
            assert await changed
            with pytest.raises(StoreError, match="a role that may write"):
                await reader.writer("s")


async def test_an_idle_follower_sends_nothing_and_is_woken_by_a_commit(server, url, monkeypatch):
    monkeypatch.setattr("rlmlog.stores.postgres.notifications._LOOK_SECONDS", 600)
    latest = "SELECT max(query_start) FROM pg_stat_activity WHERE application_name = 'follower'"
    async with open_store(url) as store, open_store(url + "&application_name=follower") as reader:
        await write(store)
        for seq in (2, 3):
            changed = asyncio.create_task(reader.changed("s", seq))
            before = None
            while before != (before := server.sql(latest)):
                await asyncio.sleep(0.6)
            assert not changed.done()
            await write(store)
            assert await asyncio.wait_for(changed, 20)
            server.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'follower'")


async def test_a_follower_misses_nothing_when_commits_land_out_of_order(server, url):
    async with open_store(url) as store, Session.open(store, "slow") as slow, Session.open(store, "quick") as quick:
        followers = [events(store, session, after=1, limit=2, follow=True) for session in ("slow", "quick")]

        async def texts(follower):
            return [event.text async for event in follower]

        seen = asyncio.gather(*map(texts, followers))
        with psycopg.connect(server.url()) as blocker:
            blocker.execute(f"INSERT INTO {store.schema}.rlmlog_lines VALUES (1, 2, '')")
            held = asyncio.gather(slow.record("root", "user", "1"), slow.record("root", "user", "2"))
            for text in "12":
                await quick.record("root", "user", text)
            assert not held.done()
            blocker.rollback()
        await held
        assert await seen == [["1", "2"], ["1", "2"]]


async def test_commits_survive_a_server_crash_though_the_connection_asks_for_no_sync(server, url):
    async with open_store(url + "&options=-csynchronous_commit%3Doff") as store, Session.open(store, "s") as session:
        server.sql(f"""
            CREATE FUNCTION {store.schema}.synced() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                ASSERT current_setting('synchronous_commit') = 'on'; RETURN NULL; END $$;
            CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON {store.schema}.rlmlog_lines
                INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {store.schema}.synced()""")
        last = await session.record("root", "user", "acknowledged")
        server.crash_and_restart()
        assert (await replay(store, "s")).seq == last


async def test_erased_text_is_in_none_of_the_tables_files(server, url):
    def files_with(text):
        server.sql("CHECKPOINT")
        [(database,)] = server.sql("SELECT oid FROM pg_database WHERE datname = current_database()")
        return [path for path in (server.data / f"base/{database}").iterdir() if text in path.read_bytes()]

    secret = b"a text that must go"
    async with open_store(url) as store, await store.writer("s") as writer:
        await writer.append(1, [b"kept", secret])
        await writer.save_snapshot(secret)
        await writer.save_summary(secret)
        server.sql(f"ANALYZE {store.schema}.rlmlog_lines")
        assert len(files_with(secret)) == 3
        await writer.erase({2: b"erased"}, 3, b"on record")
        assert "write-ahead log" in await store.purge()
        assert files_with(secret) == []
        await writer.append(4, [secret])
        await writer.close()
        await remove(store, "s")
        assert files_with(secret) == []


async def test_an_erasure_that_cannot_rewrite_the_table_says_what_to_run(url, monkeypatch):
    monkeypatch.setattr(vacuum, "LARGEST_REWRITE", 0)
    async with open_store(url) as store, await store.writer("s") as writer:
        await writer.append(1, [b"secret"])
        await writer.erase({1: b"erased"}, 2, b"on record")
        assert [batch async for batch in store.read("s")] == [[b"erased", b"on record"]]
        assert f'VACUUM FULL "{store.schema}".rlmlog_lines' in await store.purge()


async def test_a_deleted_row_is_damage_and_a_later_layout_is_refused(server, url):
    async with open_store(url) as store:
        await write(store)
        await write(store)
        server.sql(f"DELETE FROM {store.schema}.rlmlog_lines WHERE seq = 2")
        with pytest.raises(DamagedLog, match=r"event 2 .*rlmlog_lines"):
            await verify(store, "s")
    server.sql(f"UPDATE {store.schema}.rlmlog_layout SET version = 2")
    async with open_store(url) as store:
        with pytest.raises(NewerFormat):
            await store.sessions()


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://rlmlog:Xyzzy-Plugh@127.0.0.1:{port}/postgres",
        "postgresql://rlmlog:Xyzzy-Plugh@127.0.0.1:{closed}/postgres",
        "postgresql://rlmlog@127.0.0.1:{port}/postgres?schema=a&password=Xyzzy%20Plugh",
        "postgresql://rlmlog:Xyzzy%Plugh@127.0.0.1:{port}/postgres",
        "postgresql://rlmlog:Xyzzy@Plugh@127.0.0.1:{port}/postgres",
        "postgresql://rlmlog:Xyzzy/Plugh@127.0.0.1:{port}/postgres",
        "postgresql://rlmlog:Xyzzy-Plugh@[::1/postgres",
        "postgresql://rlmlog:Xyzzy-Plugh@127.0.0.1:{port}/postgres?shcema=a",
        "postgresql://rlmlog:Xyzzy-Plugh@127.0.0.1:{port}/postgres?sslmode=wrong",
        "postgresql://rlmlog:Xyzzy-Plugh@127.0.0.1:{port}/postgres?connect_timeout=soon",
        "postgresql:rlmlog:Xyzzy-Plugh@127.0.0.1",
    ],
)
async def test_a_bad_url_is_refused_at_once_without_its_password(server, template, caplog):
    location = template.format(port=server.port, closed=free_port())
    with pytest.raises((InvalidInput, StoreError)) as refusal:
        async with asyncio.timeout(20), open_store(location) as store:
            await store.sessions()
    shown = "".join(traceback.format_exception(refusal.value)) + caplog.text
    assert "Xyzzy" not in shown and "Plugh" not in shown
    assert "\n" not in str(refusal.value)


def test_the_command_names_a_wrong_password_as_the_cause(server):
    assert "authentication failed" in rlmlog("ls", "--store", server.url(password="wrong-one"), status=1).stderr


@pytest.mark.parametrize("schema", ["", 'a"; DROP SCHEMA public; --', "x" * 64, "pg_catalog"])
def test_a_schema_name_that_is_not_plain_is_refused(server, schema):
    with pytest.raises(InvalidInput, match="schema's name"):
        PostgresStore(server.url(), schema)


async def test_the_password_is_masked_in_the_log(url):
    async with open_store(url) as store:
        await write(store, text=f"connect to {url}")
        async with contextlib.aclosing(events(store, "s", after=1)) as found:
            assert (await anext(found)).text == f"connect to {url.replace(PASSWORD, '[masked]')}"


async def test_a_script_that_forgets_to_close_exits_with_its_events_intact(url):
    script = """if True:
        import asyncio, sys, rlmlog
        async def main():
            store = rlmlog.open_store(sys.argv[1])
            session = await rlmlog.Session.open(store, "s")
            asyncio.create_task(store.changed("s", 9))
            await session.record("root", "user", "kept")
        asyncio.run(main())"""
    done = subprocess.run([sys.executable, "-c", script, url], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    async with open_store(url) as store:
        assert await write(store) == 3


def test_a_store_serves_one_event_loop_after_another(url):
    async def work(after):
        async with asyncio.timeout(10), contextlib.aclosing(events(store, "0", after=after, follow=True)) as following:
            followed = asyncio.ensure_future(anext(following))
            await asyncio.sleep(0.1)
            return await asyncio.gather(followed, *(write(store, str(number)) for number in range(12)))

    store = open_store(url)
    for after in (0, 2):
        followed, *seqs = asyncio.run(work(after))
        assert (followed.seq, set(seqs)) == (after + 1, {max(after + 1, 2)})
    asyncio.run(store.close())
