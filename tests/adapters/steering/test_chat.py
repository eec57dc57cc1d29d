"""`chat`, in a real terminal and in a pipe."""

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import termios

from rlmlog import blocking
from rlmlog.adapters.providers.scripted import Answer
from support import commands
from support.plays import MODEL, cell, staged
from support.steering import hosted, logged, until


class Terminal:
    def __init__(self, leader):
        self._leader, self._raw, self._seen = leader, b"", 0

    def type(self, keys):
        os.write(self._leader, keys.encode())

    def expect(self, wanted):
        while (found := (shown := self._text()).find(wanted, self._seen)) < 0:
            try:
                self._raw += os.read(self._leader, 2**16)
            except OSError:
                raise AssertionError(f"it ended without {wanted!r}:\n{shown}") from None
        self._seen = found + len(wanted)

    def say(self, line):
        self.expect("\x1b[?2004h")  # The prompt turns bracketed paste on.
        self.type(f"{line}\r")

    def _text(self):
        return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", self._raw.decode(errors="ignore"))


@contextlib.contextmanager
def in_a_terminal(stage, *arguments):
    leader, follower = pty.openpty()
    fcntl.ioctl(leader, termios.TIOCSWINSZ, struct.pack("4H", 30, 120, 0, 0))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), follower)
    own = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    with open(leader, "rb"), hosted(stage, "chat", *arguments, **streams, **own) as host:
        os.close(follower)
        yield Terminal(leader), host


def script(seen):
    last = seen.messages[-1]
    if last.role == "user" and (code := re.search(r"run (.*)$", last.text, re.DOTALL)):
        return cell(code[1])
    if last.text.endswith("stall"):
        return Answer("The first words.", fault="stall")
    return Answer(f"heard {last.text.strip()[-40:]}")


def test_a_conversation_in_a_terminal(tmp_path):
    with staged(script, tmp_path) as stage:
        with in_a_terminal(stage, "--session", "s", "--label", "user=ann") as (terminal, host):
            terminal.say("\x1b[200~run x = 6\rawait rlm('help', name='helper'); x\x1b[201~")
            for wanted in ("helper", "heard", "2 agents", "cost $"):
                terminal.expect(wanted)

            terminal.say("run y = 7; open('busy', 'w'); await asyncio.sleep(600)")
            terminal.expect("running")
            until((tmp_path / "busy").exists)
            terminal.type("\x03")
            terminal.expect("stopped with Ctrl-C")
            terminal.say("run x * y")
            terminal.expect("heard 42")

            terminal.say("run open('held', 'w')\x1b[200~\rwhile open('held').read() == '': pass\x1b[201~")
            until((tmp_path / "held").exists)
            terminal.type("\x1b[200~pasted\r/exit\rearly\x1b[201~\r")
            (tmp_path / "held").write_text("go")
            until(lambda: any(event.text == "heard pasted\n/exit\nearly" for event in logged(stage, "message")))
            terminal.expect("heard pasted")

            terminal.say("stall")
            terminal.expect("The fir")  # The reply has not ended.
            terminal.type("\x03")
            terminal.expect("stopped with Ctrl-C")

            terminal.expect("\x1b[?2004h")
            with blocking.open_store(stage.store) as store:
                blocking.send(store, "s", "run x + y")
            terminal.expect("heard 13")
            terminal.expect("\x1b[?2004h")
            terminal.type("\x04")
            terminal.expect("Carry on with: rlmlog chat s")
            assert host.wait() == 0

        with in_a_terminal(stage, "s", "--approve") as (terminal, host):
            terminal.expect("Its last answer: heard 13")
            terminal.say("run x - y")
            terminal.expect("Allow it?")
            terminal.type("y\r")
            terminal.expect("heard ")
            terminal.expect("-1")
            terminal.say("/exit")
            terminal.expect("Carry on with")
            assert host.wait() == 0
    assert logged(stage)[0].body.data["labels"]["user"] == "ann"


def test_each_line_of_a_pipe_is_a_turn_and_silence_leaves_no_session(tmp_path):
    with staged(script, tmp_path) as stage:
        chat = ("chat", "--model", MODEL, *stage.flags, "--session", "s")
        commands.rlmlog(*chat, cwd=tmp_path)
        assert logged(stage) == []
        done = commands.rlmlog(
            *chat, "--json", input="one\n\n/to nobody hi\n/continue so\n/exit now\ntwo", cwd=tmp_path
        )
    assert [json.loads(line)["answer"] for line in done.stdout.splitlines()] == ["heard one", "heard two"]
    assert "no agent has" in done.stderr and done.stderr.count("takes no text") == 2
