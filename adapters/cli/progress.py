"""Showing a run on stderr as its events become durable: a live tree on a terminal, plain lines elsewhere."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rlmlog.adapters.cli import tree_table
from rlmlog.adapters.cli.terminal import say
from rlmlog.adapters.presentation.amounts import counted, dollars
from rlmlog.adapters.presentation.event_words import content, describe, name_of
from rlmlog.adapters.presentation.plain_text import one_line, table
from rlmlog.core import events as kinds
from rlmlog.core.events import Event
from rlmlog.core.state import WORKING
from rlmlog.projections.state import State
from rlmlog.runtime.log.journal import Journal

if TYPE_CHECKING:
    from rich.live import Live
    from rich.text import Text

_COLOURS = {"running": "cyan", "queued": "cyan", "waiting": "yellow", "done": "green", "failed": "red"}
_FLAGS = {
    "writable": "Give --writable with that path, or a folder above it.",
    "readable": "Give --readable with that path.",
    "network": "Give --network true.",
    "pass_env": "Give --pass-env with that name.",
    "sandbox": "Only --sandbox off shows it.",
}

_REDRAW_SECONDS = 0.1


@contextlib.contextmanager
def _unless_closed() -> Iterator[None]:
    """A closed pipe or terminal is no reason to stop the work, or to withhold its answer."""
    try:
        yield
    except OSError:
        # Python flushes stderr on exit, and would fail there.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


def note(text: str) -> None:
    with _unless_closed():
        say(text)


def spend_words(state: State) -> str:
    bill = state.spent.usage()
    return f"{counted(len(state.agents), 'agent')}, {bill.total_tokens:,} tokens, cost {dollars(bill)}"


class Progress:
    """With `transient`, the tree stays on the screen only if children have worked."""

    def __init__(self, *, transient: bool = False) -> None:
        self._transient = transient
        self._tree: _LiveTree | None = None
        self._hiders = 0

    @contextlib.contextmanager
    def watching(self, journal: Journal) -> Iterator[None]:
        """`showing`, between the session's id and its bill."""
        note(f"session {journal.session}")
        with self.showing(journal):
            yield
        if journal.durable and not journal.failure:
            note(spend_words(journal.state))

    @contextlib.contextmanager
    def showing(self, journal: Journal) -> Iterator[None]:
        denied: dict[str, str] = {}
        tree = self._tree = _LiveTree(journal) if sys.stderr.isatty() else None

        def listener(events: list[Event]) -> None:
            for event in events:
                if isinstance(event, kinds.ToolResult) and event.denied in _FLAGS:
                    denied[event.denied] = one_line(event.text.rpartition("[host] ")[2].partition("\n")[0], 400)
            if tree:
                tree.update(events)
            elif lines := [f"{name_of(e.agent, journal.state)}: {line}" for e in events if (line := _line(e, journal))]:
                note("\n".join(lines))

        journal.listeners.append(listener)
        try:
            if tree and not self._hiders:
                tree.show()
            yield
        finally:
            journal.listeners.remove(listener)
            self._tree = None
            if tree:
                tree.hide()
                if tree.has_news_of_children or not self._transient:
                    tree.print()
            for setting, told in denied.items():
                note(f"A cell was told: {told} {_FLAGS[setting]}")

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Takes the tree off the screen, so that something else can be written there."""
        self._hiders += 1
        if self._tree:
            self._tree.hide()
        try:
            yield
        finally:
            self._hiders -= 1
            if self._tree and not self._hiders:
                self._tree.show()


def _line(event: Event, journal: Journal) -> str | None:
    ended = isinstance(event, kinds.StatusChanged) and event.status not in ("queued", "running")
    mailed = isinstance(event, kinds.MessageSent) and event.kind == "message"
    if ended or mailed or event.traits.prominence == "headline":
        text = one_line(content(event), 100)
        return one_line(describe(event, journal.state), 100) + (text and f": {text}")
    return None


class _LiveTree:
    def __init__(self, journal: Journal) -> None:
        from rich.console import Console

        self._journal, self._console = journal, Console(stderr=True)
        self._live: Live | None = None
        self._latest: dict[str, str] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._last: Text | None = None

    @property
    def has_news_of_children(self) -> bool:
        return bool(self._latest.keys() - {kinds.ROOT})

    def show(self) -> None:
        from rich.live import Live

        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        with _unless_closed():
            self._live.start()
        self.update([])

    def hide(self) -> None:
        live, self._live = self._live, None
        if live:
            with _unless_closed():
                live.stop()

    def print(self) -> None:
        if picture := self._picture():
            with _unless_closed():
                self._console.print(picture, no_wrap=True, overflow="ellipsis")

    def update(self, events: list[Event]) -> None:
        for event in events:
            if not isinstance(event, kinds.StatusChanged) and _line(event, self._journal):
                self._latest[event.agent] = one_line(content(event) or describe(event, self._journal.state), 120)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_REDRAW_SECONDS, self._draw)

    def _draw(self) -> None:
        self._timer = None
        if self._live and (picture := self._picture()):
            with _unless_closed():
                self._live.update(picture, refresh=True)

    def _picture(self) -> "Text | None":
        from rich.text import Text

        journal = self._journal
        if journal.durable < journal.state.seq or not journal.durable:
            return self._last  # The next group to become durable draws again.
        entries = list(tree_table.walk(journal.state.tree))
        room = max(self._console.height - 4, 3)
        shown = entries if len(entries) <= room else [e for e in entries if e[1].status in WORKING][:room]
        rows = [
            (
                branch + node.name,
                node.status,
                f"{node.total.total_tokens:,}",
                dollars(node.total),
                self._latest.get(node.id, ""),
            )
            for branch, node in shown
        ]
        header, *lines = table(("agent", "status", "tokens", "cost", ""), rows, "<<>><").split("\n")
        picture = self._last = Text(no_wrap=True, overflow="ellipsis").append(header, "dim")
        for line, (branch, node) in zip(lines, shown, strict=True):
            start = len(picture) + 1 + line.index(node.status, len(branch + node.name))
            picture.append("\n" + line).stylize(_COLOURS.get(node.status, "dim"), start, start + len(node.status))
        if len(shown) < len(entries):
            picture.append(f"\nand {len(entries) - len(shown):,} more", "dim")
        return picture
