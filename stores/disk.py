"""The file system as the stores use it. The crash simulator replaces this class and nothing else."""

import contextlib
import errno
import fcntl
import functools
import os
import shutil
import sys
import time
from collections.abc import Callable, Collection, Iterator
from itertools import filterfalse
from typing import NamedTuple, TypeVar

from rlmlog.core.errors import InvalidInput, StoreError
from rlmlog.stores import git, presence
from rlmlog.stores.threads import SharedThreads, in_thread

T = TypeVar("T")

# A hop to a thread and back costs about 80 microseconds, half of a fast disk's fsync. So a lone job runs on the event
# loop as long as such jobs have been taking less than this, and in a thread otherwise.
_QUICK_SECONDS = 0.001
QUICK_BYTES = 256 * 1024
"""More than this is never read or written on the event loop in one step."""
QUICK_SESSIONS = 256
"""More than this many are never listed on the event loop."""


_locked: set[int] = set()
"""The directories that this process has taken a lock on, by descriptor."""


def _drop_inherited_locks() -> None:
    """A forked child inherits its parent's descriptors, which would keep the locks alive after the parent died."""
    while _locked:
        with contextlib.suppress(OSError):
            unlocked = os.open(os.curdir, os.O_RDONLY, dir_fd=(fd := _locked.pop()))
            os.dup2(unlocked, fd, inheritable=False)
            os.close(unlocked)


os.register_at_fork(after_in_child=_drop_inherited_locks)


