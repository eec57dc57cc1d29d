"""Imports Gemini CLI's chats."""

import re
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path

import msgspec

from rlmlog.adapters.importers.formats.gemini_cli_chat import ChatCall, ChatHistory, ChatMessage, parts
from rlmlog.adapters.importers.formats.gemini_cli_home import call_id
from rlmlog.adapters.importers.steps import (
    Content,
    EndStep,
    MessageStep,
    NoteStep,
    ReplyStep,
    ResultStep,
    Source,
    SourceAgent,
    SourceStep,
    Transcript,
    Workplace,
)
from rlmlog.adapters.importers.values import label, model_name, session_id, tool_call
from rlmlog.core import missing
from rlmlog.core.events import ROOT
from rlmlog.core.usage import UNKNOWN

_INJECTED = ("<session_context>", "<hook_context>", "This is the Gemini CLI. We are setting up")
_NOT_PROMPTS = (*_INJECTED, "/", "?", "I ran the following shell command")
_DIRECTORY = re.compile(r"(?:Workspace Directories:\*\*\s+- |working in the directory: )(.+)")
_FAILED_COMMAND = re.compile(r"^Exit Code: -?[1-9]", re.MULTILINE)
_AGENT_TOOLS = ("invoke_agent", "delegate_to_agent", "codebase_investigator", "cli_help", "generalist", "browser_agent")
_MODEL_TOOLS = ("google_web_search", "web_fetch")
_ENDED = ("success", "error", "cancelled")

_Spawn = tuple[SourceAgent, ChatCall, ChatMessage]


def read(source: Source) -> Transcript:
    histories = {ROOT: ChatHistory(SourceAgent())}
    if source.files[0].id != source.session:
        histories[ROOT].agent.missing = f"{source.files[0].path}: the chat of its main agent was not found"
    for file in source.files:
        id = ROOT if file.id == source.session else file.id
        if id not in histories:
            histories[id] = ChatHistory(
                SourceAgent(id, ROOT if file.parent == source.session else file.parent, alone=id)
            )
        histories[id].read(file)
    agents = {id: history.agent for id, history in histories.items()}
    _link(agents, [spawn for history in histories.values() for spawn in _translate(history)])
    root = histories[ROOT]
    said = [one for one in root.entries.values() if isinstance(one, ChatMessage) and one.type == "user"]
    typed = (one.typed for one in said if one.typed and not one.typed.startswith(_NOT_PROMPTS))
    if root.metadata.get("summary"):
        problem = "a model wrote the chat's summary, and that call has no usage on record"
        root.agent.gap("summary", missing.NO_USAGE, f"{source.files[0].path}: {problem}")
    title = str(root.metadata.get("summary") or next(typed, ""))
    return Transcript(list(agents.values()), title=title, workplace=_workplace(said, Path(source.files[0].path)))


def _workplace(said: list[ChatMessage], path: Path) -> Workplace | None:
    for message in said:
        if message.content.text.startswith(_INJECTED) and (found := _DIRECTORY.search(message.content.text)):
            return Workplace(found[1].strip())
    for chats in (folder for folder in path.parents[:2] if folder.name == "chats"):
        with suppress(OSError):
            return Workplace((chats.parent / ".project_root").read_text("utf-8-sig", "replace").strip())
    return None


def _translate(history: ChatHistory) -> list[_Spawn]:
    """Gives the agent its steps, and returns its calls that started sub-agents."""
    agent, spawns = history.agent, []
    steps, needs_task, model = agent.steps, agent.parent is not None, None
    waiting: ChatMessage | None = None
    for key, message in history.entries.items():
        if not isinstance(message, ChatMessage):
            steps.append(message)
            waiting = None
            continue
        at, content = message.at, message.content
        if message.type == "gemini":
            model = model_name(message.model) or model
            agent.model = agent.model or model
            spawns += _reply(agent, key, message, model)
        elif message.type != "user":
            steps.append(NoteStep(key, at, message.type, {"text": content.text, "blocks": content.blocks}))
            if message.type == "error" and waiting:
                steps.append(EndStep(f"{key}/end", at, "failed", content.text))
            elif content.text.startswith("Request cancelled"):
                steps.append(EndStep(f"{key}/end", at, "cancelled"))
                if waiting:
                    agent.gap(key, missing.CUT_OFF, f"{message.place}: this call was cancelled, and has no usage")
        elif content.text.startswith(_INJECTED):
            steps.append(MessageStep(key, at, "system", content))
        elif content.text or content.blocks:
            steps.append(agent.task(at, content.text) if needs_task else MessageStep(key, at, "user", content))
            needs_task = False
        waiting = message if message.type == "user" and _asks_for_reply(message, steps) else None
    if waiting and waiting.at >= agent.started_at:
        agent.gap("last", missing.IN_FLIGHT, f"{waiting.place}: the reply to this message is not on record")
    return spawns


