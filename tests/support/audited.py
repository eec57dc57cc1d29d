"""Sessions for the reports, the exports and the viewer to show."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from rlmlog import Session, Usage, open_store, replay
from rlmlog.core.events import CellStarted, Gap, ModelCalled, ToolCall
from rlmlog.runtime.log.clock import Clock, timestamp

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- <script> $data \x1b[2J \0 \u202e \ud800 end'
# What `review` spends on the calls that have a known usage.
BILL = Usage(7_360, 905, 3_000, 400, Decimal("0.6100000000000000000001"))


class Clock(Clock):
    """Each commit comes a second after the last."""

    def __init__(self, start="2027-03-01T10:00:00"):
        self.moment = datetime.fromisoformat(start).replace(tzinfo=UTC)

    def now(self):
        self.moment += timedelta(seconds=1)
        return timestamp(self.moment)


def spent(input, output, cost, cache_read=0, cache_write=0):
    return Usage(input, output, cache_read, cache_write, Decimal(cost))


def cell(id, code):
    return ToolCall(id, "ipython", json.dumps({"code": code}))


def opened(store, name, clock=None):
    return Session.open(store, name, clock=clock or Clock(), model="openai/gpt-5")


async def review(location, name="review", *, crash=False):
    """A tree three deep with mail, a correction, a compaction and a deletion. A crash leaves some usage unknown."""
    clock = Clock()
    async with open_store(location) as store:
        async with opened(store, name, clock) as session:
            await session.record("root", "user", "Review the service.")
            calls = [cell("c1", "print('warm up')"), cell("c2", "await rlm('Check logins', name='auth')")]
            await session.record("root", "assistant", "Delegating.", usage=spent(900, 40, "0.1"), tool_calls=calls)
            await session.tool_result("root", "c1", "warm up")
            await session.journal.commit([CellStarted(agent="root", tool_call="c2")])
            await session.spawn("root", "Check logins", name="auth", tool_call="c2")
            await session.tool_result("root", "c2", "admitted")
            usage = spent(5000, 700, "0.2", cache_read=3000, cache_write=400)
            await session.record("auth", "assistant", "Looking.", usage=usage, tool_calls=[cell("c1", "dig()")])
            await session.spawn("auth", "Check tokens", name="tokens", model="anthropic/claude-haiku-4-5")
            await session.tool_result("auth", "c1", "NameError: dig", error=True)
            first_guess = await session.record("tokens", "assistant", "Tokens never expire.", usage=spent(1, 1, "9"))
            await session.correct(first_guess, spent(300, 30, "0.05"))
            await session.finish("tokens")
            await session.receive("auth")
            await session.send("auth", "root", "Nearly there.")
            await session.spend("auth", spent(60, 5, "0.0100000000000000000001"), purpose="llm_query")
            await session.finish("auth", "Two findings.")
            await session.passivate("auth")
            await session.receive("root")
            await session.spend("root", spent(1000, 100, "0.2"), purpose="compaction")
            await session.compact("root", "The review was delegated.", keep=1)
            await session.delete("auth")
            await session.emit("root", "approval", {"by": "policy"}, text="Approved.")
            if crash:
                called = ModelCalled(agent="root", model="openai/gpt-5", purpose="turn")
                await session.journal.commit([called, Gap(agent="root")])
        async with opened(store, name, clock) as session:
            await session.record("root", "assistant", "All done.", usage=spent(100, 30, "0.05"))
            await session.finish("root")
        return await replay(store, name)


async def hostile(location, name="hostile"):
    """Text that is markup, a formula or not Unicode, in every place that holds text."""
    async with open_store(location) as store:
        async with opened(store, name) as session:
            await session.record("root", "user", HOSTILE)
            calls = [ToolCall("<b>", "=cmd()", HOSTILE), cell("c", HOSTILE), ToolCall("deep", "f", '{"a":' * 5000)]
            usage = spent(1, 1, "1")
            await session.record("root", "assistant", "=1+1", usage=usage, model="@<i>", tool_calls=calls, data=HOSTILE)
            await session.tool_result("root", "<b>", HOSTILE)
            child = await session.spawn("root", HOSTILE, name="=<img src=x>")
            await session.fail(child.id, HOSTILE)
            await session.emit("root", "<u>", {HOSTILE: HOSTILE})
        return await replay(store, name)


def alter(log, old, new):
    """Edit a JSONL log, and return the seq of the line that changed."""
    text = log.read_text()
    log.write_text(text.replace(old, new, 1))
    return text[: text.index(old)].count("\n") + 1
