# mypy: allow-untyped-calls
# ruff: noqa: E402
"""A kernel process. The fork server calls `warm_up` once and `run` in each fork; a cold kernel calls both."""

import atexit
import importlib
import io
import os
import site
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

# Let ipykernel believe that debugpy is missing: loading it takes a third of a cold start, and nothing uses it.
sys.modules["debugpy"] = None  # type: ignore[assignment]
with suppress(ImportError):
    importlib.import_module("ipykernel.debugger")
del sys.modules["debugpy"]

import zmq
from ipykernel.iostream import IOPubThread
from ipykernel.kernelapp import IPKernelApp
from IPython.core.compilerop import CachingCompiler
from IPython.core.profiledir import ProfileDir
from tornado.ioloop import IOLoop
from traitlets.config import Config

from rlmlog.adapters.kernel import bridge, displays, project
from rlmlog.adapters.kernel.cells import CellKernel
from rlmlog.adapters.kernel.compatibility import check_output, check_overrides
from rlmlog.adapters.kernel.names import PACKAGES_VARIABLE, PORTS, SOCKET_PREFIX
from rlmlog.adapters.kernel.packages import Packages
from rlmlog.adapters.kernel.shell import Displays, Results, Shell


class _App(IPKernelApp):
    def init_iopub(self, context: Any) -> None:
        # ipykernel's own version also opens a TCP port, to collect the output of forked processes.
        socket = context.socket(zmq.PUB)
        socket.bind(f"ipc://{self.ip}-{self.iopub_port}")
        self.iopub_thread = IOPubThread(socket, pipe=False)
        self.iopub_thread.start()
        self.iopub_socket = self.iopub_thread.background_socket


class _Stream(io.TextIOWrapper):
    """Standard output and error as one stream, which a cell cannot close."""

    def close(self) -> None:
        self.flush()


def warm_up() -> None:
    """The set-up that all kernels share. It starts no thread and opens no socket, as those would not survive a fork."""
    check_overrides(_App, CellKernel, Shell, Results, Displays)
    config = Config({"HistoryManager": {"enabled": False, "hist_file": ":memory:"}})
    shell: Any = Shell.instance(config=config, compiler_class=CachingCompiler, colors="nocolor", display_page=True)
    shell.display_formatter.active_types = ["text/plain", "image/png", "image/jpeg"]
    shell.display_formatter.formatters["image/png"].for_type_by_name(
        "matplotlib.figure", "Figure", displays.figure_as_png
    )
    sys.meta_path.insert(0, displays.FigureHook())
    atexit.unregister(shell.atexit_operations)
    warnings.filterwarnings("ignore", "To exit: use")
    check_output(shell)


def run(host: int, directory: str, key: str) -> NoReturn:
    """Serve cells. `host` is the socket for host calls, `directory` holds the Jupyter sockets, `key` signs messages."""
    stream = _Stream(io.BufferedWriter(io.FileIO(os.dup(1), "w")), "utf-8", "backslashreplace", line_buffering=True)
    vars(sys).update(stdout=stream, stderr=stream, __stdout__=stream, __stderr__=stream)
    os.environ.setdefault("MPLBACKEND", "agg")
    shell = Shell.instance()
    _import_from_working_directory()
    shell.packages = Packages(Path(os.environ.pop(PACKAGES_VARIABLE)))
    shell.packages.activate(Path(directory, "bin"))
    project.use_own_tools()
    bridge.connect(host)
    # `app.initialize` is skipped, because it would read the user's IPython profile and run its start-up files.
    app = _App.instance(kernel_class=CellKernel, transport="ipc", ip=os.path.join(directory, SOCKET_PREFIX), **PORTS)
    app.log.setLevel("ERROR")  # ipykernel's warnings would be shown to the model as a cell's output.
    app.session.key = key.encode()
    app.init_sockets()
    atexit.unregister(app.close)
    shell.profile_dir = app.profile_dir = ProfileDir(location=directory)
    app.displayhook = shell.displayhook
    app.init_kernel()
    app.kernel.start()
    while True:
        with suppress(KeyboardInterrupt, SystemExit):  # A task that raises one of these stops the loop.
            IOLoop.current().start()


def _import_from_working_directory() -> None:
    """Put the working directory on `sys.path` as IPython does: after the standard library, before packages."""
    installed = site.getsitepackages()
    sys.path.insert(next((at for at, path in enumerate(sys.path) if path in installed), len(sys.path)), "")


if __name__ == "__main__":
    warm_up()
    run(int(sys.argv[1]), sys.argv[2], os.environ.pop("RLM_KERNEL_KEY"))
