"""Summarising the older part of a context."""

from collections.abc import Sequence
from itertools import accumulate

from rlmlog.core import prompts
from rlmlog.core.events import Body, CallEnded, Rule
from rlmlog.core.ports.provider import ProviderError, Reply, Turn
from rlmlog.core.rules import compaction
from rlmlog.core.rules.accounting import charge
from rlmlog.core.rules.compaction import CHARACTERS_PER_TOKEN, estimate_tokens
from rlmlog.core.state import Agent, RuleState
from rlmlog.runtime.agents.model_calls import ModelCalls
from rlmlog.runtime.agents.requests import Recipe, clipped
from rlmlog.runtime.pricing.table import context_window

_ATTEMPTS = 4
_RESERVED_TOKENS = 16_384
_KEPT_TOKENS = 20_000
_SHORTEST_CLIP = 200


def threshold(state: RuleState, agent: Agent) -> int | None:
    """None if the model's window is unknown: then only the provider's overflow error starts a compaction."""
    if state.settings.compact_at_tokens:
        return state.settings.compact_at_tokens
    window = context_window(agent.model or "", state.settings)
    return None if window is None else window - min(_RESERVED_TOKENS, window // 4)


def context_size(agent: Agent, turns: Sequence[Turn], overhead: int) -> int:
    """What the provider last counted, plus an estimate of what came after."""
    for index in range(len(turns), 0, -1):
        if turns[index - 1].seq == agent.measured:
            return agent.context_tokens + estimate_tokens(turns[index:])
    return overhead + estimate_tokens(turns)


async def compact(
    state: RuleState,
    calls: ModelCalls,
    agent: Agent,
    turns: list[Turn],
    overhead: int,
    focus: str = "",
    *,
    hard: bool = False,
) -> bool:
    """Whether the context was compacted. Mail that the agent has not seen yet is kept whole, unless `hard`."""
    seen = max((index + 1 for index, turn in enumerate(turns) if turn.role in ("assistant", "tool")), default=0)
    cut = compaction.cut_keeping(turns, min(_KEPT_TOKENS, estimate_tokens(turns) // 4))
    cut = cut if hard and agent.last_turn else min(cut, seen)
    window = context_window(agent.model or "", state.settings)
    room = None if window is None else max(window * 3 // 4 - overhead, _SHORTEST_CLIP)
    instruction = f"{prompts.SUMMARISE}\n{focus}".strip()
    for _ in range(_ATTEMPTS if cut else 0):
        count, clip = _fitting(turns[:cut], room)

        def close(reply: Reply, record: CallEnded, count: int = count) -> Rule:
            if not _usable(reply):
                record.outcome = "failed"
                yield from charge(agent, record)
                return
            record.body = Body(raw_usage=reply.raw_usage)
            yield from charge(agent, record)
            yield from compaction.compact(state, agent, reply.text.strip(), count, turns[count:], overhead)

        recipe = Recipe(context=count, clip=clip, omit=("images",), turns=(("user", instruction),))
        try:
            if _usable(await calls.call(agent, agent.model or "", "compaction", recipe, close, turns)):
                return True
        except ProviderError as error:
            if error.failure != "overflow":
                return False
            room = estimate_tokens([clipped(turn, clip) for turn in turns[:count]]) // 3
    return False


def _usable(reply: Reply) -> bool:
    return bool(reply.text.strip()) and not reply.cut_off and not reply.tool_calls


def _fitting(turns: list[Turn], room: int | None) -> tuple[int, int | None]:
    """How many leading turns to summarise in `room` tokens, and the length to clip each to, if that is needed."""
    if room is None or estimate_tokens(turns) <= room:
        return len(turns), None
    clip = max(room * CHARACTERS_PER_TOKEN // 4, _SHORTEST_CLIP)
    sizes = accumulate(estimate_tokens([clipped(turn, clip)]) for turn in turns)
    count = compaction.safe_cut(turns, sum(size <= room for size in sizes))
    if count > 1:
        return count, clip
    return len(turns), max(room * CHARACTERS_PER_TOKEN // (2 * len(turns)), _SHORTEST_CLIP)
