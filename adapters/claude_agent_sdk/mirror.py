"""The copy of one of the SDK's sessions, with all its subpaths, as folded from the log."""

import json
from collections.abc import Iterable
from typing import Any, cast

from claude_agent_sdk import SessionStoreEntry, SessionSummaryEntry, fold_session_summary
from msgspec.structs import replace

from rlmlog.adapters.claude_agent_sdk.entries import MAIN, Entry, entry_of, is_entry, to_line
from rlmlog.adapters.claude_agent_sdk.relatives import Relatives
from rlmlog.adapters.claude_agent_sdk.translation import Translation
from rlmlog.adapters.frameworks.data_shapes import CLAUDE_AGENT_SDK
from rlmlog.adapters.frameworks.view import View
from rlmlog.adapters.importers.import_index import UNSETTLED, ImportedReply, ImportIndex, add_to_index
from rlmlog.core.events import NO_BODY, ROOT, Custom, Event, Imported, Metered, Redacted, Rule, UsageAttributed
from rlmlog.core.usage import NOTHING
from rlmlog.projections.state import State
from rlmlog.runtime.session.corrections import Bill, correction

# A view that is larger than the pool's whole cache would be dropped at each pause, and read again for each turn.
_LARGEST_SIZE = 24 * 2**20


class Mirror(View):
    FRAMEWORK = CLAUDE_AGENT_SDK

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, list[bytes]] = {}
        """By subpath, the entries that the SDK sees."""
        self.translation, self.index, self.relatives = Translation(), ImportIndex(), Relatives()
        self.fingerprint = ""
        self.first_call: ImportedReply | None = None
        self.span = ("", "")
        """The times of the first and the last call."""
        self.is_erased = self._has_lost_entries = False
        self.lost_at = 0
        """The last redaction, if any has erased a whole entry. What that entry said of a gap is then unknown."""
        self._uuids: dict[str, set[str]] = {}
        self._calls: dict[int, Metered] = {}
        self._attributions: dict[int, UsageAttributed] = {}
        self._summary: dict[str, Any] = {}
        self._summary_sources: dict[str, int] = {}

    @property
    def is_unsettled(self) -> bool:
        return UNSETTLED in self.index.gaps

    @property
    def summary_seqs(self) -> list[int]:
        """The few entries that give the same summary as all of them do."""
        return sorted(set(self._summary_sources.values()))

    def load(self, subpath: str) -> list[Entry] | None:
        return [json.loads(line) for line in self.lines[subpath]] if subpath in self.lines else None

    def unseen(self, subpath: str, events: list[Custom]) -> list[Custom]:
        """Those that are no repeats. An entry without a `uuid` is one only if its whole batch is."""
        entries, seen = [entry_of(event) or {} for event in events], self._uuids.get(subpath, set())
        uuids = [_uuid(entry) for entry in entries]
        if any(uuids) and seen.issuperset(filter(None, uuids)):
            last = map(json.loads, self.lines[subpath][-len(events) :])
            bare = [entry for entry in entries if not _uuid(entry)]
            if bare == [entry for entry in last if not _uuid(entry)][-len(bare) :]:
                return []
        kept, in_batch = [], set()
        for uuid, event in zip(uuids, events, strict=True):
            if not uuid or not (uuid in seen or uuid in in_batch):
                kept.append(event)
                in_batch.add(uuid)
        return kept

    def correction(self, state: State, seq: int, bill: Bill) -> Rule:
        return correction(state, self._calls[seq], self._attributions.get(seq), bill)

    def applying(self, events: Iterable[Event]) -> Rule:
        """For a commit whose later events depend on what its earlier ones did to this view."""
        for event in events:
            yield event
            self.apply(event)

    def apply(self, event: Event) -> None:
        if event.seq <= self.seq:
            return
        add_to_index(self.index, event)
        if is_entry(event):
            self._take_entry(event)
        elif isinstance(event, Custom):
            super().apply(event)
        elif isinstance(event, Metered) and (reply := self.index.by_seq.get(event.seq)) and reply.seq == event.seq:
            self._take_call(event, reply)
        elif isinstance(event, UsageAttributed):
            self._attributions[event.of] = event
        elif isinstance(event, Imported):
            self.fingerprint = event.fingerprint
        elif isinstance(event, Redacted) and self._has_lost_entries:
            self.lost_at = event.seq
        self.seq, self.size = event.seq, min(self.size + 300, _LARGEST_SIZE)

    def fold(self, kind: str, data: Any) -> None:
        if kind == "deleted":
            self.lines.pop(data["subpath"], None)
            self._uuids.pop(data["subpath"], None)

    def _take_entry(self, event: Event) -> None:
        subpath, entry = event.body.name, entry_of(event)
        self.is_erased |= event.erased
        if entry is None:
            self._has_lost_entries = True
            return
        self.lines.setdefault(subpath, []).append(line := to_line(entry))
        if uuid := _uuid(entry):
            self._uuids.setdefault(subpath, set()).add(uuid)
        self.translation.add(subpath, entry, line)
        self.size += len(line) * 3 // 2
        if subpath == MAIN:
            was, now = self._summary, summary_data([entry], self._summary)
            for name in was.keys() | now.keys() if now != was else ():
                if was.get(name) != now.get(name):
                    self._summary_sources[name] = event.seq
            self._summary = now

    def _take_call(self, event: Metered, reply: ImportedReply) -> None:
        self._calls[event.seq] = replace(event, body=NO_BODY)
        if event.usage != NOTHING:
            if self.first_call is None or self.first_call.agent != ROOT == reply.agent:
                self.first_call = reply
            self.span = min(self.span[0] or event.at, event.at), max(self.span[1], event.at)


def summary_data(entries: list[Entry], earlier: dict[str, Any]) -> dict[str, Any]:
    before: SessionSummaryEntry = {"session_id": "", "mtime": 0, "data": earlier}
    given = cast(list[SessionStoreEntry], entries)
    return fold_session_summary(before, {"project_key": "", "session_id": ""}, given)["data"]


def _uuid(entry: Entry) -> str:
    return uuid if isinstance(uuid := entry.get("uuid"), str) else ""
