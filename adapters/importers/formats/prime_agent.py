"""Imports Prime Agent and pi, formats 1 to 3: one file for each agent, with each child in a `sub-*` folder."""

from collections import Counter
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.formats import prime_agent_home
from rlmlog.adapters.importers.stated_totals import paid_replies, spent
from rlmlog.adapters.importers.steps import (
    CompactionStep,
    Content,
    EndStep,
    MailStep,
    MessageStep,
    ReplyStep,
    ResultStep,
    Source,
    SourceAgent,
    Transcript,
    Workplace,
)
from rlmlog.adapters.importers.values import Moment, content, label, model_name, moment, workplace
from rlmlog.core import missing
from rlmlog.core.events import ROOT, MailKind, Status
from rlmlog.core.metering import disjoint_usage
from rlmlog.core.usage import FREE, NOTHING, UNKNOWN, Charge, Usage, total

_ENDINGS: dict[str, Status] = {"stop": "done", "length": "done", "error": "failed", "aborted": "cancelled"}
_NOTICES: dict[str, MailKind] = {
    "completed_without_reply": "completed_without_reply",
    "cancelled": "cancelled",
    "rlm_child_failure": "failed",
}


_Usage = dict[str, Any]


def _charge(stated: _Usage | None) -> Charge:
    """pi writes a cost of 0 for a model that it cannot price."""
    usage, terms, *_ = disjoint_usage(stated)[0]
    return Charge(usage if usage.cost_usd or not usage.total_tokens else replace(usage, cost_usd=None), terms)


def _model(message: "_Message") -> str | None:
    return model_name("/".join(filter(None, (message.provider, message.model))))


def _has_failed(result: "_Message") -> bool:
    details = result.details if isinstance(result.details, dict) else {}
    return bool(result.is_error or details.get("status") == "error" or details.get("exitCode"))


class _Message(Struct, rename="camel"):
    role: str = ""
    content: Any = None
    provider: str | None = None
    model: str | None = None
    usage: _Usage | None = None
    stop_reason: str | None = None
    error_message: str | None = None
    tool_call_id: str = ""
    is_error: bool | None = False
    command: str = ""
    output: str = ""
    custom_type: str = ""
    details: Any = None


class _Entry(_Message, kw_only=True):
    type: str
    id: str | None = None
    parent_id: str | None = None
    timestamp: Moment = None
    message: _Message | None = None
    name: str | None = None
    cwd: Any = None
    git: Any = None
    target_id: str | None = None
    child_usage: _Usage | None = None
    aggregate_usage: _Usage | None = None
    summary: str = ""
    from_hook: bool | None = False
    first_kept_entry_id: str | None = None
    first_kept_entry_index: int | None = None


class _Child(Struct, rename="camel"):
    session_name: str = ""
    session_file: str = ""
    prompt: str = ""
    spawn_code: str | None = None
    status: str = ""
    created_at: Moment = None
    updated_at: Moment = None


_ENTRY = source_files.decoder(_Entry)
_CHILD = source_files.decoder(_Child)


def read(source: Source) -> Transcript:
    family = _Family(source)
    readers = []
    for file in source.files:
        agent = family.member(file.details, "")
        agent.missing = ""
        readers.append(reader := _Reader(file.path, agent, family))
        source_files.read_lines(file.path, _ENTRY, agent, reader.take)
        reader.finish()
    family.finish()
    _compare_attributions(readers)
    has_own_total = readers[0].agent.id == ROOT and not source.fork_of
    agents, remarks = list(family.agents.values()), _shortfall(readers) if has_own_total else []
    return Transcript(agents, remarks, title=family.agents[ROOT].name, workplace=readers[0].started_in)


