"""Likely credentials across sessions. No result but that of `secret_texts` holds one."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from hashlib import pbkdf2_hmac
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from rlmlog.core.errors import InvalidInput, RlmlogError, SessionNotFound
from rlmlog.core.events import Event
from rlmlog.core.ports.store import Store
from rlmlog.core.progress import Progress, no_progress
from rlmlog.core.spellings import uncoloured, unescaped
from rlmlog.runtime.catalogue.days import Day, Zone
from rlmlog.runtime.catalogue.listing import sessions
from rlmlog.runtime.log import tails
from rlmlog.runtime.log.reading import Scan
from rlmlog.stores.threads import in_thread

if TYPE_CHECKING:
    from rlmlog.adapters.operations.secret_scanner import Match

_ID = re.compile("[0-9a-f]{10}")
# An id can confirm a guess, so each guess at a secret that is short enough to be a password is made slow.
_UNGUESSABLE_LENGTH, _SLOW_ROUNDS = 32, 20_000
# Other text holds a shorter secret by chance, and erasing it everywhere would do harm.
_SHORTEST = 6


class SecretPlace(Struct, frozen=True, gc=False):
    session: str
    seq: int
    agent: str
    at: str


class FoundSecret(Struct, frozen=True):
    id: str
    """The same for the same secret, in any session or store."""
    rule: str
    masked: str
    places: list[SecretPlace]
    """Each event that holds it, the earliest first."""


class SecretsReport(Struct, frozen=True):
    secrets: list[FoundSecret]
    """In the order of their first places."""
    sessions: int
    """How many were looked at."""
    damaged: dict[str, str]
    """Why each of these sessions could not be read to its end. What comes before that was scanned."""


async def secrets(
    store: Store,
    *,
    labels: Mapping[str, str] | None = None,
    since: Day = None,
    until: Day = None,
    tz: Zone = None,
    progress: Progress = no_progress,
) -> SecretsReport:
    """Scans the sessions that `sessions` lists, and those that are damaged. It makes no request, and tries no key."""
    listed = await sessions(store, labels=labels, since=since, until=until, tz=tz)
    finder, chosen = _Finder(), [*{one.session: one for one in listed + await sessions(store, status="damaged")}]
    damaged = await _read(store, chosen, finder.discover, progress)
    if await in_thread(finder.choose_what_to_trace, abandon=True):
        damaged |= await _read(store, chosen, finder.trace, progress)
    return SecretsReport(await in_thread(finder.found, abandon=True), len(chosen), damaged)


async def secret_texts(store: Store, ids: Sequence[str], progress: Progress = no_progress) -> list[str]:
    """The secrets that `secrets` lists under these ids, for erasing them."""
    if not all(isinstance(id, str) and _ID.fullmatch(id) for id in ids):
        # What was given may be the secret itself, so it is not repeated.
        raise InvalidInput("a secret's id is 10 hex digits: rlmlog secrets lists them")
    finder = _Finder()
    damaged = await _read(store, [one.session for one in await sessions(store)], finder.discover, progress)
    texts = await in_thread(lambda: {_id_of(text): text for text in finder.matches}, abandon=True)
    if unknown := [id for id in ids if id not in texts]:
        unread = f", though {', '.join(damaged)} cannot be read" if damaged else ""
        raise InvalidInput(f"no session holds a secret with the id {unknown[0]}{unread}: rlmlog secrets lists them")
    # Erasing the beginning of a longer secret would leave the rest of that, where no rule could find it.
    return [text for text in finder.matches if any(texts[id] in text for id in ids)]


async def _read(
    store: Store, chosen: list[str], take: Callable[[str, list[Event]], None], progress: Progress
) -> dict[str, str]:
    """Gives `take` every event that can be read, and returns what stopped it in which session."""
    damaged = {}
    for done, session in enumerate(chosen):
        progress(done, len(chosen))
        scan, seq = Scan(store, session), 0
        try:
            async with aclosing(scan.batches()) as batches:
                async for events, _ in batches:
                    await in_thread(partial(take, session, events), abandon=True)
                    seq = events[-1].seq
            if tail := await tails.judge(store, session, seq, scan.tail, await store.snapshot(session)):
                damaged[session] = str(tail)
            elif not seq and session in await store.sessions():
                damaged[session] = "it has no events"
        except SessionNotFound:  # It was removed meanwhile.
            continue
        except (RlmlogError, OSError) as error:
            damaged[session] = str(error).partition("\n")[0]
    progress(len(chosen), len(chosen))
    return damaged


class _Finder:
    def __init__(self) -> None:
        from rlmlog.adapters.operations.secret_scanner import matches  # It loads a large library.

        self._match = matches
        self.matches: dict[str, Match] = {}
        self._places: dict[str, set[SecretPlace]] = {}
        self._traced: list[str] = []

    def discover(self, session: str, events: list[Event]) -> None:
        for event in events:
            texts = _texts(event)
            for match in self._match("\n".join(texts)) if texts else ():
                if len(match.text) >= _SHORTEST and any(match.text in text for text in texts):
                    # The least, so that the order of the sessions does not decide.
                    self.matches[match.text] = min(match, self.matches.get(match.text, match))
                    self._note(match.text, session, event)

    def choose_what_to_trace(self) -> bool:
        """A password is known by the words before it, so its other places need a second look for its text."""
        self._traced = [text for text in self.matches if text not in (match.text for match in self._match(text))]
        return bool(self._traced)

    def trace(self, session: str, events: list[Event]) -> None:
        for event in events:
            whole = "\n".join(_texts(event))
            for text in filter(whole.__contains__, self._traced):
                self._note(text, session, event)

    def _note(self, text: str, session: str, event: Event) -> None:
        self._places.setdefault(text, set()).add(SecretPlace(session, event.seq, event.agent, event.at))

    def _shown(self, masked: str) -> str:
        """The name before one secret may hold another."""
        name, _, stars = masked.rpartition("=")
        return stars if any(text in name for text in self.matches if name) else masked

    def found(self) -> list[FoundSecret]:
        found = [
            FoundSecret(_id_of(text), match.rule, self._shown(match.masked), sorted(self._places[text], key=_order))
            for text, match in self.matches.items()
        ]
        return sorted(found, key=lambda one: (_order(one.places[0]), one.id))


def _order(place: SecretPlace) -> tuple[str, str, int]:
    return place.at, place.session, place.seq


def _id_of(text: str) -> str:
    rounds = _SLOW_ROUNDS if len(text) < _UNGUESSABLE_LENGTH else 1
    return pbkdf2_hmac("sha256", text.encode(errors="replace"), b"rlmlog secret", rounds)[:5].hex()


def _texts(event: Event) -> list[str]:
    body = event.body
    texts = [body.text, body.name, *(call.arguments for call in body.tool_calls), *_strings(body.data)]
    return [uncoloured(unescaped(text)) for text in texts if text]


def _strings(data: Any) -> Iterator[str]:
    """A value comes after its key, which may be all that shows it to be a password."""
    pending = [("", data)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if isinstance(value, str):
            yield f'{key}: "{value}"' if key else value
            continue
        yield key
        if isinstance(value, dict):
            pending += reversed(value.items())
        elif isinstance(value, list | tuple):
            pending += (("", item) for item in reversed(value))
