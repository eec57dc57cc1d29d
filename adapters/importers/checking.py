"""Checking a plug-in's transcript before any of it is written, since one bad value would make the log unreadable."""

from collections import Counter
from typing import get_args

from rlmlog.adapters.importers import steps
from rlmlog.adapters.importers.values import label, model_name, moment, tool_call
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ROOT, MailKind, Role
from rlmlog.core.metering import fact
from rlmlog.core.text import check_text, plain
from rlmlog.core.usage import checked
from rlmlog.runtime.session.arguments import count

_ENDINGS = ("done", "failed", "cancelled", "unknown", "deleted")


def check(transcript: steps.Transcript) -> None:
    """Also puts ids, keys and times in the log's form. Raises `InvalidInput`."""
    if not isinstance(transcript, steps.Transcript) or [agent.id for agent in transcript.agents[:1]] != [ROOT]:
        raise InvalidInput(f"its importer must give a Transcript whose first agent has the id {ROOT!r}")
    check_text(transcript.title, "its title")
    _check_workplace(transcript.workplace)
    for agent in transcript.agents:
        agent.id, agent.model, agent.started_at = label(agent.id), model_name(agent.model), moment(agent.started_at)
        agent.parent, agent.tool_call, agent.after = map(_optional_label, (agent.parent, agent.tool_call, agent.after))
        check_text(agent.name, "an agent's name")
        agent.reasons = {label(key): label(reason) for key, reason in agent.reasons.items()}
        agent.gaps = {label(key): check_text(text, "a gap's message") for key, text in agent.gaps.items()}
        for step in agent.steps:
            try:
                _check_step(step)
            except (ValueError, TypeError, AttributeError) as error:
                raise InvalidInput(f"its importer gave a bad step {step.key!r:.80}: {error}") from None
    if any(isinstance(step, steps.EndStep) and step.status == "deleted" for step in transcript.agents[0].steps):
        raise InvalidInput("its importer deleted the root: only a child can be deleted")
    # A step whose key is taken would be skipped as already imported, and its spend lost.
    _require_distinct("key", [step.key for agent in transcript.agents for step in agent.steps])
    _require_distinct("agent", [agent.id for agent in transcript.agents])


def _check_step(step: steps.SourceStep) -> None:
    step.key, step.at = label(step.key), moment(step.at)
    match step:
        case steps.MessageStep():
            # An assistant's message is a ReplyStep, whose usage says what it cost.
            _require_one_of(step.role, tuple(role for role in get_args(Role) if role != "assistant"))
            _check_content(step.content)
        case steps.ReplyStep():
            step.model, step.call = model_name(step.model), step.call and label(step.call)
            step.usage = None if step.usage is None else checked(step.usage)
            count(step.cache_write_1h, "cache_write_1h")
            _check_workplace(step.workplace)
            step.terms = step.terms and {
                fact(name): fact(value) if isinstance(value, str) else count(value, name)
                for name, value in step.terms.items()
            }
            for part in step.parts:
                _check_content(part)
        case steps.ResultStep():
            step.tool_call = label(step.tool_call)
            check_text(step.whole_output, "its whole output")
            _check_content(step.content)
        case steps.MailStep():
            _require_one_of(step.kind, get_args(MailKind))
            step.sender = _optional_label(step.sender)
            check_text(step.text, "its text")
        case steps.CompactionStep():
            step.keeps = _optional_label(step.keeps)
            check_text(step.summary, "its summary")
            count(step.context_tokens, "context_tokens")
        case steps.EndStep():
            _require_one_of(step.status, _ENDINGS)
            check_text(step.reason, "its reason")
        case steps.NoteStep():
            step.kind, step.data = label(step.kind), plain(step.data)
        case _:
            raise InvalidInput(f"a {type(step).__name__} is not a kind of step")


def _check_workplace(workplace: steps.Workplace | None) -> None:
    for text in (workplace.directory, workplace.branch, workplace.repository) if workplace else ():
        check_text(text, "its workplace")


def _check_content(content: steps.Content) -> None:
    check_text(content.text, "its text")
    check_text(content.thinking, "its thinking")
    content.calls = tuple(tool_call(call.id, call.name, call.arguments) for call in content.calls)
    content.blocks = tuple(plain(content.blocks))


def _optional_label(text: str | None) -> str | None:
    return None if text is None else label(text)


def _require_one_of(value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise InvalidInput(f"{value!r:.40} is not one of {', '.join(allowed)}")


def _require_distinct(what: str, names: list[str]) -> None:
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise InvalidInput(f"its importer gave the {what} {repeated[0]!r} twice: each needs its own")
