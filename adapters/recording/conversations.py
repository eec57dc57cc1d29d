"""The turns in a request of any of the four APIs, and which of them the transcript does not have yet."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from rlmlog.adapters.providers.request_repair import Json, encode
from rlmlog.core.events import Body, Event, LateToolResult, Message, Role, Rule, ToolCall, ToolResult
from rlmlog.core.ports.provider import Turn
from rlmlog.core.state import Agent
from rlmlog.runtime.session.http_log import digest_of

_ROLES: dict[str, Role] = {"assistant": "assistant", "model": "assistant", "system": "system", "developer": "system"}
_PROMPTS = ("system", "developer")
_UNSAID = ("thinking", "redacted_thinking", "reasoning", "item_reference", "compaction")


def turns_in(payload: Json) -> Iterator[Turn]:
    """The system prompts, and then the other turns from the last backwards, as mostly only the last few are new.

    An assistant's neighbouring entries are one turn. A result's `model` is its tool's name, if it has one.
    """
    given = payload.get("messages") or payload.get("input") or payload.get("contents") or []
    entries = [
        one if isinstance(one, dict) else {"content": one} for one in (given if isinstance(given, list) else [given])
    ]
    with suppress(AttributeError, TypeError, RecursionError):  # The server will say what is wrong with the request.
        if system := payload.get("system") or payload.get("instructions") or payload.get("systemInstruction"):
            yield Turn("system", _text(system))
        yield from (turn for entry in entries if entry.get("role") in _PROMPTS for turn in _turns(entry))
        rest = (entry for entry in reversed(entries) if entry.get("role") not in _PROMPTS)
        backwards = (turn for entry in rest for turn in reversed(list(_turns(entry))))
        for is_assistant, group in groupby(backwards, lambda turn: turn.role == "assistant"):
            if is_assistant:
                parts = list(group)[::-1]
                calls = tuple(call for part in parts for call in part.tool_calls)
                yield Turn("assistant", "".join(part.text for part in parts), calls)
            else:
                yield from group


def _turns(entry: Json) -> Iterator[Turn]:
    kind, role = str(entry.get("type") or "message"), str(entry.get("role"))
    if role in ("tool", "function") and "parts" not in entry:
        yield _result(entry.get("tool_call_id"), entry.get("content"), entry.get("name"))
    elif kind.endswith("_call_output"):
        yield _result(entry.get("call_id"), entry.get("output"))
    elif kind == "function_call":
        yield Turn("assistant", "", (_call(entry.get("name"), entry.get("arguments")),))
    elif kind == "message":
        content: Any = entry.get("content") or entry.get("parts") or entry.get("refusal") or ""
        named = (call.get("function") or {} for call in entry.get("tool_calls") or ())
        calls, rest = [_call(call.get("name"), call.get("arguments")) for call in named], []
        blocks: list[Any] = content if isinstance(content, list) else [content]
        for block in blocks:
            match block:
                case {"type": "tool_use"}:
                    calls.append(_call(block.get("name"), block.get("input")))
                case {"functionCall": dict(call)}:
                    calls.append(_call(call.get("name"), call.get("args")))
                case {"type": "tool_result"}:
                    yield _result(block.get("tool_use_id"), block.get("content"), error=bool(block.get("is_error")))
                case {"functionResponse": dict(result)}:
                    yield _result(result.get("id"), encode(result.get("response")).decode(), result.get("name"))
                case _:
                    rest.append(block)
        speaker = _ROLES.get(role, "user")
        if (text := _text(rest, names_others=speaker != "assistant")) or calls:
            yield Turn(speaker, text, tuple(calls))


def _call(name: object, arguments: object) -> ToolCall:
    return ToolCall("", str(name), arguments if isinstance(arguments, str) else encode(arguments or {}).decode())


def _result(id: object, content: object, name: object = None, *, error: bool = False) -> Turn:
    return Turn("tool", _text(content), tool_call=str(id or ""), is_error=error, model=str(name) if name else None)


def _text(content: Any, names_others: bool = True) -> str:
    """A block that is not text stands as its type, such as [image]. The recorded request has all of it."""
    if isinstance(content, list):
        return "".join(_text(block, names_others) for block in content)
    if not isinstance(content, dict):
        return "" if content is None else str(content)
    if content.get("thought") or content.get("type") in _UNSAID:
        return ""
    if (text := content.get("text", content.get("refusal", content.get("parts")))) is not None:
        return _text(text, names_others)
    return f"[{content.get('type') or next(iter(content), '')}]" if names_others else ""


def _mark(role: str, text: str, calls: tuple[ToolCall, ...] = ()) -> bytes:
    return digest_of("\0".join([role, text.strip(), *(call.name for call in calls)]))


class ToldTurns:
    """What one agent's transcript has, as digests."""

    def __init__(self) -> None:
        self._ever: set[bytes] = set()
        self._since_reply: set[bytes | str] = set()
        self._tool_names: defaultdict[str, str] = defaultdict(str)

    def take(self, event: Event) -> None:
        if isinstance(event, Message):
            self._ever.add(mark := _mark(event.role, event.text, event.body.tool_calls))
            if event.role == "assistant":
                self._since_reply.clear()
                self._tool_names.update(
                    zip(event.tool_calls, (call.name for call in event.body.tool_calls), strict=False)
                )
            self._since_reply.add(mark)
        elif isinstance(event, ToolResult) and event.outcome != "unknown":
            self._ever.add(mark := _mark("tool", event.text))
            self._since_reply |= {mark, event.tool_call}

    def news(self, turns: Iterable[Turn]) -> list[Turn]:
        """Of turns in the order of `turns_in`: what follows the last reply on record, in the order of the request.

        Before an assistant's turn that is not on record, only what was never said is new.
        """
        prompts, found, is_rewritten = {}, [], False
        for turn in turns:
            mark = _mark(turn.role, turn.text, turn.tool_calls)
            if turn.role == "system":
                prompts[mark] = turn
            elif turn.role == "assistant" and mark in self._ever:
                break
            elif is_rewritten := is_rewritten or turn.role == "assistant":
                found += [turn] * (mark not in self._ever)
            elif (turn.tool_call or mark) not in self._since_reply:
                found.append(turn)
        return [turn for mark, turn in prompts.items() if mark not in self._ever] + found[::-1]

    def tell(self, agent: Agent, turns: list[Turn], new_id: Callable[[], str]) -> Rule:
        """Each event counts as told at once, or calls that start together would all tell their shared prompt."""
        for event in self._events(agent, turns, new_id):
            yield event
            self.take(event)

    def _events(self, agent: Agent, turns: list[Turn], new_id: Callable[[], str]) -> Rule:
        """An assistant's turn that was not recorded as a reply is the caller's own text, and cost nothing."""
        names = self._tool_names
        for turn in turns:
            waiting = [*agent.open_tools, *agent.unknown_results] if turn.role == "tool" else []
            # Gemini's calls have no ids, and those in a caller's own text lose theirs.
            if turn.tool_call not in waiting:
                waiting = [
                    id
                    for id in waiting
                    if turn.model in (None, names[id]) and (not turn.tool_call or id.startswith("given_"))
                ]
            if waiting:
                id = turn.tool_call if turn.tool_call in waiting else waiting[0]
                kind = ToolResult if id in agent.open_tools else LateToolResult
                yield kind(
                    agent=agent.id, tool_call=id, outcome="error" if turn.is_error else "ok", body=Body(turn.text)
                )
                continue
            calls = tuple(ToolCall(f"given_{new_id()}", call.name, call.arguments) for call in turn.tool_calls)
            ids = tuple(call.id for call in calls)
            yield Message(agent=agent.id, role=turn.role, tool_calls=ids, body=Body(turn.text, "", calls))
