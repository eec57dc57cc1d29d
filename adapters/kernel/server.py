"""The fork server: a single-threaded process that forks one monitor for each pair of sockets that the host sends.

Run as `python -m rlmlog.adapters.kernel.server fork|cold HOST_PID`, with a socket to the host as standard input.
"""

import gc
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
from rlmlog.adapters.kernel.processes import Signals, adopt_orphans, kill_descendants, reap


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


def serve(fork: bool, host_pid: int) -> None:
    host = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    run_kernel = _warm_up() if fork else _start_cold
    adopt_orphans()
    signals = Signals()
    monitors: set[int] = set()
    # A fork of the host can hold the socket open after the host has died, so the parent is watched too.
    while os.getppid() == host_pid:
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
                _run_monitor(sockets, run_kernel)
            monitors.add(pid)
            for descriptor in sockets:
                os.close(descriptor)
    for pid in monitors:
        os.kill(pid, signal.SIGTERM)
    for pid in monitors:
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
    kill_descendants()


def _run_monitor(sockets: list[int], run_kernel: Callable[[int, str, str], NoReturn]) -> NoReturn:
    try:
        Monitor(socket.socket(fileno=sockets[0])).run(sockets[1], run_kernel)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    serve(sys.argv[1] == "fork", int(sys.argv[2]))
    os._exit(0)
