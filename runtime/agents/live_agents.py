"""The agents that have a kernel or a cached context in this process, and when to passivate them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from rlmlog.core import prompts
from rlmlog.core.errors import StoreError
from rlmlog.core.events import ROOT, Body, Event, Message, Placed, Rule, VariablesSaved
from rlmlog.core.ports.kernels import ExternalTool, HostCall, Kernel, KernelError, Kernels, KernelSpec, Variables
from rlmlog.core.ports.provider import Turn
from rlmlog.core.rules import lifecycle
from rlmlog.core.state import Agent
from rlmlog.runtime.agents.slices import SliceFinder
from rlmlog.runtime.log.journal import Journal

SAVE_SECONDS = 60.0
"""How long after a cell its variables are saved, so that a kill of the host loses few."""
_WORK_PER_SAVE = 20
_LISTED_NAMES = 60


class Workspace(msgspec.Struct, frozen=True):
    """Where a session runs. `id` stays with the directory's content when that is moved or copied."""

    directory: Path
    cwd: str | None = None
    id: str | None = None
    sandbox: str | None = None
    """How its kernels are confined."""


class LiveAgent:
    def __init__(self) -> None:
        self.kernel: Kernel | None = None
        self.kernel_in_use = asyncio.Lock()
        self.saving: asyncio.Task[None] | None = None
        self.last_save_took = 0.0
        self.holds = 0
        self.turns: dict[int, Turn] = {}
        self.compaction_asked: str | None = None
        self.compact_again_at = 0
        self.slices: SliceFinder | None = None
        self.final_answer: tuple[str, bool] | None = None
        """Its text, and whether that is JSON."""
        self.has_mail = asyncio.Event()
        self.unfinished: tuple[str, ...] = ()
        self.told_of: set[str] = set()


