"""ATIF runs have no id of their own, so which stored session a file is follows from the calls that they hold."""

from collections import defaultdict
from collections.abc import Mapping

from rlmlog.adapters.importers.formats.atif_home import DocumentSketch
from rlmlog.adapters.importers.import_index import read_index
from rlmlog.adapters.importers.source_changes import stamp_of
from rlmlog.adapters.importers.steps import Source
from rlmlog.adapters.importers.values import UUID, digest
from rlmlog.core.errors import StoreError
from rlmlog.core.events import ROOT
from rlmlog.core.ports.store import Store


async def identify(store: Store, sources: list[Source], stamps: Mapping[str, str]) -> dict[str, str]:
    """Give each run the id under which it is stored, or else one that no other run has. Refuse exports of a session."""
    refused = {}
    suffixed = defaultdict(list)
    for session in sorted(stamps):
        suffixed[session.rpartition("-")[0]].append(session)
    taken: set[str] = set()
    for source in sources:
        name, outline, stamp = str(source.files[0].parent), source.files[0].details, stamp_of(source)
        stored = [
            one
            for one in dict.fromkeys((name, *suffixed[name], outline.uncounted))
            if one in stamps and one not in taken
        ]
        for session in sorted(stored, key=lambda session: stamps[session] != stamp):
            if await _agrees(store, session, outline):
                source.session = session
                break
        else:
            marks: object = outline.marks
            while source.session in stamps or source.session in taken:
                source.session, marks = f"{name}-{digest(marks)[:8]}", digest(marks)
        taken.add(source.session)
        # A converter keeps the id of the session that it was given.
        if (original := outline.run) in stamps and (outline.is_ours or UUID.fullmatch(original or "")):
            path = source.files[0].path
            refused[path] = f"{path} is an export of session {original}, which this store holds: use another --store"
    return refused


async def _agrees(store: Store, session: str, outline: DocumentSketch) -> bool:
    """Whether the calls of one begin with those of the other. A count that either lacks may have been added later."""
    try:
        replies = (await read_index(store, session)).replies
    except StoreError:
        return True  # Importing into it reports the damage.
    summary = replies.get(f"{ROOT}/usage")
    held = [(key, reply) for key, reply in replies.items() if key.startswith(f"{ROOT}/0/")]
    if outline.final and summary and summary.own.usage and len(held) == len(outline.calls):
        return summary.own.usage.total_tokens == outline.final
    for (key, reply), (wanted, usage) in zip(held, outline.calls, strict=False):
        known = {(one.total_tokens, one.output) for one in (reply.own.usage, usage) if one and one.total_tokens}
        if key != wanted or len(known) > 1:
            return False
    return True
