"""Steering a session from any process. Each call returns once it is durable, whether or not the session is live."""

import os

from rlmlog.adapters.config.secrets import secrets_of
from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.operations.approving import ApprovalRequest, read_requests, this_user
from rlmlog.core.events import ROOT
from rlmlog.core.ports.store import Store
from rlmlog.core.rules.commands import CANCELLED, CancelCommand, Command, DecideCommand, SendCommand
from rlmlog.runtime.agents.steering import WAIT_SECONDS, Receipt, deliver
from rlmlog.runtime.log.replay import replay


async def send(
    store: Store, session: str, message: str, *, to: str = ROOT, key: str | None = None, wait: float = WAIT_SECONDS
) -> Receipt:
    """Mail an agent, by its id or name. A call that is repeated with the same `key` is recorded once."""
    return await _deliver(store, session, SendCommand(message, to), key, wait)


async def cancel(
    store: Store,
    session: str,
    agent: str = ROOT,
    *,
    reason: str = CANCELLED,
    key: str | None = None,
    wait: float = WAIT_SECONDS,
) -> Receipt:
    """Stop the agent and its descendants, or the whole run."""
    return await _deliver(store, session, CancelCommand(agent, reason), key, wait)


async def approvals(store: Store, session: str) -> list[ApprovalRequest]:
    """The cells and tool calls that wait for a decision, oldest first."""
    state = await replay(store, session)
    return await read_requests(store, session, state, state.approvals)


async def decide(
    store: Store,
    session: str,
    request: int,
    allow: bool,
    *,
    reason: str = "",
    by: str | None = None,
    key: str | None = None,
    wait: float = WAIT_SECONDS,
) -> Receipt:
    """Allow or deny the request with that seq."""
    command = DecideCommand(request, allow, this_user() if by is None else by, reason)
    return await _deliver(store, session, command, key, wait)


async def _deliver(store: Store, session: str, command: Command, key: str | None, wait: float) -> Receipt:
    secrets = secrets_of(Config(environ=dict(os.environ)))
    return await deliver(store, session, command, key=key, wait=wait, secrets=secrets)
