"""`demo`: a run, a kill and a resume, with real kernels and processes and a scripted model."""

import asyncio
import contextlib
import os
import sys
import tempfile
import threading

import click

from rlmlog.adapters.cli.common import store_command
from rlmlog.adapters.cli.hints import next_command
from rlmlog.adapters.cli.terminal import show
from rlmlog.adapters.cli.tree import tree_words
from rlmlog.adapters.config.locations import default_store
from rlmlog.adapters.operations.workspaces import can_confine
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel, Seen
from rlmlog.core.errors import RlmlogError
from rlmlog.core.events import CellStarted, MessageSent
from rlmlog.core.ports.store import Store
from rlmlog.core.rules.lifecycle import needs_turn
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.log.replay import replay
from rlmlog.stores import open_store

_TASK = "How many primes are there below 30,000? Split the work."
_COUNT = "sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range({}, {}))"
_PLAN = {
    _TASK: 'await rlm("Count the primes from 2 to 10000.", name="low")\n'
    'await rlm("Count the primes from 10000 to 30000.", name="high")',
    "Count the primes from 10000 to 30000.": 'await rlm("Count the primes from 10000 to 20000.", name="high-a")\n'
    'await rlm("Count the primes from 20000 to 30000.", name="high-b")',
}
_SLOW_TASK = "Count the primes from 20000 to 30000."


def _script(seen: Seen, others_done: threading.Event) -> Answer:
    """Plays every agent. The numbers in its answers come from the real cells."""
    task = seen.messages[0].text.removeprefix("[task from parent]\n\n").partition("\n")[0]
    last = seen.messages[-1]
    if task in _PLAN:
        if len(seen.messages) == 1:
            return Answer("I will split the range between two children.", code=_PLAN[task])
        heard = "\n".join(message.text for message in seen.messages if message.role == "user")
        counts = [int(line.split()[0]) for line in heard.splitlines() if line.endswith(" primes.")]
        return Answer(f"{sum(counts)} primes." if len(counts) == 2 else "Waiting for my children.")
    count = _COUNT.format(*(word.rstrip(".") for word in task.split()[4::2]))
    if last.role == "tool":
        if "outcome unknown" in last.text:
            return Answer("My cell was interrupted. It only counts, so it is safe to run again.", code=count)
        return Answer(f"{last.text.split()[-1]} primes.")
    if task == _SLOW_TASK:
        others_done.wait(60)
        return Answer(code=f"await asyncio.sleep(60)  # the demo kills the host here\n{count}")
    return Answer(code=count)


@store_command("demo")
async def demo(store: Store) -> None:
    """Run a small tree of agents, kill it, resume it, and show the bill. It needs no key and no network."""
    given = click.get_current_context().params["store"]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cwd:
        # Two processes cannot share a store that is in memory.
        location = scratch if store.in_memory else given or default_store()
        async with open_store(location) as shared:
            session = await _play(shared, location, cwd)
    if location != scratch:
        show(f"\nLook further with:\n  {next_command('replay', session)}\n  {next_command('view', session)}")


async def _play(store: Store, location: str, cwd: str) -> str:
    session, others_done = f"demo-{SYSTEM_CLOCK.random_hex(3)}", threading.Event()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RLMLOG_")}
    show("The model is scripted, and priced as gpt-6.2-sol would be. The kernels, the log and the kill are real.")
    with ScriptedModel(lambda seen: _script(seen, others_done)) as model:

        async def rlmlog(*arguments: str) -> asyncio.subprocess.Process:
            return await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "rlmlog.adapters.cli", *arguments, "--base-url", model.base_url),
                env=environment | {"RLMLOG_STORE": location},
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
            )

        settings = ("--model", "openai/gpt-6.2-sol", "--max-depth", "2", "--cwd", cwd, "--sandbox", await _sandbox(cwd))
        show(f"\n1. Run: {_TASK}")
        host = await rlmlog("run", _TASK, "--session", session, *settings)
        killer = asyncio.create_task(_kill_in_slow_cell(store, session, host, others_done))
        try:
            await _relay(host, expected=-9)
        finally:
            killer.cancel()
            others_done.set()
        show("\n2. The host was killed with SIGKILL in the middle of a cell. Resume:")
        await _relay(await rlmlog("resume", session), expected=0)
    show("\n3. The tree, folded from the log:\n")
    state = (await verify(store, session)).state
    show(tree_words(session, state))
    counted, served = state.tree.total.total_tokens, model.bill().total_tokens
    show(f"The log verifies. It counts {counted:,} tokens, and the model served {served:,}.")
    return session


async def _sandbox(cwd: str) -> str:
    if await can_confine(cwd):
        return "on"
    show("Cells cannot be confined on this machine. The demo's are harmless, so they run with --sandbox off.")
    return "off"


async def _kill_in_slow_cell(
    store: Store, session: str, host: asyncio.subprocess.Process, others_done: threading.Event
) -> None:
    slow = None
    async with contextlib.aclosing(reading.events(store, session, follow=True)) as events:
        async for event in events:
            if isinstance(event, MessageSent) and event.text == _SLOW_TASK:
                slow = event.agent
            if isinstance(event, CellStarted) and event.agent == slow:
                host.kill()
                return
            if event.type == "status_changed":
                agents = (await replay(store, session)).agents.values()
                if len(agents) == 5 and sum(map(needs_turn, agents)) == 1:
                    others_done.set()


async def _relay(host: asyncio.subprocess.Process, expected: int) -> None:
    assert host.stdout is not None
    try:
        async for line in host.stdout:
            show(f"   {line.decode(errors='replace').rstrip()}")
    except BaseException:
        host.kill()
        raise
    if await host.wait() != expected:
        raise RlmlogError(f"the demo's run ended with status {host.returncode}: its last lines above say why")
