"""The fork server: a single-threaded process that forks one monitor for each pair of sockets that the host sends.

Run as `python -m rlmlog.adapters.kernel.server fork|cold HOST_PID`, with a socket to the host as standard input.
The host first sends the confinement, if any. If that cannot be had, the server says why on standard output and ends.
Otherwise it prints "ready" there.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from rlmlog.adapters.kernel.monitor import Monitor
from rlmlog.adapters.kernel.names import READY
from rlmlog.adapters.kernel.processes import Signals, adopt_orphans, kill_descendants, reap
from rlmlog.adapters.kernel.wire import receive
from rlmlog.adapters.sandbox.confinement import Confinement
from rlmlog.adapters.sandbox.policy import Policy, Unconfinable


def _start_cold(bridge: int, directory: str, key: str) -> NoReturn:
    os.set_inheritable(bridge, True)
    os.environ["RLM_KERNEL_KEY"] = key
    os.execv(sys.executable, [sys.executable, "-P", "-m", "rlmlog.adapters.kernel.app", str(bridge), directory])


def _warm_up() -> Callable[[int, str, str], NoReturn]:
    gc.disable()
    from rlmlog.adapters.kernel import app

    app.warm_up()
    # Keeps memory shared between forks: the garbage collector would write to every object, copying its page.
    gc.freeze()
    gc.enable()
    return app.run


def _confine(host: socket.socket) -> Confinement | None:
    _, stated = receive(host)
    confinement = stated and Confinement(stated[0], Policy(*json.loads(stated[1])))
    try:
        if confinement:
            confinement.enter(inside_only=(host.fileno(), 1))
    except (Unconfinable, OSError) as error:
        os.write(1, str(getattr(error, "strerror", None) or error).encode(errors="replace"))
        os._exit(1)
    with suppress(BrokenPipeError):
        os.write(1, READY.encode())
    os.dup2(0, 1)
    return confinement or None


def serve(fork: bool, host_pid: int) -> None:
    host = socket.socket(fileno=os.dup(0))
    with open(os.devnull, "r+") as nothing:
        os.dup2(nothing.fileno(), 0)
    confinement = _confine(host)
    parent = 0 if os.getpid() == 1 else host_pid  # In a namespace, the process that waits outside watches the host.
    run_kernel = _warm_up() if fork else _start_cold
    adopt_orphans()
    signals = Signals()
    monitors: set[int] = set()
    # A fork of the host can hold the socket open after the host has died, so the parent is watched too.
    while os.getppid() == parent:
        ready = select.select([host.fileno(), signals.fileno()], [], [], 1)[0]
        if signals.fileno() in ready:
            if signals.told_to_end():
                break
            ended = reap()
            monitors -= ended.keys()
            if any(ended.values()):
                monitors -= kill_descendants(spare=monitors).keys()
        if host.fileno() in ready:
            try:
                message, sockets, _, _ = socket.recv_fds(host, 1, 2)
            except ConnectionError:  # The host closed the socket without reading our last confirmation.
                break
            if not message:
                break
            with suppress(ConnectionError):
                host.send(message)
            if not (pid := os.fork()):
                host.close()
                signals.close()
                _run_monitor(sockets, run_kernel, confinement)
            monitors.add(pid)
            for descriptor in sockets:
                os.close(descriptor)
    for pid in monitors:
        os.kill(pid, signal.SIGTERM)
    for pid in monitors:
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
    kill_descendants()


def _run_monitor(
    sockets: list[int], run_kernel: Callable[[int, str, str], NoReturn], confinement: Confinement | None
) -> NoReturn:
    try:
        Monitor(socket.socket(fileno=sockets[0]), confinement).run(sockets[1], run_kernel)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    serve(sys.argv[1] == "fork", int(sys.argv[2]))
    os._exit(0)
