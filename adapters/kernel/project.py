"""Work in a repository: its own environment for commands, and its modules kept as they are on disk."""

import importlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

_ENVIRONMENTS = (".venv", "venv")


def use_own_tools() -> None:
    """For commands, not for the kernel, which stays on rlmlog's Python."""
    folders = [here := Path.cwd(), *here.parents]
    top = next((depth for depth, folder in enumerate(folders) if os.path.exists(folder / ".git")), 0)
    found = (folder / name for folder in folders[: top + 1] for name in _ENVIRONMENTS)
    environment = next((one for one in found if os.path.exists(one / "pyvenv.cfg")), None)
    if (
        environment
        and os.pathsep not in str(environment)
        and os.path.realpath(environment) != os.path.realpath(sys.prefix)
    ):
        os.environ["PATH"] = os.pathsep.join([str(environment / "bin"), os.environ.get("PATH", os.defpath)])
        os.environ["VIRTUAL_ENV"] = str(environment)


class EditedModules:
    """Reloads the modules under the working directory. IPython's extension would look at every module's file."""

    def __init__(self) -> None:
        self._top = os.path.join(os.getcwd(), "")
        self._stamps: dict[str, tuple[int, int]] = {}
        self._old_objects: dict[Any, Any] = {}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Notes each file as it is when it is imported, since the same cell may go on to edit it."""
        stem = name.rpartition(".")[2]
        for entry in sys.path if path is None else path:
            folder = os.path.join(self._top, str(entry))
            if f"{folder}/".startswith(self._top) and "-packages" not in folder:
                for file in (f"{folder}/{stem}/__init__.py", f"{folder}/{stem}.py"):
                    with suppress(OSError):
                        self._stamps[name] = _stamp(file)
                        return

    def reload(self, variables: dict[str, Any]) -> None:
        """Those that were edited, and then those that import from them, which may hold their old values."""
        modules, due = [], []
        for name, was in list(self._stamps.items()):
            with suppress(OSError, KeyError, AttributeError):
                file = (module := sys.modules[name]).__file__ or ""
                if os.path.abspath(file).startswith(self._top):
                    modules.append(module)
                    due += [module] * (_stamp(file) != was)
        for module in due:
            old = {name: value for name, value in vars(module).items() if not name.startswith("__")}
            self._reload(module)
            changed = {name: value for name, value in old.items() if _is_replaced(value, vars(module).get(name))}
            for other in modules:
                uses_it = any(value is module for value in vars(other).values()) or _shared(changed, vars(other))
                if uses_it and other not in due:
                    due.append(other)
            if stale := _shared(changed, variables):
                print(f"[host] {module.__name__} was reloaded. Import these from it again: {', '.join(stale)}")

    def _reload(self, module: ModuleType) -> None:
        from IPython.extensions.autoreload import superreload

        with suppress(OSError, AttributeError, TypeError):
            os.unlink(module.__cached__)  # It is trusted if the source has the same size and second.
        try:
            superreload(module, importlib.reload, self._old_objects)  # type: ignore[no-untyped-call]
        except (Exception, SystemExit) as error:
            print(f"[host] {module.__name__} was edited, and its old code stays, as it cannot be loaded: {error!r}")


def _is_replaced(old: Any, new: Any) -> bool:
    """Functions and classes are brought up to date in place."""
    if old is new or isinstance(old, FunctionType | type):
        return False
    return not (isinstance(old, str | int | float | bytes) and type(old) is type(new) and old == new)


def _shared(values: dict[str, Any], namespace: dict[str, Any]) -> list[str]:
    return [name for name, value in values.items() if name in namespace and namespace[name] is value]


def _stamp(file: str) -> tuple[int, int]:
    return (status := os.stat(file)).st_mtime_ns, status.st_size
