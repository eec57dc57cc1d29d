"""Pickles a cell's variables. Unlike plain cloudpickle, it refuses open files and copies no function's globals."""

import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_CachedFunction = type(functools.cache(len))
_LONG_TEXT = 4096
# A pickle names the module that defined each class or function. These are where release 0.1.0 had what the public API
# gives out, and where that is now.
_MOVED = {
    "rlmlog.adapters.running": "rlmlog.adapters.operations.running",
    "rlmlog.core.conversation": "rlmlog.core.ports.provider",
    "rlmlog.core.facts": "rlmlog.core.state",
    "rlmlog.core.scanner": "rlmlog.core.format.scanner",
    "rlmlog.core.store": "rlmlog.core.ports.store",
    "rlmlog.runtime.blocking": "rlmlog.blocking",
    "rlmlog.runtime.copying": "rlmlog",
    "rlmlog.runtime.custom": "rlmlog",
    "rlmlog.runtime.reading": "rlmlog",
    "rlmlog.runtime.replay": "rlmlog",
    "rlmlog.runtime.summaries": "rlmlog.runtime.log.summaries",
    "rlmlog.runtime.verification": "rlmlog.runtime.audit.verification",
}
_RENAMED = {
    ("rlmlog.adapters.running", "Answer"): ("rlmlog.adapters.operations.running", "FinalAnswer"),
    ("rlmlog.runtime.session", "Session"): ("rlmlog", "Session"),
}


def _live_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _LiveGlobals:
    """Loads as the new kernel's namespace, so that a restored function sees later changes to its globals."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _live_globals, ()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _module(name: str, submodules: list[str]) -> ModuleType:
    """After `import a.b` the variable is `a`, but the cell expects `a.b` to be there too."""
    module = importlib.import_module(_MOVED.get(name, name))
    for submodule in submodules:
        with suppress(Exception):
            importlib.import_module(submodule)
    return module


class CellUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module, name = _RENAMED.get((module, name), (_MOVED.get(module, module), name))
        return super().find_class(module, name)


class CellPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, io.IOBase | Connection) and kind not in (io.BytesIO, io.StringIO):
            raise TypeError("files and pipes are not saved")
        if kind is _CachedFunction and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is ModuleType and value.__name__ in sys.modules:
            prefix = f"{value.__name__}."
            return _module, (value.__name__, [name for name in list(sys.modules) if name.startswith(prefix)])
        reduced = super().reducer_override(value)
        if kind is FunctionType and value.__globals__ is _live_globals() and reduced is not NotImplemented:
            make, (code, _, *arguments), state, *rest = reduced
            state[1]["__globals__"] = {}
            return make, (code, _LiveGlobals(), *arguments), state, *rest
        return reduced

    def contents(self) -> tuple[dict[int, Any], bool]:
        """The pickled objects that another variable could share, by id, and whether any bytecode was pickled."""
        objects = [value for _, value in self.memo.copy().values()]
        shareable = {id(value): value for value in objects if _identity_matters(value)}
        return shareable, any(type(value) is CodeType for value in objects)


def _identity_matters(value: Any) -> bool:
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value) > _LONG_TEXT
    if kind is FunctionType or issubclass(kind, type):
        return bool(value.__module__ == "__main__" or "<locals>" in value.__qualname__)
    return kind not in (tuple, frozenset, ModuleType, BuiltinFunctionType, CodeType)
