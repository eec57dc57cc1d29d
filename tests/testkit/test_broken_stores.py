"""The conformance suite must fail each of these stores."""

import fcntl
import runpy
import shutil
from pathlib import Path

import pytest

from rlmlog.errors import SessionLocked
from rlmlog.testkit.conformance import StoreConformance

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/custom_store.py"))
Store, Writer = EXAMPLE["SegmentStore"], EXAMPLE["SegmentWriter"]


def removal_by_prefix(patch):
    async def remove(self):
        for directory in self._directory().parent.glob(f"{self._session}*"):
            shutil.rmtree(directory)

    patch.setattr(Writer, "remove", remove)
    return StoreConformance.test_removing_or_erasing_a_session_spares_those_with_similar_ids


def a_lock_within_one_process(patch):
    stores, real = [], Store.writer

    async def writer(self, session):
        stores.append(self)
        if any(other._session == session for store in stores for other in store.writers):
            raise SessionLocked(session)
        return await real(self, session)

    patch.setattr(fcntl, "flock", lambda *_: None)
    patch.setattr(Store, "writer", writer)
    return StoreConformance.test_the_lock_binds_another_process_and_ends_with_it


def an_erasure_in_two_steps(patch):
    async def erase(self, replacements, seq, line):
        await self.append(seq, [line])
        lines = [old async for batch in self._store.read(self._session) for old in batch]
        await self.append(1, [replacements.get(at, old) for at, old in enumerate(lines, 1)])

    patch.setattr(Writer, "erase", erase)
    return StoreConformance.test_an_erasure_that_is_killed_at_any_step_is_whole_or_absent


def an_append_line_by_line(patch):
    real = Writer.append

    async def append(self, first, lines):
        for seq, line in enumerate(lines, first):
            await real(self, seq, [line])

    patch.setattr(Writer, "append", append)
    return StoreConformance.test_an_append_that_is_killed_at_any_step_is_whole_or_absent


@pytest.mark.parametrize(
    "plant", [removal_by_prefix, a_lock_within_one_process, an_erasure_in_two_steps, an_append_line_by_line]
)
def test_the_suite_fails(plant, tmp_path, monkeypatch):
    check = plant(monkeypatch)
    with pytest.raises((AssertionError, pytest.fail.Exception), match=r"^$|assert|DID NOT RAISE"):
        check(StoreConformance(), lambda: Store(tmp_path))
