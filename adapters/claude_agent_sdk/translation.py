"""Feeds a conversation's entries to the Claude Code importer's reader, and gives only what they changed."""

from collections.abc import Container
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rlmlog.adapters.claude_agent_sdk.entries import MAIN, Entry, as_in_a_file
from rlmlog.adapters.importers.formats.claude_code import Reader
from rlmlog.adapters.importers.source_files import UNREADABLE
from rlmlog.adapters.importers.steps import EndStep, NoteStep, ReplyStep, SourceAgent, SourceFile, SourceStep
from rlmlog.adapters.importers.values import label, model_name
from rlmlog.core.events import ROOT


class _File(Struct):
    """A subpath. It has a `source` once an entry shows that it is a transcript."""

    source: SourceFile | None = None
    lines: list[bytes] = []
    read: int = 0
    metadata: dict[str, Any] = {}


class Changes(Struct):
    """The root, and each agent that may need something recorded. They have all their gaps, but only changed steps."""

    agents: list[SourceAgent]
    is_whole: bool = False
    """All was read again, so these are all the steps."""


class Translation:
    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self._unread: dict[str, _File] = {}
        self._models: dict[str, str | None] = {}
        self._reader: Reader | None = None
        self._given: dict[str, int] = {}
        """By agent, how many of the reader's steps have been given out."""

    def add(self, subpath: str, entry: Entry, line: bytes) -> None:
        file = self._unread[subpath] = self._files.setdefault(subpath, _File())
        named = subpath.rpartition("/")[2].removeprefix("agent-")
        if subpath != MAIN and entry.get("type") == "agent_metadata":  # On disk, this is a file of its own.
            file.metadata = entry
            if isinstance(model := entry.get("model"), str):
                self._models[label(named)] = model_name(model)
            return
        file.lines.append(line)
        if file.source is None and subpath == MAIN:
            file.source = SourceFile("the main transcript", ROOT)
        elif file.source is None and ("uuid" in entry or "message" in entry):
            id = label(str(entry.get("agentId") or named))
            file.source = SourceFile(subpath, f"agent-{id}" if id == ROOT else id, ROOT)

    def skip(self, logged: Container[str]) -> None:
        """Pass over the entries so far, whose steps are on the log. `logged` has the agents that it knows."""
        try:
            agents = self._read()[0].finish().agents if self._unread else []
        except UNREADABLE:  # `changes` meets it again.
            self.start_again()
            return
        for agent in agents:
            if agent.id in logged:
                self._new_steps(agent)

    def changes(self, logged: Container[str], with_gaps: Container[str]) -> Changes:
        """`with_gaps` has the agents whose gaps on the log may now be filled."""
        reader, is_whole = self._read()
        agents = reader.finish().agents
        changed: dict[str, list[SourceStep]] = {}
        for call in reader.changed_calls:
            changed.setdefault(call.agent.id, []).extend((call.reply, *call.others))
        due = []
        for agent in agents:
            has_steps = len(agent.steps) > self._given.get(agent.id, 0) or agent.id in changed
            # A spawn cannot be amended, so it waits while that costs nothing: its parent's batch may be on its way.
            is_due = has_steps and (agent.id in logged or any(type(one) in (ReplyStep, EndStep) for one in agent.steps))
            if is_due or agent.id == ROOT or agent.gaps or agent.missing or agent.id in with_gaps:
                due.append(agent)
        return Changes([self._part(agent, changed.get(agent.id, [])) for agent in due], is_whole)

    def start_again(self) -> None:
        self._reader = None

    def _read(self) -> tuple[Reader, bool]:
        unread, self._unread = self._unread, {}
        if (reader := self._reader) is not None:
            for file in unread.values():
                _feed(reader, file)
            if not reader.is_out_of_order:
                return reader, False
        reader = self._reader = Reader()
        reader.root.missing, self._given = "the main transcript has not been appended", {}
        sizes = {subpath: sum(map(len, file.lines)) for subpath, file in self._files.items()}
        for subpath in sorted(
            sizes, key=lambda subpath: (subpath != MAIN, sizes[subpath], subpath)
        ):  # As an import does.
            file = self._files[subpath]
            file.read = 0
            _feed(reader, file)
        return reader, True

    def _part(self, agent: SourceAgent, changed: list[SourceStep]) -> SourceAgent:
        new = [step for step in self._new_steps(agent) if type(step) is not NoteStep]  # A note only copies its entry.
        among_new = set(map(id, new))
        steps = [*(step for step in changed if id(step) not in among_new), *new]
        return replace(agent, steps=steps, model=agent.model or self._models.get(agent.id))

    def _new_steps(self, agent: SourceAgent) -> list[SourceStep]:
        new = agent.steps[self._given.get(agent.id, 0) :]
        del agent.steps[:-1]  # The reader looks back only at the last.
        self._given[agent.id] = len(agent.steps)
        return new


def _feed(reader: Reader, file: _File) -> None:
    if file.source is not None:
        reader.add(file.source, map(as_in_a_file, file.lines[file.read :]), file.read, file.metadata)
        file.read = len(file.lines)
