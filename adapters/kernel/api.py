"""The functions that cells can call. Each one forwards the call to the host, which applies the rules."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Container
from pathlib import Path
from typing import Any, NoReturn

from rlmlog.adapters.kernel.bridge import call
from rlmlog.adapters.kernel.names import identifier

MAX_ATTEMPTS = 10


class Row(dict[str, Any]):
    """A dict whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"no field {name!r}: there are {', '.join(self)}")
        return self[name]


class Handle(Row):
    """A child agent that was started. Its answer arrives later, as a message."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise AttributeError("a handle cannot be changed")

    __setattr__ = __delattr__ = __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self["rlm_child_id"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (dict(self),)


def _rows(data: Any) -> Any:
    if isinstance(data, dict):
        return Row({key: _rows(value) for key, value in data.items()})
    return [_rows(item) for item in data] if isinstance(data, list) else data


def _child(data: dict[str, Any]) -> Row:
    directory = data["session_dir"]
    return Row(data, session_dir=directory and Path(directory))


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    return value


def _agent(target: object, what: str) -> str:
    """An agent's id or name, from a handle, a row or a str."""
    if isinstance(target, dict):
        target = target.get("rlm_child_id", target.get("id", target))
    return _text(target, f"{what}, if not a handle or a row,")


class _Namespace:
    def __repr__(self) -> str:
        return f"<async functions: {', '.join(name for name in dir(self) if not name.startswith('_'))}>"


class Rlm(_Namespace):
    """`await rlm(prompt, name=..., model=...)` starts a child agent and returns its handle, not its answer."""

    async def run(self, prompt: str, **options: Any) -> Handle:
        """Start a child agent. Its answer arrives later, as a message."""
        return Handle(_child(await call("spawn", prompt=_text(prompt, "prompt"), options=options)))

    __call__ = run

    async def list_subagents(self) -> list[Row]:
        """This agent's children: rlm_child_id, session_name, session_dir, status."""
        return [_child(row) for row in await call("list_subagents")]

    async def results(self) -> list[Row]:
        """The children whose run has ended: name, status, answer, and the value that was given to `final_answer`."""
        rows = [Row(row) for row in await call("results")]
        for row in rows:
            row["value"] = json.loads(row.answer) if row.pop("is_json") else row.answer
        return rows

    async def delete_subagent(self, target: Row | str) -> Row:
        """Cancel and remove a child, given its handle, row, id or name."""
        return _child(await call("delete_subagent", target=_agent(target, "target")))

    async def find_models(self, query: str = "", limit: int = 8) -> Any:
        """Models that children may use: provider, id, name, selector."""
        return _rows(await call("find_models", query=query, limit=limit))


class AgentMessage(_Namespace):
    """Messages to the parent, children and siblings."""

    async def send(
        self,
        text: str | None = None,
        receiver_role: str = "parent",
        receiver_name: Row | str | None = None,
        *,
        message: str | None = None,
    ) -> Any:
        """Send text to the "parent", or to the "child" or "sibling" with that name. `message` is `text`'s alias."""
        text = _text(message if text is None else text, "text")
        name = None if receiver_name is None else _agent(receiver_name, "receiver_name")
        return _rows(await call("send", text=text, receiver_role=receiver_role, receiver_name=name))

    async def list_agents(self) -> Any:
        """This agent as `current`, and those that it can reach as `entries`."""
        return _rows(await call("list_agents"))


class Compact(_Namespace):
    """Summarising this agent's context. Variables and children are not affected."""

    async def status(self) -> Any:
        """How full the context is: tokens, context_window, percent, scheduled."""
        return _rows(await call("compact_status"))

    async def run(self, instructions: str | None = None) -> Any:
        """Ask for a compaction after this cell."""
        return _rows(await call("compact_run", instructions=instructions))


