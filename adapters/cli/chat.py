"""`chat`."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import aclosing

import click

from rlmlog.adapters.cli.common import json_option, store_command
from rlmlog.adapters.cli.keyboard import Keyboard
from rlmlog.adapters.cli.options import context_option, labels_option, settings_options
from rlmlog.adapters.cli.progress import Progress, note, spend_words
from rlmlog.adapters.cli.questions import StdinLines, TerminalApprover
from rlmlog.adapters.cli.running import answer_json, carry_on_command, on_stop_signals
from rlmlog.adapters.cli.terminal import show_answer, show_json
from rlmlog.adapters.cli.tree import tree_words
from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.operations import running
from rlmlog.adapters.operations.agent_files import remove_files
from rlmlog.adapters.operations.handle import News, RunHandle, TextDelta, has_work
from rlmlog.adapters.presentation.event_words import source_of
from rlmlog.adapters.presentation.plain_text import one_line, safe
from rlmlog.core import events as kinds
from rlmlog.core.errors import InvalidInput, Refused, RunFailed, RunPaused, StoreError
from rlmlog.core.events import ROOT, Event
from rlmlog.core.ports.store import Store
from rlmlog.core.rules.commands import CancelCommand
from rlmlog.projections.transcript import text_of
from rlmlog.runtime.catalogue.listing import find_session

_HELP = """\
/tree            the agents and their spend
/to AGENT TEXT   mail another agent than the root
/continue        carry on unfinished or paused work
/exit            leave, as Ctrl-D does
Ctrl-C stops the turn and keeps the variables. To begin a message with a command's name, put a space first."""


@store_command("chat")
@click.argument("earlier", metavar="[SESSION]", required=False)
@click.option("--session", "name", metavar="ID", help="An id for the new session.")
@context_option
@labels_option
@json_option
@settings_options
async def chat(
    store: Store,
    earlier: str | None,
    name: str | None,
    context: str | None,
    labels: dict[str, str],
    as_json: bool,
    config: Config,
) -> None:
    """Talk with an agent, in a new session or in SESSION. Without a terminal, each line of stdin is a message."""
    if earlier is not None and (name is not None or context is not None):
        raise click.UsageError("--session and --context are for a new session, so they take no SESSION")
    session = await find_session(store, earlier) if earlier is not None else name
    opening = running.start(
        store=store,
        session=session,
        resume=earlier is not None,
        autostart=False,
        context=context,
        config=config,
        labels=labels,
    )
    conversation: _Conversation | None = None
    caught: list[int] = []

    async def talk() -> None:
        nonlocal conversation
        async with opening as run:
            conversation = _Conversation(run, as_json)
            with conversation.keyboard:
                await conversation.hold()
            if earlier is None and run.state.first_prompt is None:  # Nothing was said.
                await remove_files(store, run.session)
                await run.journal.remove()
            else:
                note(f"Carry on with: {carry_on_command('chat', run.session, config)}")

    def stop(number: int) -> None:
        if not (number == signal.SIGINT and conversation and conversation.stop_turn()):
            caught.append(number)
            talking.cancel()

    talking = asyncio.create_task(talk())
    on_stop_signals(stop)
    try:
        await talking
    except asyncio.CancelledError:
        note("Stopped, with nothing lost.")
        sys.exit(128 + caught[0])
    if conversation and conversation.exit_status and not os.isatty(0):
        sys.exit(conversation.exit_status)


