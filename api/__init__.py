"""An event-sourced runtime and store for recursive LLM agents. docs/api.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlmlog import blocking as blocking
    from rlmlog import errors as errors
    from rlmlog import plugins as plugins
    from rlmlog.adapters.operations.approving import ApprovalRequest as ApprovalRequest
    from rlmlog.adapters.operations.approving import Decision as Decision
    from rlmlog.adapters.operations.copying import copy as copy
    from rlmlog.adapters.operations.copying import copy_all as copy_all
    from rlmlog.adapters.operations.explaining import explain as explain
    from rlmlog.adapters.operations.exporting import export as export
    from rlmlog.adapters.operations.following import follow_store as follow_store
    from rlmlog.adapters.operations.handle import RunHandle as RunHandle
    from rlmlog.adapters.operations.handle import TextDelta as TextDelta
    from rlmlog.adapters.operations.importing import import_transcripts as import_transcripts
    from rlmlog.adapters.operations.listing import count_sessions as count_sessions
    from rlmlog.adapters.operations.listing import label_values as label_values
    from rlmlog.adapters.operations.listing import sessions as sessions
    from rlmlog.adapters.operations.pruning import prune as prune
    from rlmlog.adapters.operations.redacting import redact as redact
    from rlmlog.adapters.operations.redacting import redact_all as redact_all
    from rlmlog.adapters.operations.removing import remove as remove
    from rlmlog.adapters.operations.repricing import reprice as reprice
    from rlmlog.adapters.operations.requests import request as request
    from rlmlog.adapters.operations.running import resume as resume
    from rlmlog.adapters.operations.running import run as run
    from rlmlog.adapters.operations.running import start as start
    from rlmlog.adapters.operations.sealing import seal as seal
    from rlmlog.adapters.operations.sealing import verify_all as verify_all
    from rlmlog.adapters.operations.searching import search as search
    from rlmlog.adapters.operations.secrets import secrets as secrets
    from rlmlog.adapters.operations.spend import usage as usage
    from rlmlog.adapters.operations.steering import approvals as approvals
    from rlmlog.adapters.operations.steering import cancel as cancel
    from rlmlog.adapters.operations.steering import decide as decide
    from rlmlog.adapters.operations.steering import send as send
    from rlmlog.adapters.operations.submitting import submit as submit
    from rlmlog.adapters.operations.watching import watch_transcripts as watch_transcripts
    from rlmlog.adapters.recording.session import Session as Session
    from rlmlog.core.errors import RlmlogError as RlmlogError
    from rlmlog.core.events import Event as Event
    from rlmlog.core.events import ToolCall as ToolCall
    from rlmlog.core.ports.provider import Turn as Turn
    from rlmlog.core.ports.store import Store as Store
    from rlmlog.core.ports.store import Writer as Writer
    from rlmlog.core.usage import Usage as Usage
    from rlmlog.projections.state import State as State
    from rlmlog.runtime.audit.copying import fork as fork
    from rlmlog.runtime.audit.verification import verify as verify
    from rlmlog.runtime.catalogue.refreshing import build_catalogue as build_catalogue
    from rlmlog.runtime.log.reading import events as events
    from rlmlog.runtime.log.replay import replay as replay
    from rlmlog.runtime.session.contexts import context as context
    from rlmlog.runtime.session.projection import Projection as Projection
    from rlmlog.stores import open_store as open_store

# Loaded on first use, so that a kernel or `rlmlog --help` pays for none of them.
_HOMES = {
    "ApprovalRequest": "adapters.operations.approving",
    "Decision": "adapters.operations.approving",
    "Event": "core.events",
    "Projection": "runtime.session.projection",
    "RlmlogError": "core.errors",
    "RunHandle": "adapters.operations.handle",
    "Session": "adapters.recording.session",
    "State": "projections.state",
    "Store": "core.ports.store",
    "TextDelta": "adapters.operations.handle",
    "ToolCall": "core.events",
    "Turn": "core.ports.provider",
    "Usage": "core.usage",
    "Writer": "core.ports.store",
    "build_catalogue": "runtime.catalogue.refreshing",
    "approvals": "adapters.operations.steering",
    "cancel": "adapters.operations.steering",
    "context": "runtime.session.contexts",
    "copy": "adapters.operations.copying",
    "copy_all": "adapters.operations.copying",
    "count_sessions": "adapters.operations.listing",
    "decide": "adapters.operations.steering",
    "events": "runtime.log.reading",
    "explain": "adapters.operations.explaining",
    "export": "adapters.operations.exporting",
    "follow_store": "adapters.operations.following",
    "fork": "runtime.audit.copying",
    "import_transcripts": "adapters.operations.importing",
    "label_values": "adapters.operations.listing",
    "open_store": "stores",
    "prune": "adapters.operations.pruning",
    "redact": "adapters.operations.redacting",
    "redact_all": "adapters.operations.redacting",
    "remove": "adapters.operations.removing",
    "replay": "runtime.log.replay",
    "reprice": "adapters.operations.repricing",
    "request": "adapters.operations.requests",
    "resume": "adapters.operations.running",
    "run": "adapters.operations.running",
    "seal": "adapters.operations.sealing",
    "search": "adapters.operations.searching",
    "sessions": "adapters.operations.listing",
    "secrets": "adapters.operations.secrets",
    "send": "adapters.operations.steering",
    "start": "adapters.operations.running",
    "submit": "adapters.operations.submitting",
    "usage": "adapters.operations.spend",
    "verify": "runtime.audit.verification",
    "verify_all": "adapters.operations.sealing",
    "watch_transcripts": "adapters.operations.watching",
}
_MODULES = ("blocking", "errors", "plugins")

if not TYPE_CHECKING:
    __all__ = [*_HOMES, *_MODULES]

    def __dir__() -> list[str]:
        return __all__

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return import_module(f"rlmlog.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'rlmlog' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"rlmlog.{_HOMES[name]}"), name)
        return value