class _Family:
    """The session's agents, gathered from the folders, the spawn ledger and the files that describe children."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.agents = {ROOT: SourceAgent(missing=f"{source.files[0].path}: the transcript of its root was not found")}
        self.by_session = {file.id: [ROOT, *file.details][-1] for file in source.files}
        self._described: dict[str, _Child] = {}
        for file in source.files:
            self.member(file.details, file.path)
        for path in sorted(source.beside, key=lambda path: path.endswith(prime_agent_home.CHILD_FILE)):
            # An unreadable description can be skipped: the transcript and the ledger repeat what it says.
            with suppress(OSError, ValueError):
                self._describe(path)

    def member(self, line: list[str], named_in: str) -> SourceAgent:
        agent = self.agents[ROOT]
        for id in line:
            if id not in self.agents:
                self.agents[id] = SourceAgent(id, agent.id, missing=f"{named_in}: the transcript of {id} was not found")
            agent = self.agents[id]
        return agent

    def _describe(self, path: str) -> None:
        if path.endswith(prime_agent_home.CHILD_FILE):
            children = [(path, source_files.read_document(path, _CHILD))]
        else:
            rows: list[_Child] = []
            source_files.read_lines(path, _CHILD, SourceAgent(), lambda row, number, raw: rows.append(row))
            children = [(row.session_file, row) for row in rows]
        for where, child in children:
            if line := prime_agent_home.place(where)[1]:
                self._described[self.member(line, path).id] = child

    def finish(self) -> None:
        deleted = {id: moment(child.updated_at) for id, child in self._described.items() if child.status == "deleted"}
        for record in self._source.details:
            if record["child"]:
                agent = self.member(record["child"], str(Path("rlm-ledger", record["ledger"])))
                agent.name = str(record.get("name") or agent.name)
                agent.started_at = agent.started_at or moment(record.get("at"))
                if record.get("op") == "delete":
                    deleted[agent.id] = moment(record.get("at"))
        for agent in self.agents.values():
            if agent.parent is not None:
                self._link(agent, self.agents[agent.parent], self._described.get(agent.id, _Child()))
            if agent.id in deleted:
                agent.steps.append(EndStep(f"{agent.id}/deleted", deleted[agent.id], "deleted"))

    def _link(self, agent: SourceAgent, parent: SourceAgent, described: _Child) -> None:
        agent.name = agent.name or described.session_name
        agent.started_at = min(filter(None, (agent.started_at, moment(described.created_at))), default="")
        if described.prompt and not any(isinstance(step, MailStep) and step.kind == "task" for step in agent.steps):
            agent.steps.insert(0, agent.task(agent.started_at, described.prompt))
        calls = parent.calls_until(agent.started_at)[::-1]
        same = (call for call in calls if described.spawn_code and _code(call.arguments) == described.spawn_code)
        agent.tool_call = next(same, calls[0]).id if calls else None


def _code(arguments: str) -> object:
    with suppress(ValueError):
        return source_files.decode(arguments.encode(), source_files.OBJECT).get("code")
    return None


class _Reader:
    def __init__(self, path: str, agent: SourceAgent, family: _Family) -> None:
        self.agent, self.path, self._family = agent, path, family
        self.replies: dict[str, ReplyStep] = {}
        self.failed: list[ReplyStep] = []
        self.attributed: dict[str, list[Usage]] = {}
        self._keys: dict[str | int, str] = {}
        self._parents: dict[str, str | None] = {}
        self._leaf: str | None = None
        self._inflated: dict[str, str] = {}
        self._entries = 0
        # Set only by entries no older than the file's header. Older ones were copied by a fork, and the children that
        # they mention are in the original session.
        self._has_children, self.stated_of_children = False, 0
        self._place = ""
        self.started_in: Workplace | None = None
        self._workplace: Workplace | None = None

    def take(self, entry: _Entry, number: int, raw: bytes) -> None:
        agent, at, message = self.agent, moment(entry.timestamp), entry.message or entry
        if entry.id in self._parents:
            return
        # Prime Agent gives entries new ids when it opens a version 1 file, so the key is made from time and type.
        key = agent.key(f"{at}/{label(entry.type)}")
        id = entry.id or key
        self._keys[id] = self._keys[self._entries] = key
        self._parents[id], self._leaf = entry.parent_id if entry.id else self._leaf, id
        self._entries, self._place = self._entries + 1, f"{self.path}:{number}"
        if message.role == "assistant":
            self._reply(id, key, at, message)
        elif message.role == "user":
            agent.steps.append(MessageStep(key, at, "user", content(message.content)))
        elif message.role == "toolResult":
            result = content(message.content)
            agent.steps.append(ResultStep(key, at, label(message.tool_call_id), result, _has_failed(message)))
            self._spend(key, at, message, None)
        elif message.role == "bashExecution":
            said = Content(f"$ {message.command}\n{message.output}")
            agent.steps.append(MessageStep(key, at, "user", said, is_injected=True, starts_run=False))
        elif entry.type == "custom_message" or message.role in ("custom", "hookMessage"):
            self._custom(key, at, message)
        elif entry.type in ("compaction", "branch_summary"):
            self._summary(key, at, entry)
        elif entry.target_id and entry.child_usage and entry.aggregate_usage:
            if at >= agent.started_at:
                self._has_children = True
                self.stated_of_children += _charge(entry.child_usage).usage.total_tokens
            self._attribution(entry.target_id, _charge(entry.child_usage).usage, _charge(entry.aggregate_usage).usage)
        else:
            source_files.keep(agent, key, at, entry.type, raw, self._place, is_known=entry.type == "usage")
            if entry.type in ("session", "git_state"):
                self._move(entry)
            if entry.type == "usage":
                self._spend(key, at, entry, agent.model)
            elif entry.type == "session":
                agent.started_at = agent.started_at or at
            elif entry.type == "session_info":
                agent.name = entry.name or agent.name

    def _move(self, entry: _Entry) -> None:
        git = entry.git if isinstance(entry.git, dict) else {}
        directory = entry.cwd or (self._workplace and self._workplace.directory)
        self._workplace = workplace(directory, git.get("branch"), git.get("repoUrl"))
        self.started_in = self.started_in or self._workplace

    def _reply(self, id: str, key: str, at: str, message: _Message) -> None:
        said, stop = content(message.content), message.stop_reason or ""
        model, (usage, terms, *_) = _model(message), _charge(message.usage)
        stated = (message.usage or {}).get("totalTokens") or 0
        # Zero tokens are believed only for an error with no output, which is a refused request and free. A call that
        # was cut off also shows zeros, but its usage is unknown.
        if not usage.total_tokens and stop == "error" and said == Content() and message.usage:
            usage = NOTHING
        elif not usage.total_tokens:
            usage = replace(usage, cost_usd=usage.cost_usd or None)
            self.agent.gap(key, missing.IN_USAGE, f"{self._place}: this call has no usage on record")
        elif usage.total_tokens != stated:
            self._inflated[id] = self._place if 0 < stated < usage.total_tokens else ""
        if usage.total_tokens and stop == "aborted":
            usage = usage.lacking(missing.CUT_OFF)
        self.agent.model = self.agent.model or model
        self.agent.steps.append(
            reply := ReplyStep(key, at, [said], model, usage, terms=terms, workplace=self._workplace)
        )
        self.replies[id] = reply
        if stop in _ENDINGS:
            self.agent.steps.append(EndStep(f"{key}/end", at, _ENDINGS[stop], message.error_message or ""))
        if stop in ("error", "aborted"):
            self.failed.append(reply)

    def _spend(self, key: str, at: str, holder: _Message, model: str | None) -> None:
        """A call outside the conversation: warming the cache, a summary, or a tool's own."""
        usage, terms, *_ = _charge(holder.usage)
        if usage.total_tokens or usage.cost_usd:
            key, model = f"{key}/call", _model(holder) or model
            self.agent.steps.append(ReplyStep(key, at, [], model, usage, terms=terms, workplace=self._workplace))

    def _attribution(self, target: str, child: Usage, aggregate: Usage) -> None:
        self.attributed.setdefault(target, []).append(child)
        # When Prime Agent rewrites a file, it adds the children's usage to the message that spawned them. The message's
        # own usage is then the aggregate in its first attribution, less that child's share.
        if self._inflated.pop(target, None) is not None:
            buckets = ("input", "output", "cache_read", "cache_write")
            fresh, output, read, written = (max(getattr(aggregate, one) - getattr(child, one), 0) for one in buckets)
            cost = None if aggregate.cost_usd is None else max(aggregate.cost_usd - (child.cost_usd or FREE), FREE)
            reasons = (self.replies[target].usage or NOTHING).missing
            own = Usage(fresh, output, read, written, cost)
            self.replies[target].usage = own.lacking(
                *(one.reason for one in reasons if one.code != missing.STATED_TOTAL)
            )

    def _custom(self, key: str, at: str, message: _Message) -> None:
        said, agent = content(message.content), self.agent
        details = message.details if isinstance(message.details, dict) else {}
        notice = _NOTICES.get(str(details.get("kind", message.custom_type)))
        if message.custom_type == "agent_message":
            text = str(details.get("message", said.text))
            sender = self._family.by_session.get(str((details.get("from") or {}).get("sessionId")))
            is_task = agent.parent and str(details.get("id")).startswith("spawn:")
            agent.steps.append(agent.task(at, text) if is_task else MailStep(key, at, "message", sender, text))
        elif notice and "childId" in details:
            child = label(str(details["childId"]))
            agent.steps.append(MailStep(key, at, notice, child, said.text))
            if at >= agent.started_at:
                lost = SourceAgent(child, agent.id, missing=f"{self._place}: the transcript of {child} was not found")
                self._family.agents.setdefault(child, lost)
        else:
            agent.steps.append(MessageStep(key, at, "user", said, is_injected=True))

    def _summary(self, key: str, at: str, entry: _Entry) -> None:
        steps = self.agent.steps
        if entry.type == "compaction":
            kept = entry.first_kept_entry_id or entry.first_kept_entry_index or ""
            steps.append(CompactionStep(key, at, entry.summary, self._keys.get(kept)))
        else:
            steps.append(MessageStep(key, at, "user", Content(entry.summary), is_injected=True))
        self._spend(key, at, entry, self.agent.model)
        if steps[-1].key == key and entry.summary and not entry.from_hook:
            problem = f"{self._place}: the call that wrote this summary has no usage on record"
            self.agent.gap(key, missing.COMPACTION, problem)

    def finish(self) -> None:
        for id, place in self._inflated.items():
            if place and (reply := self.replies[id]).at >= self.agent.started_at:
                reply.usage = UNKNOWN.lacking(missing.NO_USAGE)
                doubt = "this call's counts exceed its own total. They may include its children's, so they are left out"
                self.agent.gap(reply.key, missing.IN_USAGE, f"{place}: {doubt}")
        family = self._family.agents.values()
        if self._has_children and not any(agent.parent == self.agent.id for agent in family):
            problem = f"{self.path}: it has children's usage, but their folders were not found"
            self.agent.gap("children", missing.AGENT, problem)

    def branch(self) -> set[str]:
        ids: set[str] = set()
        id = self._leaf
        while id in self._parents and id not in ids:
            ids.add(id)
            id = self._parents[id]
        return ids


