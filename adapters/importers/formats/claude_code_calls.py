"""Gathers Claude Code's model calls. It writes a line for each block of a reply, and each line repeats the usage."""

from collections import defaultdict
from typing import Any

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from rlmlog.adapters.importers.steps import WEAK, ReplyStep, SourceAgent
from rlmlog.adapters.importers.values import Dollars, Moment, label, model_name
from rlmlog.core import missing
from rlmlog.core.metering import disjoint_usage, money
from rlmlog.core.usage import FREE, NOTHING, Charge

LAST_WORDS = ("end_turn", "stop_sequence", "refusal")
_PROMPT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_NO_PROMPT = (0, 0, 0)
_RawUsage = dict[str, Any]


class ApiMessage(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: Any = None
    stop_reason: str | None = None
    usage: _RawUsage | None = None


class ToolOutcome(Struct, rename="camel", gc=False):
    """A line's `toolUseResult`. Its shape differs from tool to tool, so the fields are checked only when used."""

    agent_id: Any = None
    run_id: Any = None
    task_id: Any = None
    status: Any = None
    usage: Any = None


class Line(Struct, rename="camel", gc=False):
    type: str
    uuid: str | None = None
    parent_uuid: str | None = None
    request_id: str | None = None
    timestamp: Moment = None
    is_sidechain: bool | None = False
    agent_id: str | None = None
    subtype: str | None = None
    cwd: Any = None
    git_branch: Any = None
    is_meta: Any = False
    is_compact_summary: bool | None = False
    is_api_error_message: bool | None = False
    cost_usd: Dollars = field(default=None, name="costUSD")
    forked_from: Raw = Raw()
    message: ApiMessage | str | None = None
    tool_use_result: ToolOutcome | list[Any] | str | float | bool | None = None


class ApiCall(Struct, gc=False):
    """`turn` is how many user lines its agent had before its last line.

    `reported` has, by tool call, the usage that a parent's result states for it. `others` are the calls made inside it.
    """

    id: str
    agent: SourceAgent
    reply: ReplyStep
    place: str
    request: str | None
    first_line: str
    end_key: str
    turn: int = 0
    usage: _RawUsage = {}
    stop: str | None = None
    cost: float | None = None
    reported: dict[str, _RawUsage] = {}
    others: list[ReplyStep] = []

    def has_prompt_of(self, usage: _RawUsage) -> bool:
        return _prompt(self.usage) == _prompt(usage)

    def update(self, usage: _RawUsage | None, stop: str | None, cost: float | None = None) -> None:
        """Early lines have a provisional output count, so the largest wins. A field that any line has is kept."""
        if usage and usage != self.usage:
            is_later = _count(usage, "output_tokens") >= _count(self.usage, "output_tokens")
            self.usage = (self.usage | usage if is_later else usage | self.usage) if self.usage else usage
            cost = cost if is_later else None
        self.stop, self.cost = stop or self.stop, self.cost if cost is None else cost


def _count(usage: _RawUsage, name: str) -> int:
    count = usage.get(name)
    return count if type(count) is int else int(count) if type(count) is str and count.isdecimal() else 0


def _prompt(usage: _RawUsage) -> tuple[int, ...]:
    return tuple([_count(usage, name) for name in _PROMPT])


class ApiCalls:
    def __init__(self) -> None:
        self._by_id: defaultdict[str, list[ApiCall]] = defaultdict(list)
        self._by_moment: dict[tuple[str, Moment], ApiCall] = {}
        self._changed: dict[int, ApiCall] = {}
        self._shortfalls: defaultdict[str, dict[int, ApiCall]] = defaultdict(dict)
        self.by_agent: defaultdict[str, list[ApiCall]] = defaultdict(list)
        self.turns: defaultdict[str, int] = defaultdict(int)

    def of(self, agent: SourceAgent, line: Line, message: ApiMessage, at: str, path: str, number: int) -> ApiCall:
        """The call that this line is part of. It may be another agent's: a side question repeats the main history."""
        name = message.id or line.uuid or agent.key("reply")
        earlier = self._by_id[name]
        call = self._continued(earlier, agent, line, message, name) if earlier else None
        if call is None:
            reply = ReplyStep(label(name), at, [], model_name(message.model), is_forked=bool(line.forked_from))
            first_line = label(line.uuid or at)
            end_key = f"{reply.key}/{first_line}/end" if earlier else f"{reply.key}/end"
            call = ApiCall(name, agent, reply, f"{path}:{number}", line.request_id, first_line, end_key)
            if len(earlier) == 1:  # Its id is no longer enough for a key.
                self.mark_changed(earlier[0])
            earlier.append(call)
            self.by_agent[agent.id].append(call)
            agent.steps.append(reply)
        if call.agent is agent:
            call.turn = self.turns[agent.id]
            call.update(message.usage, message.stop_reason, line.cost_usd)
            self._by_moment[name, line.timestamp] = self._changed[id(call)] = call
        return call

    def mark_changed(self, call: ApiCall) -> None:
        self._changed[id(call)] = call

    def last(self, agent: str) -> ApiCall | None:
        calls = self.by_agent.get(agent)
        return calls[-1] if calls else None

    def _continued(
        self, earlier: list[ApiCall], agent: SourceAgent, line: Line, message: ApiMessage, id: str
    ) -> ApiCall | None:
        """Relays can give every reply the same id, so an id is not enough."""
        usage = message.usage or {}
        first, is_generated = earlier[0], len(earlier) == 1 and id.startswith("msg_")
        if is_generated and line.request_id and line.request_id == first.request:
            return first
        if (copied := self._by_moment.get((id, line.timestamp))) and copied.has_prompt_of(usage):
            return copied
        call = self.last(agent.id)
        if call is None or call.id != id:
            return first if is_generated and first.has_prompt_of(usage) else None
        if call.turn == self.turns[agent.id]:
            return call
        # The results of parallel tool calls can stand between the lines of one reply.
        was, now = _prompt(call.usage), _prompt(usage)
        if _NO_PROMPT in (was, now):
            return None if call.stop and was == now else call
        return call if was == now and call.stop not in LAST_WORDS else None

    def has(self, id: str | None) -> bool:
        return id in self._by_id

    def finish(self) -> list[ApiCall]:
        """Bill the calls that have changed since it was last asked, and return them."""
        changed, self._changed = list(self._changed.values()), {}
        for call in changed:
            reply, key, is_shared = call.reply, label(call.id), len(self._by_id[call.id]) > 1
            if is_shared or not call.request:
                reply.call = key + WEAK
            if is_shared and reply.key == key:
                reply.key = call.agent.key(label(f"{key}/{call.first_line}"))
            _bill(call)
            self._note_shortfall(call)
        for agent in {call.agent.id: call.agent for call in changed}.values():
            self._report_shortfall(agent)
        return changed

    def _note_shortfall(self, call: ApiCall) -> None:
        usage, shortfalls = call.reply.usage or NOTHING, self._shortfalls[call.agent.id]
        if usage.complete:
            shortfalls.pop(id(call), None)
        else:
            shortfalls[id(call)] = call

    def _report_shortfall(self, agent: SourceAgent) -> None:
        if call := next(iter(self._shortfalls[agent.id].values()), None):
            problem = "the usage falls short here, and perhaps later too"
            reasons = "; ".join(map(str, (call.reply.usage or NOTHING).reasons))
            agent.gap("provisional", missing.IN_USAGE, f"{call.place}: {problem}. Missing from this call: {reasons}")
        else:
            agent.gaps.pop("provisional", None)


def _bill(call: ApiCall) -> None:
    agent, reply = call.agent, call.reply
    if reply.model == "<synthetic>" or (reply.model is None and reply.usage is NOTHING):
        reply.model, reply.usage, reply.call = None, NOTHING, ""
        return
    if call.reported:
        call = replace(call)  # A later line may show that the report is of another call.
        for reported in call.reported.values():
            call.update(reported, "end_turn")
    (usage, reply.terms, *_), *others = disjoint_usage(call.usage)
    if call.cost:
        usage = replace(usage, cost_usd=money(call.cost))
    if call.stop is None and usage.total_tokens:
        usage = usage.lacking(missing.PROVISIONAL)
    reply.usage, agent.model = usage, agent.model or reply.model
    while len(call.others) < len(others):
        call.others.append(ReplyStep("", reply.at, [], is_forked=reply.is_forked, workplace=reply.workplace))
        agent.steps.append(call.others[-1])
    for number, step in enumerate(call.others, 1):
        other = others[number - 1] if number <= len(others) else Charge(NOTHING)
        step.key, step.model, step.terms = f"{reply.key}/{number}", other.model or reply.model, other.terms
        step.usage = replace(other.usage, cost_usd=FREE) if call.cost else other.usage
        step.call = reply.call and f"{reply.call.removesuffix(WEAK)}/{number}{WEAK}"
