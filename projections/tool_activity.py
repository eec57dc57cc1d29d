"""What each agent ran, read and wrote, which tool calls it repeated, and how large their results were."""

from collections import defaultdict
from hashlib import sha256
from typing import Literal

from msgspec import Struct

from rlmlog.core.events import Event, Message, ToolCall, ToolOutcome, ToolResult
from rlmlog.core.text import valid_unicode
from rlmlog.core.tool_use import ToolUse, tool_use
from rlmlog.projections.transcript import as_turn

# Longer text is cut, so that memory follows the number of calls. The event has the rest.
_LONGEST_COMMAND, _LONGEST_PATH, _LONGEST_SUBJECT = 500, 1024, 200


class ToolAction(Struct, frozen=True, gc=False):
    """A command or a path in a tool call of message `seq`."""

    seq: int
    tool: str
    text: str
    outcome: ToolOutcome
    """`unknown` also while there is no result."""
    result: int | None

    @property
    def failed(self) -> bool:
        return self.outcome not in ("ok", "unknown")


class RepeatedCall(Struct, frozen=True):
    """One agent's calls of one tool with the same command, or else the same arguments. `seq` is the first."""

    seq: int
    agent: str
    tool: str
    subject: str
    seqs: list[int]
    same_results: int
    """How many got just what the one before them got."""
    characters: int
    """In the results of all but the first."""


class ResultSize(Struct, frozen=True, gc=False):
    seq: int
    agent: str
    call: int
    """The message that asked for it."""
    tool: str
    subject: str
    characters: int


class _Call(Struct, gc=False):
    seq: int
    tool: str
    subject: str
    use: ToolUse
    digest: bytes | None
    outcome: ToolOutcome = "unknown"
    result: int | None = None
    characters: int = 0
    result_digest: bytes | None = None


class ToolActivity:
    """Takes a session's events in order."""

    def __init__(self) -> None:
        self._calls: defaultdict[str, list[_Call]] = defaultdict(list)
        # An id may be used again once its call has a result.
        self._latest: dict[tuple[str, str], _Call] = {}

    def take(self, event: Event) -> None:
        if isinstance(event, Message) and event.role == "assistant" and event.tool_calls:
            for id, asked in zip(event.tool_calls, as_turn(event).tool_calls, strict=False):
                self._latest[event.agent, id] = made = _noted(event, asked)
                self._calls[event.agent].append(made)
        elif isinstance(event, ToolResult) and (call := self._latest.get((event.agent, event.tool_call))):
            call.outcome, call.result, call.characters = event.outcome, event.seq, len(event.text)
            call.result_digest = None if event.erased else _digest(f"{event.text}{event.body.data or ''}")

    def actions(self, agent: str, kind: Literal["commands", "reads", "writes"]) -> list[ToolAction]:
        return [
            ToolAction(call.seq, call.tool, text, call.outcome, call.result)
            for call in self._calls.get(agent, ())
            for text in getattr(call.use, kind)
        ]

    def results(self) -> list[ResultSize]:
        return [
            ResultSize(call.result, agent, call.seq, call.tool, call.subject, call.characters)
            for agent, calls in self._calls.items()
            for call in calls
            if call.result is not None and call.characters
        ]

    def repeats(self) -> list[RepeatedCall]:
        alike: defaultdict[tuple[str, bytes], list[_Call]] = defaultdict(list)
        for agent, calls in self._calls.items():
            for call in calls:
                if call.digest is not None:
                    alike[agent, call.digest].append(call)
        return [_repeat(agent, calls) for (agent, _), calls in alike.items() if len(calls) > 1]


def _noted(event: Message, call: ToolCall) -> _Call:
    use = tool_use(call)
    # A command comes with a description, which the model words anew each time.
    identity = "\n".join([call.name, *(use.commands or [call.arguments])])
    kept = ToolUse(
        tuple(_cut(command, _LONGEST_COMMAND) for command in use.commands),
        tuple(_cut(path, _LONGEST_PATH) for path in use.reads),
        tuple(_cut(path, _LONGEST_PATH) for path in use.writes),
    )
    subject = _cut("; ".join(use.commands or use.writes or use.reads) or call.arguments, _LONGEST_SUBJECT)
    # Erasure makes different calls look alike.
    digest = None if event.erased else _digest(identity)
    return _Call(event.seq, _cut(call.name, _LONGEST_SUBJECT), subject, kept, digest)


def _repeat(agent: str, calls: list[_Call]) -> RepeatedCall:
    first, later = calls[0], calls[1:]
    same = sum(
        call.result_digest is not None and call.result_digest == before.result_digest
        for before, call in zip(calls, later, strict=False)
    )
    seqs, characters = [call.seq for call in calls], sum(call.characters for call in later)
    return RepeatedCall(first.seq, agent, first.tool, first.subject, seqs, same, characters)


def _cut(text: str, longest: int) -> str:
    return valid_unicode(text if len(text) <= longest else text[: longest - 1] + "…")


def _digest(text: str) -> bytes:
    return sha256(text.encode(errors="surrogatepass")).digest()[:16]
