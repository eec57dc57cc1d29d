"""The `rlmlog` command. A subcommand's module is imported only when it is run."""

import gc
import os
import sys
from contextlib import suppress
from importlib import import_module

import click

from rlmlog.core import errors

# Name: the module that defines it, and its line in the help.
_COMMANDS = {
    "demo": ("demo", "Run, kill and resume a scripted session; needs no key"),
    "run": ("running", "Run a task to its end"),
    "resume": ("running", "Carry on a session, or ask it something more"),
    "chat": ("chat", "Talk with an agent in the terminal"),
    "send": ("steering", "Mail an agent of a running session"),
    "cancel": ("steering", "Stop an agent and its descendants, or the whole run"),
    "approvals": ("steering", "Show the cells and tool calls that wait for a yes or no"),
    "approve": ("steering", "Allow one of those"),
    "deny": ("steering", "Refuse one of those"),
    "ls": ("listing", "List sessions, newest first"),
    "tree": ("tree", "Show the agents with their own and total spend"),
    "replay": ("replaying", "Show a session as it happened"),
    "explain": ("explaining", "Show where a session's money went, and what it changed"),
    "request": ("replaying", "Print the exact body of a model call"),
    "verify": ("verifying", "Check the chain, rules and accounts of a session, or all"),
    "seal": ("verifying", "Sign every session's head with an SSH key"),
    "import": ("importing", "Read other agents' transcripts"),
    "usage": ("usage", "Report spend across sessions"),
    "search": ("searching", "Find text in every session"),
    "catalogue": ("listing", "Bring the tables for your own SQL up to date"),
    "reprice": ("repricing", "Correct costs to your own prices, or to a newer table"),
    "serve": ("serving", "Open a web app for the whole store"),
    "view": ("exporting", "Open a session as one self-contained web page"),
    "export": ("exporting", "Write a session as HTML, CSV, ATIF or OTLP"),
    "secrets": ("secrets", "Find likely credentials in any session, shown masked"),
    "fork": ("editing", "Branch a session at an event"),
    "copy": ("editing", "Copy a session to another store or name"),
    "redact": ("redacting", "Erase text from a session, or from all"),
    "rm": ("editing", "Remove a session"),
    "prune": ("pruning", "Remove older sessions, or only their text"),
    "fuzz": ("fuzzing", "Crash sessions and check that nothing is lost"),
    "acp": ("acp", "Serve the Agent Client Protocol on stdio"),
    "submit": ("queueing", "Queue a task for workers"),
    "worker": ("queueing", "Run queued and orphaned sessions"),
}
_WRONG_USAGE = (errors.InvalidInput, errors.MissingExtra, errors.SessionNotFound, errors.Refused)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        gc.disable()  # What is imported is there to stay, so the collector need never look at it.
        module = import_module(f"rlmlog.adapters.cli.{_COMMANDS[cmd_name][0]}")
        gc.freeze()
        gc.enable()
        return next(c for c in vars(module).values() if isinstance(c, click.Command) and c.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in _COMMANDS.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="rlmlog")
def rlmlog() -> None:
    """Run recursive LLM agents on a durable log, and audit what they did."""


def _stand_in_for_closed_streams() -> None:
    """Or the first file that is opened, perhaps a log, would get that stream's number and all that is written to it."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            if (null := os.open(os.devnull, os.O_RDWR)) != number:
                os.dup2(null, number)
            os.set_inheritable(number, True)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115


def main() -> None:
    _stand_in_for_closed_streams()
    # Always with a buffer: under PYTHONUNBUFFERED, a write that a full disk cuts short would pass unnoticed.
    sys.stdout = open(1, "w", 1, sys.stdout.encoding, "backslashreplace", closefd=False)  # noqa: SIM115
    try:
        rlmlog(prog_name="rlmlog")
    except errors.RlmlogError as error:
        from rlmlog.adapters.cli.terminal import say

        say(f"rlmlog: {error}")
        sys.exit(3 if isinstance(error, errors.RunPaused) else 2 if isinstance(error, _WRONG_USAGE) else 1)
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # Or what could not be written would fail again at exit.
        os.write(2, f"rlmlog: {error}\n".encode(errors="replace"))
        sys.exit(1)
    except MemoryError:
        os.write(2, b"rlmlog: out of memory: free some, or raise this process's limit, and run it again\n")
        sys.exit(1)
