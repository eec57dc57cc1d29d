"""Working out what a session's cells may reach, in the host."""

import contextlib
import os
import site
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from rlmlog.adapters.sandbox import credentials
from rlmlog.adapters.sandbox.policy import Access, Policy, is_beneath, parents
from rlmlog.core.errors import NoSandbox
from rlmlog.core.ports.store import Footprint
from rlmlog.core.settings import Settings
from rlmlog.stores.git import repository_around
from rlmlog.stores.session_directory import AGENT_FILES, LOG, forwarding_links


class Places(Struct, frozen=True, kw_only=True):
    """Where things are on this machine."""

    cwd: str
    agent_files: Path
    store: Footprint
    other_records: list[str]
    """Other sessions' logs and files, and settings that hold a secret."""
    read_only: list[str]
    caches: Path | None


def plan(settings: Settings, places: Places, environ: Mapping[str, str]) -> Policy:
    """Raises `NoSandbox` if the settings would open the store."""
    cwd, agent_files = os.path.realpath(places.cwd), os.path.realpath(places.agent_files)
    store, temporary = _existing(places.store.paths), _existing(["/tmp", "/var/tmp", environ.get("TMPDIR", "")])
    secret = [path for path in (*credentials.credential_stores(environ), *places.other_records) if os.path.exists(path)]
    named = {"cwd": [cwd], "writable": _existing(settings.writable), "readable": _existing(settings.readable)}
    for setting, paths in named.items():
        for path in paths:
            _refuse_inside_store(setting, path, store, agent_files)

    policy = Policy(
        rules={},
        temporary=temporary,
        store=store,
        sockets=[],
        pinned=[*places.store.paths, *secret, *places.read_only],
        links=_old_paths(places.agent_files.parent) if places.agent_files.name == AGENT_FILES else {},
        probes=[path for path in (*store, str(Path(agent_files).parent / LOG)) if _is_store_file(path, store)],
        network=settings.network,
        port=places.store.port if settings.network else None,
        port_must_close=places.store.open_to_all and settings.network,
        spare_temporary=os.path.realpath(places.caches) if places.caches else None,
    )

    def grant(access: Access, paths: Iterable[str]) -> None:
        policy.rules.update(dict.fromkeys(_existing(paths), access))

    # Of two rules for one path, the later one holds.
    grant("write", temporary)
    grant("read", _projects_in(temporary, [cwd, agent_files, *store, *_existing(credentials.homes(environ))]))
    grant("read", [*_installation(), *places.read_only])
    grant("hide", [*secret, *store])
    policy.rules.update({path: "read" for path in named["readable"] if policy.access(path) == "hide"})
    keys = {*_existing(credentials.credential_stores(environ))}
    writable = _existing([cwd, *named["writable"], *_git_directories(cwd), str(places.caches or "")])
    for path in writable:
        if policy.access(path) == "hide" and policy.deciding(path) in keys:
            raise NoSandbox(f"{path} would be writable, but it holds credentials. If so meant, name it in readable")
    grant("write", [*writable, agent_files])
    for path in _existing(credentials.sockets(environ, network=settings.network)):
        is_ours = policy.access(path) == "write" and policy.deciding(path) not in temporary
        if not is_ours and policy.access(path) != "hide" and path not in named["readable"]:
            policy.sockets.append(path)
    for path, access in policy.in_order():
        if path not in store and access == policy.access(os.path.dirname(path)) != "write":
            del policy.rules[path]  # It changes nothing, and inside a hidden folder it would show that the path exists.
    return policy


def refuse_new_links(setting: str, path: str, since: float) -> None:
    """For a recorded path. Another session's cell may have put a link in its place, to gain what it leads to."""
    for step in (path, *parents(path)):
        if os.path.islink(step) and os.lstat(step).st_ctime > since:
            target, folder = os.path.realpath(step), os.path.realpath(os.path.dirname(step))
            if not is_beneath(target, folder) or setting == "readable":
                raise NoSandbox(f"{step} now leads to {target}. If that is meant, give {setting} again")


def _existing(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.exists(path)))


def _refuse_inside_store(setting: str, path: str, store: list[str], agent_files: str) -> None:
    """A store's folder may hold other things too, such as the project. But no session can be shown."""
    for root in store:
        if path == root or is_beneath(path, root):
            top = Path(root, *Path(path).relative_to(root).parts[:1])
            is_session = path == root or root.endswith(".files") or (top / LOG).exists()
            if is_session and path != agent_files and not is_beneath(path, agent_files):
                raise NoSandbox(f"{setting} is {path}, which is part of the store. Give the store a folder of its own")


def _is_store_file(path: str, store: list[str]) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISREG(os.stat(path).st_mode) and not {path, *parents(path)}.isdisjoint(store)
    return False


def _old_paths(session: Path) -> dict[str, str]:
    names = forwarding_links(str(session), os.listdir(session))
    return {f"{os.path.realpath(session)}/{name}": os.readlink(session / name) for name in names}


def _projects_in(temporary: list[str], paths: list[str]) -> Iterator[str]:
    """A folder in /tmp that holds the home directory, the project or the store is not temporary space."""
    for path in paths:
        for folder in (path, *parents(path)):
            if os.path.dirname(folder) in temporary and folder not in temporary:
                yield folder


def _installation() -> list[str]:
    """The code that the host runs. It may lie in the working directory, as a project's own environment does."""
    return [sys.prefix, sys.base_prefix, site.getusersitepackages(), str(Path(__file__).parents[2])]


def _git_directories(cwd: str) -> list[str]:
    """A commit from a subdirectory or a linked work tree writes outside the working directory.

    A cell can write a `.git` file that names any repository, so that repository must name this work tree back.
    """
    if (repository := repository_around(Path(cwd))) is None:
        return []
    work_tree, own, common = repository
    if own == work_tree / ".git" and not own.is_symlink():
        return [] if work_tree == Path(cwd) else [str(own)]
    with contextlib.suppress(OSError, ValueError):
        if own.parent.parent == common and (own / (own / "gitdir").read_text().strip()).samefile(work_tree / ".git"):
            return [str(common)]
    is_submodule = any(is_beneath(str(own), f"{above}/.git/modules") for above in work_tree.parents)
    return [str(own)] if is_submodule else []
