"""Gives an imported session its title: the source's own, or else the first words that its user typed."""

import re
from collections.abc import Iterator

from rlmlog.adapters.importers.erasures import is_left_of
from rlmlog.adapters.importers.logged_steps import LoggedSteps
from rlmlog.adapters.importers.steps import MessageStep, ReplyStep, Transcript
from rlmlog.core.events import ROOT, Body, Rule, Titled
from rlmlog.projections.state import State

# Agents wrap what they inject in tags such as <environment_context>. A tag of one word is likelier to be the user's.
_INJECTED = re.compile(r"\s*<([a-z]+[_ -][a-z_ -]*[a-z]|skill|image|file|INSTRUCTIONS)(?: [^<>]{0,2000})?>")
_NOTICES = (
    "# AGENTS.md instructions",
    "Caveat: The messages below were generated",
    "This session is being continued from a previous conversation",
    "Another language model started to solve this problem",
    "Base directory for this skill:",
    "[Request interrupted by user",
    "Warning: The maximum number of unified exec",
    "Warning: apply_patch was requested via",
)
# Prompts that a program builds around the user's words: how one starts, and what stands before and after those words.
_TEMPLATES = (
    ("# ", "## My request for Codex:", ""),
    ("You are an AI assistant tasked with", "Task Description:", "Current terminal state:"),
    ("Implement the following plan:", "Implement the following plan:", ""),
    ("<user_query>", "<user_query>", "</user_query>"),
    ("<user_request>", "<user_request>", "</user_request>"),
)
_COMMAND = re.compile(r"<command-name>([^<]*)</command-name>")
_IMAGES = re.compile(r"(?:\s*\[Image(?: #\d+|: [^\]\n]*)\])*")


def own_words(text: str) -> str:
    """What is left of a user message without all that its agent put there."""
    start = 0
    while (tag := _INJECTED.match(text, start)) and not tag[1].startswith(("user_query", "user_request")):
        if (end := text.find(closing := f"</{tag[1]}>", tag.end())) < 0:
            break
        start = end + len(closing)
    text = _IMAGES.sub("", text[start:], count=1).partition("<system-reminder>")[0].strip()
    for opening, before, after in _TEMPLATES:
        if text.startswith(opening) and before in text:
            text = text.partition(before)[2]
            return (text.partition(after)[0] if after else text).strip()
    return "" if text.startswith(_NOTICES) else text


def _command(text: str) -> str:
    """A slash command as it was typed."""
    name = _COMMAND.search(text) if text.lstrip().startswith("<command-") else None
    arguments = text.partition("<command-args>")[2].partition("</command-args>")[0]
    return f"{name[1]} {arguments}".strip() if name else ""


def _conversation(transcript: Transcript) -> Iterator[MessageStep | ReplyStep]:
    for step in transcript.agents[0].steps:
        if isinstance(step, ReplyStep) or (isinstance(step, MessageStep) and step.role == "user"):
            yield step


def _choose(transcript: Transcript) -> tuple[str, MessageStep | None]:
    """The title, and the message that it is taken from."""
    if title := transcript.title.strip():
        messages = (step for step in _conversation(transcript) if isinstance(step, MessageStep))
        return title, next((step for step in messages if title in step.content.text), None)
    command: tuple[str, MessageStep | None] = "", None
    for step in _conversation(transcript):
        if isinstance(step, ReplyStep):
            # A command that the model answers is the task. One such as /clear only comes before it.
            if command[1] and step.model:
                break
        elif step.is_injected:
            continue
        elif words := own_words(step.content.text):
            return words, step
        elif typed := _command(step.content.text):
            command = typed, step
    return command


def retitle(state: State, transcript: Transcript, logged: LoggedSteps) -> Rule:
    """Ask once the steps are staged. A title is never cut short, as an erasure would miss half of a secret in it."""
    title, message = _choose(transcript)
    seq = state.keys.get(message.key) if message else None
    if message and seq and (title == message.content.text.strip() or not logged.has_text_of(message)):
        if state.first_prompt != seq:
            yield Titled(agent=ROOT, quotes=seq)
        return
    was = logged.title if logged.title and logged.title.seq == state.first_prompt else None
    is_on_record = was and (is_left_of(was.text, title) or (was.erased and not was.text))
    if (title or state.first_prompt) and not is_on_record:
        yield Titled(agent=ROOT, part_of=seq, body=Body(logged.erasures.mask(title)))