def _asks_for_reply(message: ChatMessage, steps: list[SourceStep]) -> bool:
    """Tool results have no text. Those of calls that the user refused are not sent."""
    if text := message.content.text:
        return not text.startswith(_NOT_PROMPTS)
    return bool(steps) and isinstance(steps[-1], ResultStep) and not steps[-1].failed


def _reply(agent: SourceAgent, key: str, message: ChatMessage, model: str | None) -> list[_Spawn]:
    at, calls, spawns = message.at, message.calls.values(), []
    asked = [Content(calls=(tool_call(call.id, call.name, call.args),)) for call in calls]
    reply = ReplyStep(key, at, [message.content, *asked], model, None, call=call_id(message.id, at))
    reply.is_forked = "" < at < agent.started_at
    agent.steps.append(reply)
    if message.charge:
        reply.usage, reply.terms = message.charge.usage, message.charge.terms
    elif message.model or calls:  # With neither, Gemini CLI wrote it itself, or restored it from a saved chat.
        reply.usage = UNKNOWN
        agent.gap(key, missing.IN_USAGE, f"{message.place}: this reply has no usage on record")
    for call in calls:
        its_key = label(f"{key}/{call.id}")
        if call.result or call.status in _ENDED:
            agent.steps.append(_result(its_key, call))
        if reply.is_forked:
            continue
        if call.agent_id or call.name in _AGENT_TOOLS:
            spawns.append((agent, call, message))
        elif call.name in _MODEL_TOOLS and call.status == "success":
            agent.gap(its_key, missing.NO_USAGE, f"{message.place}: {call.name} calls a model, and records no usage")
    is_done = any(call.name == "complete_task" and call.status == "success" for call in calls)
    if is_done or (reply.usage and message.content.text and not calls):
        agent.steps.append(EndStep(f"{key}/end", "" if calls else at, "done"))
    return spawns


def _result(key: str, call: ChatCall) -> ResultStep:
    content, results = parts(call.result)
    # A call's record may hold the results of all calls of its turn.
    own = next((one for one in results if one.get("id") == call.id), results[0] if results else {})
    response = own.get("response") or {}
    response = response if isinstance(response, dict) else {"output": response}
    value = response.get("error") or response.get("output", response or "")
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    content.text = "\n".join(filter(None, (text, content.text)))
    failed = call.status in ("error", "cancelled") or bool(response.get("error"))
    failed |= call.name == "run_shell_command" and _FAILED_COMMAND.search(text) is not None
    return ResultStep(key, str(call.timestamp or ""), label(call.id), content, failed)


def _link(agents: dict[str, SourceAgent], spawns: list[_Spawn]) -> None:
    """A call names its sub-agent only once that has ended, and not in older versions. The others go by their order."""
    named = {session_id(call.agent_id) for _, call, _ in spawns if call.agent_id}
    unnamed: defaultdict[str | None, deque[SourceAgent]] = defaultdict(deque)
    for agent in agents.values():
        if agent.id not in named:
            unnamed[agent.parent].append(agent)
    for parent, call, message in spawns:
        lost = f"{message.place}: the chat of the sub-agent that this call started was not found"
        if call.agent_id:
            id = session_id(call.agent_id)
            child = agents.setdefault(id, SourceAgent(id, parent.id, missing=lost))
        elif call.status in ("error", "cancelled"):
            continue
        elif unnamed[parent.id]:
            child = unnamed[parent.id].popleft()
        else:
            parent.gap(label(call.id), missing.AGENT, lost)
            continue
        if child is parent or child.id == ROOT:
            continue
        arguments = call.args if isinstance(call.args, dict) else {}
        child.parent, child.tool_call, child.name = (
            parent.id,
            label(call.id),
            str(arguments.get("agent_name") or call.name),
        )
        if call.status in ("error", "cancelled") and not child.missing:
            child.steps.append(EndStep(f"{child.id}/end", "", "failed" if call.status == "error" else "cancelled"))
