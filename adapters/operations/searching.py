"""Searching every session. The logs themselves are scanned, so no second copy of their text is stored."""

import asyncio
import re
import warnings
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing

from msgspec import Struct

from rlmlog.adapters.operations.search_index import Places, indexes
from rlmlog.adapters.presentation.passages import Kind, passages
from rlmlog.core.errors import InvalidInput, StoreError
from rlmlog.core.events import Event
from rlmlog.core.format.lines import seq_of
from rlmlog.core.format.scanner import decode_alone
from rlmlog.core.ports.catalogue import Catalogue, Rows
from rlmlog.core.ports.store import Found, Store
from rlmlog.core.required_words import DISGUISES, required_phrases, required_words, telling_words
from rlmlog.core.spellings import STORED_ESCAPE, readings
from rlmlog.core.text import valid_unicode
from rlmlog.runtime.catalogue.days import Day, Period, Zone
from rlmlog.runtime.catalogue.follower import ask, follower_of
from rlmlog.runtime.catalogue.listing import (
    Wanted,
    Where,
    check_page,
    check_wanted,
    damage,
    ever_labelled,
    sessions_where,
)
from rlmlog.runtime.catalogue.refreshing import marks
from rlmlog.stores.word_search import holds, lines_holding

SCOPES: dict[str, tuple[Kind, ...]] = {
    "messages": ("message",),
    "calls": ("command", "file", "call"),
    "commands": ("command",),
    "files": ("file",),
    "results": ("result",),
    "data": ("data",),
}
LONGEST_QUERY = 10_000
_BEFORE, _SNIPPET = 50, 200
_SESSIONS_A_SCAN, _LINES_A_TURN, _HITS_A_QUERY = 200, 50, 500


class Hit(Struct, gc=False):
    """The first match in a message, a tool call or a result."""

    session: str
    seq: int
    agent: str
    at: str
    snippet: str
    kind: Kind
    tool: str | None
    start: int
    """The match is `snippet[start:end]`."""
    end: int
    erased: bool
    """Part of the event was erased, so no hash covers what is left."""


class Hits(list[Hit]):
    """Sessions newest first, and each in the order of its log."""

    def __init__(self) -> None:
        self.damaged: dict[str, str] = {}
        """Why each of these sessions may hold more."""


async def search(
    store: Store,
    text: str,
    *,
    regex: bool = False,
    case_sensitive: bool = False,
    within: str | Iterable[str] = (),
    tool: str | None = None,
    session: str | None = None,
    labels: Wanted | None = None,
    since: Day = None,
    until: Day = None,
    tz: Zone = None,
    limit: int | None = None,
    offset: int = 0,
) -> Hits:
    """`within` names `SCOPES`. `labels` and the days are those of the event, and `tool` is a name in any case."""
    matcher, wanted, period = (
        _Matcher(text, regex, case_sensitive, within),
        check_wanted(labels),
        Period.of(since, until, tz),
    )
    check_page(limit, offset)
    start, end = period.times

    async def with_tools(catalogue: Catalogue) -> Hits:
        hits = await find(catalogue)
        del hits[:offset]
        await _name_tools(catalogue, [hit for hit in hits if hit.kind == "result" and hit.tool is None])
        return hits

    async def find(catalogue: Catalogue) -> Hits:
        where = sessions_where(catalogue, {}, period)
        for key, value in wanted.items():
            if value is not None:
                where.add(f"id IN ({ever_labelled(where, key, value)})")
        if session is not None:
            where.add(f"id = {where.mark(session)}")
        hits, lengths = Hits(), dict[str, int]()
        hits.damaged = {one: why for one, why in (await damage(catalogue)).items() if session in (None, one)}
        details = _Details(catalogue)
        async with aclosing(_candidates(store, catalogue, where, matcher, lengths)) as found:
            async for one, lines in found:
                if isinstance(lines, StoreError):
                    hits.damaged.setdefault(one, str(lines))
                    continue
                for line in filter(matcher.may_match, lines):
                    # What follows the last whole commit never counted, unless it is damage that has cut it off.
                    if one not in hits.damaged and (seq_of(line) or 0) > lengths[one]:
                        continue
                    if (event := decode_alone(line)) is None:
                        hits.damaged.setdefault(one, "a line that may match cannot be read: verify says more")
                        continue
                    for hit in matcher.hits(one, event) if start <= event.at < end else ():
                        if hit.kind == "result" and tool is not None:
                            hit.tool = await details.tool_of(hit)
                        if (tool is None or (hit.tool or "").lower() == tool.lower()) and await details.has(
                            hit, wanted
                        ):
                            hits.append(hit)
                        if len(hits) - offset == limit:
                            return hits
        return hits

    return await ask(store, with_tools, calls=True)


