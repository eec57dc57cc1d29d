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

import rlmlog

_CachedFunction = type(functools.cache(len))
_LONG_TEXT = 4096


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
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:
        if (moved := _public_module(name)) is None:
            raise
        return moved
    for submodule in submodules:
        with suppress(Exception):
            importlib.import_module(submodule)
    return module


def _public_module(old_path: str) -> ModuleType | None:
    """`rlmlog.blocking` or `rlmlog.errors`, given the path that it had in any release."""
    name = old_path.rpartition(".")[2]
    found = getattr(rlmlog, name) if old_path.startswith("rlmlog.") and name in dir(rlmlog) else None
    return found if isinstance(found, ModuleType) else None


class CellUnpickler(pickle.Unpickler):
    """A pickle names the module that defined each class. This finds rlmlog's public ones even if that has moved."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ModuleNotFoundError, AttributeError):
            if not module.startswith("rlmlog."):
                raise
            # `rlmlog.blocking` has its own `Session` and `Store`, which must not become the async ones.
            public = _public_module(module)
            for home in [public] if public else [rlmlog, rlmlog.errors]:
                if name.partition(".")[0] in dir(home):
                    return functools.reduce(getattr, name.split("."), home)
            raise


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
