"""Showing a run on stderr as its events become durable: a live tree on a terminal, plain lines elsewhere."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from rlmlog.adapters.cli import trees
from rlmlog.adapters.cli.terminal import say
from rlmlog.adapters.presentation.amounts import counted, dollars
from rlmlog.adapters.presentation.event_words import content, describe, name_of
from rlmlog.adapters.presentation.plain_text import one_line, table
from rlmlog.core import events as kinds
from rlmlog.core.events import Event
from rlmlog.core.state import WORKING
from rlmlog.runtime.log.journal import Journal

Listener = Callable[[list[Event]], None]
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


@contextlib.contextmanager
def watching(journal: Journal) -> Iterator[None]:
    note(f"session {journal.session}")
    denied: dict[str, str] = {}

    def note_denials(events: list[Event]) -> None:
        for event in events:
            if isinstance(event, kinds.ToolResult) and event.denied in _FLAGS:
                denied[event.denied] = one_line(event.text.rpartition("[host] ")[2].partition("\n")[0], 400)

    journal.listeners.append(note_denials)
    try:
        with (_live_tree if sys.stderr.isatty() else _plain_lines)(journal) as listener:
            journal.listeners.append(listener)
            try:
                yield
            finally:
                journal.listeners.remove(listener)
    finally:
        journal.listeners.remove(note_denials)
        for setting, told in denied.items():
            note(f"A cell was told: {told} {_FLAGS[setting]}")
    if journal.durable and not journal.failure:
        bill = journal.state.spent.usage()
        note(f"{counted(len(journal.state.agents), 'agent')}, {bill.total_tokens:,} tokens, cost {dollars(bill)}")


def _line(event: Event, journal: Journal) -> str | None:
    ended = isinstance(event, kinds.StatusChanged) and event.status not in ("queued", "running")
    mailed = isinstance(event, kinds.MessageSent) and event.kind == "message"
    if ended or mailed or event.traits.prominence == "headline":
        text = one_line(content(event), 100)
        return one_line(describe(event, journal.state), 100) + (text and f": {text}")
    return None


@contextlib.contextmanager
def _plain_lines(journal: Journal) -> Iterator[Listener]:
    def listener(events: list[Event]) -> None:
        lines = [f"{name_of(e.agent, journal.state)}: {line}" for e in events if (line := _line(e, journal))]
        if lines:
            note("\n".join(lines))

    yield listener


@contextlib.contextmanager
def _live_tree(journal: Journal) -> Iterator[Listener]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console, loop = Console(stderr=True), asyncio.get_running_loop()
    latest: dict[str, str] = {}
    timer: asyncio.TimerHandle | None = None
    colours = {"running": "cyan", "queued": "cyan", "waiting": "yellow", "done": "green", "failed": "red"}

    def draw() -> None:
        nonlocal timer
        timer = None
        if journal.durable < journal.state.seq or not journal.durable:
            return  # The next group to become durable draws again.
        entries = list(trees.walk(journal.state.tree))
        room = max(console.height - 4, 3)
        shown = entries if len(entries) <= room else [e for e in entries if e[1].status in WORKING][:room]
        rows = [
            (
                branch + node.name,
                node.status,
                f"{node.total.total_tokens:,}",
                dollars(node.total),
                latest.get(node.id, ""),
            )
            for branch, node in shown
        ]
        header, *lines = table(("agent", "status", "tokens", "cost", ""), rows, "<<>><").split("\n")
        picture = Text(no_wrap=True, overflow="ellipsis").append(header, "dim")
        for line, (branch, node) in zip(lines, shown, strict=True):
            start = len(picture) + 1 + line.index(node.status, len(branch + node.name))
            picture.append("\n" + line).stylize(colours.get(node.status, "dim"), start, start + len(node.status))
        if len(shown) < len(entries):
            picture.append(f"\nand {len(entries) - len(shown):,} more", "dim")
        with _unless_closed():
            live.update(picture, refresh=True)

    def listener(events: list[Event]) -> None:
        nonlocal timer
        for event in events:
            if not isinstance(event, kinds.StatusChanged) and _line(event, journal):
                latest[event.agent] = one_line(content(event) or describe(event, journal.state), 120)
        timer = timer or loop.call_later(_REDRAW_SECONDS, draw)

    live = Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    live.start()
    try:
        yield listener
    finally:
        if timer:
            timer.cancel()
        draw()
        with _unless_closed():
            live.stop()
