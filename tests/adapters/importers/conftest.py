import pytest

from rlmlog.adapters.importers.discovery import discover
from rlmlog.adapters.importers.importer import IMPORTERS
from rlmlog.adapters.operations.importing import import_transcripts
from rlmlog.adapters.operations.spend import usage
from rlmlog.core.usage import total
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.catalogue.listing import sessions
from rlmlog.runtime.log import reading
from rlmlog.stores.memory import MemoryStore


class Auditor:
    """Imports into one store, and verifies every session after each import."""

    def __init__(self):
        self.store = MemoryStore()

    async def load(self, *paths, **options):
        self.report = await import_transcripts(self.store, paths, **options)
        assert [one.error for one in self.report.sessions if one.error] == []
        listed = await sessions(self.store)
        self.states = {one.session: (await verify(self.store, one.session)).state for one in listed}
        self.gaps = [text for one in self.report.sessions for text in one.gaps.values()]
        self.remarks = [text for one in self.report.sessions for text in one.remarks]
        return self.states[self.report.sessions[0].session].tree if self.report.sessions else None

    @property
    def inputs(self):
        return {session: state.tree.total.input for session, state in self.states.items()}

    @property
    def missing(self):
        return dict(total(state.total for state in self.states.values()).missing)

    async def bill(self):
        return (await usage(self.store)).total

    async def by_call(self, *keys, session=None):
        """The values of these labels for each call."""
        events, periods = await self.events(session=session), []
        for event in events:
            if event.type in ("session_started", "configured") and "labels" in event.body.data:
                start = getattr(event, "since", None) or event.seq
                periods = [*(one for one in periods if one[0] < start), (start, event.body.data["labels"])]

        def value(key, seq):
            first, labels = next(((start, labels) for start, labels in periods if key in labels), (0, {}))
            return [labels, *(labels for start, labels in periods if first <= start <= seq)][-1].get(key)

        calls = (event for event in events if event.type in ("message", "call_ended") and event.usage)
        return [tuple(value(key, call.seq) for key in keys) for call in calls]

    async def events(self, kind=None, session=None):
        found = reading.events(self.store, session or self.report.sessions[0].session)
        return [event async for event in found if kind in (None, event.type)]


@pytest.fixture
def transcript_of():
    def read(path):
        (source,) = discover([str(path)]).sources
        return IMPORTERS[source.format].read(source)

    return read


@pytest.fixture
def auditor():
    return Auditor()
