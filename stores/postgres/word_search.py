"""Picking out, on the server, the lines that hold a word in any case."""

import functools
import itertools
from collections.abc import AsyncGenerator, Sequence

from rlmlog.core.ports.store import Found
from rlmlog.stores.postgres.connection import Connections

_SESSIONS, _LINES, _BYTES = 200, 500, 8 * 2**20
_SPELLINGS, _LAST_CASED = 16, 0x1E943
_LIKE_ASCII = {"i": "\u0130", "k": "\u212a", "s": "\u017f"}
"""Letters that match one of ASCII when case is ignored."""
# In this encoding ASCII stays as it is and no byte is invalid, whatever the database's own encoding and locale.
_FOLDED = """lower(encode({}, 'escape') COLLATE "C")"""
_MATCHES = f"""
    SELECT place, seq, line FROM (
        SELECT *, sum(octet_length(line)) OVER (ORDER BY place, seq) - octet_length(line) AS before FROM (
            SELECT place, seq, line FROM unnest($1::text[]) WITH ORDINALITY AS wanted (id, place), LATERAL (
                SELECT seq, line FROM @.rlmlog_lines
                WHERE key = (SELECT key FROM @.rlmlog_sessions WHERE id = wanted.id COLLATE "C")
                    AND seq > CASE WHEN place = 1 THEN $2::bigint ELSE 0 END
                    AND {_FOLDED.format("line")} LIKE ANY (ARRAY(
                        SELECT '%' || regexp_replace({_FOLDED.format("word")}, '[\\\\%_]', '\\\\\\&', 'g') || '%'
                        FROM unnest($3::bytea[]) AS word))
                ORDER BY seq LIMIT {_LINES}
            ) AS found ORDER BY place, seq LIMIT {_LINES}
        ) AS first
    ) AS sized WHERE before < {_BYTES} ORDER BY place, seq"""


async def lines_with(
    database: Connections, sessions: Sequence[str], words: Sequence[str]
) -> AsyncGenerator[Found, None]:
    spellings = [spelling.encode() for word in words for spelling in _spellings(word)]
    spellings += [other.encode() for letter, other in _LIKE_ASCII.items() if letter in "".join(words).lower()]
    start, after = 0, 0
    while batch := list(sessions[start : start + _SESSIONS]):
        rows = await database.query(_MATCHES, batch, after, spellings)
        for place, found in itertools.groupby(rows, lambda row: row[0]):
            yield batch[place - 1], [line for _, _, line in found]
        is_full = len(rows) == _LINES or sum(len(row[2]) for row in rows) >= _BYTES
        start, after = (start + rows[-1][0] - 1, rows[-1][1]) if is_full else (start + len(batch), 0)


@functools.cache
def _by_folded_form() -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for char in map(chr, range(_LAST_CASED + 1)):
        if (folded := char.casefold()) != char:
            found.setdefault(folded, {folded}).add(char)
    return found


def _spellings(word: str) -> list[str]:
    """The server folds only ASCII. So this gives each spelling of as much of the word's beginning as has few."""
    spellings = [""]
    for char in word:
        cases = {char} if char.isascii() else {char, *_by_folded_form().get(char.casefold(), ())}
        if len(spellings) * len(cases) > _SPELLINGS:
            break
        spellings = [start + case for start in spellings for case in cases]
    return spellings
