"""The exact body of a past model call."""

from rlmlog.adapters.operations.checked_ports import CheckedProvider
from rlmlog.adapters.providers.rendering import render
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import HttpRequested
from rlmlog.core.ports.provider import Provider
from rlmlog.core.ports.store import Store
from rlmlog.runtime.agents.requests import rebuild
from rlmlog.runtime.log.reading import events
from rlmlog.runtime.session.http_log import recorded_body


async def request(store: Store, session: str, seq: int, *, provider: Provider | None = None) -> bytes:
    """Rebuilt from the log, and checked against the hashes that were recorded when it was sent.

    `seq` is a `model_called` event, or the event that ended the call. A call that went to a `provider` needs it again.
    """
    if type(seq) is not int or seq < 1:
        raise InvalidInput(f"seq must be a whole number from 1, not {seq!r:.40}")
    start = seq
    async for event in events(store, session, after=seq - 1, limit=1):
        start = getattr(event, "call", None) or seq
    if at_the_wire := [
        one async for one in events(store, session, after=start, limit=1) if isinstance(one, HttpRequested)
    ]:
        return await recorded_body(store, session, at_the_wire[0].seq)
    return await rebuild(store, session, seq, render, None if provider is None else CheckedProvider(provider))
