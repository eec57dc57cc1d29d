"""Building a model request from the log. Sending and auditing share this, so a rebuilt request is the one sent."""

import json
from collections.abc import Awaitable, Callable, Sequence
from hashlib import sha256
from typing import Literal

import msgspec
from msgspec import Struct

from rlmlog.core.errors import DamagedLog, InvalidInput, NewerFormat, RequestRedacted
from rlmlog.core.events import Event, ModelCalled, Role, ToolCall
from rlmlog.core.ports.provider import Provider, Request, Tool, Turn
from rlmlog.core.ports.store import Store
from rlmlog.core.settings import CALLERS_PROVIDER, ModelSpec
from rlmlog.core.state import Agent, RuleState
from rlmlog.core.tool_arguments import well_formed
from rlmlog.runtime.agents.slices import Slice, restored
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.replay import replay

RENDERING = 3
"""Raise this to change the bytes of any request, and keep the old ones for calls that recorded a lower number.

1. Arguments with a raw line break go back to the model marked as invalid.
2. They go back with the line break escaped.
3. In Chat Completions, roles alternate.
"""


Omission = Literal["images", "reasoning"]
Fetch = Callable[[int], Awaitable[Event]]


class Recipe(Struct, frozen=True, omit_defaults=True):
    """The `body.data` of a `model_called` event.

    A request is the agent's prompt and tool and the first `context` entries of its context, unless that is None;
    the skills, unless it is `raw`; and then `turns`, which a retry leaves to the event `turns_in`.
    Each entry longer than `clip` characters loses its middle, and `slices` go back into `turns`.
    """

    context: int | None = None
    raw: bool = False
    turns: tuple[tuple[Role, str], ...] = ()
    turns_in: int | None = None
    slices: tuple[Slice, ...] = ()
    clip: int | None = None
    omit: tuple[Omission, ...] = ()
    api: str | None = None
    max_output_tokens: int | None = None
    """If the settings have no limit for the model."""
    rendering: int = 1
    sha256: str = ""


async def build(
    state: RuleState,
    agent: Agent,
    model: str,
    recipe: Recipe,
    fetch: Fetch,
    context: Sequence[Turn],
) -> Request:
    system, tool, turns = [], None, []
    if recipe.context is not None and agent.prompt is not None:
        prompt = await fetch(agent.prompt)
        system.append(prompt.text)
        tool = msgspec.convert(prompt.body.data, Tool) if prompt.body.data else None
        turns = [clipped(turn, recipe.clip) for turn in context[: recipe.context]]
    if recipe.rendering >= 2:
        turns = [_with_well_formed_calls(turn) if turn.tool_calls else turn for turn in turns]
    if "reasoning" in recipe.omit:
        turns = [msgspec.structs.replace(turn, data=None) if turn.role == "assistant" else turn for turn in turns]
    if "images" in recipe.omit:
        turns = [_without_images(turn) if turn.role == "tool" and turn.data else turn for turn in turns]
    if state.skills is not None and not recipe.raw:
        system.append((await fetch(state.skills)).text)
    spec = state.settings.models.get(model, ModelSpec())
    return Request(
        model=model,
        system="\n\n".join(filter(None, system)) or None,
        turns=turns + [Turn(role, text) for role, text in recipe.turns],
        tool=tool,
        may_call_tool=not recipe.turns,
        max_output_tokens=spec.max_output_tokens or recipe.max_output_tokens,
        extra_body=spec.extra_body,
        api=recipe.api,
        alternating=recipe.rendering >= 3,
    )


async def with_whole_turns(recipe: Recipe, fetch: Fetch) -> Recipe:
    """A recipe from the log, with the text that it only refers to."""
    holder = recipe if recipe.turns_in is None else msgspec.convert((await fetch(recipe.turns_in)).body.data, Recipe)
    sources = {seq: (await fetch(seq)).text for seq in {one.source for one in holder.slices}}
    turns = tuple(
        (role, restored(text, turn, list(holder.slices), lambda one: sources[one.source][one.start : one.end]))
        for turn, (role, text) in enumerate(holder.turns)
    )
    return msgspec.structs.replace(recipe, turns=turns, slices=())


def _without_images(turn: Turn) -> Turn:
    return msgspec.structs.replace(turn, text=f"{turn.text}\n[host] You cannot be shown images.", data=None)


def _with_well_formed_calls(turn: Turn) -> Turn:
    return msgspec.structs.replace(turn, tool_calls=tuple(map(well_formed, turn.tool_calls)))


def clipped(turn: Turn, limit: int | None) -> Turn:
    if limit is None:
        return turn

    def clip(text: str) -> str:
        return text if len(text) <= limit else f"{text[: limit // 2]}\n[cut: see history()]\n{text[-(limit // 2) :]}"

    calls = tuple(
        call
        if len(call.arguments) <= limit
        else ToolCall(call.id, call.name, json.dumps({"code": clip(call.arguments)}))
        for call in turn.tool_calls
    )
    if len(turn.text) <= limit and calls == turn.tool_calls:
        return turn
    return msgspec.structs.replace(turn, text=clip(turn.text), tool_calls=calls, data=None)


async def rebuild(
    store: Store, session: str, seq: int, render: Callable[[Request], bytes], provider: Provider | None = None
) -> bytes:
    """The body that was sent for a model call. `seq` is its `model_called` event, or the event that ended it.

    A call that went to the caller's own provider is rendered by `provider`, and any other by `render`.
    """

    async def fetch(wanted: int) -> Event:
        return (await reading.fetch(store, session, [wanted]))[wanted]

    if not await reading.head_at(store, session, seq):
        await replay(store, session, at=seq)  # It says whether the session is missing, or only the event.
    call = await fetch(getattr(await fetch(seq), "call", None) or seq)
    if not isinstance(call, ModelCalled):
        raise InvalidInput(
            f"event {seq} is not a model call that rlmlog made: rlmlog replay {session} --type model_called lists "
            "those. An imported session has none"
        )
    if call.erased:
        raise RequestRedacted(
            f"the request of event {call.seq} was redacted: it held text that has since been erased, "
            "or a slice of a longer text that has lost some"
        )
    if call.body.data is None:
        raise InvalidInput(
            f"the request of event {call.seq} is not on record: a program of your own made that call, and only "
            "session.http_client keeps what is sent"
        )
    state = await replay(store, session, at=call.seq)
    agent, recipe = state.agents[call.agent], msgspec.convert(call.body.data, Recipe)
    if recipe.rendering > RENDERING:
        raise NewerFormat(f"the request of event {call.seq} was made by a later rlmlog: upgrade rlmlog")
    recipe = await with_whole_turns(recipe, fetch)
    context = await reading.turns(store, session, agent.context[: recipe.context or 0])
    request = await build(state, agent, call.model, recipe, fetch, context)
    if state.settings.addresses.get(call.model) == CALLERS_PROVIDER:
        if provider is None or sha256(body := provider.render(request)).hexdigest() != recipe.sha256:
            raise InvalidInput(
                f"the request of event {call.seq} was rendered by the provider= of a Python program: "
                "pass that same provider to rlmlog.request"
            )
    elif sha256(body := render(request)).hexdigest() != recipe.sha256:
        raise DamagedLog(session, call.seq, "the request rebuilt from the log is not the one that was sent")
    return body