async def model_call(prompt: str, *, model: str | None = None, returns: Any = None, attempts: int = 3) -> Any:
    """Ask a model once, with no tools. Gives the text, or a validated value of the type `returns`."""
    _text(prompt, "prompt")
    if type(attempts) is not int or not 1 <= attempts <= MAX_ATTEMPTS:
        raise ValueError(f"attempts must be a whole number from 1 to {MAX_ATTEMPTS}, not {attempts!r}")
    if returns is None:
        return _reply_text(await call("model_call", prompt=prompt, model=model, schema=None, repairs=[]))
    from rlmlog.adapters.kernel.replies import ReplyType

    expected = ReplyType(returns)
    is_old_failure = True
    # Kept replies that were all invalid must not fail the cell again each time that it is run.
    while is_old_failure:
        repairs: list[dict[str, str]] = []
        for _ in range(attempts):
            reply = await call("model_call", prompt=prompt, model=model, schema=expected.schema, repairs=repairs)
            try:
                return expected.parse(reply["text"], reply["cut_off"])
            except ValueError as problem:
                repairs.append({"reply": reply["text"], "problem": str(problem)})
        is_old_failure = reply.get("reused", False)
    last = repairs[-1]
    raise ValueError(f"no valid reply in {attempts} attempts: {last['problem']}. The last was {last['reply']!r:.500}")


async def llm_query(prompt: str, model: str | None = None) -> Any:
    """Send exactly one user message to a model, and give its text."""
    return _reply_text(await call("llm_query", prompt=_text(prompt, "prompt"), model=model))


def _reply_text(reply: Any) -> Any:
    return reply["text"] + ("\n[cut off at the model's output limit]" if reply["cut_off"] else "")


async def final_answer(value: Any) -> None:
    """End this agent's run with the value, when the cell ends. What is not a str is passed on as JSON."""
    if isinstance(value, str):
        await call("final_answer", text=value)
        return
    from pydantic_core import to_json

    text = to_json(value, fallback=_plain, inf_nan_mode="strings").decode()
    json.loads(text, object_pairs_hook=_with_distinct_keys)  # As the parent will read it.
    await call("final_answer", text=text, is_json=True)


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("two keys of a dict are the same as JSON, such as 1 and '1': make them differ")


def _plain(value: Any) -> Any:
    """Arrays and tables have these methods. A repr would leave out most of a large one."""
    for method in ("to_dict", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a {type(value).__name__} cannot be an answer: give a str, or numbers, lists and dicts")


async def history() -> list[Row]:
    """This agent's transcript, compacted parts too: seq, role, text, tool_calls, compacted."""
    entries, start = [], 0
    while start is not None:
        page = await call("history", start=start)
        entries += _rows(page["entries"])
        start = page["next"]
    return entries


class Server(_Namespace):
    """The tools of one MCP server."""


def _tool(tool: dict[str, Any], name: str) -> Callable[..., Awaitable[Any]]:
    # Only a function's parameters have an order.
    order = [] if tool["server"] else list(tool["parameters"].get("properties", ()))

    async def run(*values: Any, **arguments: Any) -> Any:
        if len(values) > len(order) or arguments.keys() & order[: len(values)]:
            raise TypeError(f"{name} got too many arguments: give each once, by its name")
        arguments = dict(zip(order, values, strict=False)) | arguments
        return _rows(await call("mcp_call", server=tool["server"], name=tool["name"], arguments=arguments))

    run.__name__ = run.__qualname__ = name
    run.__doc__ = f"{tool['description']}\n\nKeyword arguments, as JSON Schema: {json.dumps(tool['parameters'])}"
    return run


def _unused(name: str, taken: Container[str]) -> str:
    name = identifier(name)
    while name in taken:
        name += "_"
    return name


def namespace(context: str | None, tools: list[dict[str, Any]]) -> dict[str, Any]:
    """The names that every cell starts with."""
    names = {
        "asyncio": asyncio,
        "rlm": Rlm(),
        "agent_message": AgentMessage(),
        "compact": Compact(),
        "model_call": model_call,
        "llm_query": llm_query,
        "history": history,
        "final_answer": final_answer,
    }
    if context is not None:
        names["context"] = context
    add_tools(names, tools)
    return names


def add_tools(names: dict[str, Any], tools: list[dict[str, Any]]) -> list[str]:
    """Returns how cells spell each."""
    servers: dict[str, str] = {}
    spelt = []
    for tool in tools:
        if tool["server"] and tool["server"] not in servers:
            servers[tool["server"]] = _unused(tool["server"], names)
            names[servers[tool["server"]]] = Server()
        server = servers.get(tool["server"])
        home = vars(names[server]) if server else names
        name = _unused(tool["name"], home)
        home[name] = _tool(tool, name)
        spelt.append(f"{server}.{name}" if server else name)
    return spelt
