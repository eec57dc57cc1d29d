"""Where a context may be cut, and what replaces the part that goes."""

from collections.abc import Sequence

from rlmlog.core.events import Body, Compacted, Rule
from rlmlog.core.images import IMAGE_TOKENS, images_in
from rlmlog.core.ports.provider import Turn
from rlmlog.core.state import Agent, RuleState

CHARACTERS_PER_TOKEN = 4
LISTED_CHILDREN = 100


def estimate_tokens(turns: Sequence[Turn]) -> int:
    texts = [turn.text for turn in turns] + [call.arguments for turn in turns for call in turn.tool_calls]
    images = sum(len(images_in(turn.data)) for turn in turns if turn.role == "tool" and turn.data)
    return sum(map(text_tokens, texts)) + 4 * len(turns) + IMAGE_TOKENS * images


def text_tokens(text: str) -> int:
    # Bytes, not characters: scripts other than Latin take about a token a character.
    return (len(text) if text.isascii() else len(text.encode(errors="replace"))) // CHARACTERS_PER_TOKEN


def safe_cut(turns: Sequence[Turn], wanted: int) -> int:
    """The largest count of leading turns, up to `wanted`, whose removal parts no call from its result."""
    cut = 0
    unanswered: set[str | None] = set()
    for count, turn in enumerate(turns[: max(wanted, 0)], 1):
        unanswered.update(call.id for call in turn.tool_calls)
        unanswered.discard(turn.tool_call)
        if not unanswered:
            cut = count
    return cut


def cut_keeping(turns: Sequence[Turn], keep_tokens: int) -> int:
    """How many leading turns to summarise so that at most about `keep_tokens` of the latest remain."""
    cut = len(turns)
    while cut and (keep_tokens := keep_tokens - estimate_tokens(turns[cut - 1 : cut])) >= 0:
        cut -= 1
    while cut < len(turns) and turns[cut].role == "tool":
        cut += 1
    return cut


def compact(
    state: RuleState, agent: Agent, summary: str, replaces: int, kept: Sequence[Turn], overhead: int = 0
) -> Rule:
    """`overhead` is the size of what every request carries beside the context."""
    children = roster(state, agent)
    yield Compacted(
        agent=agent.id,
        replaces=replaces,
        first=agent.context[0] if replaces else None,
        last=agent.context[replaces - 1] if replaces else None,
        context_tokens=overhead + text_tokens(summary + children) + estimate_tokens(kept),
        body=Body(summary, data=children or None),
    )


def roster(state: RuleState, agent: Agent) -> str:
    """The agent's children, from the registry, so that no summary can make it forget them."""
    children = [state.agents[child] for child in agent.names.values()]
    heard = _heard_up_to(agent)
    unread = {mail.sender for mail in agent.inbox.values()}
    unread.update(child.id for child in children if (child.answer or 0) > heard)
    urgent = [child for child in children if child.working or child.id in unread]
    resting = [child for child in children if not (child.working or child.id in unread)]
    lines = [
        f"- {child.name} ({child.id}): {child.status}{', with an unread result' if child.id in unread else ''}"
        for child in urgent + resting[-LISTED_CHILDREN:]
    ]
    if len(resting) > LISTED_CHILDREN:
        lines.append(f"- and {len(resting) - LISTED_CHILDREN} earlier ones that have ended")
    if state.mode == "run" and any(child.id in unread for child in urgent):
        lines.append("If an unread result does not follow, `await history()` has all of it.")
    return "\n".join(["[your children]", *lines]) if lines else ""


def _heard_up_to(agent: Agent) -> int:
    """The latest event in the agent's last request. Mail after it may be in the context, but no model has seen it."""
    if agent.last_turn not in agent.context:
        return agent.last_turn or 0
    return max(agent.context[: agent.context.index(agent.last_turn)], default=0)
