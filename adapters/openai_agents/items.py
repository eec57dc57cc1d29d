"""A conversation's items: how they are kept on the log, and what they add to the transcript."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from rlmlog.adapters.frameworks import transcript
from rlmlog.adapters.frameworks.data_shapes import OPENAI_AGENTS
from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.frameworks.view import SHARED_TEXT, View
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import CallEnded, Event, Message, PromptSet, Role, Rule, ToolCall, UsageAttributed
from rlmlog.core.text import MAX_TEXT
from rlmlog.core.usage import CUT_OFF, UNKNOWN, Charge
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session import arguments

Item = dict[str, Any]
Source = Literal["caller", "recorded_run", "unrecorded_run", "compaction"]
"""Who adds items. The calls behind those of a recorded run, or of a compaction, are on the bill already."""

TOOL_FAILURES = ("An error occurred while running the tool.", "Tool execution was not approved.")
"""How the SDK's words for a tool that raised or was refused start. It gives no other sign of either."""
_ROLES: dict[object, Role] = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
# Not msgspec, which refuses lone surrogates.
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


class Conversation(View):
    """A conversation's items. A text that the transcript already has is stored as null, with its seq in `shared`."""

    FRAMEWORK = OPENAI_AGENTS

    def __init__(self) -> None:
        super().__init__()
        self.items: list[bytes] = []
        self.hooked = False
        """Whether hooks record the model's replies, which the runner later adds as items too."""
        self.calls: dict[str, tuple[int, str]] = {}
        """By tool call id, the seq of the message that made the call, and its arguments."""
        self.arguments: dict[tuple[int, str], str] = {}
        self.is_encrypted = False
        self.cut_off: dict[int, CallEnded] = {}
        """By the seq of its start, the end of each call that was cut off."""
        self.targets: dict[int, int | None] = {}
        """By the seq of such an end, the parent's message that it was attributed to."""
        self.prompts: dict[str, str] = {}

    def apply(self, event: Event) -> None:
        super().apply(event)
        if isinstance(event, Message):
            self.hooked |= event.call is not None
            for id, call in zip(event.tool_calls, event.body.tool_calls, strict=False):
                self.calls[id], self.arguments[event.seq, id] = (event.seq, call.arguments), call.arguments
        elif isinstance(event, PromptSet):
            self.prompts[event.agent] = event.text
        elif isinstance(event, CallEnded) and event.call is not None and event.usage == CUT_OFF:
            self.cut_off[event.call], self.targets[event.seq] = event, None
        elif isinstance(event, UsageAttributed) and event.of in self.targets:
            self.targets[event.of] = event.target

    def fold(self, kind: str, data: Any) -> None:
        if kind == "added":
            items = data["items"]
            for path, seq in data.get("shared", ()):
                holder = items
                for step in path[:-1]:
                    holder = holder[step]
                if path[-1] == "arguments":
                    holder["arguments"] = self.arguments.get((seq, holder["call_id"]), "{}")
                else:
                    holder[path[-1]] = self.texts[seq]
            self.is_encrypted = self.is_encrypted or any("__enc__" in item for item in items)
            self.items += (added := list(map(_packed, items)))
            self.size += sum(map(len, added))
        else:
            del self.items[-1 if kind == "popped" else 0 :]

    def latest(self, limit: int | None) -> list[Any]:
        items = self.items if limit is None or limit < 0 else self.items[max(len(self.items) - limit, 0) :]
        packed = b"[%b]" % b",".join(items)
        try:
            return list(msgspec.json.decode(packed))
        except ValueError:  # A lone surrogate.
            return list(json.loads(packed.decode(errors="surrogatepass")))


def _packed(item: Item) -> bytes:
    try:
        return msgspec.json.encode(item)
    except UnicodeEncodeError:
        return _to_json(item).encode(errors="surrogatepass")


