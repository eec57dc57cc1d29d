"""The caller's own functions as tools. Cells call them, and they run in the host with its rights."""

import functools
import inspect
import json
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from anyio import to_thread

from rlmlog.core.errors import InvalidInput, RlmlogError
from rlmlog.core.ports.kernels import ExternalTool, OutcomeUnknown, Toolbox
from rlmlog.core.text import error_text, plain

Tools = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]
_PROBLEMS_SHOWN = 10


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def call_either(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A function that is not async runs in a thread, and not in one of those that commits need."""
    call = functools.partial(function, *args, **kwargs)
    result = call() if is_async(function) else await to_thread.run_sync(call, abandon_on_cancel=True)
    return await result if inspect.isawaitable(result) else result


class _Function:
    def __init__(self, name: str | None, function: Callable[..., Any]) -> None:
        from pydantic import ConfigDict, Field, create_model

        inner = function.func if isinstance(function, functools.partial) else function
        name = getattr(inner, "__name__", None) if name is None else name
        if not callable(function):
            raise InvalidInput(f"each of tools must be a function, not {function!r:.60}")
        if not (isinstance(name, str) and name.isidentifier() and name.isascii() and not name.startswith("_")):
            raise InvalidInput(f'the tool {name or function!r:.60} needs a plain name: give tools={{"NAME": function}}')
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise InvalidInput(f"the tool {name} is a generator: have it return a list")
        self._function = function
        try:
            every = inspect.signature(function, eval_str=True).parameters.values()
            # What a partial has bound, such as a user's id, is not the model's to change.
            self._bound = function.keywords.keys() if isinstance(function, functools.partial) else {}.keys()
            named = [one for one in every if one.kind is not one.VAR_KEYWORD and one.name not in self._bound]
            if any(one.kind is one.VAR_POSITIONAL for one in named):
                raise TypeError("it takes *args, so give it a list instead")
            # Numbered, as pydantic keeps names such as `schema` and `_id` for itself.
            self._parameters = {f"p{place}": one for place, one in enumerate(named)}
            fields: dict[str, Any] = {
                field: (
                    Any if one.annotation is one.empty else one.annotation,
                    Field(... if one.default is one.empty else one.default, alias=one.name),
                )
                for field, one in self._parameters.items()
            }
            is_open = any(one.kind is one.VAR_KEYWORD for one in every)
            self._model = create_model(name, __config__=ConfigDict(extra="allow" if is_open else "forbid"), **fields)
            with warnings.catch_warnings(action="ignore"):  # Of defaults that have no form as JSON.
                schema = self._model.model_json_schema()
        except Exception as error:
            problem = str(error).partition("\n")[0]
            raise InvalidInput(f"the parameters of the tool {name} cannot be given as JSON: {problem:.300}") from None
        self.tool = ExternalTool("", name, inspect.getdoc(inner) or "", schema)

    async def call(self, arguments: dict[str, Any]) -> Any:
        name, keywords = self.tool.name, self._checked(arguments)
        ordered = [one for one in self._parameters.values() if one.kind is one.POSITIONAL_ONLY]
        positional = [keywords.pop(one.name, one.default) for one in ordered]
        try:
            result = await call_either(self._function, *positional, **keywords)
        except (Exception, SystemExit) as error:
            raise RlmlogError(f"{name} failed: {error_text(error)}") from None
        try:
            return plain(result)
        except InvalidInput as error:
            raise OutcomeUnknown(f"{name} ran, but its result cannot be passed on: {error}") from None

    def as_received(self, arguments: dict[str, Any]) -> dict[str, Any]:
        converted = self._validated(arguments).model_dump(mode="json", by_alias=True, exclude_unset=True, fallback=repr)
        return {name: converted.get(name, given) for name, given in arguments.items()}

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        checked = self._validated(arguments)
        given = {one.name: getattr(checked, field) for field, one in self._parameters.items() if one.name in arguments}
        return given | (checked.model_extra or {})

    def _validated(self, arguments: dict[str, Any]) -> Any:
        from pydantic import ValidationError

        if fixed := self._bound & arguments.keys():
            raise InvalidInput(f"{self.tool.name} was not called: it takes no {min(fixed)}")
        try:
            return self._model.model_validate_json(json.dumps(arguments))
        except ValidationError as error:
            faults = error.errors(include_url=False)[:_PROBLEMS_SHOWN]
            problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in faults)
            raise InvalidInput(f"{self.tool.name} was not called: {problems}") from None


class FunctionToolbox:
    """The functions, and after `add` the tools of MCP servers too."""

    def __init__(self, tools: Tools) -> None:
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise InvalidInput("tools must be a list of functions, or a dict of them by name")
        self._functions: dict[str, _Function] = {}
        for name, given in tools.items() if isinstance(tools, Mapping) else ((None, one) for one in tools):
            function = _Function(name, given)
            if self._functions.setdefault(function.tool.name, function) is not function:
                raise InvalidInput(f'two tools are named {function.tool.name}: give tools={{"NAME": function}}')
        self.tools = tuple(function.tool for function in self._functions.values())
        self._servers: Toolbox | None = None

    def add(self, servers: Toolbox) -> None:
        self._servers, self.tools = servers, self.tools + servers.tools

    def as_received(self, server: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments if server else self._functions[name].as_received(arguments)

    async def call(self, server: str, name: str, arguments: dict[str, Any]) -> Any:
        if server and self._servers:
            return await self._servers.call(server, name, arguments)
        return await self._functions[name].call(arguments)