async def _name_tools(catalogue: Catalogue, results: list[Hit]) -> None:
    for start in range(0, len(results), _HITS_A_QUERY):
        some = results[start : start + _HITS_A_QUERY]
        sessions, seqs = {hit.session for hit in some}, ", ".join(str(hit.seq) for hit in some)
        query = f"""SELECT session, result_seq, name FROM @.tool_calls
                    WHERE session IN ({marks([*sessions])}) AND result_seq IN ({seqs})"""
        names = {(session, seq): name for session, seq, name in await catalogue.query(query, *sessions)}
        for hit in some:
            hit.tool = names.get((hit.session, hit.seq))


async def _candidates(
    store: Store, catalogue: Catalogue, where: Where, matcher: "_Matcher", lengths: dict[str, int]
) -> AsyncGenerator[Found, None]:
    """The lines that may match, in the order of hits. `lengths` gets each session's count of events beforehand."""
    async with aclosing(_scans(store, catalogue, where, matcher, lengths)) as scans:
        async for scan in scans:
            async with aclosing(scan):
                async for found in scan:
                    yield found


async def _scans(
    store: Store, catalogue: Catalogue, where: Where, matcher: "_Matcher", lengths: dict[str, int]
) -> AsyncGenerator[AsyncGenerator[Found, None], None]:
    if (index := indexes.get(follower_of(store))) is None:
        query = f"SELECT id, events FROM @.sessions WHERE {where} ORDER BY updated_at DESC, id DESC"
        lengths.update(await catalogue.query(query, *where.arguments))
        yield lines_that_may_hold(store, [*lengths], matcher.words)
        return
    among, unread = None, list[str]()
    if where.arguments:
        query = f"SELECT {catalogue.join_lines.format('id')} FROM @.sessions WHERE {where}"
        among = {*((await catalogue.query(query, *where.arguments))[0][0] or "").split("\n")}
    async with aclosing(index.candidates(catalogue, matcher.phrases, among)) as candidates:
        async for session, lengths[session], places in candidates:
            if unread and (places or len(unread) == _SESSIONS_A_SCAN):
                yield lines_that_may_hold(store, unread, matcher.words)
                unread = []
            if places:
                yield _lines_at(store, session, places, matcher.words)
            else:
                unread.append(session)
    yield lines_that_may_hold(store, unread, matcher.words)


async def _lines_at(store: Store, session: str, places: Places, words: Sequence[str]) -> AsyncGenerator[Found, None]:
    """Of those events' lines, the ones that a scan for the words would give."""
    first, batch = 0, list[bytes]()
    try:
        for count, (seq, start, end) in enumerate(places, 1):
            if (line := store.line_at(session, start, end)) and seq_of(line) == seq:
                first, batch = seq, [line]
            elif seq >= first + len(batch):
                async with aclosing(store.read(session, seq)) as batches:
                    first, batch = seq, await anext(batches, [])
            if batch and (not words or any(holds(batch[seq - first], word) for word in words)):
                yield session, [batch[seq - first]]
            if not count % _LINES_A_TURN:
                await asyncio.sleep(0)
    except StoreError as error:
        yield session, error


