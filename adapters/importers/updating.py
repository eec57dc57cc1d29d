"""Brings a session's log up to date with its transcript."""

import asyncio
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from rlmlog.adapters.importers import amendments, steps
from rlmlog.adapters.importers.builder import Builder, Commit
from rlmlog.adapters.importers.labels import Labels
from rlmlog.adapters.importers.logged_steps import LoggedSteps
from rlmlog.adapters.importers.ordering import in_order
from rlmlog.adapters.importers.reconciling import Reconciler
from rlmlog.adapters.importers.titles import retitle
from rlmlog.core.settings import Prices
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session.corrections import corrections

_STEPS_A_SYNC, _STEPS_A_TURN = 2000, 500
_BYTES_A_SYNC = 8 * 2**20


async def update(
    journal: Journal,
    transcript: steps.Transcript,
    logged: LoggedSteps,
    *,
    format: str,
    undated: str,
    prices: Prices,
    given: Mapping[str, str],
    may_repeat: bool,
) -> tuple[dict[str, str], str]:
    """Stage all that is new. Returns every gap that the source now has, by key, and the session's last time.

    `given` are labels for the whole session. With `may_repeat`, its spend is kept out of the store's totals until
    `conclude` is called.
    """
    state, agents, before = journal.state, transcript.agents, journal.state.seq
    labels = Labels(logged, format, transcript.workplace)
    reconciler = Reconciler(logged.index, agents, logged.is_outdated)
    builder = Builder(journal, logged.index, reconciler, prices, may_repeat, labels)
    amendments.fit_late_steps(agents, logged)
    entries = in_order(agents, undated)
    at = max(entries[-1][0], state.updated_at)

    def stage(commits: Iterable[Commit]) -> None:
        for events, key, at in commits:
            journal.stage(events, key=key, at=at)

    # Corrections come first, so that a call which is split in two is never counted twice, even after a kill.
    if bills := builder.compare(agents, entries):
        stage(builder.correct(await corrections(journal, bills)))
    if state.seq:
        stage([(labels.catch_up(builder.logged_calls(entries), state.seq + 1), None, state.updated_at)])
    else:
        stage(builder.take(*entries.pop(0)))
    stage([(*labels.give(given, state.seq + 1), state.updated_at)])
    stage(([result], key, state.updated_at) for key, result in amendments.amended_results(agents, logged))
    for count, entry in enumerate(entries, 1):
        stage(builder.take(*entry))
        if not count % _STEPS_A_SYNC or journal.staged_bytes > _BYTES_A_SYNC:
            await journal.sync()
        elif not count % _STEPS_A_TURN:
            await asyncio.sleep(0)
    at = max(at, state.updated_at)
    if state.last_spend > before > 0:  # The new calls may be earlier ones, such as those of a child that was missing.
        last = next(step for *_, step in reversed(entries) if isinstance(step, steps.ReplyStep) and step.usage)
        stage([(labels.follow(last.workplace, state.seq + 1), None, at)])
    for agent in agents if logged.events and logged.is_outdated else ():
        # Earlier releases took a local command for the start of a run, whose end was then unknown.
        if state.agents[agent.id].status == "unknown" and (ending := amendments.last_ending(agent)):
            stage(builder.take(at, agent, replace(ending, key=f"{ending.key}/again")))
    stage(builder.update_gaps(agents, at))
    stage(builder.stop_agents(at))
    stage([(retitle(state, transcript, logged), None, at)])
    return builder.gaps, at
