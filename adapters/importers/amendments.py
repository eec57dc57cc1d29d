"""What a source that is read again tells of the steps that the log has already, or of the time between them."""

from collections.abc import Container, Iterator

from msgspec.structs import replace

from rlmlog.adapters.importers import steps
from rlmlog.adapters.importers.logged_steps import WHOLE_OUTPUT, LoggedSteps
from rlmlog.core.events import Body, LateToolResult, ToolResult


def _is_work(step: steps.SourceStep) -> bool:
    return isinstance(step, steps.MailStep) or steps.starts_run(step)


def fit_late_steps(agents: list[steps.SourceAgent], logged: LoggedSteps) -> None:
    """Change the new steps that come before one on the log, as those that an earlier release passed over do.

    Their run is over, so they neither start nor end one. Nor do they bring back what was erased from their lines.
    """
    for agent in agents if logged.events else ():
        kept, is_late = [], False
        for step in reversed(agent.steps):
            if step.key in logged.events:
                is_late = is_late or _is_work(step)
            elif is_late and isinstance(step, steps.MessageStep):
                was, step.starts_run = step.content, False
                step.content = steps.Content(logged.erasures.mask(was.text), was.thinking, was.calls, was.blocks)
            elif is_late and isinstance(step, steps.EndStep):
                continue
            kept.append(step)
        agent.steps = kept[::-1]


def drop_pruned_text(transcript: steps.Transcript, keys: Container[str], logged: LoggedSteps, until: str) -> bool:
    """Of the steps before that time which the log lacks, such as those of a child that was missing, keep the spend.

    Returns whether that left anything out.
    """
    has_dropped = False
    for agent in transcript.agents:
        kept, is_old = [], False
        for step in reversed(agent.steps):
            is_old = is_old or "" < step.at <= until
            if not is_old or step.key in keys or step.key in logged.events:
                kept.append(step)
            elif isinstance(step, steps.ReplyStep):
                kept.append(replace(step, parts=[]))
            elif isinstance(step, steps.EndStep):
                kept.append(replace(step, reason=""))
        has_dropped |= kept[::-1] != agent.steps
        agent.steps, agent.name = kept[::-1], "" if is_old else agent.name
    return has_dropped


def last_ending(agent: steps.SourceAgent) -> steps.EndStep | None:
    """How its last run ended, if no other has started since."""
    for step in reversed(agent.steps):
        if isinstance(step, steps.EndStep):
            return step
        if _is_work(step):
            break
    return None


def amended_results(agents: list[steps.SourceAgent], logged: LoggedSteps) -> Iterator[tuple[str, LateToolResult]]:
    """By key, the results that turn out to have failed, or whose side file has been found."""
    for step in (step for agent in agents for step in agent.steps) if logged.events else ():
        if not (isinstance(step, steps.ResultStep) and step.key in logged.events and logged.has_text_of(step)):
            continue
        if isinstance(was := logged.events[step.key][-1], ToolResult):
            text, outcome = was.text, "error" if step.failed else was.outcome
            if step.whole_output and WHOLE_OUTPUT not in text:
                text += WHOLE_OUTPUT + logged.erasures.mask(step.whole_output)
            if (text, outcome) != (was.text, was.outcome):
                body = Body(text, data=was.body.data)
                yield step.key, LateToolResult(agent=was.agent, tool_call=was.tool_call, outcome=outcome, body=body)