def checked(items: Iterable[object]) -> list[Item]:
    """A copy as plain JSON, which is what the SDK's own sessions give back."""
    try:
        encoded = _to_json(list(items))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"items must be JSON: {error}") from None
    copied = json.loads(encoded)
    if not all(type(item) is dict for item in copied):
        raise InvalidInput('each item must be a dict, such as {"role": "user", "content": "Hello"}')
    if len(encoded) > MAX_TEXT:
        arguments.body("", copied)
    return list(copied)


def text_of(content: Any) -> str:
    if isinstance(content, list):
        parts = (part.get("text") or part.get("refusal") for part in content if isinstance(part, dict))
        return "".join(part for part in parts if isinstance(part, str))
    return content if isinstance(content, str) else "" if content is None else _to_json(content)


def call_of(item: Item) -> ToolCall | None:
    """The call that the item makes, if the runner is to answer it. Hosted tools answer themselves."""
    kind = str(item.get("type"))
    if "call_id" not in item or not kind.endswith("_call"):
        return None
    given: Any = next((item[key] for key in ("arguments", "input", "action", "operation") if key in item), {})
    name = item.get("name") or kind.removesuffix("_call")
    return ToolCall(as_label(item["call_id"]), as_label(name), given if isinstance(given, str) else _to_json(given))


def add(conversation: Conversation, journal: Journal, items: list[Item], source: Source) -> Rule:
    root, is_recorded = journal.state.root, source in ("recorded_run", "compaction")
    may_repeat = is_recorded or (source == "caller" and conversation.hooked)
    charge = None if is_recorded else Charge(UNKNOWN)
    seqs: dict[str, int] = {}
    called: dict[str, tuple[int, str]] = {}
    for item in items:
        role, call = _ROLES.get(str(item.get("role"))), call_of(item)
        if call is not None:
            if not (may_repeat and call.id in conversation.calls):
                seq = yield from transcript.say(journal, root, "assistant", "", [call], charge)
                called[call.id] = seq, call.arguments
        elif role is not None:
            text = text_of(item.get("content"))
            is_known = text in conversation.seqs or not text
            if role != "assistant" and not (source == "compaction" and is_known):
                seqs[text] = yield from transcript.say(journal, root, role, text)
            elif role == "assistant" and not (may_repeat and is_known):
                seqs[text] = yield from transcript.say(journal, root, role, text, charge=charge)
        elif "output" in item and (answered := as_label(item.get("call_id"))) in root.open_tools:
            text = text_of(item["output"])
            yield (result := transcript.answer(root, answered, text, error=text.startswith(TOOL_FAILURES)))
            seqs[result.text] = result.seq
    is_readable = any(item.keys() & {"role", "call_id"} for item in items)
    if source == "unrecorded_run" and not is_readable:
        yield from transcript.bill(journal, root, Charge(UNKNOWN), None)
    if items[-1].get("role") == "assistant" and not root.open_tools and not (is_recorded and root.children_at_work):
        yield from transcript.finish(journal, root)

    shared = []
    for path, holder in _texts(items):
        text = holder[path[-1]]
        if path[-1] == "arguments":
            id = str(holder.get("call_id"))
            seq, recorded = called.get(id) or conversation.calls.get(id) or (0, "")
            seq = seq if recorded == text and id == holder.get("call_id") else 0
        else:
            seq = seqs.get(text) or conversation.seqs.get(text, 0)
        if seq:
            holder[path[-1]] = None
            shared.append([path, seq])
    yield conversation.event("added", {"items": items, "shared": shared} if shared else {"items": items})


def _texts(items: list[Item]) -> Iterator[tuple[list[Any], Item]]:
    for index, item in enumerate(items):
        for key in ("content", "output", "arguments"):
            value = item.get(key)
            if type(value) is str and len(value) >= SHARED_TEXT:
                yield [index, key], item
            elif type(value) is list:
                for place, part in enumerate(value):
                    if type(part) is dict and type(text := part.get("text")) is str and len(text) >= SHARED_TEXT:
                        yield [index, key, place, "text"], part
