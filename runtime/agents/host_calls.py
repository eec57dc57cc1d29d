"""What a cell can ask of the host. The caller is known from its kernel, and nothing that it sends is trusted."""

import contextlib
import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any

from rlmlog.core import prompts
from rlmlog.core.errors import InvalidInput, NotAllowed, RlmlogError, RunPaused, StoreError, UnknownAgent
from rlmlog.core.events import Body, Capability, McpCalled, McpReturned, MessageSent, Role, Spawned, ToolOutcome
from rlmlog.core.ports.kernels import OutcomeUnknown, Toolbox
from rlmlog.core.rules import admission, capabilities, endings, messaging
from rlmlog.core.state import Agent
from rlmlog.core.text import check_text, plain
from rlmlog.projections.transcript import text_of
from rlmlog.runtime.agents import compactor
from rlmlog.runtime.agents.approvals import require_approval
from rlmlog.runtime.agents.cell_calls import CellCalls
from rlmlog.runtime.agents.history import history_page
from rlmlog.runtime.agents.live_agents import LiveAgents
from rlmlog.runtime.agents.requests import Recipe
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.table import context_window

_MOST_REPAIRS = 9


class HostCalls:
    """One agent's `HostCall`."""

    def __init__(
        self, journal: Journal, calls: CellCalls, live_agents: LiveAgents, toolbox: Toolbox | None, agent: Agent
    ) -> None:
        self._journal, self._state, self._calls = journal, journal.state, calls
        self._live, self._toolbox, self._agent = live_agents, toolbox, agent

    async def __call__(self, method: str, arguments: dict[str, Any]) -> Any:
        if method not in _METHODS:
            raise InvalidInput(f"the host has no method {method!r:.60}")
        try:
            answering = _METHODS[method](self, **arguments)
        except TypeError:
            takes = ", ".join(list(inspect.signature(_METHODS[method]).parameters)[1:]) or "no arguments"
            raise InvalidInput(f"{method} takes {takes}") from None
        with self._live.holding(self._agent):
            answer = await answering
            await self._journal.sync()
        return answer

    async def spawn(self, prompt: str, options: dict[str, Any]) -> dict[str, Any]:
        agent = self._agent
        if not isinstance(options, dict):
            raise InvalidInput("rlm() takes name and model as keywords")
        directory = self._live.directory(agent)

        def new_directory(size: int) -> str:
            suffix = self._journal.clock.random_hex(size)
            self._live.prepare(directory / f"sub-{suffix}")
            return suffix

        cell = next((id for id, tool in agent.open_tools.items() if tool.started), None)
        rule = admission.admit(self._state, agent, prompt, options, new_directory, tool_call=cell)
        child = next(event for event in self._journal.stage(rule) if isinstance(event, Spawned))
        return {
            "rlm_child_id": child.agent,
            "name": child.body.name,
            "session_dir": str(directory / child.agent),
            "model": child.model,
        }

    async def list_subagents(self) -> list[dict[str, Any]]:
        return [self._row(child) for child in self._relatives("child")]

    async def results(self) -> list[dict[str, Any]]:
        rows = []
        for child in self._relatives("child"):
            if not child.working and child.answer:
                status, said = child.status, await self._journal.fetch(child.answer)
                is_json = said.body.data == "json" and not said.erased
                rows.append(
                    {
                        "rlm_child_id": child.id,
                        "name": child.name,
                        "status": status,
                        "answer": text_of(said),
                        "is_json": is_json,
                    }
                )
        return rows

    async def final_answer(self, text: str, is_json: bool = False) -> None:
        agent = self._agent
        if not check_text(text, "the answer").strip():
            raise InvalidInput("the answer is empty: give it in words")
        if not any(tool.started for tool in agent.open_tools.values()):
            raise NotAllowed("final_answer ends a cell, so it cannot be called in the background between cells")
        if agent.children_at_work:
            raise NotAllowed("children of yours are still at work: end your turn to wait for them, or delete them")
        self._live.of(agent).final_answer = (text, bool(is_json))

    async def delete_subagent(self, target: str) -> dict[str, Any]:
        child = self._relative("child", target)
        row = self._row(child)
        self._journal.stage(endings.delete(self._state, child))
        return row

    async def find_models(self, query: str = "", limit: int = 8) -> list[dict[str, str]]:
        def folded(text: str) -> str:
            return re.sub("[^a-z0-9]", "", text.lower())

        def rank(selector: str) -> tuple[bool, bool, str]:
            forms = (folded(selector), folded(selector.partition("/")[2]))
            return wanted not in forms, not any(form.startswith(wanted) for form in forms), selector

        wanted = folded(check_text(query, "the query"))
        if type(limit) is not int or limit < 1:
            raise InvalidInput("limit must be a whole number from 1")
        usable = capabilities.usable_models(self._state, self._agent, for_child=True)
        found = [model for model in sorted(usable, key=rank) if wanted in folded(model)][:limit]
        # The models of a caller's own provider need not have a slash in their names.
        parts = [(model, *(model.split("/", 1) if "/" in model else ("", model))) for model in found]
        return [{"provider": maker, "id": id, "name": id, "selector": model} for model, maker, id in parts]

    async def send(self, text: str, receiver_role: str, receiver_name: str | None = None) -> dict[str, Any]:
        receiver = self._relative(receiver_role, receiver_name)
        events = self._journal.stage(messaging.send(self._state, self._agent, receiver, text))
        mail = next(event for event in events if isinstance(event, MessageSent))
        return {"id": mail.id, "receiver": receiver.name, "deliveryStatus": "queued"}

    async def list_agents(self) -> dict[str, Any]:
        def entry(agent: Agent) -> dict[str, Any]:
            return {"name": agent.name, "id": agent.id, "depth": agent.depth}

        return {
            "current": entry(self._agent),
            "entries": [
                {"relationship": role, **entry(relative), "status": relative.status}
                for role in ("parent", "sibling", "child")
                for relative in sorted(self._relatives(role), key=lambda agent: agent.name)
            ],
        }

    async def model_call(self, prompt: str, model: Any = None, schema: Any = None, repairs: Any = ()) -> dict[str, Any]:
        check_text(prompt, "the prompt")
        turns: list[tuple[Role, str]] = [
            ("user", prompt if schema is None else prompts.structured(prompt, plain(schema)))
        ]
        if not isinstance(repairs, list | tuple) or len(repairs) > _MOST_REPAIRS:
            raise InvalidInput(f"a model_call takes at most {_MOST_REPAIRS + 1} attempts")
        for repair in repairs:
            if not isinstance(repair, dict):
                raise InvalidInput("a repair is a reply and its problem")
            turns.append(("assistant", check_text(repair.get("reply", ""), "a reply")))
            turns.append(("user", prompts.repair(check_text(repair.get("problem", ""), "a problem"))))
        check_text("".join(text for _, text in turns), "the request")
        return await self._ask("model_call", model, Recipe(turns=tuple(turns)))

    async def llm_query(self, prompt: str, model: Any = None) -> dict[str, Any]:
        return await self._ask(
            "llm_query", model, Recipe(raw=True, turns=(("user", check_text(prompt, "the prompt")),))
        )

    async def history(self, start: int = 0) -> dict[str, Any]:
        if type(start) is not int:
            raise InvalidInput("start must be a seq")
        return await history_page(self._journal, self._agent, start)

    async def compact_status(self) -> dict[str, Any]:
        agent = self._agent
        with self._live.holding(agent) as live:
            tokens = compactor.context_size(agent, await self._live.context(agent, live), 0)
            window = context_window(agent.model or "", self._state.settings)
            return {
                "tokens": tokens,
                "context_window": window,
                "percent": None if window is None else round(100 * tokens / window, 1),
                "scheduled": live.compaction_asked is not None,
            }

    async def compact_run(self, instructions: str | None = None) -> dict[str, Any]:
        with self._live.holding(self._agent) as live:
            live.compaction_asked = check_text(instructions or "", "the instructions")
        return {"scheduled": True, "note": "Your context will be summarised before your next turn."}

    async def mcp_call(self, server: str, name: str, arguments: dict[str, Any]) -> Any:
        agent, journal, toolbox = self._agent, self._journal, self._toolbox
        if toolbox is None or not any((tool.server, tool.name) == (server, name) for tool in toolbox.tools):
            raise InvalidInput(f"there is no MCP tool {server!r:.60}.{name!r:.60}")
        capabilities.require_live(self._state, agent)
        call = Body(name=f"{server}.{name}" if server else name, data=plain(arguments))
        approval = None
        if self._state.settings.approve:
            received = plain(toolbox.as_received(server, name, arguments))
            approval = await require_approval(journal, agent, call.name, received)
        capabilities.require_live(self._state, agent)
        (called,) = journal.stage([McpCalled(agent=agent.id, approval=approval, body=call)])
        outcome: ToolOutcome = "unknown"
        body = Body()
        try:
            await journal.sync()
            result = await toolbox.call(server, name, arguments)
            outcome, body = "ok", Body(data=plain(result))
            return result
        except RlmlogError as error:
            outcome, body = "unknown" if isinstance(error, OutcomeUnknown) else "error", Body(str(error))
            raise
        finally:
            with contextlib.suppress(StoreError):
                journal.stage([McpReturned(agent=agent.id, call=called.seq, outcome=outcome, body=body)])

    async def _ask(self, purpose: Capability, model: Any, recipe: Recipe) -> dict[str, Any]:
        agent = self._agent
        capabilities.require(self._state, agent, purpose)
        chosen = capabilities.choose_model(self._state, agent, model, for_child=False) or ""
        try:
            heard = await self._calls.ask(agent, purpose, chosen, recipe, self._live.of(agent).slices)
        except RunPaused as pause:
            # The model reads this only after the resume, when the reason no longer holds.
            pause.args = (f"no reply, as the session was paused ({pause.reason}). Make the call again next turn",)
            raise
        return heard._asdict()

    def _family(self, role: str) -> dict[str, str]:
        """Names and ids of the agents in that relation to the caller, who is among its own siblings."""
        parent = self._state.agents.get(self._agent.parent or "")
        if role == "child":
            return self._agent.names
        if role not in ("parent", "sibling"):
            raise InvalidInput(f'receiver_role must be "parent", "child" or "sibling", not {role!r:.40}')
        return {} if parent is None else {parent.name: parent.id} if role == "parent" else parent.names

    def _relatives(self, role: str) -> list[Agent]:
        return [self._state.agents[id] for id in self._family(role).values() if id != self._agent.id]

    def _relative(self, role: str, reference: str | None) -> Agent:
        family = self._family(role)
        if role == "parent" and family:
            return self._state.agents[next(iter(family.values()))]
        if isinstance(reference, str):
            found = self._state.agents.get(family.get(reference.strip(), reference))
            if found is not None and found is not self._agent and family.get(found.name) == found.id:
                return found
        if not (names := [relative.name for relative in self._relatives(role)]):
            raise UnknownAgent(f"you have no {role}")
        raise UnknownAgent(f"you have no {role} {reference!r:.80}: name one of {names[-20:]}")

    def _row(self, child: Agent) -> dict[str, Any]:
        directory = str(self._live.directory(child))
        return {"rlm_child_id": child.id, "session_name": child.name, "session_dir": directory, "status": child.status}


_METHODS: dict[str, Callable[..., Awaitable[Any]]] = {
    name: method for name, method in vars(HostCalls).items() if not name.startswith("_")
}