class LiveAgents:
    def __init__(
        self,
        journal: Journal,
        kernels: Kernels,
        workspace: Workspace,
        tools: tuple[ExternalTool, ...],
        host_of: Callable[[Agent], HostCall],
    ) -> None:
        self._journal, self._state, self._kernels = journal, journal.state, kernels
        self._workspace, self._tools, self._host_of = workspace, tools, host_of
        self.sandbox = workspace.sandbox
        self._live: dict[str, LiveAgent] = {}
        self._idle_since: dict[str, float] = {}
        self._changed = asyncio.Event()
        self._closing = False
        self._attached: Event | None = None
        for agent in self._state.agents.values():
            self._note_idle(agent)

    def directory(self, agent: Agent) -> Path:
        return self._workspace.directory.joinpath(*(level.id for level in self._state.lineage(agent)[1:]))

    @property
    def cwd(self) -> str:
        return self._workspace.cwd or "."

    def of(self, agent: Agent) -> LiveAgent:
        """For an agent that is being held."""
        return self._live[agent.id]

    def note_mail(self, agent: Agent) -> None:
        if live := self._live.get(agent.id):
            live.has_mail.set()

    async def input_of(self, agent: Agent) -> Event | None:
        """The event whose text its kernel has as `context`."""
        seq = agent.task if agent.parent else self._state.attached_context
        if seq is None or agent.parent:
            return await self._journal.fetch(seq) if seq else None
        self._attached = self._attached or await self._journal.fetch(seq)
        return self._attached

    def arrive(self) -> Rule:
        """Record a move to another workspace, and tell each agent that has run a cell that its variables are lost."""
        if self._workspace.id in (None, self._state.place):
            return
        yield Placed(agent=ROOT, place=self._workspace.id or "")
        for agent in self._state.agents.values():
            # No message may come between a tool call and its result. An agent with an open call learns of its new
            # kernel from that result instead.
            if agent.last_cell and not agent.gone and not agent.open_tools:
                yield Message(agent=agent.id, role="user", body=Body(prompts.MOVED))

    def prepare(self, directory: Path) -> None:
        self._kernels.prepare(directory)

    @contextlib.contextmanager
    def holding(self, agent: Agent) -> Iterator[LiveAgent]:
        """While it is held, the agent is not passivated."""
        live = self._live.setdefault(agent.id, LiveAgent())
        live.holds += 1
        self._idle_since.pop(agent.id, None)
        try:
            yield live
        finally:
            live.holds -= 1
            if not live.holds:
                self._note_idle(agent)
                if not agent.working:
                    live.turns = {}
                self._forget_if_empty(agent, live)
                self._changed.set()

    async def context(self, agent: Agent, live: LiveAgent) -> list[Turn]:
        seqs, known = list(agent.context), live.turns
        known = known | {turn.seq: turn for turn in await self._journal.turns([s for s in seqs if s not in known])}
        live.turns = {seq: known[seq] for seq in seqs}
        return list(live.turns.values())

    async def kernel(self, agent: Agent, live: LiveAgent) -> tuple[Kernel, str]:
        """The agent's kernel, and what to tell the model if it is a new one. The caller must hold `kernel_in_use`."""
        if live.kernel is not None:
            return live.kernel, ""
        kernel = await self._start(agent, live)
        news = "The variables of earlier cells were lost." if agent.last_cell else ""
        if agent.variables_saved:
            try:
                news = _restoration(await kernel.restore(), stale=agent.last_cell > agent.variables_saved)
            except KernelError as error:
                await self.close_kernel(live)
                kernel, news = await self._start(agent, live), f"{news} ({error})"
        if self._workspace.cwd != self._state.settings.cwd:
            news += f" Your working directory is not on this machine, so cells now run in {self._workspace.cwd}."
        return kernel, f"[host] This is a new kernel. {news.strip()}\n" if news or agent.last_cell else ""

    async def _start(self, agent: Agent, live: LiveAgent) -> Kernel:
        given = await self.input_of(agent)
        live.slices = SliceFinder(given.seq, given.text) if given else None
        spec = KernelSpec(
            directory=self.directory(agent),
            cwd=self._workspace.cwd,
            depth=agent.depth,
            max_depth=self._state.max_depth(agent),
            context=given.text if given else None,
            tools=self._tools,
            session_directory=self._workspace.directory,
        )
        live.kernel = await self._kernels.start(spec, self._host_of(agent))
        self._changed.set()
        return live.kernel

    async def close_kernel(self, live: LiveAgent) -> None:
        kernel, live.kernel = live.kernel, None
        saving, live.saving = live.saving, None
        if saving is not None:
            saving.cancel()
        if kernel is not None:
            await kernel.close()

    def look_again(self) -> None:
        self._changed.set()

    async def sweep(self) -> None:
        """Until `close`, passivate children that are idle too long or exceed `max_live_kernels`. Never the root."""
        clock, settings = asyncio.get_running_loop().time, self._state.settings
        while True:
            self._changed.clear()
            last_round = self._closing
            await asyncio.gather(*(self._passivate(agent, reason) for agent, reason in self._due(clock()).values()))
            if last_round:
                return
            oldest = next(iter(self._idle_since.values()), None)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(None if oldest is None else oldest + settings.idle_seconds):
                    await self._changed.wait()

    def _due(self, now: float) -> dict[str, tuple[Agent, str]]:
        agents, settings = self._state.agents, self._state.settings
        live = [id for id, live in self._live.items() if live.kernel]
        due = {id: (agents[id], "deleted") for id in live if agents[id].gone and not self._live[id].holds}
        for id, since in self._idle_since.items():
            if since + settings.idle_seconds > now:
                break
            due.setdefault(id, (agents[id], "idle"))
        staying = [id for id in live if id not in due]
        # Over the cap, passivate finished agents before those that wait for children, and the longest idle first.
        idle = sorted((agents[id].working, self._idle_since[id], id) for id in staying if id in self._idle_since)
        for *_, id in idle[: max(len(staying) - settings.max_live_kernels, 0)]:
            due[id] = (agents[id], "kernel cap")
        return due

    async def _passivate(self, agent: Agent, reason: str) -> None:
        self._idle_since.pop(agent.id, None)
        live = self._live.get(agent.id) or LiveAgent()
        async with live.kernel_in_use:
            if not (live.holds or lifecycle.needs_turn(agent)):
                await self._save(agent, live)
            if live.holds or lifecycle.needs_turn(agent):
                return
            self._idle_since.pop(agent.id, None)
            self._journal.stage(lifecycle.passivate(self._state, agent, reason))
            live.turns = {}
            await self.close_kernel(live)
        self._forget_if_empty(agent, live)

    def save_later(self, agent: Agent, live: LiveAgent) -> None:
        """For a cell that is about to run. The save comes between cells, and slow ones come less often."""

        async def save() -> None:
            clock = asyncio.get_running_loop().time
            await asyncio.sleep(max(SAVE_SECONDS, _WORK_PER_SAVE * live.last_save_took))
            async with live.kernel_in_use:
                # Background work may be changing the variables, or may block the kernel until the save's deadline.
                if agent.last_cell > agent.variables_saved and not live.unfinished and not self._closing:
                    began = clock()
                    with contextlib.suppress(StoreError):
                        await self._save(agent, live, stopping=False)
                    live.last_save_took = clock() - began

        if live.saving is None or live.saving.done():
            live.saving = asyncio.create_task(save())

    async def save_idle(self) -> None:
        for id, live in list(self._live.items()):
            if not live.holds:
                async with live.kernel_in_use:
                    await self._save(self._state.agents[id], live, stopping=False)

    async def _save(self, agent: Agent, live: LiveAgent, *, stopping: bool = True) -> None:
        if live.kernel is None or agent.gone or not agent.last_cell:
            return
        events: list[Event] = []
        try:
            variables = await live.kernel.save()
            events.append(VariablesSaved(agent=agent.id, body=Body(data=msgspec.to_builtins(variables))))
            loss = _lost(variables)
        except KernelError as error:
            loss = f"Your latest variables could not be saved: {error}"
        if loss and stopping and not live.holds and not agent.open_tools and not agent.gone:
            text = f"[host] Your kernel was stopped while you were idle. {loss}"
            events.append(Message(agent=agent.id, role="user", body=Body(text)))
        self._journal.stage(events)

    async def close(self, sweeper: asyncio.Task[None]) -> None:
        """Save every kernel's variables for the next process, if the session is still ours, and end the kernels."""

        async def retire(agent: Agent, live: LiveAgent) -> None:
            try:
                if not self._journal.failure:
                    await self._save(agent, live)
            finally:
                await self.close_kernel(live)

        self._closing = True
        self._changed.set()
        if self._journal.failure:
            sweeper.cancel()
        try:
            await asyncio.wait([sweeper])
        finally:
            sweeper.cancel()
        agents = self._state.agents
        await asyncio.gather(*(retire(agents[id], live) for id, live in list(self._live.items())))

    def _note_idle(self, agent: Agent) -> None:
        if agent.parent is not None and not agent.passivated and not agent.gone:
            self._idle_since[agent.id] = asyncio.get_running_loop().time()

    def _forget_if_empty(self, agent: Agent, live: LiveAgent) -> None:
        empty = not (live.holds or live.kernel or live.turns or live.kernel_in_use.locked())
        if empty and self._live.get(agent.id) is live:
            del self._live[agent.id]


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(names[:_LISTED_NAMES]) + more


def _lost(variables: Variables) -> str:
    lost = [f"{name} ({reason})" for name, reason in variables.lost.items()]
    return f"These variables were lost: {_listing(lost)}." if lost else ""


def _restoration(variables: Variables | None, *, stale: bool) -> str:
    if variables is None:
        return "The file with your saved variables is gone, so they were lost."
    parts = [
        f"These variables were restored: {_listing(list(variables.kept))}." if variables.kept else "",
        _lost(variables),
        "They come from an earlier save: what your latest cells changed was lost." if stale else "",
    ]
    return " ".join(filter(None, parts))
