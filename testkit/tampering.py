"""What people and careless programs do to a finished session, on a copy of the simulated disk."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from random import Random

from rlmlog.core.errors import DamagedLog, Displaced
from rlmlog.core.events import ROOT, Body, Custom
from rlmlog.runtime.audit.copying import fork
from rlmlog.runtime.audit.redaction import Redaction, erase
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.catalogue.listing import sessions
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.replay import replay
from rlmlog.stores.jsonl.store import JsonlStore
from rlmlog.stores.session_directory import AGENT_FILES, LOG
from rlmlog.stores.threads import owns_the_loop
from rlmlog.testkit.disk import Killed, SimulatedDisk
from rlmlog.testkit.plans import Crash
from rlmlog.testkit.process import SESSION, store_on
from rlmlog.testkit.violations import Violation
from rlmlog.testkit.volume import Directory, Volume, cut_point

_PLANTED = "planted-to-be-erased"


async def tamper(volume: Volume, dice: Random) -> None:
    """One kind of harm, to a session that was closed cleanly."""
    owns_the_loop.set(True)  # Under virtual time, nothing can wait for a thread.
    await dice.choice((_damage_the_end, _take_the_log_away, _kill_a_command))(volume.copy(), dice)


def _store(volume: Volume, dice: Random, crash: Crash | None = None) -> JsonlStore:
    return store_on(SimulatedDisk(volume, dice, crash))


def _files(directory: Directory, path: str = "") -> Iterator[tuple[str, bytes]]:
    for name, node in directory.entries.items():
        if isinstance(node, Directory):
            yield from _files(node, f"{path}/{name}")
        else:
            yield f"{path}/{name}", bytes(node.data)


async def _erase(store: JsonlStore, *, dry_run: bool = False) -> None:
    async def no_files(texts: list[str], found: Redaction) -> None:
        return

    await erase(store, SESSION, texts=[_PLANTED], seqs=(), shapes=(), dry_run=dry_run, purge=no_files)


async def _damage_the_end(volume: Volume, dice: Random) -> None:
    store = _store(volume, dice)
    async with await Journal.open(store, SESSION) as journal:
        await journal.commit([Custom(agent=ROOT, kind="last") for _ in range(dice.randint(1, 3))])
    log = bytearray(store.disk.read_file(path := store.file(SESSION, LOG)))
    start = log.rindex(b"\n", 0, log.index(b'"kind":"last"')) + 1
    at = start + cut_point(log[start:-2], dice)
    store.disk.write_file(path, bytes(log[:at] if dice.random() < 0.7 else log[:at] + b"\x01" + log[at + 1 :]))

    before = dict(_files(volume.root))
    with contextlib.suppress(DamagedLog):
        await verify(store, SESSION)
        raise Violation("losses", "verify passes")
    await _erase(store, dry_run=True)
    totals = [(await replay(store, SESSION)).tree.total, *(summary.total for summary in await sessions(store))]
    if dict(_files(volume.root)) != before:
        raise Violation("readers", "verify, replay, a listing or a dry run changed a file")
    async with await Journal.open(store, SESSION) as journal:
        totals.append(journal.state.tree.total)
    totals.append((await verify(store, SESSION)).state.tree.total)
    if any(total.complete for total in totals):
        raise Violation("losses", "a total is called complete")


async def _take_the_log_away(volume: Volume, dice: Random) -> None:
    store = _store(volume, dice)
    disk, path = store.disk, store.file(SESSION, LOG)
    async with await Journal.open(store, SESSION) as journal:
        log = disk.read_file(path)
        disk.unlink(path)
        if dice.random() < 0.7:
            disk.write_file(path, log)
        before = dict(_files(volume.root))
        with contextlib.suppress(Displaced):
            await journal.commit([Custom(agent=ROOT, kind="late")])
            raise Violation("displaced", "a commit is acknowledged")
        with contextlib.suppress(Displaced):
            await journal.writer.remove()
    if dict(_files(volume.root)) != before:
        raise Violation("displaced", "the files have changed")


async def _kill_a_command(volume: Volume, dice: Random) -> None:
    store = _store(volume, dice)
    async with await Journal.open(store, SESSION) as journal:
        await journal.commit([Custom(agent=ROOT, kind="planted", body=Body(_PLANTED))])
    store.disk.make_directories(store.file(SESSION, AGENT_FILES))
    store.disk.write_file(store.file(SESSION, AGENT_FILES, "notes"), b"an agent's")

    async def remove(store: JsonlStore, session: str = SESSION) -> None:
        async with await store.writer(session) as writer:
            await writer.remove()

    commands: tuple[Callable[[JsonlStore], Awaitable[object]], ...] = (
        remove,
        _erase,
        lambda store: fork(store, SESSION, "branch"),
    )
    command = dice.choice(commands)
    with contextlib.suppress(Killed):
        await command(_store(volume, dice, Crash(dice.randint(0, 16))))

    store = _store(volume, dice)
    if command is _erase:
        await _erase(store)
        if holders := [path for path, data in _files(volume.root) if _PLANTED.encode() in data]:
            raise Violation("leftovers", f"a second erasure leaves the text in {holders[0]}")
    for summary in await sessions(store):
        await remove(store, summary.session)
    if left := [path for path, data in _files(volume.root) if data]:
        raise Violation("leftovers", f"{left[0]} belongs to no session that is listed")
