"""Erasing text from a session, in the store and in its agents' saved variables alike."""

from collections.abc import Iterable
from functools import partial
from typing import TypeVar

from rlmlog.adapters.frameworks import data_shapes
from rlmlog.adapters.operations import agent_files
from rlmlog.adapters.presentation.amounts import first_few
from rlmlog.adapters.providers.spec import PROVIDERS
from rlmlog.core.errors import InvalidInput, TextRemains
from rlmlog.core.ports.store import Store
from rlmlog.runtime.audit.redaction import Redaction, erase
from rlmlog.runtime.audit.shared_spend import relatives
from rlmlog.runtime.log.reading import require_session
from rlmlog.runtime.session.arguments import one_or_several
from rlmlog.stores.threads import in_thread

T = TypeVar("T")


async def redact(
    store: Store, session: str, *, text: str | Iterable[str] = (), seq: int | Iterable[int] = (), dry_run: bool = False
) -> Redaction:
    """Erase each `text` wherever it stands, and all the text of each event `seq`. Hashes and totals stay as they were.

    Raises `TextRemains`, once the rest is erased, if the text stays where rlmlog can see it but not erase it.
    """
    texts, seqs = _each(text, str, "text"), _each(seq, int, "seq")
    await require_session(store, session)
    shapes = [*data_shapes.ALL, *(PROVIDERS[name].data_shape for name in PROVIDERS.names())]

    async def purge(sought: list[str], found: Redaction) -> None:
        search = partial(agent_files.purge_variables, store, session, sought, found.agents, dry_run)
        found.in_files = await in_thread(search)

    found = await erase(store, session, texts=texts, seqs=seqs, shapes=shapes, dry_run=dry_run, purge=purge)
    if found.events:
        found.relatives = await relatives(store, session)
    remains = {
        "the text stays in the ids, models or keys of these events, which only rlmlog rm removes": found.in_facts,
        "the text stays as a number or in base64 in these events, so erase each with --seq": found.in_data,
    }
    problems = [f"{problem}: {first_few(places)}" for problem, places in remains.items() if places]
    if any(one in session for one in texts):
        problems.append("the text stays in the session's id: copy it --as another, and rm this one")
    if found.in_files:
        files = ", ".join(map(str, found.in_files))
        problems.append(f"files that the agents wrote still hold the text, so edit or delete them: {files}")
    if problems:
        raise TextRemains("\n".join(problems), found)
    return found


def _each(given: T | Iterable[T], kind: type[T], what: str) -> list[T]:
    values = one_or_several(given)
    checked = [value for value in values if isinstance(value, kind) and not isinstance(value, bool)]
    if len(checked) < len(values):
        raise InvalidInput(f"{what} must be one {kind.__name__}, or a list of them")
    return checked
