# mypy: allow-untyped-calls
"""The IPython shell. All text goes to standard output, in order."""

import os
import re
import subprocess
import sys
import traceback
from typing import Any

import IPython
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core import interactiveshell
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.error import UsageError
from IPython.core.profiledir import ProfileDir
from IPython.utils.text import LSString, SList
from traitlets import Type

from rlmlog.adapters.kernel import displays
from rlmlog.adapters.kernel.background import Background
from rlmlog.adapters.kernel.packages import Packages

_LOOP_IS_RUNNING = re.compile(r"loop is (already )?running\n\Z")
_HIDDEN_FRAMES = (os.path.dirname(IPython.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


class Results(DisplayHook):
    """Prints a cell's value and keeps only the latest, as `_`."""

    shell: Any

    def write_output_prompt(self) -> None:
        self.prompt_end_newline = True

    def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
        line = displays.take_image(format_dict)
        super().write_format_data({"text/plain": line} if line else format_dict, md_dict)

    def update_user_ns(self, result: Any) -> None:
        self.shell.push({"_": result}, interactive=False)

    def log_output(self, format_dict: Any) -> None:
        pass


class Displays(DisplayPublisher):
    """Prints, or keeps as an image, what a cell passes to `display`."""

    def publish(self, data: Any, *_: Any, **__: Any) -> None:
        if (text := displays.take_image(data) or data.get("text/plain")) is not None:
            print(text)

    def clear_output(self, wait: bool = False) -> None:
        pass


class Shell(ZMQInteractiveShell):
    """Touches no file and starts no thread when it is built, so the fork server can build it once for all."""

    packages: Packages
    background: Background
    displayhook_class: Any = Type(Results)
    display_pub_class: Any = Type(Displays)

    def init_ipython_dir(self, ipython_dir: Any) -> None:
        pass

    def init_profile_dir(self, profile_dir: Any) -> None:
        # Older IPythons create a database in the profile at once, and there is no profile yet. Give them a dict.
        if "PickleShareDB" in vars(interactiveshell):
            vars(interactiveshell)["PickleShareDB"] = lambda _: {}
            self.profile_dir = ProfileDir()

    def init_environment(self) -> None:
        pass

    def init_magics(self) -> None:
        super().init_magics()
        self.register_magic_function(self._pip, magic_name="pip")

    def set_parent(self, parent: Any) -> None:
        """ipykernel tags output with the request that caused it. Plain text needs no tag."""

    def ask_exit(self) -> None:
        raise SystemExit

    def system(self, cmd: str) -> None:
        _report(self._run(self.var_expand(cmd, depth=1)).returncode)

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        done = self._run(self.var_expand(cmd, depth=depth + 1), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        _report(done.returncode)
        text = done.stdout.decode(errors="replace")
        return SList(text.splitlines()) if split else LSString(text)

    def _run(self, command: str, **streams: Any) -> "subprocess.CompletedProcess[bytes]":
        sys.stdout.flush()
        self.background.may_have_orphans |= "&" in command.replace("&&", "").replace(">&", "")
        done = subprocess.run(command, shell=True, check=False, **streams)
        self.packages.refresh()
        self.push({"_exit_code": done.returncode}, interactive=False)
        return done

    def _pip(self, line: str) -> None:
        """Run pip on the session's own environment."""
        status = self._run(f"{self.packages.pip_command} {line}").returncode
        if status:
            raise UsageError(f"pip ended with status {status}")

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        error = exc_tuple[1] if exc_tuple else sys.exception()
        if error is None:
            return
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_HIDDEN_FRAMES)]
        text = "".join(report.format())
        if isinstance(error, RuntimeError) and _LOOP_IS_RUNNING.search(text):
            text += "Cells already run in an event loop: use `await` directly.\n"
        print(text, end="", file=sys.stderr)

    def showsyntaxerror(self, *_: Any, **__: Any) -> None:
        self.showtraceback()

    def _format_exception_for_storage(self, *_: Any, **__: Any) -> dict[str, Any]:
        """Only saves time: IPython would format each traceback a second time, for a history that nobody reads."""
        return {}


def _report(status: int) -> None:
    if status:
        print(f"[exit status {status}]")