async def lines_that_may_hold(
    store: Store, sessions: Sequence[str], words: Sequence[str]
) -> AsyncGenerator[Found, None]:
    """With no words, all lines. They are not checked against their hashes."""
    if words and (quicker := store.lines_with(sessions, words)) is not None:
        async with aclosing(quicker):
            async for found in quicker:
                yield found
        return
    for session in sessions:
        try:
            async with aclosing(store.read(session)) as batches:
                async for lines in batches:
                    yield session, lines_holding(b"\n".join(lines), words) if words else lines
        except StoreError as error:
            yield session, error


class _Matcher:
    def __init__(self, text: str, regex: bool, case_sensitive: bool, within: str | Iterable[str]) -> None:
        if not isinstance(text, str) or not 0 < len(text) <= LONGEST_QUERY:
            raise InvalidInput(f"give a text of 1 to {LONGEST_QUERY:,} characters to search for")
        scopes = [within] if isinstance(within, str) else [*within]
        if unknown := [scope for scope in scopes if scope not in SCOPES]:
            raise InvalidInput(f"search in {', '.join(SCOPES)}, not in {unknown[0]!r:.40}")
        self._kinds = {kind for scope in scopes or SCOPES for kind in SCOPES[scope]}
        source = text if regex else re.escape(text)
        try:
            with warnings.catch_warnings(action="ignore"):  # Of syntax that a later Python may read otherwise.
                self._pattern = re.compile(source, re.MULTILINE | (0 if case_sensitive else re.IGNORECASE))
                words, self._required = telling_words(source), required_words(source)
                self.words = [*words, STORED_ESCAPE] if words else []
                self.phrases = required_phrases(source)
        except (re.error, RecursionError, OverflowError) as error:
            raise InvalidInput(f"{text!r:.80} is no regular expression: {error}") from None

    def may_match(self, line: bytes) -> bool:
        if self._kinds <= {*SCOPES["calls"]} and b'"tool_calls":' not in line and not line.startswith(b'{"type":"mcp_'):
            return False
        return self._has_words(line) or any(holds(line, sign) for sign in (*DISGUISES, STORED_ESCAPE))

    def _has_words(self, text: bytes) -> bool:
        return all(any(holds(text, word) for word in words) for words in self._required)

    def _search(self, text: str) -> re.Match[str] | None:
        """Also in JSON or Python that the text quotes, across colour codes, and in lines that end as on Windows."""
        for spelling in readings(text):
            if not self._has_words(spelling.encode(errors="replace")):  # That is much quicker than the pattern.
                continue
            if match := self._pattern.search(spelling) or (
                "\r\n" in spelling and self._pattern.search(spelling.replace("\r\n", "\n"))
            ):
                return match
        return None

    def hits(self, session: str, event: Event) -> Iterator[Hit]:
        for views in passages(event):
            for kind, text, tool in views:
                if text and kind in self._kinds and (match := self._search(text)):
                    text = match.string
                    first = max(match.start() - _BEFORE, text.rfind("\n", 0, match.start()) + 1)
                    line_end = text.find("\n", match.end()) % (len(text) + 1)
                    last = min(first + _SNIPPET, line_end)
                    span = match.start() - first, min(match.end(), last) - first
                    snippet, tool = valid_unicode(text[first:last]), tool and valid_unicode(tool)
                    yield Hit(session, event.seq, event.agent, event.at, snippet, kind, tool, *span, event.erased)
                    break


class _Details:
    """What the catalogue knows of a hit. Hits come session by session."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._tools: tuple[str, dict[int, str]] = "", {}
        self._labels: tuple[str, Rows] = "", []

    async def tool_of(self, hit: Hit) -> str | None:
        if self._tools[0] != hit.session:
            query = "SELECT result_seq, name FROM @.tool_calls WHERE session = $1"
            self._tools = hit.session, dict(await self._catalogue.query(query, hit.session))
        return self._tools[1].get(hit.seq)

    async def has(self, hit: Hit, labels: Wanted) -> bool:
        if labels and self._labels[0] != hit.session:
            query = "SELECT since, key, value FROM @.labels WHERE session = $1 ORDER BY since"
            self._labels = hit.session, await self._catalogue.query(query, hit.session)
        had = {key: value for since, key, value in self._labels[1] if since <= hit.seq}
        return all(had.get(key) == value for key, value in labels.items())