def _flush_to_medium(fd: int) -> None:
    """On macOS, fsync leaves the data in the drive's cache. Some file systems offer nothing better."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(fd)


class Stat(NamedTuple):
    inode: int
    size: int
    modified_ns: int


class Disk:
    """Files are created 0600 and directories 0700. Failures are `OSError`."""

    def __init__(self) -> None:
        self._usual_seconds = 0.0
        self._shared_threads = SharedThreads()

    async def run(self, job: Callable[[], T], *, small: bool = False, alone: bool = False) -> T:
        """Run blocking work in a thread.

        On a quick disk, `small` jobs share threads, and one that is also `alone`, with none waiting, needs no thread.
        """
        if not (small and self.is_quick()):
            return await in_thread(functools.partial(self.timed, job) if small and alone else job)
        return self.timed(job) if alone else await self._shared_threads.run(job)

    def is_quick(self) -> bool:
        return self._usual_seconds < _QUICK_SECONDS

    def timed(self, job: Callable[[], T]) -> T:
        began = time.perf_counter()
        result = job()
        self._usual_seconds += (time.perf_counter() - began - self._usual_seconds) / 8
        return result

    def open(self, path: str, *, write: bool = False) -> int:
        """For writing, the file is created if it is missing, and keeps its content. A named pipe is not waited for."""
        return os.open(path, os.O_RDWR | os.O_CREAT if write else os.O_RDONLY | os.O_NONBLOCK, 0o600)

    def close(self, fd: int) -> None:
        if fd in _locked:
            _locked.remove(fd)
            presence.unmark(fd)
            self.unlock(fd)  # A child that was just forked may still share the descriptor.
        os.close(fd)

    def read(self, fd: int, offset: int, size: int) -> bytes:
        return os.pread(fd, size, offset)

    def write(self, fd: int, offset: int, data: bytes) -> int:
        """May write only a part, and says how much."""
        return os.pwrite(fd, data, offset)

    def truncate(self, fd: int, size: int) -> None:
        os.ftruncate(fd, size)

    def sync(self, fd: int) -> None:
        if sys.platform == "darwin":
            _flush_to_medium(fd)
        else:
            os.fdatasync(fd)

    def sync_directory(self, path: str) -> None:
        with self.opened(path) as fd:
            _flush_to_medium(fd)

    def stat(self, file: str | int) -> Stat:
        status = os.stat(file)
        return Stat(status.st_ino, status.st_size, status.st_mtime_ns)

    def stamps(self, directory: str, folders: list[str], name: str) -> list[str]:
        """The size and modification time of each folder's file of that name, or nothing if it is missing or empty.

        One that cannot be looked at has a stamp too, so that it is listed and reading it says why.
        This loop bounds the speed of listing a large store.
        """
        stamps, stat = [], os.stat
        with self.opened(directory) if folders else contextlib.nullcontext() as parent:
            for folder in folders:
                try:
                    found = stat(f"{folder}/{name}", dir_fd=parent)
                    stamps.append(f"{found.st_size} {found.st_mtime_ns}" if found.st_size else "")
                except (FileNotFoundError, NotADirectoryError):
                    stamps.append("")
                except OSError as error:
                    # A store at the top of a volume has the file system's own folder, which only root may enter.
                    stamps.append("" if error.errno == errno.ELOOP or folder == "lost+found" else "0 unreadable")
        return stamps

    def try_lock(self, fd: int) -> bool:
        """Lock a directory, until the descriptor is closed or its process dies."""
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        _locked.add(fd)
        return True

    def unlock(self, fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_UN)

    def show_lock(self, fd: int, path: str) -> None:
        presence.mark(fd, path)

    async def locked(self, parent: str, names: Collection[str]) -> set[str]:
        """Those of the directories in `parent` that someone holds by `lock_directory`. Failures are `StoreError`."""
        look = functools.partial(presence.locked, parent, names)
        try:
            return look() if len(names) <= QUICK_SESSIONS else await in_thread(look, abandon=True)
        except (FileNotFoundError, NotADirectoryError, PermissionError):  # Someone may be given a file alone to read.
            return set()
        except OSError as error:
            raise failure("read", parent, error) from error

    def make_directory(self, path: str) -> None:
        os.mkdir(path, 0o700)

    def names(self, path: str) -> list[str]:
        return os.listdir(path)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def unlink(self, path: str) -> None:
        os.unlink(path)

    def remove_directory(self, path: str) -> None:
        os.rmdir(path)

    def remove_tree(self, path: str) -> None:
        """Whatever is at the path. No link is followed."""
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        try:
            shutil.rmtree(path)
        except PermissionError:  # Some tools make their folders read-only.
            os.chmod(path, 0o700)
            for parent, folders, _ in os.walk(path):
                for folder in filterfalse(os.path.islink, (os.path.join(parent, name) for name in folders)):
                    os.chmod(folder, 0o700)
            shutil.rmtree(path)

    def exclude_from_git(self, *paths: str) -> None:
        git.exclude(paths)

    # The rest is built from the calls above.

    @contextlib.contextmanager
    def opened(self, path: str, *, write: bool = False) -> Iterator[int]:
        fd = self.open(path, write=write)
        try:
            yield fd
        finally:
            self.close(fd)

    def write_all(self, fd: int, offset: int, data: bytes) -> None:
        while data:
            written = self.write(fd, offset, data)
            offset, data = offset + written, data[written:]

    def read_file(self, path: str) -> bytes:
        with self.opened(path) as fd:
            return self.read(fd, 0, self.stat(fd).size)

    def write_file(self, path: str, data: bytes, *, durable: bool = False) -> None:
        with self.opened(path, write=True) as fd:
            self.write_all(fd, 0, data)
            self.truncate(fd, len(data))
            if durable:
                self.sync(fd)

    def make_directories(self, path: str) -> None:
        """Create what is missing of the path. The entry of `path` itself is left for the caller to sync."""
        try:
            self.make_directory(path)
        except FileExistsError:
            pass
        except FileNotFoundError:
            self._make_synced_directory(os.path.dirname(path))
            with contextlib.suppress(FileExistsError):
                self.make_directory(path)

    def _make_synced_directory(self, path: str) -> None:
        # The deepest one that exists is synced too: a process may have been killed just after it made it.
        try:
            self.stat(path)
        except FileNotFoundError:
            self._make_synced_directory(os.path.dirname(path))
            with contextlib.suppress(FileExistsError):
                self.make_directory(path)
        self.sync_entry(path)

    def sync_entry(self, path: str) -> None:
        """Make the path's name durable. We did not create it if its parent is unreadable or read-only."""
        try:
            self.sync_directory(os.path.dirname(path))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL):
                raise

    def remove_if_empty(self, directory: str) -> None:
        try:
            self.remove_directory(directory)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                raise

    def lock_directory(self, path: str) -> int | None:
        """A descriptor that holds the directory's lock, or None if another has it. No lock file can be left behind."""
        self.make_directories(path)
        fd = self.open(path)
        if self.try_lock(fd):
            self.show_lock(fd, path)
            return fd
        self.close(fd)
        return None


def failure(action: str, path: str, error: OSError) -> StoreError:
    next_step = {
        errno.ENOSPC: "free some space and try again; nothing acknowledged is lost",
        errno.EDQUOT: "free some space and try again; nothing acknowledged is lost",
        errno.EROFS: "copy the session to a writable store first",
        errno.EACCES: "check who owns it, or name another store",
        errno.ENOTDIR: "a JSONL store is a directory; name an SQLite file as sqlite:FILE",
        errno.EMFILE: "close some sessions, or raise ulimit -n",
    }.get(error.errno or 0, "check the path and the disk, and try again")
    return StoreError(f"cannot {action} {path} ({error.strerror or error}): {next_step}")


def store_path(path: str) -> str:
    """The absolute path that follows the colon of a file store's location."""
    if not path or path.startswith("//"):
        raise InvalidInput("a store needs a path right after its colon, as in jsonl:sessions or sqlite:/data/agents.db")
    return os.path.abspath(os.path.expanduser(path))


def check_path(path: object, what: str) -> str:
    if isinstance(path, str | os.PathLike) and isinstance(text := os.fspath(path), str) and "\0" not in text:
        return text
    raise InvalidInput(f"{what} must be a path, as a str or a Path without NUL, not this {type(path).__name__}")
