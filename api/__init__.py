"""An event-sourced runtime and store for recursive LLM agents. docs/api.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlmlog.adapters.operations.running import resume as resume
    from rlmlog.adapters.operations.running import run as run
    from rlmlog.core import errors as errors
    from rlmlog.core.errors import RlmlogError as RlmlogError
    from rlmlog.core.events import Event as Event
    from rlmlog.core.events import ToolCall as ToolCall
    from rlmlog.core.ports.provider import Turn as Turn
    from rlmlog.core.ports.store import Store as Store
    from rlmlog.core.ports.store import Writer as Writer
    from rlmlog.core.usage import Usage as Usage
    from rlmlog.projections.state import State as State
    from rlmlog.runtime.audit.copying import copy as copy
    from rlmlog.runtime.audit.copying import fork as fork
    from rlmlog.runtime.audit.verification import verify as verify
    from rlmlog.runtime.log.reading import events as events
    from rlmlog.runtime.log.replay import replay as replay
    from rlmlog.runtime.log.summaries import sessions as sessions
    from rlmlog.runtime.session import blocking as blocking
    from rlmlog.runtime.session.projection import Projection as Projection
    from rlmlog.runtime.session.session import Session as Session
    from rlmlog.stores import open_store as open_store

# Loaded on first use, so that a kernel or `rlmlog --help` pays for none of them.
_HOMES = {
    "Event": "core.events",
    "Projection": "runtime.session.projection",
    "RlmlogError": "core.errors",
    "Session": "runtime.session.session",
    "State": "projections.state",
    "Store": "core.ports.store",
    "ToolCall": "core.events",
    "Turn": "core.ports.provider",
    "Usage": "core.usage",
    "Writer": "core.ports.store",
    "copy": "runtime.audit.copying",
    "fork": "runtime.audit.copying",
    "events": "runtime.log.reading",
    "open_store": "stores",
    "replay": "runtime.log.replay",
    "resume": "adapters.operations.running",
    "run": "adapters.operations.running",
    "sessions": "runtime.log.summaries",
    "verify": "runtime.audit.verification",
}
_MODULES = {"blocking": "runtime.session.blocking", "errors": "core.errors"}

if not TYPE_CHECKING:
    __all__ = [*_HOMES, *_MODULES]

    def __dir__() -> list[str]:
        return __all__

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return import_module(f"rlmlog.{_MODULES[name]}")
        if name not in _HOMES:
            raise AttributeError(f"module 'rlmlog' has no attribute {name!r}")
        return getattr(import_module(f"rlmlog.{_HOMES[name]}"), name)
