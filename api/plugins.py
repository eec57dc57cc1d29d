"""What it takes to write a provider, kernels or an importer. docs/plugins.md describes these names."""

from rlmlog.adapters.importers.importer import Importer
from rlmlog.adapters.importers.steps import (
    CompactionStep,
    Content,
    EndStep,
    MailStep,
    MessageStep,
    NoteStep,
    ReplyStep,
    ResultStep,
    Source,
    SourceAgent,
    SourceFile,
    Transcript,
    Workplace,
)
from rlmlog.adapters.providers.openai import chat_completions
from rlmlog.adapters.providers.reader import ReplyReader
from rlmlog.adapters.providers.spec import ProviderSpec
from rlmlog.core.ports.channel import Channel
from rlmlog.core.ports.data_shapes import DataShape
from rlmlog.core.ports.kernels import CellResult, HostCall, Kernel, Kernels, KernelSpec, Variables
from rlmlog.core.ports.provider import Provider, Reply, Request, Tool
from rlmlog.core.ports.store import Footprint

__all__ = [
    "CellResult",
    "Channel",
    "CompactionStep",
    "Content",
    "DataShape",
    "EndStep",
    "Footprint",
    "HostCall",
    "Importer",
    "Kernel",
    "KernelSpec",
    "Kernels",
    "MailStep",
    "MessageStep",
    "NoteStep",
    "Provider",
    "ProviderSpec",
    "Reply",
    "ReplyReader",
    "ReplyStep",
    "Request",
    "ResultStep",
    "Source",
    "SourceAgent",
    "SourceFile",
    "Tool",
    "Transcript",
    "Variables",
    "Workplace",
    "chat_completions",
]