def _compare_attributions(readers: list[_Reader]) -> None:
    """A parent states some of what its children spent, so their files cannot hold less."""
    below: Counter[str] = Counter()
    for reader in reversed(readers):
        agent = reader.agent
        if (excess := reader.stated_of_children - below[agent.id]) > 0 and below.get(agent.id) is not None:
            problem = f"{reader.path}: it states {excess:,} more tokens for its children than their files have"
            agent.gap("stated", missing.STATED_TOTAL, problem)
        below[agent.parent or ""] += below[agent.id] + spent(paid_replies([agent])).total_tokens


def _shortfall(readers: list[_Reader]) -> list[str]:
    """A remark on how far Prime Agent's own total falls short of the real one, and why. Empty if it does not.

    Prime Agent counts only the root's current branch, and the usage that children attributed to messages on it.
    """
    root, children = readers[0], [reader for reader in readers if reader.agent.parent == ROOT]
    branch = root.branch()
    on_branch = spent(reply for id, reply in root.replies.items() if id in branch)
    stated = total([on_branch, *(usage for id in branch for usage in root.attributed.get(id, ()))])
    real = total(spent(reader.replies.values()) for reader in readers)
    deeper = (reader for reader in readers[1:] if reader.agent.parent not in (None, ROOT))

    def size(usage: Usage) -> Decimal:
        return (usage.cost_usd or FREE) if real.cost_usd else Decimal(usage.total_tokens)

    def amount(figure: Decimal) -> str:
        return f"${figure:,.4f}" if real.cost_usd else f"{figure:,} tokens"

    if stated.total_tokens >= real.total_tokens or not size(real):
        return []
    short = size(real) - size(stated)
    causes = {
        "grandchildren and their descendants": size(total(spent(reader.replies.values()) for reader in deeper)),
        "children's failed or aborted calls": size(total(spent(reader.failed) for reader in children)),
        "abandoned branches": size(spent(root.replies.values())) - size(on_branch),
    }
    causes["calls that a child never reported, as after it was reloaded"] = short - sum(causes.values())
    named = "; ".join(f"{cause} ({amount(part)})" for cause, part in causes.items() if part > short / 1000)
    return [
        f"Prime Agent's own total is {amount(size(stated))}, which is {amount(short)} ({short / size(real):.1%}) "
        f"short of {amount(size(real))}. It leaves out {named}."
    ]