class _Conversation:
    def __init__(self, run: RunHandle, as_json: bool) -> None:
        self._run, self._as_json, self._lines, self._progress = run, as_json, StdinLines(), Progress(transient=True)
        self._editor = _Editor() if os.isatty(0) and os.isatty(2) else None
        self._woken = asyncio.Event()
        self._streamed_call: int | None = None
        self._reply = contextlib.ExitStack()
        """Open while a reply streams, which keeps the tree off the screen."""
        self._not_asking = asyncio.Event()
        self._not_asking.set()
        self.exit_status = 0
        self.keyboard = Keyboard(is_held=self._editor is not None)
        # The lines of a pipe are messages, and none may be taken for a yes.
        run.approver = TerminalApprover(self._lines if os.isatty(0) else None, self._asking)
        run.listeners.append(self._on_news)

    async def hold(self) -> None:
        run = self._run
        note(f"session {run.session}" + (". /help lists the commands, and Ctrl-D leaves." if self._editor else ""))
        if self._editor and run.state.root.answer:
            note(f"Its last answer: {one_line(text_of(await run.journal.fetch(run.state.root.answer)), 400)}")
        if has_work(run.state):
            note("It has unfinished work, which your next message or /continue carries on.")
        while True:
            if run.working or self._woken.is_set():
                await self._turn()
                continue
            line = await self._next_line()
            if line is None or line.rstrip() in ("/exit", "/quit"):
                return
            try:
                await self._obey(line)
            except (Refused, InvalidInput) as refusal:
                note(str(refusal))

    def stop_turn(self) -> bool:
        """False if there is none to stop. Without a terminal, Ctrl-C is meant for the whole pipeline."""
        if not os.isatty(0):
            return False
        with contextlib.suppress(StoreError):
            if self._run.working:
                self._run.stage(CancelCommand(ROOT, "stopped with Ctrl-C"))
        return True

    def _on_news(self, news: News) -> None:
        if isinstance(news, list) and any(isinstance(event, kinds.MessageSent) for event in news) and self._run.working:
            self._woken.set()

    async def _next_line(self) -> str | None:
        """Empty if mail from another process has set the agents going first."""
        reading = asyncio.create_task((self._editor or self._lines).read())
        woken = asyncio.create_task(self._woken.wait())
        try:
            await asyncio.wait([reading, woken], return_when=asyncio.FIRST_COMPLETED)
        finally:
            reading.cancel()
            woken.cancel()
            await asyncio.wait([reading, woken])
        return "" if reading.cancelled() else reading.result()

    async def _obey(self, line: str) -> None:
        run, (command, _, rest) = self._run, line.rstrip().partition(" ")
        if rest and command in ("/help", "/tree", "/continue", "/exit", "/quit"):
            note(f"{command} takes no text. To send that line as a message, put a space first.")
        elif command == "/help":
            note(_HELP)
        elif command == "/tree":
            note(tree_words(run.session, run.state))
        elif command == "/continue":
            run.carry_on()
        elif command == "/to":
            receiver, _, text = rest.strip().partition(" ")
            await run.send(text, to=receiver)
        elif command.startswith("/") and command[1:].isalpha() and not rest:
            note(f"There is no command {command}: /help lists them.")
        elif line.strip():
            await run.send(line.strip())

    async def _turn(self) -> None:
        run = self._run
        self.keyboard.mark_pastes()
        # Without a terminal, progress is printed as lines, which have the cells too.
        with self._progress.showing(run.journal), self._reply:
            async with aclosing(run.events()) as happenings:
                async for item in happenings:
                    if item.agent == ROOT and not self._as_json:
                        await self._not_asking.wait()
                        self._show(item)
        self._woken.clear()
        try:
            answer, self.exit_status = await run.result(), 0
            if self._as_json:
                show_json(answer_json(answer))
        except RunFailed as failure:
            self.exit_status = 1
            note(f"The turn ended: {failure.reason}.")
        except RunPaused as pause:
            self.exit_status = 3
            higher = pause.limit and f"Leave, and chat again with a higher --{pause.limit.replace('_', '-')}."
            note(f"{pause}\n{higher or '/continue tries again.'}")
        note(spend_words(run.state))

    def _show(self, item: Event | TextDelta) -> None:
        if isinstance(item, TextDelta):
            if self._streamed_call != item.call:
                self._streamed_call = item.call
                self._reply.enter_context(self._progress.hidden())
                self._reply.callback(print, flush=True)
            print(safe(item.text), end="", flush=True)
            return
        was_streamed = isinstance(item, kinds.Metered) and item.call is not None and item.call == self._streamed_call
        if was_streamed:
            self._reply.close()
        is_reply = isinstance(item, kinds.Message) and item.role == "assistant"
        is_answer = isinstance(item, kinds.StatusChanged) and item.status == "done"
        if (is_reply or is_answer) and item.text.strip() and not was_streamed:
            with self._progress.hidden():
                show_answer(item.text)
        asides = ["[That reply broke off and is discarded.]"] if was_streamed and not is_reply else []
        if sys.stderr.isatty():
            asides += [f"  cell: {one_line(source_of(call), 100)}" for call in item.body.tool_calls]
            if isinstance(item, kinds.MessageSent) and item.key:
                asides.append(f"Mail from another process: {one_line(item.text, 400)}")
        if asides:
            with self._progress.hidden():
                note("\n".join(asides))

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        self._not_asking.clear()
        try:
            with self._progress.hidden(), self.keyboard.released():
                yield
        finally:
            self._not_asking.set()


class _Editor:
    """The prompt, with editing, history and pastes of several lines."""

    def __init__(self) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.output.vt100 import Vt100_Output

        output = Vt100_Output.from_pty(sys.stderr, term=os.environ.get("TERM"))
        output.enable_cpr = False  # Only menus need the cursor's row, and some terminals never tell it.
        self._session: PromptSession[str] = PromptSession("> ", output=output)
        self._draft = ""

    async def read(self) -> str | None:
        draft, self._draft = self._draft, ""
        try:
            return await self._session.prompt_async(default=draft, handle_sigint=False, set_exception_handler=False)
        except KeyboardInterrupt:
            note("Ctrl-D leaves.")
            return ""
        except EOFError:
            return None
        except asyncio.CancelledError:
            self._draft = self._session.default_buffer.text
            raise
