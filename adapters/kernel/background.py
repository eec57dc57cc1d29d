"""The tasks, threads and processes that cells have left running."""

import asyncio
import inspect
import os
import re
import threading
from collections import Counter
from contextlib import suppress

_KERNELS_OWN = re.compile(r"/(ipykernel|tornado|zmq)/|/kernel/cells\.py")
_POOL_THREADS = ("asyncio_", "ThreadPoolExecutor")


class Background:
    def __init__(self) -> None:
        self._own_threads = set(threading.enumerate())
        self.may_have_orphans = False
        """A shell command may have left a job behind, which is no child of this process."""

    def unfinished(self) -> list[str]:
        started = (task.get_coro() for task in asyncio.all_tasks())
        coroutines = (one for one in started if inspect.iscoroutine(one))
        tasks = Counter(one.__qualname__ for one in coroutines if not _KERNELS_OWN.search(one.cr_code.co_filename))
        found = [f"asyncio tasks of {name} ({count})" for name, count in sorted(tasks.items())]
        threads = (thread for thread in threading.enumerate() if thread not in self._own_threads)
        found += [f"thread {one.name}" for one in threads if not one.daemon and not one.name.startswith(_POOL_THREADS)]
        return found + (self._processes() if self.may_have_orphans or _has_children() else [])

    def _processes(self) -> list[str]:
        import psutil

        found, kernel = [], psutil.Process()
        with suppress(psutil.Error):
            # Its parent adopts orphans. Forks of the kernel and multiprocessing's helpers are mostly idle pools.
            for process in psutil.Process(os.getppid()).children(recursive=True):
                with suppress(psutil.Error):
                    words = process.cmdline()
                    if words and words != kernel.cmdline() and not any("multiprocessing" in word for word in words):
                        found.append(f"process {process.pid} ({' '.join(words)[:80]})")
        self.may_have_orphans = bool(found)
        return found


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (ChildProcessError, AttributeError):  # Older Pythons on macOS have no waitid.
        return False
    return True
